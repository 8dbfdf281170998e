"""Two random Gemma 4 models serve most engine tests, since on a GPU each shape compiles its own kernels."""

from pathlib import Path
from typing import NamedTuple

import pytest
from support.engines import spare_jax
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


@pytest.fixture(autouse=True)
def spare_jax_a_second_model(request):
    params = request.node.callspec.params if hasattr(request.node, "callspec") else {}
    if "kv_shared" in (params.get("model"), *request.fixturenames):
        spare_jax(params.get("device"))


@pytest.fixture(params=["dense", "kv_shared"])
def model(request):
    return request.getfixturevalue(request.param)
