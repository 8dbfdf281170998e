"""Checkpoints that were calibrated for an FP8 cache."""

import json

import pytest
import torch
from safetensors.torch import load_file
from support.engines import generate, logprob_errors, open_engine
from support.exporters import FORMATS, export, save
from support.random_models import random_tokens, save_random_model
from support.tiny import DEVICES

from snugllm._errors import ConfigError

FP8_CACHE = {"kv_cache_scheme": {"dynamic": False, "num_bits": 8, "type": "float"}}


@pytest.mark.parametrize(
    ("declared", "option", "chosen"),
    [(FP8_CACHE, "auto", "fp8_e4m3"), (FP8_CACHE, "bfloat16", "bfloat16"), ({}, "auto", "float32")],
)
def test_auto_follows_the_checkpoint(tmp_path, moe, declared, option, chosen):
    form = FORMATS["modelopt-fp8"]
    export(moe, tmp_path, form, config=form.config() | declared)
    with open_engine(tmp_path, "cpu", kv_cache_dtype=option) as engine:
        assert engine.layout.groups[0].format.name == chosen


def answers(folder, device, **options):
    dtype = "float32" if device == "cpu" else "bfloat16"
    with open_engine(
        folder, device, dtype=dtype, max_num_seqs=2, max_num_batched_tokens=32, **options
    ) as engine:
        return torch.tensor(generate(engine, [random_tokens(50)], 4)[0].top_logprobs)


def with_scales(folder, tensors, scales, config):
    config = json.loads(config.read_text())
    save(folder, tensors | scales, config, {"quant_method": "compressed-tensors"} | FP8_CACHE)
    return folder


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("spelling", "factors"),
    [("{0}_proj.{0}_scale", [1024.0]), ("{0}_scale", [[[1024.0]], [[2048.0]]])],
    ids=["modelopt", "by-head"],
)
def test_scales_keep_large_rows_from_saturating(tmp_path, device, spelling, factors):
    """Keys and values grow by a power of two, and the queries and the output's weights shrink by it."""
    save_random_model(tmp_path, "llama", head_dim=64)
    tensors, scales = load_file(tmp_path / "model.safetensors"), {}
    by_head = torch.tensor(factors).view(-1, 1).expand(2, 1)
    for layer in range(2):
        name = f"model.layers.{layer}.self_attn."
        for side in "kv":
            tensors[f"{name}{side}_proj.weight"].view(2, -1).mul_(by_head)
            scales[name + spelling.format(side)] = torch.tensor(factors)
        tensors[f"{name}q_proj.weight"].view(2, -1).div_(by_head)
        tensors[f"{name}o_proj.weight"].view(64, 2, -1).div_(by_head)
    scaled = with_scales(tmp_path / "scaled", tensors, scales, tmp_path / "config.json")
    unscaled = with_scales(tmp_path / "unscaled", tensors, {}, tmp_path / "config.json")

    expected = answers(tmp_path, device, kv_cache_dtype="fp8")
    assert (answers(scaled, device) - expected).abs().max() < (1e-5 if device == "cpu" else 0.05)
    assert (answers(unscaled, device) - expected).abs().max() > 0.2


def test_compact_rows_and_shared_layers_take_scales_too(tmp_path):
    oracle = save_random_model(tmp_path, "gemma4-e2b", attention_k_eq_v=True)
    tensors = load_file(tmp_path / "model.safetensors")
    errors = []
    for scale in 0.02, 2e-4:  # the first covers the rows' range, and the second clips them
        scales = {
            f"model.layers.{n}.self_attn.{side}_scale": torch.tensor(scale) for n in range(6) for side in "kv"
        }
        with open_engine(
            with_scales(tmp_path / "out", tensors, scales, tmp_path / "config.json"), "cpu"
        ) as engine:
            assert any(group.compact for group in engine.layout.groups)
            errors.append(logprob_errors(generate(engine, [random_tokens(50)], 8)[0], oracle).mean())
    assert errors[0] < 0.15 < errors[1]


def test_a_scale_of_zero_is_refused_only_where_it_would_be_used(tmp_path):
    save_random_model(tmp_path, "llama")
    tensors, scales = (
        load_file(tmp_path / "model.safetensors"),
        {"model.layers.1.self_attn.v_scale": torch.zeros(1)},
    )
    folder = with_scales(tmp_path / "out", tensors, scales, tmp_path / "config.json")
    with pytest.raises(ConfigError, match=r"layers\.1\.self_attn\.v_scale is not a positive number"):
        open_engine(folder, "cpu")
    assert answers(folder, "cpu", kv_cache_dtype="float16").isfinite().all()
