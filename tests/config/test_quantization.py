"""Quantization configs, and the option that is checked against them."""

import json
import shutil

import pytest
from support.exporters import FORMATS, compressed_config, modelopt_config
from support.paths import shared

from snugllm._config.model.reader import read_spec
from snugllm._config.options import EngineOptions
from snugllm._errors import ConfigError

LLAMA = {
    "model_type": "llama",
    "vocab_size": 256,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
}
W4A16, GPTQ, AWQ = (FORMATS[name].config() for name in ("w4a16", "gptq", "awq"))


def read(folder, quantization, option=None):
    (folder / "config.json").write_text(json.dumps(LLAMA | {"quantization_config": quantization}))
    return read_spec(folder, None, EngineOptions("model", quantization=option).quantization).quantization


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"quant_method": "mxfp4"}, "method 'mxfp4'.*Use a W4A16"),
        ({}, "quant_method .* is missing"),
        (compressed_config("pack-quantized", {"num_bits": 3, "group_size": 32}), "3-bit 'int'"),
        (
            compressed_config("mxfp4-pack-quantized", {"num_bits": 4, "type": "float", "group_size": 32}),
            "mxfp4",
        ),
        (compressed_config("mxfp8-quantized", {"num_bits": 8, "type": "float", "group_size": 32}), "mxfp8"),
        (compressed_config("marlin-24", {"num_bits": 4}), "marlin-24"),
        (compressed_config("float-quantized", {"type": "float", "strategy": "block"}), "block_structure"),
        (W4A16 | {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse-24-bitmask"),
        (W4A16 | {"transform_config": {"config_groups": {"R1": {}}}}, "transforms"),
        (W4A16 | {"kv_cache_scheme": {"type": "int", "num_bits": 8}}, "kv_cache_scheme other than FP8"),
        (W4A16 | {"ignore": ["re:("]}, "ignore .* valid regular expressions"),
        (W4A16 | {"ignore": "lm_head"}, "ignore .* a list of strings"),
        (modelopt_config("NVFP4_AWQ"), "ModelOpt's 'NVFP4_AWQ'"),
        (AWQ | {"version": "gemv"}, "AWQ in the version 'gemv'"),
        (GPTQ | {"bits": 7}, "7-bit GPTQ"),
        (GPTQ | {"checkpoint_format": "marlin"}, "format 'marlin'"),
        (GPTQ | {"group_size": "128"}, "group_size .* whole number"),
    ],
)
def test_what_is_not_supported_is_named(tmp_path, config, message):
    with pytest.raises(ConfigError, match=message) as caught:
        read(tmp_path, config)
    assert "\n" not in str(caught.value)


@pytest.mark.parametrize(
    ("name", "option"),
    [
        ("w4a16", "compressed-tensors"),
        ("w4a16", "compressed_tensors"),
        ("w4a16", "None"),
        ("fp8-channel", "fp8"),
        ("modelopt-nvfp4", "modelopt_fp4"),
        ("awq", "AWQ"),
        ("gptq", "gptq_marlin"),
    ],
)
def test_an_option_that_agrees_changes_nothing(tmp_path, name, option):
    assert read(tmp_path, FORMATS[name].config(), option) == read(tmp_path, FORMATS[name].config())


@pytest.mark.parametrize(
    ("config", "option", "message"),
    [
        (W4A16, "awq", "'awq', but this checkpoint is in compressed-tensors"),
        (W4A16, "fp8", "'fp8', but this checkpoint is in compressed-tensors"),
        (None, "gptq", "not quantized"),
        (None, "exl2", "Unknown quantization 'exl2'. Use one of: fp8"),
        (None, ["fp8"], "Unknown quantization"),
    ],
)
def test_an_option_that_does_not_is_refused(tmp_path, config, option, message):
    with pytest.raises(ConfigError, match=message):
        read(tmp_path, config, option)


MIXED = {"model.layers.0.mlp": {"quant_algo": "NVFP4"}, "model.layers.1.mlp.up_proj": {"quant_algo": "FP8"}}


@pytest.mark.parametrize(
    ("config", "codes"),
    [
        (W4A16 | {"ignore": ["model.language_model.layers.1.mlp.up_proj"]}, ["uint4", None, "uint4"]),
        (GPTQ | {"lm_head": True, "dynamic": {r"+:.*\.1\.": {"bits": 8}}}, ["uint4", "uint8", "uint4"]),
        (GPTQ | {"dynamic": {r"-:.*\.0\.": {}}}, [None, "uint4", None]),
        (AWQ | {"modules_to_not_convert": ["layers.1"]}, ["uint4", None, None]),
        (modelopt_config("MIXED_PRECISION") | {"quantized_layers": MIXED}, ["e2m1", "e4m3", None]),
    ],
)
def test_the_config_says_which_modules_are_quantized(tmp_path, config, codes):
    quantization = read(tmp_path, config)
    modules = ["model.layers.0.mlp.up_proj", "model.layers.1.mlp.up_proj", "lm_head", "model.embed_tokens"]
    assert [scheme and scheme.code for scheme in map(quantization.scheme_for, modules)] == [*codes, None]


W8 = compressed_config("float-quantized", {"type": "float", "strategy": "channel"})


def with_inputs(config, **inputs):
    return config | {
        "config_groups": {"0": config["config_groups"]["group_0"] | {"input_activations": inputs}}
    }


@pytest.mark.parametrize(
    ("config", "declared"),
    [
        (W8, False),
        (with_inputs(W8, type="float", num_bits=8, dynamic=True), True),
        (with_inputs(W8, type="int", num_bits=8), False),
        (with_inputs(compressed_config("int-quantized", {"strategy": "channel"}), num_bits=8), True),
        (with_inputs(W4A16, num_bits=8), False),
        ({"quant_method": "fp8", "activation_scheme": "dynamic"}, True),
        (modelopt_config("FP8"), True),
        (modelopt_config("NVFP4"), False),
    ],
)
def test_inputs_take_eight_bits_only_where_the_checkpoint_says(tmp_path, config, declared):
    assert [scheme.eight_bit_inputs for scheme in read(tmp_path, config).schemes] == [declared]


def test_older_modelopt_exports_have_only_their_own_file(tmp_path):
    published = shared("gemma4/configs/nvidia-Gemma-4-26B-A4B-NVFP4")
    shutil.copy(published / "hf_quant_config.json", tmp_path)
    for quantization in read(tmp_path, None), read_spec(published).quantization:
        assert quantization.fp8_cache
        assert quantization.scheme_for("model.layers.3.experts.gate_up_proj").code == "e2m1"
        assert quantization.scheme_for("model.layers.3.mlp.up_proj") is None
