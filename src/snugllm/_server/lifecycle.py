"""Brings the server up, in the order that reports a mistake soonest and answers soonest."""

import asyncio
import errno
import logging
import os
import resource
import signal
import socket
from contextlib import closing, suppress
from typing import NoReturn

from snugllm._config.options import EngineOptions
from snugllm._errors import ConfigError
from snugllm._frontend.input_processor import InputProcessor, TextFiles
from snugllm._frontend.text.markup import Markup
from snugllm._server.engine_process import EngineProcesses
from snugllm._server.limits import MAX_UNREAD_SECONDS
from snugllm._server.options import ServerOptions
from snugllm._server.served_models import ServedModels

_OPEN_FILES = 65536


def serve(options: EngineOptions, server: ServerOptions) -> NoReturn:
    """Serve until a signal comes or the engine dies, and then end the process."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    allow_many_connections()
    try:
        status = _serve(options, server)
    except KeyboardInterrupt:
        status = 0
    # A usual exit would wait for threads that still prepare dropped requests, and Triton would list as leaks
    # the objects that `gc.freeze` keeps.
    logging.shutdown()
    os._exit(status)


def _serve(options: EngineOptions, server: ServerOptions) -> int:
    with (
        _reserve_port(server.host, server.port) as listener,
        closing(EngineProcesses(options, server)) as processes,
    ):
        # The child is busy importing torch and loading weights, so the rest of the start-up is free.
        from snugllm._server.http import run_http

        files = TextFiles.load(options, server.override_generation_config, server.chat_template)
        models = ServedModels(options, server)
        files.media.load_processors()
        readies = processes.wait_until_ready(files.vocabulary())
        ready = min(readies, key=lambda ready: ready.stats.slabs_total)  # a request must fit every replica
        parsers = server.reasoning_parser, server.tool_call_parser
        markup = None if files.tokenizer is None else Markup(files.tokenizer, *parsers)
        processor = InputProcessor(options, files, ready.spec, ready.max_model_len, markup, ready.media)
        _listen(listener)
        return asyncio.run(run_http(listener, processes, readies, processor, server, models))


def allow_many_connections() -> None:
    """The usual limit of 1,024 open files is less than the queue holds."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = _OPEN_FILES if hard == resource.RLIM_INFINITY else min(_OPEN_FILES, hard)
    if 0 <= soft < wanted:
        with suppress(OSError, ValueError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


def _reserve_port(host: str, port: int) -> socket.socket:
    """Hold the port without listening yet: until the engine is ready, connections are refused."""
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
    if hasattr(socket, "TCP_USER_TIMEOUT"):  # connections inherit it
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, MAX_UNREAD_SECONDS * 1000)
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
