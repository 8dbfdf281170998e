"""Messages survive the trip between processes, and nothing else gets through."""

import pickle
import socket
from dataclasses import replace

import msgspec
import numpy as np
import pytest
from support.engines import engine_options
from support.exporters import FORMATS
from support.random_models import random_config

from snugllm._distributed.rank_messages import WIRE, Load, Submit
from snugllm._engine.grammar.matcher import Grammar
from snugllm._engine.messages import EngineRequest
from snugllm._engine.startup import plan_setup
from snugllm._runner.memory import heaviest_steps
from snugllm._server import engine_messages
from snugllm._step import Logprobs, Media, Sampling
from snugllm._wire import Channel, Wire


@pytest.fixture
def setup(tmp_path):
    config = random_config("gemma4-26b", moe_intermediate_size=64)
    config.quantization_config = FORMATS["w4a16"].config()
    config.save_pretrained(tmp_path)
    return plan_setup(engine_options(tmp_path, "cpu", tensor_parallel_size=2))


def received(message, wire=WIRE):
    ours, theirs = socket.socketpair()
    with ours, theirs:
        Channel(ours, wire).send(message)
        return Channel(theirs, wire).receive()


def test_setup_and_sampling_arrive_equal(setup):
    sampling = Sampling(0.1, seed=2**64 - 1, logit_bias={7: -float("inf")}, stop_token_ids=frozenset({1, 9}))

    assert received(Load(3, setup)) == Load(3, setup)
    assert received(sampling, Wire(Sampling | Load)) == sampling


def test_arrays_arrive_equal_and_writable(setup):
    step = heaviest_steps(setup)[1]

    copy = received(Submit(0, step)).step

    for name in ("slots", "samples", "token_ids", "table_updates"):
        np.testing.assert_array_equal(getattr(copy, name), getattr(step, name), strict=True)
        assert getattr(copy, name).flags.writeable and getattr(copy, name).flags.aligned
    np.testing.assert_array_equal(copy.scorings[0].targets, step.scorings[0].targets)


def test_what_the_sequences_of_a_request_share_crosses_once():
    pixels = np.arange(20_000, dtype=np.uint8).reshape(2, -1)
    image = Media("image", 0, 1, b"digest", (pixels, pixels[:, :3]))
    shared = Sampling(logit_bias={7: 1.5}, stop_token_ids=frozenset({3}))
    first = EngineRequest("0", [5] * 999, 9, shared, "salt", Grammar("g" * 20_000))
    second = replace(first, prompt_token_ids=[6, 7], media=(image,), sampling=Sampling(logit_bias={8: 2.0}))
    samples = (
        replace(second, request_id=str(n), sampling=replace(second.sampling, seed=n)) for n in range(50)
    )
    requests = [first, *samples]

    copies = received(engine_messages.Add.of(requests), engine_messages.WIRE).requests()

    assert len(engine_messages.WIRE.pack(engine_messages.Add.of(requests))) < 45_000
    assert [replace(r, media=()) for r in copies] == [replace(r, media=()) for r in requests]
    assert copies[1].media is copies[-1].media
    np.testing.assert_array_equal(copies[-1].media[0].inputs[1], pixels[:, :3], strict=True)


@pytest.mark.parametrize("array", ["Popen", ["|O", [1], bytes(8)], ["<i4", [9], bytes(8)], [], None])
def test_malformed_messages_are_refused(array):
    good = ["<i4", [2], bytes(8)]
    wire, fields = Wire(Logprobs | Load), {"token_ids": good, "values": good}
    assert wire.unpack(0, msgspec.msgpack.encode(fields | {"ranks": good})).ranks.tolist() == [0, 0]

    with pytest.raises(ValueError):
        wire.unpack(0, msgspec.msgpack.encode(fields | {"ranks": array}))


@pytest.mark.parametrize("kind", [0, 200])
def test_a_pickle_is_no_message(kind):
    with pytest.raises(ValueError):
        WIRE.unpack(kind, pickle.dumps(Sampling()))
