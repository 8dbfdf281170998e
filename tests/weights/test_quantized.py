"""Quantized checkpoints give the logits that transformers gets from their dequantized weights."""

import logging
import re
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file, save_file
from support.engines import TOLERANCES, assert_like_the_oracle, generate, logprob_errors, open_engine
from support.exporters import CT, FORMATS, Integers, dotted, export, load_oracle, suffixed, underscored
from support.logits import worst_error
from support.model_driver import ModelDriver
from support.random_models import random_tokens, save_random_model
from support.tiny import tiny_model

from snugllm._ops.packed import PackedMatrix

TOLERANCE = 1e-4
TRAINED_TOLERANCE = 1e-3  # their logits are ten times as large
W4A16 = FORMATS["w4a16"]


@pytest.mark.parametrize("name", FORMATS)
def test_a_trained_model(tmp_path, name):
    oracle = export(tiny_model("gemma4-shared"), tmp_path, FORMATS[name])
    driver = ModelDriver(tmp_path)
    assert isinstance(driver.model.per_layer.projection.weight, PackedMatrix)
    assert worst_error(driver, oracle) < TRAINED_TOLERANCE


@pytest.mark.parametrize("name", FORMATS)
def test_experts_one_by_one(tmp_path, moe, name):
    oracle = export(moe, tmp_path, FORMATS[name], seed=lambda module: int(".experts.1." in module))
    driver = ModelDriver(tmp_path)
    experts = driver.model.layers[0].feed_forward.experts.weights
    assert isinstance(experts.gate_up, PackedMatrix)
    assert (experts.down.shape, experts.down.column_order) == ((4, 128, 704), None)
    assert worst_error(driver, oracle) < TOLERANCE


@pytest.mark.parametrize(
    ("name", "fused"),
    [
        ("w4a16", underscored),
        ("w4a16-g128-asymmetric", dotted),
        ("w4a16-g128-actorder", underscored),
        ("fp8-tensor", underscored),
        ("fp8-channel", suffixed),
        ("transformers-fp8-block", underscored),
        ("nvfp4", underscored),
        ("modelopt-nvfp4", suffixed),
        ("awq", dotted),
        ("gptq-actorder-asymmetric", dotted),
    ],
)
def test_fused_experts(tmp_path, moe, name, fused):
    oracle = export(moe, tmp_path, FORMATS[name], fused=fused)
    assert worst_error(ModelDriver(tmp_path), oracle) < TOLERANCE


def test_experts_under_moe_with_smaller_groups_than_the_config_says(tmp_path, moe):
    wide = Integers(CT, group=128)
    oracle = export(
        moe, tmp_path, wide, choose=lambda m: replace(wide, group=64) if re.search(r"\d\.down", m) else None
    )
    tensors = load_file(tmp_path / "model.safetensors")
    renamed = {name.replace(".experts.", ".moe.experts."): tensor.clone() for name, tensor in tensors.items()}
    save_file(renamed, tmp_path / "model.safetensors")
    assert worst_error(ModelDriver(tmp_path), oracle) < TOLERANCE


# Each layout that the kernels are handed, and each library.
ON_A_GPU = ["w4a16", "awq", "w8a16-channel", "fp8-channel", "fp8-block", "modelopt-nvfp4"]
ON_A_GPU += ["gptq-actorder-asymmetric", "nvfp4", "modelopt-fp8"]
ENGINES = [("cpu", "w4a16"), ("cpu", "modelopt-fp8")]
ENGINES += [pytest.param("cuda", name, marks=pytest.mark.gpu) for name in ON_A_GPU]


@pytest.mark.parametrize(("device", "name"), ENGINES)
@pytest.mark.parametrize("model", ["trained", "experts"])
def test_a_whole_engine(tmp_path, moe, model, device, name):
    oracle = export(moe if model == "experts" else tiny_model("gemma4-shared"), tmp_path, FORMATS[name])
    with open_engine(tmp_path, device, max_num_seqs=2, max_num_batched_tokens=128) as engine:
        answers = generate(engine, [random_tokens(150), random_tokens(9, seed=1)], 6)
        answers += generate(engine, [random_tokens(20, seed=2)], 6)
    if (model, name) != ("experts", "modelopt-fp8"):
        return assert_like_the_oracle(answers, oracle, device)
    # Its activations are rounded to 8 bits, and the oracle's are not. That tips a router's near ties.
    for answer in answers:
        scores = []
        hooks = [
            layer.router.proj.register_forward_hook(lambda *call, to=scores: to.append(call[2]))
            for layer in oracle.model.layers
        ]
        errors = logprob_errors(answer, oracle)
        for hook in hooks:
            hook.remove()
        _, second, third = torch.stack(scores)[:, -len(errors) :].topk(3).values.unbind(-1)
        is_clear = (second - third).amin(0) > 0.005
        assert is_clear.sum() >= 5 and errors[is_clear].max() < 2 * TOLERANCES[device]


@pytest.mark.parametrize("shape", ["qwen2", "phi3", "gemma4-e2b"])
@pytest.mark.parametrize("name", ["w4a16", "fp8-tensor", "modelopt-nvfp4", "gptq-actorder-asymmetric"])
def test_every_matrix_may_be_quantized(tmp_path, shape, name):
    """Embeddings and heads included, with biases and with projections that come fused."""
    save_random_model(tmp_path, shape)
    oracle = export(tmp_path, tmp_path / "out", FORMATS[name], choose=lambda module: FORMATS[name])
    driver = ModelDriver(tmp_path / "out")
    assert isinstance(driver.model.head.linear.weight, PackedMatrix)
    assert worst_error(driver, oracle) < TOLERANCE


def mixed_config(forms):
    groups = {
        name: form.config()["config_groups"]["group_0"] | {"targets": [f"re:.*{name}$"]}
        for name, form in forms.items()
    }
    return W4A16.config() | {"format": "mixed-precision", "config_groups": groups}


def test_unlike_parts_of_a_fused_matrix_take_separate_products(tmp_path):
    forms = {
        "q_proj": W4A16,
        "k_proj": W4A16,
        "gate_proj": FORMATS["fp8-channel"],
        "up_proj": FORMATS["nvfp4"],
        "down_proj": replace(W4A16, reordered=True),
    }
    save_random_model(tmp_path, "llama", attention_bias=True, mlp_bias=True)
    oracle = export(
        tmp_path,
        tmp_path / "out",
        None,
        choose=lambda m: forms.get(m.split(".")[-1]),
        config=mixed_config(forms),
    )
    driver = ModelDriver(tmp_path / "out")
    layer = driver.model.layers[0]
    assert [part.weight.shape for part in layer.attention.qkv.parts] == [(96, 64), (32, 64)]
    assert [part.weight.code for part in layer.mlp.gate_up.parts] == ["e4m3", "e2m1"]
    assert worst_error(driver, oracle) < TOLERANCE


def test_column_orders_remain_only_where_they_must(tmp_path, moe):
    oracle = export(
        moe, tmp_path, replace(W4A16, reordered=True), seed=lambda module: int("v_proj" in module)
    )
    driver = ModelDriver(tmp_path)
    layer = driver.model.layers[0]
    assert [len(part.weight.column_order) for part in layer.attention.qkv.parts] == [128, 128]
    assert layer.feed_forward.mlp.down.weight.column_order is None
    assert worst_error(driver, oracle) < TOLERANCE

    export(moe, tmp_path, FORMATS["gptq"])  # which has a g_idx and zeros, both of no effect
    [(_, qkv, _)] = ModelDriver(tmp_path).model.layers[0].attention.qkv.parts
    assert (qkv.column_order, qkv.zeros) == (None, None)


def test_experts_that_differ_are_unpacked_with_a_warning(tmp_path, moe, caplog):
    oracle = export(
        moe, tmp_path, W4A16, choose=lambda m: W4A16 if "experts" in m and "2.up" not in m else None
    )
    with caplog.at_level(logging.WARNING):
        driver = ModelDriver(tmp_path)
    assert "layers.0.experts.gate_up_proj are not quantized alike" in caplog.text
    assert isinstance(driver.model.layers[0].feed_forward.experts.weights.down, PackedMatrix)
    assert worst_error(driver, oracle) < TOLERANCE


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_fp8_at_load(tmp_path, moe, device):
    oracle = load_oracle(moe)
    for weight in oracle.state_dict().values():
        weight.copy_(weight.half())  # so that the engine's dtype rounds nothing first
    oracle.save_pretrained(tmp_path)
    for name, weight in oracle.state_dict().items():
        if weight.ndim > 1 and "proj" in name and "router" not in name:
            scales = weight.abs().amax(-1, keepdim=True) / 448
            weight.copy_((weight / scales).to(torch.float8_e4m3fn).float() * scales)
    with open_engine(
        tmp_path, device, quantization="fp8", max_num_seqs=2, max_num_batched_tokens=128
    ) as engine:
        assert engine.runner.model.layers[0].feed_forward.experts.weights.down.code == "e4m3"
        assert_like_the_oracle(generate(engine, [random_tokens(40)], 6), oracle, device)
