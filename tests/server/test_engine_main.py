"""The engine's process compiles grammars beside its loop."""

import socket
import threading
from contextlib import suppress
from queue import SimpleQueue

from support.fake_runner import FakeRunner

from snugllm._config.options import EngineOptions
from snugllm._engine.engine import Engine
from snugllm._engine.grammar.matcher import Grammar
from snugllm._engine.messages import EngineRequest
from snugllm._server import engine_main
from snugllm._server.engine_messages import WIRE, Abort
from snugllm._step import Sampling
from snugllm._wire import Channel


def test_others_run_while_a_grammar_compiles_and_an_abort_can_overtake_it(toy_model):
    engine = Engine(
        EngineOptions(toy_model, device="cpu", kv_cache_memory_bytes=2**22), FakeRunner.from_setup
    )
    guided = [EngineRequest("guided", [5], 9, Sampling(), grammar=Grammar(""))]
    commands, (ours, theirs) = SimpleQueue(), socket.socketpair()
    ours.settimeout(30)

    def run():
        with theirs, suppress(EOFError):
            engine_main._run(engine, commands, Channel(theirs, WIRE))

    def served_beside(name):
        commands.put([EngineRequest(name, [5], 3, Sampling())])
        outputs = []
        while not (outputs and outputs[-1].finish_reason):
            outputs += Channel(ours, WIRE).receive().outputs
        return {output.request_id for output in outputs}

    loop = threading.Thread(target=run, daemon=True)
    loop.start()
    with ours:
        commands.put(guided)
        assert served_beside("first") == {"first"}

        commands.put(Abort(["guided"]))
        commands.put(engine_main._Compiled(guided, "It would fail."))
        assert served_beside("second") == {"second"}
        assert not engine.has_work
    commands.put(EOFError())
    loop.join()
