"""Runs the HTTP server for as long as an engine lives."""

import asyncio
import gc
import ipaddress
import logging
import socket
import sys
from time import monotonic

import uvicorn

from snugllm._errors import UnavailableError
from snugllm._frontend.input_processor import InputProcessor
from snugllm._server.app import build_app
from snugllm._server.bodies import SHUTTING_DOWN
from snugllm._server.connections import BoundedConnection
from snugllm._server.engine_client import EngineClient
from snugllm._server.engine_messages import Ready
from snugllm._server.engine_process import EngineProcesses
from snugllm._server.options import ServerOptions
from snugllm._server.served_models import ServedModels
from snugllm._server.supervisor import Supervisor

logger = logging.getLogger(__name__)

# Each write to a socket hands the interpreter to a busy thread for this long. The default is 5 ms.
_SWITCH_SECONDS = 0.0002
_LAST_WORDS_SECONDS = 1.0  # for the errors of dropped requests to reach their clients
_KEEP_ALIVE_SECONDS = 75  # longer than clients keep a connection, so that none is closed as they reuse it


async def run_http(
    listener: socket.socket,
    processes: EngineProcesses,
    readies: list[Ready],
    processor: InputProcessor,
    options: ServerOptions,
    models: ServedModels,
) -> int:
    """Returns the exit status. On a signal, uvicorn lets open requests finish and then raises it again."""
    name = models.base_names[0]
    supervisor = Supervisor(processes, readies, name)
    await supervisor.connect()
    engine = EngineClient(supervisor.replicas, options.max_num_queued_reqs)
    config = uvicorn.Config(
        build_app(engine, processor, options, models),
        interface="asgi3",
        http=BoundedConnection,
        # At info, uvicorn only repeats what this module says.
        log_level="warning" if options.uvicorn_log_level == "info" else options.uvicorn_log_level,
        access_log=False,
        lifespan="off",
        ws="none",
        timeout_keep_alive=_KEEP_ALIVE_SECONDS,
        ssl_certfile=options.ssl_certfile,
        ssl_keyfile=options.ssl_keyfile,
        ssl_ca_certs=options.ssl_ca_certs,
        ssl_cert_reqs=options.ssl_cert_reqs,
    )
    server = _DrainingServer(config, engine, options.shutdown_timeout)

    async def follow_engine() -> None:
        try:
            await supervisor.run()
        finally:
            server.should_exit, server.patience = True, 0

    following = asyncio.create_task(follow_engine())
    sys.setswitchinterval(_SWITCH_SECONDS)
    gc.freeze()  # or each full collection would walk the web framework, and hold up every stream
    _announce(listener, name, options)
    await server.serve([listener])
    if not following.done():
        return 0
    following.result()
    return 1


def _announce(listener: socket.socket, name: str, options: ServerOptions) -> None:
    host, port = listener.getsockname()[:2]
    if not options.api_key and not ipaddress.ip_address(host).is_loopback:
        logger.warning("Anyone who can reach %s may use this server. --api-key would stop that.", host)
    scheme = "https" if options.ssl_certfile else "http"
    logger.info("Serving %s at %s://%s:%d/v1", name, scheme, f"[{host}]" if ":" in host else host, port)


class _DrainingServer(uvicorn.Server):
    """Requests that outlast its patience, or a second Ctrl-C, end with an error and not with silence."""

    def __init__(self, config: uvicorn.Config, engine: EngineClient, patience: float) -> None:
        super().__init__(config)
        self.patience = patience
        self._engine = engine

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        if count := self._engine.open_sequences:
            logger.info(
                "Stopping. Open requests (%d) have %g s to finish; Ctrl-C drops them.", count, self.patience
            )
        closing, start = asyncio.create_task(super().shutdown(sockets)), monotonic()
        while not (closing.done() or self.force_exit or monotonic() - start > self.patience):
            await asyncio.wait([closing], timeout=0.05)
        self._engine.close(UnavailableError(SHUTTING_DOWN))
        if tasks := self.server_state.tasks:
            await asyncio.wait(tasks, timeout=_LAST_WORDS_SECONDS)
        for task in tasks:  # these are still uploading, or waiting for a thread
            task.cancel()
        if tasks:
            await asyncio.wait(tasks, timeout=_LAST_WORDS_SECONDS)
        for connection in list(self.server_state.connections):
            connection.transport.abort()
        await closing
