"""AutoRound's packings and overrides, written as its exporter writes them."""

import json
import re

import pytest
import torch
from safetensors.torch import save_file
from support.logits import worst_error
from support.model_driver import ModelDriver
from support.random_models import save_random_model

from snugllm._config.model.reader import read_spec
from snugllm._config.model.size import weight_bytes
from snugllm._config.model.split import split_model
from snugllm._errors import ConfigError
from snugllm._ops.packed import PackedMatrix
from snugllm._ops.reference.packed import dequantize
from snugllm._weights.cutting import cut_plain
from snugllm._weights.dummy import DummyWeights
from snugllm._weights.loader import Weights
from snugllm._weights.sources import open_checkpoint

CPU = torch.device("cpu")
USUAL = {"bits": 4, "group_size": 32, "sym": True}
# A name outranks a pattern, wherever it stands, and a pattern is searched for.
OVERRIDES = {
    r"mlp\.(gate|up)": {"bits": 2, "sym": False},
    "model.layers.0.mlp.up_proj": {"bits": 3, "group_size": 64, "sym": False},
    "model.layers.0.self_attn.q_proj": {"sym": False},
    "model.layers.0.self_attn.k_proj": {"bits": 16, "data_type": "float"},
    r".*1\.self_attn\.o_proj.*": {"bits": 3},
    r".*1\.self_attn.*": {"bits": 8, "group_size": -1},
    "down_proj": {"bits": 5, "sym": False},
    "lm_head": {"bits": 6, "group_size": None},
}


def stream(codes, bits):
    """Each row as one run of bits, the lowest first."""
    digits = (codes[..., None] >> torch.arange(bits) & 1).reshape(len(codes), -1, 32)
    return (digits << torch.arange(32)).sum(-1).int()


@torch.no_grad()
def export(folder, packing, overrides):
    model = save_random_model(folder, "llama", intermediate_size=128)
    tensors = dict(model.state_dict())
    for name, linear in model.named_modules():
        found = overrides.get(name) or next(
            (own for key, own in overrides.items() if re.search(key, name)), {}
        )
        own = USUAL | {key: value for key, value in found.items() if value is not None}
        if not isinstance(linear, torch.nn.Linear) or own["bits"] == 16 or not (found or "layers" in name):
            continue
        bits, (rows, columns) = own["bits"], linear.weight.shape
        group = columns if own["group_size"] < 0 else own["group_size"]
        codes, zeros = (
            torch.randint(2**bits, (rows, columns)),
            torch.randint(1, 2**bits, (rows, columns // group)),
        )
        zeros = zeros.fill_(2 ** (bits - 1)) if own["sym"] else zeros
        scales = (torch.rand(zeros.shape) + 1).mul(columns**-0.5 / 2**bits).half()
        linear.weight.copy_(
            (codes - zeros.repeat_interleave(group, 1)) * scales.float().repeat_interleave(group, 1)
        )
        del tensors[f"{name}.weight"]
        if "awq" in packing:
            order = torch.arange(rows).view(-1, 4, 2).mT.flatten()
            words, zero_words = stream(codes[order].T, bits), stream(zeros[order].T, bits)
        else:
            words, zero_words = stream(codes, bits).T, stream(zeros.T - int(packing.endswith("gptq")), bits)
        tensors |= {f"{name}.qweight": words, f"{name}.qzeros": zero_words, f"{name}.scales": scales.T}
    save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, folder / "model.safetensors")
    settings = {
        "packing_format": packing,
        "extra_config": overrides,
        "block_name_to_quantize": "model.layers",
    }
    configure(folder, settings)
    return model


def configure(folder, settings):
    config = json.loads((folder / "config.json").read_text())
    config["quantization_config"] = {"quant_method": "auto-round"} | USUAL | settings
    (folder / "config.json").write_text(json.dumps(config))


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize(
    "packing", ["auto_round", "auto_round:auto_gptq", "auto_round:gptqmodel", "auto_round:auto_awq"]
)
def test_every_packing(tmp_path, packing):
    overrides = {
        key: own for key, own in OVERRIDES.items() if "awq" not in packing or own.get("bits", 16) == 16
    }
    model = export(tmp_path, packing, overrides)
    assert worst_error(ModelDriver(tmp_path), model) < 1e-3


def test_ranks_sizes_and_dummy_weights_follow_the_overrides(tmp_path):
    state = export(tmp_path, "auto_round:auto_gptq", OVERRIDES).state_dict()
    spec = read_spec(tmp_path)
    share = split_model(spec, 2)[1]
    real, dummy = (
        Weights(source, share.shapes, CPU, torch.float32)
        for source in (open_checkpoint(tmp_path, spec, cuts=share.cuts), DummyWeights(spec, CPU, 0))
    )
    for name, cut in share.cuts.items():
        matrices = [weights.matrix(name.removesuffix(".weight")) for weights in (real, dummy)]
        assert torch.equal(dequantize(matrices[0], torch.float32), cut_plain(state[name], cut)), name
        for matrix in matrices:
            parts = matrix.row_tensors.values() if isinstance(matrix, PackedMatrix) else [matrix]
            assert sum(part.nbytes for part in parts) == weight_bytes(spec, 4, {name: share.shapes[name]}), (
                name
            )


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"data_type": "mx_fp", "packing_format": "auto_round:llm_compressor"}, "4-bit 'mx_fp'"),
        ({"extra_config": {"mlp": {"bits": 7}}}, "7-bit 'int'"),
        ({"rotation_config": {"block_size": 32}}, "rotations"),
        ({"block_name_to_quantize": [3]}, "block_name_to_quantize"),
    ],
)
def test_what_is_not_supported_is_named(tmp_path, settings, message):
    save_random_model(tmp_path, "llama")
    configure(tmp_path, settings)
    with pytest.raises(ConfigError, match=message):
        read_spec(tmp_path)
