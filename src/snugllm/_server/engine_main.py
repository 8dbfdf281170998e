"""The child process: runs the engine for as long as the server's end of the socket is open."""

import logging
import os
import socket
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from queue import SimpleQueue
from typing import NoReturn

from snugllm._config.options import EngineOptions
from snugllm._distributed.group import RankError
from snugllm._engine.engine import Engine, start_runner
from snugllm._engine.grammar.compiler import GrammarCompiler
from snugllm._engine.grammar.matcher import Vocabulary, describe_failure
from snugllm._engine.messages import EngineRequest
from snugllm._errors import ConfigError
from snugllm._logging import set_up_logging
from snugllm._server import wire

logger = logging.getLogger("snugllm._server.engine_main")  # __name__ is "__main__" here

_COMPILING_THREADS = 4


@dataclass(frozen=True)
class _Compiled:
    """The requests of an earlier Add, whose grammar is now ready."""

    requests: list[EngineRequest]


Commands = SimpleQueue[wire.Add | wire.Abort | _Compiled | Exception]


def main(connection: socket.socket) -> int:
    set_up_logging()
    options: EngineOptions = wire.receive(connection)
    commands: Commands = SimpleQueue()
    threading.Thread(target=_listen, args=(connection, commands), daemon=True).start()
    try:
        engine = Engine(options, partial(start_runner, on_failure=commands.put))
        config = _cache_config(engine, options)
        ready = wire.Ready(engine.spec, engine.max_model_len, config, engine.stats(), engine.limits.media)
        connection.sendall(wire.pack(ready))
        _run(engine, commands, connection)
    except (ConfigError, RankError) as error:
        cause = str(error)
    except Exception as error:
        logger.exception("The engine failed.")
        cause = f"{type(error).__name__}: {error}"
    with suppress(OSError):
        connection.sendall(wire.pack(wire.Failed(" ".join(cause.split()))))
    return 1


def _cache_config(engine: Engine, options: EngineOptions) -> dict[str, str]:
    """Routers multiply block_size by num_gpu_blocks, so the blocks are sized for requests of full length."""
    block = min(group.slab_tokens for group in engine.layout.groups)
    slabs_per_token = engine.layout.slabs_per_request(engine.max_model_len, 1) / engine.max_model_len
    return {
        "block_size": str(block),
        "num_gpu_blocks": str(int(engine.stats().slabs_total / slabs_per_token / block)),
        "cache_dtype": options.kv_cache_dtype,
        "enable_prefix_caching": str(options.enable_prefix_caching),
        "gpu_memory_utilization": str(options.gpu_memory_utilization),
    }


def _listen(connection: socket.socket, commands: Commands) -> None:
    try:
        # Making a compiler holds up the interpreter, so it is done while the model loads.
        vocabulary: Vocabulary | None = wire.receive(connection)
        compiler = vocabulary and GrammarCompiler(vocabulary)
        del vocabulary
        compiling = ThreadPoolExecutor(_COMPILING_THREADS)
        while True:
            commands.put(command := wire.receive(connection))
            if compiler and _has_grammar(command):
                if compiler.knows(command.requests[0].matcher):  # it must not queue behind slow ones
                    _compile(compiler, command.requests, commands)
                else:
                    compiling.submit(_compile, compiler, command.requests, commands)
    except (EOFError, OSError):
        # However the server ended, follow it at once, even from the middle of loading weights.
        os._exit(0)
    except BaseException:
        logger.exception("The engine cannot read the server's commands.")
        os._exit(1)


def _has_grammar(command: object) -> bool:
    return isinstance(command, wire.Add) and command.requests[0].matcher is not None


def _compile(compiler: GrammarCompiler, requests: list[EngineRequest], commands: Commands) -> None:
    """A request whose grammar is bad runs all the same, and fails at its first token."""
    for matcher in filter(None, (request.matcher for request in requests)):
        try:
            compiler.prepare(matcher)
        except BaseException as error:  # which is how a panic in the library arrives
            matcher.error = describe_failure(str(error))
    commands.put(_Compiled(requests))


def _run(engine: Engine, commands: Commands, connection: socket.socket) -> NoReturn:
    compiling: set[str] = set()
    while True:
        if not engine.has_work:
            _obey(engine, commands.get(), compiling)
        while not commands.empty():
            _obey(engine, commands.get(), compiling)
        outputs = engine.step() if engine.has_work else []
        connection.sendall(wire.pack(wire.Progress(outputs, engine.stats())))


def _obey(
    engine: Engine, command: wire.Add | wire.Abort | _Compiled | Exception, compiling: set[str]
) -> None:
    if isinstance(command, Exception):
        raise command
    if isinstance(command, wire.Abort):
        compiling.difference_update(command.request_ids)
        for request_id in command.request_ids:
            engine.abort(request_id)
    elif _has_grammar(command):
        compiling.update(request.request_id for request in command.requests)
    else:
        for request in command.requests:
            if request.matcher is None or request.request_id in compiling:
                compiling.discard(request.request_id)
                engine.add(request)  # the server has already made the checks that this makes


if __name__ == "__main__":
    sys.exit(main(socket.socket(fileno=int(sys.argv[1]))))
