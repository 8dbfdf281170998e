"""Gemma 3n in a whole engine. On a GPU, its plain torch operations run inside CUDA graphs."""

import pytest
from support.engines import assert_like_the_oracle, generate, open_engine
from support.exporters import FORMATS, export
from support.random_models import random_tokens, save_random_model
from support.tiny import DEVICES


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("quantized", [False, True], ids=["plain", "w4a16"])
def test_answers_like_transformers(tmp_path, device, quantized):
    oracle = save_random_model(
        tmp_path, "gemma3n", head_dim=256, num_attention_heads=2, num_key_value_heads=1
    )
    folder, form = tmp_path / "w4a16" if quantized else tmp_path, FORMATS["w4a16"]
    if quantized:
        oracle = export(tmp_path, folder, form, choose=lambda module: form if "_proj" in module else None)
    with open_engine(folder, device, max_num_seqs=2, max_num_batched_tokens=64) as engine:
        answers = generate(engine, [random_tokens(150), random_tokens(9, seed=1)], 6)
    assert_like_the_oracle(answers, oracle, device)
