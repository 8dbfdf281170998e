"""Which part of a model each rank gets, and that it reads just that part from any kind of checkpoint."""

import pytest
import torch
from support.exporters import FORMATS, dotted, export, suffixed, underscored
from support.random_models import random_config, save_random_model

from snugllm._config.model.reader import read_spec
from snugllm._config.model.split import Share, split_model
from snugllm._config.model.tensors import needed_tensors
from snugllm._errors import ConfigError
from snugllm._ops.packed import PackedMatrix
from snugllm._ops.reference.packed import dequantize
from snugllm._weights.checkpoint import Checkpoint
from snugllm._weights.loader import Weights

IN_ORDER = [name for name in FORMATS if "actorder" not in name]
FUSED = [
    ("w4a16-g128-asymmetric", underscored),
    ("fp8-tensor", underscored),
    ("transformers-fp8-block", underscored),
    ("modelopt-nvfp4", suffixed),
    ("awq", dotted),
    ("gptq", dotted),
]


@pytest.fixture(scope="module")
def moe(tmp_path_factory):
    """Its experts have the real width, which is no multiple of a group of 128."""
    folder = tmp_path_factory.mktemp("moe")
    fields = {"hidden_size": 128, "intermediate_size": 256, "num_experts": 2, "moe_intermediate_size": 704}
    layers = {"num_hidden_layers": 2, "layer_types": ["sliding_attention", "full_attention"]}
    save_random_model(folder, "gemma4-26b", head_dim=64, global_head_dim=128, **fields, **layers)
    return folder


def spec_of(folder, shape, quantization=None, **fields):
    config = random_config(shape, **fields)
    if quantization:
        config.quantization_config = FORMATS[quantization].config()
    config.save_pretrained(folder)
    return read_spec(folder)


def weights_of(folder, share):
    source = Checkpoint(folder, share.whole, cuts=share.cuts)
    return Weights(source, share.shapes, torch.device("cpu"), torch.float32)


@pytest.mark.parametrize(("name", "fused"), [*((name, None) for name in IN_ORDER), *FUSED])
def test_a_rank_reads_its_part_of_quantized_weights_and_keeps_it_packed(tmp_path, moe, name, fused):
    export(moe, tmp_path, FORMATS[name], fused=fused)
    spec = read_spec(tmp_path)
    whole = weights_of(tmp_path, Share(spec))

    for share in split_model(spec, 2):
        own = weights_of(tmp_path, share)
        for tensor, cut in share.cuts.items():
            module = tensor.removesuffix(".weight")
            kept = torch.tensor([index for run in cut.runs for index in run])
            expected = dequantize(whole.matrix(module), torch.float32)
            expected = expected.index_select(-2 if cut.side == "rows" else -1, kept)
            matrix = own.matrix(module)
            assert isinstance(matrix, PackedMatrix) == ("embed_tokens" not in module)
            assert torch.equal(dequantize(matrix, torch.float32), expected), module


@pytest.mark.parametrize(
    ("quantization", "ranks", "widths"),
    [
        (None, 4, [176] * 4),
        ("w4a16", 2, [352] * 2),
        ("w4a16", 4, [192, 160, 192, 160]),
        ("gptq", 2, [384, 320]),
    ],
)
def test_experts_are_cut_between_quantization_groups(tmp_path, quantization, ranks, widths):
    fields = {
        "moe_intermediate_size": 704,
        "intermediate_size": 2112,
        "head_dim": 256,
        "global_head_dim": 512,
    }
    spec = spec_of(tmp_path, "gemma4-26b", quantization, **fields)

    assert [share.spec.experts.width for share in split_model(spec, ranks)] == widths


def test_kv_heads_are_replicated_for_the_query_heads_that_read_them(tmp_path):
    shares = split_model(spec_of(tmp_path, "gemma4-12b"), 4)

    def first_rows(name):
        return [share.cuts[f"model.layers.{name}.weight"].runs[0].start for share in shares]

    assert {(layer.q_heads, layer.kv_heads) for share in shares for layer in share.spec.layers} == {(1, 1)}
    assert first_rows("0.self_attn.q_proj") == [0, 32, 64, 96]
    assert first_rows("0.self_attn.k_proj") == [0, 0, 32, 32]
    assert first_rows("1.self_attn.k_proj") == [0, 0, 0, 0]


def test_one_rank_cuts_nothing(tmp_path):
    spec = spec_of(tmp_path, "gemma4-26b")
    (share,) = split_model(spec, 1)

    assert (share.spec, share.cuts, share.shapes) == (spec, {}, needed_tensors(spec))


@pytest.mark.parametrize(
    ("ranks", "quantization", "fields", "message"),
    [
        (3, None, {}, "4 attention heads. The sizes that do: 1, 2, 4."),
        (8, None, {}, "4 attention heads. The sizes that do: 1, 2, 4."),
        (3, None, {"num_attention_heads": 6}, "2 KV heads. The sizes that do: 1, 2, 6."),
        (4, "awq", {"intermediate_size": 256}, "o_proj is not whole groups of 64. The sizes that do: 1, 2."),
        (4, "w4a16", {}, "too small to give each rank a part. The sizes that do: 1, 2."),
        (2, "w4a16-g128-actorder", {"intermediate_size": 256}, "activation order.*The sizes that do: 1."),
    ],
)
def test_size_that_does_not_divide_is_refused_with_those_that_do(
    tmp_path, ranks, quantization, fields, message
):
    with pytest.raises(ConfigError, match=f"tensor_parallel_size {ranks} .*{message}$"):
        split_model(spec_of(tmp_path, "qwen3", quantization, **fields), ranks)
