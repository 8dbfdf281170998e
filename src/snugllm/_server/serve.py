"""Brings the server up, in the order that reports a mistake soonest and answers soonest."""

import asyncio
import errno
import signal
import socket
from collections.abc import Sequence
from dataclasses import dataclass

from snugllm._config import EngineOptions
from snugllm._errors import ConfigError
from snugllm._frontend.intake import Intake, TextFiles
from snugllm._server.engine_process import EngineProcess


@dataclass(frozen=True)
class ServerOptions:
    host: str = "127.0.0.1"
    port: int = 8000
    served_model_name: Sequence[str] = ()  # the model's own name, if empty


def serve(options: EngineOptions, server: ServerOptions) -> int:
    """Serve until a signal comes or the engine dies. Returns the exit status."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with _reserve_port(server.host, server.port) as listener, EngineProcess(options) as process:
            # The child is busy importing torch and loading weights, so the rest of the start-up is free.
            from snugllm._server.http import run_http

            files = TextFiles.load(options)
            ready = process.wait_until_ready()
            intake = Intake(options, files, ready.spec, ready.max_model_len)
            _listen(listener)
            names = server.served_model_name or (options.model,)
            return asyncio.run(run_http(listener, process, intake, options.model, names))
    except KeyboardInterrupt:
        return 0


def _reserve_port(host: str, port: int) -> socket.socket:
    """Hold the port without listening yet: until the engine is ready, connections are refused."""
    if not 0 <= port < 2**16:
        raise ConfigError(f"There is no port {port}. Give --port a number from 0 to 65535.")
    # asyncio turns off Nagle's delay, which would hold streamed tokens back, only if TCP is named here.
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    listener = socket.socket(family, socket.SOCK_STREAM, socket.IPPROTO_TCP)
    try:
        try:
            listener.bind((host, port))
        except OSError:
            # Only the closed connections of an earlier run may be in the way, and this looks past them.
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            listener.bind((host, port))
    except OSError as error:
        listener.close()
        raise _unusable(host, port, error) from None
    return listener


def _listen(listener: socket.socket) -> None:
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)  # for the sake of the next run
    try:
        listener.listen()
    except OSError as error:
        host, port = listener.getsockname()[:2]
        raise _unusable(host, port, error) from None


def _unusable(host: str, port: int, error: OSError) -> ConfigError:
    if error.errno == errno.EADDRINUSE:
        return ConfigError(
            f"Port {port} on {host} is taken. Stop what uses it, or choose another with --port."
        )
    return ConfigError(
        f"Cannot listen on port {port} of {host!r}: {error.strerror}. Check --host and --port."
    )
