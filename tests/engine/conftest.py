"""Two random Gemma 4 models serve most engine tests, since on a GPU each shape compiles its own kernels."""

import os
from pathlib import Path
from typing import NamedTuple

import pytest
from support.random_models import save_random_model

REAL_HEADS = {
    "head_dim": 256,
    "global_head_dim": 512,
    "num_attention_heads": 2,
    "max_position_embeddings": 2048,
}


class Saved(NamedTuple):
    folder: Path
    oracle: object


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture(scope="session")
def dense(tmp_path_factory):
    """Has compact rows."""
    folder = tmp_path_factory.mktemp("dense")
    fields = REAL_HEADS | {"num_key_value_heads": 1, "tie_word_embeddings": False}
    return Saved(folder, save_random_model(folder, "gemma4-12b", **fields))


@pytest.fixture(scope="session")
def kv_shared(tmp_path_factory):
    folder = tmp_path_factory.mktemp("kv_shared")
    return Saved(folder, save_random_model(folder, "gemma4-e2b", **REAL_HEADS))


@pytest.fixture(params=["dense", "kv_shared"])
def model(request):
    device = request.node.callspec.params.get("device")
    if (device, request.param) == ("jax", "kv_shared") and not os.environ.get("SNUGLLM_ALL_CASES"):
        pytest.skip("compiles for too long without SNUGLLM_ALL_CASES=1")
    return request.getfixturevalue(request.param)
