"""The child process: runs the engine for as long as the server's end of the socket is open."""

import logging
import os
import socket
import sys
import threading
from contextlib import suppress
from queue import SimpleQueue
from typing import NoReturn

from snugllm._config import EngineOptions
from snugllm._engine.engine import Engine
from snugllm._errors import ConfigError
from snugllm._logging import set_up_logging
from snugllm._server import wire

logger = logging.getLogger("snugllm._server.engine_main")  # __name__ is "__main__" here

Commands = SimpleQueue[wire.Add | wire.Abort]


def main(connection: socket.socket) -> int:
    set_up_logging()
    options: EngineOptions = wire.receive(connection)
    commands: Commands = SimpleQueue()
    threading.Thread(target=_listen, args=(connection, commands), daemon=True).start()
    try:
        engine = Engine(options)
        connection.sendall(wire.pack(wire.Ready(engine.spec, engine.max_model_len)))
        _run(engine, commands, connection)
    except ConfigError as error:
        cause = str(error)
    except Exception as error:
        logger.exception("The engine failed.")
        cause = f"{type(error).__name__}: {error}"
    with suppress(OSError):
        connection.sendall(wire.pack(wire.Failed(" ".join(cause.split()))))
    return 1


def _listen(connection: socket.socket, commands: Commands) -> None:
    try:
        while True:
            commands.put(wire.receive(connection))
    except (EOFError, OSError):
        # However the server ended, follow it at once, even from the middle of loading weights.
        os._exit(0)


def _run(engine: Engine, commands: Commands, connection: socket.socket) -> NoReturn:
    while True:
        while not (engine.has_work and commands.empty()):
            _obey(engine, commands.get())
        if outputs := engine.step():
            connection.sendall(wire.pack(outputs))


def _obey(engine: Engine, command: wire.Add | wire.Abort) -> None:
    if isinstance(command, wire.Add):
        for request in command.requests:
            engine.add(request)  # the server has already made the checks that this makes
    else:
        for request_id in command.request_ids:
            engine.abort(request_id)


if __name__ == "__main__":
    sys.exit(main(socket.socket(fileno=int(sys.argv[1]))))
