"""Adapters give PEFT's logits, on every kind of model and of weights."""

import itertools
from contextlib import closing
from dataclasses import replace

import pytest
import torch
from support.adapters import assert_a_mix_is_like_peft, read_adapter, save_adapter
from support.drafters import ALWAYS, save_random_drafter
from support.engines import assert_like_the_oracle, engine_options, generate, logprob_errors, open_engine
from support.exporters import FORMATS, export
from support.gguf_files import convert, write_gguf
from support.random_models import random_tokens, save_random_model

from snugllm._config.offload import Offload
from snugllm._engine.engine import Engine, start_runner
from snugllm._ops.reference import ReferenceOps
from snugllm._runner import torch_runner

LORA = {"enable_lora": True, "max_loras": 2}
PROJECTIONS = [f"{name}_proj" for name in ("q", "k", "v", "o", "gate", "up", "down")]
on_each_device = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])


@pytest.mark.parametrize(
    ("shape", "device"),
    [
        *((shape, "cpu") for shape in ("gemma4-e2b", "gemma4-26b", "gemma4-31b", "gemma3n", "qwen2", "phi3")),
        *(pytest.param(shape, "cuda", marks=pytest.mark.gpu) for shape in ("gemma4-e2b", "gemma4-26b")),
    ],
)
def test_all_linear(tmp_path, shape, device):
    # In 16 bits a near tie may send a token to another expert, so there every token takes both of two.
    experts = {"num_experts": 2} if (shape, device) == ("gemma4-26b", "cuda") else {}
    base = save_random_model(tmp_path, shape, **experts)
    settings = {"exclude_modules": r".*\.altup\..*"} if shape == "gemma3n" else {}
    with open_engine(tmp_path, device, **LORA) as engine:
        assert_a_mix_is_like_peft(engine, base, tmp_path, device, **settings)


def test_factors_joined_to_the_weights_as_on_a_gpu(tmp_path, monkeypatch):
    monkeypatch.setattr(torch_runner, "fastest_ops", lambda _: ReferenceOps())
    base = save_random_model(tmp_path, "gemma4-e2b")
    with open_engine(tmp_path, "cpu", **LORA) as engine:
        assert engine.runner.model.layers[0].attention.qkv.joined is not None
        assert_a_mix_is_like_peft(engine, base, tmp_path)


@pytest.mark.parametrize("name", ["w4a16-g128-actorder", "nvfp4"])
def test_over_quantized_weights(tmp_path, name):
    save_random_model(tmp_path, "llama", intermediate_size=256)
    base = export(tmp_path, tmp_path / "out", FORMATS[name])
    with open_engine(tmp_path / "out", "cpu", **LORA) as engine:
        assert_a_mix_is_like_peft(engine, base, tmp_path / "out")


def test_split_among_ranks(tmp_path):
    base = save_random_model(tmp_path, "gemma4-26b")
    with open_engine(tmp_path, "cpu", tensor_parallel_size=2, **LORA) as engine:
        assert_a_mix_is_like_peft(engine, base, tmp_path)


@on_each_device
def test_over_offloaded_weights(tmp_path, device):
    base = save_random_model(tmp_path, "gemma4-e2b")

    def offloading(setup):
        return start_runner(replace(setup, offload=Offload(tables=True, dense_layers=4)))

    with closing(Engine(engine_options(tmp_path, device, **LORA), offloading)) as engine:
        assert engine.runner.model.layers[0].attention.qkv.in_host
        assert_a_mix_is_like_peft(engine, base, tmp_path, device)


def test_more_adapters_than_places_with_a_drafter(tmp_path):
    base = save_random_model(tmp_path, "gemma4-e4b")
    save_random_drafter(tmp_path / "drafter", base.config)
    drafting = {"model": str(tmp_path / "drafter"), **ALWAYS}
    with open_engine(tmp_path, "cpu", overlap=True, enable_lora=True, speculative_config=drafting) as engine:
        assert_a_mix_is_like_peft(engine, base, tmp_path)
        assert engine.stats().speculation.draft_tokens


@pytest.mark.parametrize("shape", ["llama", "gemma4-e2b"])  # GGUF has a Llama's heads in another order
def test_over_gguf(tmp_path, shape):
    base = save_random_model(tmp_path, shape)
    kinds = itertools.cycle(["Q4_0", "Q8_0"])
    file = write_gguf(
        tmp_path / "model.gguf", *convert(base, lambda _, size: None if size[-1] % 32 else next(kinds))
    )
    with open_engine(file, "cpu", **LORA) as engine:
        assert_a_mix_is_like_peft(engine, base, file)


@pytest.mark.parametrize(
    "settings",
    [
        {"use_rslora": True, "r": 9},
        {
            "rank_pattern": {"q_proj": 2, r"layers\.1\.mlp\..*": 7},
            "alpha_pattern": {"^model.layers.0.mlp.up_proj": 1},
        },
        {"target_modules": ["k_proj"]},  # which is also V, in the layers whose cache holds only one of them
        {"target_modules": PROJECTIONS, "layers_to_transform": [1], "dtype": torch.float16},
    ],
    ids=["rslora", "patterns", "keys as values", "one layer"],
)
def test_settings(tmp_path, settings):
    base = save_random_model(tmp_path, "gemma4-12b")
    oracle = save_adapter(tmp_path / "adapter", base, **settings)
    with open_engine(tmp_path, "cpu", enable_lora=True) as engine:
        adapter = read_adapter(tmp_path / "adapter", tmp_path)
        answers = generate(engine, [random_tokens(40)], 4, [adapter])
    assert_like_the_oracle(answers, oracle, "cpu")
    assert logprob_errors(answers[0], base).max() > 0.05


def test_in_float16_with_norms_that_need_headroom(tmp_path):
    base = save_random_model(tmp_path, "gemma4-31b")
    for layer in base.model.layers:
        layer.pre_feedforward_layernorm.weight.data *= 16
        layer.input_layernorm.weight.data *= 16
        layer.mlp.gate_proj.weight.data /= 16
    base.save_pretrained(tmp_path)
    oracle = save_adapter(tmp_path / "adapter", base, strength=0.1)
    save_adapter(tmp_path / "huge", base, strength=1e7)
    with open_engine(tmp_path, "cpu", dtype="float16", **LORA) as engine:
        adapters = [read_adapter(tmp_path / name, tmp_path) for name in ("adapter", "huge")]
        answers = generate(engine, [random_tokens(20)] * 2, 3, adapters)
    assert logprob_errors(answers[0], oracle).max() < 0.06
