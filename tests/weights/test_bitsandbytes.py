"""bitsandbytes' checkpoints, and quantizing at load. The library's own dequantization is the oracle."""

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from support.engines import assert_like_the_oracle, generate, open_engine
from support.exporters import load_oracle
from support.libraries import import_offline
from support.logits import worst_error
from support.model_driver import ModelDriver
from support.random_models import random_tokens, save_random_model

from snugllm._config.model.reader import read_spec
from snugllm._config.model.size import weight_bytes
from snugllm._config.model.split import Share
from snugllm._errors import ConfigError
from snugllm._ops.reference.packed import dequantize
from snugllm._weights.checkpoint import Checkpoint
from snugllm._weights.cutting import cut_plain

bnb = import_offline("bitsandbytes")

TOLERANCE = 1e-4
CPU = torch.device("cpu")
NF4 = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}
KINDS = {
    "nf4": NF4,
    "fp4": {"load_in_4bit": True},
    "double": NF4 | {"bnb_4bit_use_double_quant": True, "llm_int8_skip_modules": ["lm_head", "k_proj"]},
    "stored as floats": NF4 | {"bnb_4bit_quant_storage": "bfloat16"},
    "8 bits": {"load_in_8bit": True},
}
UP = "model.layers.1.mlp.up_proj"


def export(source, target, settings):
    """Saves through transformers, and returns the model with the dequantized weights."""
    config, oracle = transformers.BitsAndBytesConfig(**settings), load_oracle(source)
    model = transformers.AutoModelForCausalLM.from_pretrained(
        source, quantization_config=config, dtype=torch.float32, device_map="cpu"
    )
    model.save_pretrained(target)
    for name, module in model.named_modules():
        weight = getattr(module, "weight", None)
        if isinstance(module, bnb.nn.Linear4bit):
            values = bnb.functional.dequantize_4bit(weight.data, weight.quant_state)
        elif isinstance(module, bnb.nn.Linear8bitLt):
            values = bnb.functional.int8_vectorwise_dequant(weight.data, weight.SCB)
        else:
            continue
        oracle.get_submodule(name).weight.data.copy_(values)
    return oracle


@pytest.mark.parametrize(
    ("kind", "shape"), [*((kind, "gemma4-e2b") for kind in KINDS), ("double", "gemma4-26b"), ("nf4", "qwen2")]
)
def test_a_checkpoint(tmp_path, kind, shape):
    save_random_model(tmp_path, shape)  # whose rows of 96 and of 16 share their blocks
    oracle = export(tmp_path, tmp_path / "out", KINDS[kind])
    assert worst_error(ModelDriver(tmp_path / "out", quantization="bitsandbytes"), oracle) < TOLERANCE


@pytest.mark.parametrize("kind", ["double", "8 bits"])
def test_a_ranks_share(tmp_path, kind):
    save_random_model(tmp_path, "mistral", intermediate_size=128)
    oracle = export(tmp_path, folder := tmp_path / "out", KINDS[kind])
    share = Share(spec := read_spec(folder), 2, 1)
    for module in UP, "model.layers.0.mlp.down_proj":
        name = f"{module}.weight"
        matrix = Checkpoint(folder, spec, cuts=share.cuts).matrix(
            module, share.shapes[name], CPU, torch.float32
        )
        expected = cut_plain(oracle.get_parameter(name).data, share.cuts[name])
        torch.testing.assert_close(dequantize(matrix, torch.float32), expected)
        assert weight_bytes(spec, 4, {name: matrix.shape}) == sum(
            t.nbytes for t in matrix.row_tensors.values()
        )


@pytest.mark.parametrize(
    ("part", "tensor", "message"),
    [
        ("nested_absmax", None, "nested_absmax"),
        ("absmax", torch.ones(5), "do not match its blocks"),
        ("quant_state.bitsandbytes__nf4", torch.ones(5).byte(), f"Cannot read bitsandbytes' {UP}"),
        ("quant_state.bitsandbytes__nf4", None, f"lacks {UP}.nf4_state"),
    ],
)
def test_a_damaged_module_is_named(tmp_path, part, tensor, message):
    save_random_model(tmp_path, "llama")
    export(tmp_path, tmp_path / "out", KINDS["double"])
    tensors = load_file(path := tmp_path / "out/model.safetensors") | {f"{UP}.weight.{part}": tensor}
    save_file({name: value.clone() for name, value in tensors.items() if value is not None}, path)
    with pytest.raises(ConfigError, match=message):
        ModelDriver(path.parent)


def as_nf4(weight):
    return bnb.functional.dequantize_4bit(
        *bnb.functional.quantize_4bit(weight, blocksize=64, quant_type="nf4")
    )


def as_int8(weight):
    steps = weight.abs().amax(-1, keepdim=True) / 127
    return (weight / steps).round() * steps


@pytest.mark.parametrize(
    ("options", "rounded"),
    [({"load_format": "bitsandbytes"}, as_nf4), ({"quantization": "int8_per_channel_weight_only"}, as_int8)],
)
def test_quantizing_at_load(moe, options, rounded):
    oracle = load_oracle(moe)
    for name, weight in oracle.state_dict().items():
        if weight.ndim > 1 and "proj" in name and "router" not in name:
            weight.copy_(rounded(weight.flatten(0, -2)).view_as(weight))
    with open_engine(moe, "cpu", **options) as engine:
        assert_like_the_oracle(generate(engine, [random_tokens(20)], 3), oracle, "cpu")
