"""Starts the engine's process, and ends it."""

import signal
import socket
import subprocess
import sys
from contextlib import suppress

from snugllm._config.options import EngineOptions
from snugllm._engine.grammar.matcher import Vocabulary
from snugllm._errors import ConfigError
from snugllm._server.engine_messages import WIRE, Grammars, Ready
from snugllm._wire import Channel, Failed


class EngineProcess:
    """Starts loading the model when made. As a context manager, it leaves no process behind."""

    def __init__(self, options: EngineOptions) -> None:
        self.connection, theirs = socket.socketpair()
        self._channel = Channel(self.connection, WIRE)
        with theirs:
            self._process = subprocess.Popen(
                # -P keeps files in the working directory from shadowing modules.
                [sys.executable, "-P", "-m", "snugllm._server.engine_main", str(theirs.fileno())],
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # Ctrl-C must reach only the server, which first drains its requests
            )
        self._channel.send(options)

    def __enter__(self) -> "EngineProcess":
        return self

    def __exit__(self, *_: object) -> None:
        self.connection.close()
        self._process.kill()  # it holds nothing that needs saving
        self._process.wait()

    def wait_until_ready(self, vocabulary: Vocabulary | None) -> Ready:
        self._channel.send(Grammars(vocabulary))
        try:
            message: Ready | Failed = self._channel.receive()
        except (EOFError, OSError):
            raise ConfigError(self.cause_of_death()) from None
        if isinstance(message, Failed):
            raise ConfigError(message.cause)
        return message

    def cause_of_death(self) -> str:
        """For a process that closed its socket without a word."""
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(timeout=5)
        status = self._process.returncode
        if status == -signal.SIGKILL:
            return "The engine's process was killed. The usual cause is that the host ran out of memory."
        return f"The engine's process ended with status {status}."
