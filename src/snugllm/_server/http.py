"""Runs the HTTP server for as long as the engine lives."""

import asyncio
import logging
import socket
from collections.abc import Sequence

import uvicorn

from snugllm._frontend.intake import Intake
from snugllm._server.app import build_app
from snugllm._server.engine_client import EngineClient
from snugllm._server.engine_process import EngineProcess

logger = logging.getLogger(__name__)


async def run_http(
    listener: socket.socket, process: EngineProcess, intake: Intake, model: str, served_names: Sequence[str]
) -> int:
    """Returns the exit status. On a signal, uvicorn lets open requests finish and then raises it again."""
    engine = EngineClient(*await asyncio.open_connection(sock=process.connection))
    app = build_app(engine, intake, model, served_names)
    server = uvicorn.Server(uvicorn.Config(app, log_level="warning", lifespan="off", ws="none"))

    async def follow_engine() -> None:
        try:
            cause = await engine.relay() or process.cause_of_death()
            logger.error("The engine stopped, so the server stops too. %s", cause)
        finally:
            server.should_exit = True

    following = asyncio.create_task(follow_engine())
    host, port = listener.getsockname()[:2]
    logger.info("Serving %s at http://%s:%d/v1", served_names[0], f"[{host}]" if ":" in host else host, port)
    await server.serve([listener])
    if not following.done():
        return 0
    following.result()
    return 1
