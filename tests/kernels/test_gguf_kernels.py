"""Products by each of GGUF's types against float64 products by the `gguf` package's values."""

from itertools import product

import pytest
import torch
from support.gguf_files import random_blocks
from support.kernel_rig import BOUND, DEVICE, relative_error

from snugllm._config.gguf.tensor_types import QUANTIZED
from snugllm._ops.gpu.info import GpuInfo
from snugllm._ops.gpu.packed.unpack import unpack_rows
from snugllm._ops.interface import Experts
from snugllm._ops.reference import ReferenceOps
from snugllm._weights.cutting import cut_columns
from snugllm._weights.gguf.blocks import repack

BF16, FP16 = torch.bfloat16, torch.float16
ON_GPU = DEVICE == "cuda"
# Each takes a second to emulate. These have all the parts that the other types are made of.
EMULATED = [
    *product(("Q4_0", "Q5_1", "Q8_0", "Q2_K", "IQ3_S", "IQ4_XS"), [BF16]),
    ("Q3_K", FP16),
    ("Q4_K", FP16),
]
PRODUCTS = list(product(QUANTIZED, (BF16, FP16))) if ON_GPU else EMULATED
NARROW = list(product(("Q2_K", "Q3_K", "IQ3_S"), (BF16, FP16)))


def repacked(kind, *shape):
    data, plain = random_blocks(kind, shape)
    return repack(torch.from_numpy(data).to(DEVICE), QUANTIZED[kind]), plain.to(DEVICE).double()


def draw(*shape, dtype=BF16):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(DEVICE, dtype)


@pytest.mark.parametrize("kind", QUANTIZED)
def test_unpacking_rounds_once(gpu: GpuInfo, kind):
    matrix, plain = repacked(kind, 20, 512)
    assert relative_error(unpack_rows(gpu, matrix, range(2, 20), FP16), plain[2:]) < 2**-10


def test_a_table_s_rows(ops):
    (matrix, plain), indices = (
        repacked("Q6_K", 40, 512),
        torch.tensor([0, 39, 3, 3], dtype=torch.int32, device=DEVICE),
    )
    assert relative_error(ops.embed(matrix, indices[1:], FP16), plain[[39, 3, 3]]) < 2**-10


@pytest.mark.parametrize(
    ("kind", "dtype"),
    PRODUCTS,
)
@pytest.mark.parametrize("either_ops", ["cuda"], indirect=True)
def test_a_few_rows(either_ops, kind, dtype):
    (matrix, plain), x = repacked(kind, 48, 1280), draw(3, 1280, dtype=dtype)
    assert relative_error(either_ops.linear(x, matrix), x.double() @ plain.T) < BOUND


@pytest.mark.parametrize(("kind", "dtype"), NARROW)
@pytest.mark.parametrize("either_ops", ["cuda"], indirect=True)
def test_one_row_by_the_narrowest_types(either_ops, kind, dtype):
    """No weight is rounded, so only the result is. The inputs have a mean and an outlier."""
    (matrix, plain), x = repacked(kind, 160, 2816), draw(1, 2816, dtype=dtype) + 1
    x[0, 77] = 100
    bound = torch.finfo(dtype).eps / 2
    assert relative_error(either_ops.linear(x, matrix), x.double() @ plain.T) < bound
    expected = ReferenceOps().gated_linear(x.double(), plain, "silu")
    assert relative_error(either_ops.gated_linear(x, matrix, "silu"), expected) < 2 * bound


@pytest.mark.parametrize("kind", ["Q2_K", "Q3_K", "IQ3_S"] if ON_GPU else ["Q2_K"])
@pytest.mark.parametrize("either_ops", ["cuda"], indirect=True)
def test_one_row_by_a_rank_s_columns_which_cut_a_block(either_ops, kind):
    (matrix, plain), x = repacked(kind, 48, 29952), draw(1, 14976)
    found = either_ops.linear(x, cut_columns(matrix, range(14976, 29952)))
    assert relative_error(found, x.double() @ plain[:, 14976:].T) < BOUND


@pytest.mark.parametrize("kind", QUANTIZED if ON_GPU else ["Q6_K"])
@pytest.mark.parametrize("either_ops", ["cuda"], indirect=True)
def test_a_gated_product_by_many_rows(either_ops, kind):
    (matrix, plain), x = repacked(kind, 96, 256), draw(40, 256)
    expected = ReferenceOps().gated_linear(x.double(), plain, "silu")
    assert relative_error(either_ops.gated_linear(x, matrix, "silu"), expected) < 2 * BOUND


@pytest.mark.parametrize(("gate_up_type", "down_type"), [("Q4_K", "Q5_1"), ("IQ3_S", "IQ4_NL")])
def test_experts(either_ops, gate_up_type, down_type):
    count, hidden, width, rows = (16, 2816, 704, 40) if ON_GPU else (3, 256, 32, 2)
    gate_up, down = (
        repacked(gate_up_type, count, 2 * width, hidden),
        repacked(down_type, count, hidden, width),
    )
    scales, x = draw(count), draw(rows, hidden)
    scores = draw(rows, count, dtype=torch.float32).argsort() / 4
    found = either_ops.experts(x, scores.to(BF16), Experts(scales, gate_up[0], down[0], 2), "silu")
    plain = Experts(scales, gate_up[1], down[1], 2)
    expected = ReferenceOps().experts(x.double(), scores.double(), plain, "silu")
    # In each of three products, a group's scale and min are rounded to bfloat16 too.
    assert relative_error(found.double().sum(1), expected.sum(1)) < 2.5 * BOUND
