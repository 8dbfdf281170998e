"""Messages survive the trip between processes, and nothing else gets through."""

import json
import pickle
import struct

import numpy as np
import pytest
from support.engines import engine_options
from support.exporters import FORMATS
from support.random_models import random_config

from snugllm._distributed.wire import CODEC, Load, Submit
from snugllm._engine.startup import plan_setup
from snugllm._runner.memory import heaviest_steps
from snugllm._step import Sampling


@pytest.fixture
def setup(tmp_path):
    config = random_config("gemma4-26b", moe_intermediate_size=64)
    config.quantization_config = FORMATS["w4a16"].config()
    config.save_pretrained(tmp_path)
    return plan_setup(engine_options(tmp_path, "cpu", tensor_parallel_size=2))


def received(message):
    return CODEC.decode(bytearray(CODEC.encode(message)))


def test_setup_and_sampling_arrive_equal(setup):
    sampling = Sampling(0.1, seed=2**64 - 1, logit_bias={7: -float("inf")}, stop_token_ids=frozenset({1, 9}))

    assert received(Load(3, setup)) == Load(3, setup)
    assert received(sampling) == sampling


def test_arrays_arrive_equal_and_writable(setup):
    step = heaviest_steps(setup)[1]

    copy = received(Submit(0, step)).step

    for name in ("slots", "samples", "token_ids", "table_updates"):
        np.testing.assert_array_equal(getattr(copy, name), getattr(step, name), strict=True)
        assert getattr(copy, name).flags.writeable and getattr(copy, name).flags.aligned
    np.testing.assert_array_equal(copy.scorings[0].targets, step.scorings[0].targets)


@pytest.mark.parametrize(
    "flat", [["Popen", "true"], ["Load"], ["array", "|O", [1], 0, 8], ["array", "<i4", [9], 0, 8], []]
)
def test_other_classes_and_malformed_messages_are_refused(flat):
    text = json.dumps(flat).encode()

    with pytest.raises(ValueError):
        CODEC.decode(bytearray(struct.pack("!Q", len(text)) + text + bytes(8)))


def test_a_pickle_is_no_message():
    with pytest.raises(ValueError):
        CODEC.decode(bytearray(pickle.dumps(Sampling())))
