"""The child process: runs the engine for as long as the server's end of the socket is open."""

import gc
import logging
import os
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from queue import SimpleQueue
from typing import NoReturn

from snugllm._config.options import EngineOptions
from snugllm._distributed.group import RankError
from snugllm._engine.engine import Engine, start_runner
from snugllm._engine.grammar.compiler import GrammarCompiler
from snugllm._engine.grammar.matcher import CompiledGrammar, GrammarMatcher
from snugllm._engine.messages import EngineOutput, EngineRequest, Failure
from snugllm._errors import ConfigError
from snugllm._logging import set_up_logging
from snugllm._process import parent_channel
from snugllm._server.engine_messages import WIRE, Abort, Add, NewAdapter, Progress, Ready, Start
from snugllm._step import Adapter
from snugllm._wire import Channel, Failed

logger = logging.getLogger("snugllm._server.engine_main")  # __name__ is "__main__" here

_COMPILING_THREADS = 4


@dataclass(frozen=True)
class _Compiled:
    """Requests that came earlier, and the grammar that they share, or why it cannot be compiled."""

    requests: list[EngineRequest]
    grammar: CompiledGrammar | str


Command = list[EngineRequest] | _Compiled | Abort | Exception


def main(server: Channel) -> int:
    start: Start = server.receive()
    options = start.options
    set_up_logging(start.log_prefix)
    commands: SimpleQueue[Command] = SimpleQueue()
    threading.Thread(target=_listen, args=(server, commands), daemon=True).start()
    try:
        engine = Engine(options, partial(start_runner, on_failure=commands.put, keys=start.api_keys))
        config = _cache_config(engine, options)
        server.send(Ready(engine.spec, engine.max_model_len, config, engine.stats(), engine.limits.media))
        gc.freeze()  # or each full collection would walk torch's modules, and hold up every stream
        _run(engine, commands, server)
    except (ConfigError, RankError) as error:
        cause = str(error)
    except Exception as error:
        logger.exception("The engine failed.")
        cause = f"{type(error).__name__}: {error}"
    gc.unfreeze()  # at exit, Triton would list what is frozen as leaks
    server.send(Failed(" ".join(cause.split())))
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


def _listen(server: Channel, commands: SimpleQueue[Command]) -> None:
    def compile_for(requests: list[EngineRequest], source: str) -> None:
        commands.put(_Compiled(requests, compiler.compile(source)))

    try:
        # Making a compiler holds up the interpreter, so it is done while the model loads.
        if vocabulary := server.receive().vocabulary:
            compiler = GrammarCompiler(vocabulary)
        del vocabulary
        compiling = ThreadPoolExecutor(_COMPILING_THREADS)
        adapters: dict[bytes, Adapter] = {}
        while True:
            if isinstance(message := server.receive(), NewAdapter):
                adapters = {digest: adapters[digest] for digest in message.kept}
                adapters[message.adapter.digest] = message.adapter
                continue
            if not isinstance(message, Add):
                commands.put(message)
                continue
            commands.put(requests := message.requests(adapters))
            if grammar := message.first.grammar:
                if compiler.knows(grammar.source):  # it must not queue behind slow ones
                    compile_for(requests, grammar.source)
                else:
                    compiling.submit(compile_for, requests, grammar.source)
    except (EOFError, OSError):
        # However the server ended, follow it at once, even from the middle of loading weights.
        os._exit(0)
    except BaseException:
        logger.exception("The engine cannot read the server's commands.")
        os._exit(1)


def _run(engine: Engine, commands: SimpleQueue[Command], server: Channel) -> NoReturn:
    compiling: set[str] = set()
    while True:
        outputs = [] if engine.has_work else _obey(engine, commands.get(), compiling)
        while not commands.empty():
            outputs += _obey(engine, commands.get(), compiling)
        if engine.has_work:
            outputs += engine.step()
        server.send(Progress(outputs, engine.stats()))


def _obey(engine: Engine, command: Command, compiling: set[str]) -> list[EngineOutput]:
    """Returns the outputs of requests that fail before they run. The server has made `add`'s checks."""
    match command:
        case Exception():
            raise command
        case Abort(request_ids):
            compiling.difference_update(request_ids)
            for request_id in request_ids:
                engine.abort(request_id)
        case list(requests) if requests[0].grammar:
            compiling.update(request.request_id for request in requests)
        case list(requests):
            for request in requests:
                engine.add(request)
        case _Compiled(requests, grammar):
            wanted = [request for request in requests if request.request_id in compiling]
            compiling.difference_update(request.request_id for request in wanted)
            if isinstance(grammar, str):
                failure = Failure("grammar", grammar)
                return [EngineOutput(r.request_id, [], finish_reason="error", error=failure) for r in wanted]
            for request in wanted:
                assert request.grammar is not None
                engine.add(request, GrammarMatcher(request.grammar, grammar, request.thought))
    return []


if __name__ == "__main__":
    sys.exit(main(parent_channel(WIRE)))
