"""Starts the engine's process, and ends it."""

from snugllm._config.options import EngineOptions
from snugllm._engine.grammar.matcher import Vocabulary
from snugllm._errors import ConfigError
from snugllm._process import ChildProcess
from snugllm._server.engine_messages import WIRE, Grammars, Ready
from snugllm._wire import Failed


class EngineProcess(ChildProcess):
    """Starts loading the model when made."""

    def __init__(self, options: EngineOptions) -> None:
        super().__init__("snugllm._server.engine_main", WIRE, "The engine's process")
        self.send(options)

    def wait_until_ready(self, vocabulary: Vocabulary | None) -> Ready:
        self.send(Grammars(vocabulary))
        try:
            message: Ready | Failed = self.receive()
        except (EOFError, OSError):
            raise ConfigError(self.cause_of_death()) from None
        if isinstance(message, Failed):
            raise ConfigError(message.cause)
        return message
