"""Every block type, repacked, against the `gguf` package's values for it."""

import gguf
import pytest
import torch
from support.gguf_files import random_blocks

from snugllm._config.gguf.tensor_types import QUANTIZED, SUPPORTED, UNSUPPORTED
from snugllm._ops.cpu import fastest_ops
from snugllm._ops.reference.packed import dequantize
from snugllm._weights import matrices
from snugllm._weights.cutting import cut_columns
from snugllm._weights.gguf.blocks import repack
from snugllm._weights.gguf.dummy import random_matrix


def repacked(kind, *shape):
    data, plain = random_blocks(kind, shape)
    return repack(torch.from_numpy(data), QUANTIZED[kind]), plain


def test_types_have_ggml_s_numbers_and_sizes():
    for known in gguf.GGMLQuantizationType:
        if own := SUPPORTED.get(known.value):
            assert own[:3] == (known.name, *gguf.GGML_QUANT_SIZES[known])
        else:
            assert UNSUPPORTED.get(known.value, known.name) == known.name


@pytest.mark.parametrize("kind", QUANTIZED)
def test_no_value_changes_and_the_size_hardly_does(kind):
    matrix, plain = repacked(kind, 3, 16, 768)
    assert torch.equal(dequantize(matrix, torch.float32), plain)
    own = QUANTIZED[kind]
    assert (
        sum(t.nbytes for t in matrix.row_tensors.values()) == plain.numel() // own.weights * own.loaded_bytes
    )
    assert own.loaded_bytes <= 1.04 * own.stored_bytes


@pytest.mark.parametrize("kind", QUANTIZED)
@pytest.mark.parametrize("run", [range(256, 512), range(128, 768), range(96, 160)])
def test_columns_can_be_cut_within_a_block(kind, run):
    matrix, plain = repacked(kind, 4, 768)
    assert torch.equal(dequantize(cut_columns(matrix, run), torch.float32), plain[:, run.start : run.stop])


@pytest.mark.parametrize("kind", QUANTIZED)
def test_rows_can_be_scaled_for_float16(kind):
    matrix, plain = repacked(kind, 4, 256)
    matrices.scale_rows(matrix, 2, 64)
    assert torch.equal(dequantize(matrix, torch.float32), plain * torch.tensor([[64], [64], [1], [1]]))


def test_only_matrices_of_one_type_are_joined():
    each = [repacked(kind, 2, 256)[0] for kind in QUANTIZED]
    assert all(matrices.can_join(one, other) == (one is other) for one in each for other in each)


@pytest.mark.parametrize("shape", [(10, 512), (5, 3, 256)])
def test_a_large_matrix_is_built_in_runs(shape, monkeypatch):
    monkeypatch.setattr(matrices, "_BLOCK_WEIGHTS", 2000)
    data, plain = random_blocks("Q5_K", shape)
    built = matrices.built_in_runs(shape, lambda run: repack(torch.from_numpy(data[run]), QUANTIZED["Q5_K"]))
    assert torch.equal(dequantize(built, torch.float32), plain)


@pytest.mark.parametrize("kind", QUANTIZED)
def test_products_on_a_cpu_in_bfloat16(kind):
    matrix, plain = repacked(kind, 32, 512)
    x = torch.randn(3, 512, generator=torch.Generator().manual_seed(0)).bfloat16()
    expected = x.float() @ plain.T
    assert (fastest_ops().linear(x, matrix) - expected).norm() < 0.01 * expected.norm()


@pytest.mark.parametrize("kind", QUANTIZED)
def test_dummy_weights_have_a_trained_model_s_spread(kind):
    matrix = random_matrix(QUANTIZED[kind], (2, 64, 512), 0.02, torch.Generator().manual_seed(0))
    weights = dequantize(matrix, torch.float32)
    assert weights.std() == pytest.approx(0.02, rel=0.1)
    assert abs(weights.mean()) < 0.002
