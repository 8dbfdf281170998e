"""Products by quantized weights against float64 products by what the codes stand for."""

from dataclasses import replace

import pytest
import torch
from support.kernel_rig import BOUND, DEVICE, relative_error

from snugllm._ops.gpu.activation import gated_product
from snugllm._ops.gpu.info import GpuInfo
from snugllm._ops.gpu.packed import byte_matvec, inputs, problem, scaled_sums
from snugllm._ops.interface import Experts
from snugllm._ops.packed import CODE_BITS, PackedMatrix
from snugllm._ops.reference import ReferenceOps
from snugllm._ops.reference.packed import dequantize, pack_codes, rounded_inputs

BF16, FP16 = torch.bfloat16, torch.float16
# code, group, and what else the matrix has
SCHEMES = {
    "int4": ("uint4", 32, ""),
    "int4 with zeros": ("uint4", 128, "zeros"),
    "int4 reordered": ("uint4", 64, "order"),
    "int4 in odd groups": ("uint4", 12, "zeros"),
    "int2 by row": ("uint2", 0, "rows"),
    "int2 with zeros": ("uint2", 64, "zeros"),
    "int8 with zeros": ("uint8", 64, "zeros"),
    "int8 by row": ("uint8", 0, "rows"),
    "fp8 by row": ("e4m3", 0, "rows"),
    "fp8 in blocks": ("e4m3", 128, ""),
    "nvfp4": ("e2m1", 16, "rows"),
    "nf4": ("nf4", 64, ""),
    "fp4": ("fp4", 16, ""),
}
TYPICAL_CODE = {"uint2": 1, "uint4": 5, "uint8": 80, "e2m1": 3, "e4m3": 100, "nf4": 0.5, "fp4": 0.5}

in_cuda = pytest.mark.parametrize("either_ops", ["cuda"], indirect=True)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def draw(*shape, dtype=BF16):
    return torch.randn(shape, device=DEVICE).to(dtype)


def random_matrix(scheme, *shape, dtype=BF16):
    code, group, extras = SCHEMES[scheme]
    bits, rows, columns = CODE_BITS[code], shape[:-1], shape[-1]

    def integers(low, high, *size):
        return torch.randint(low, high, size, dtype=torch.uint8, device=DEVICE)

    def sizes(*size):
        return (torch.rand(size, device=DEVICE) + 0.5) * columns**-0.5 / TYPICAL_CODE[code]

    codes = integers(0, 2**bits, *shape)
    codes[(codes & 127 == 127) & (code == "e4m3")] = 0  # NaN
    matrix = PackedMatrix(code, pack_codes(codes, bits), group)
    if group:
        groups = (*rows, -(-columns // group))
        matrix = replace(
            matrix, scales=integers(0, 64, *groups) if code == "e2m1" else sizes(*groups).to(dtype)
        )
    if extras == "zeros":
        return replace(matrix, zeros=integers(0, 2**bits, *groups))
    if extras == "order":
        return replace(matrix, column_order=torch.rand(*rows[:-1], columns, device=DEVICE).argsort().int())
    return replace(matrix, row_scales=sizes(*rows)) if extras == "rows" else matrix


def check_products(ops, x, matrix):
    plain, oracle = dequantize(matrix, torch.float64), ReferenceOps()
    assert relative_error(ops.linear(x, matrix), oracle.linear(x.double(), plain)) < BOUND
    expected = oracle.gated_linear(x.double(), plain, "gelu_tanh")
    assert relative_error(ops.gated_linear(x, matrix, "gelu_tanh"), expected) < 1.5 * BOUND


@pytest.mark.parametrize(
    ("scheme", "dtype"),
    [
        *((scheme, BF16) for scheme in SCHEMES),
        *((s, FP16) for s in ("int4", "int8 with zeros", "nvfp4", "nf4")),
    ],
)
def test_every_scheme(either_ops, scheme, dtype):
    x, matrix = draw(3, 704, dtype=dtype), random_matrix(scheme, 96, 704, dtype=dtype)
    assert (
        relative_error(either_ops.linear(x, matrix), x.double() @ dequantize(matrix, torch.float64).T) < BOUND
    )


@pytest.mark.parametrize("dtype", [BF16, FP16])
def test_one_row_by_symmetric_four_bit_weights(either_ops, dtype):
    check_products(either_ops, draw(1, 704, dtype=dtype) + 1, random_matrix("int4", 96, 704, dtype=dtype))


@pytest.mark.parametrize("scheme", ["int8 with zeros", "fp8 by row", "fp8 in blocks"])
def test_one_row_by_eight_bit_weights(either_ops, scheme):
    columns = 4160  # goes round the ring of stages, and ends within one
    check_products(either_ops, draw(1, columns), random_matrix(scheme, 192, columns))


@in_cuda
@pytest.mark.parametrize(("columns", "dtype"), [(256, BF16), (1104, FP16), (2560, BF16)])
def test_one_row_by_a_drafters_weights(either_ops, columns, dtype):
    x, matrix = draw(1, columns, dtype=dtype) + 1, random_matrix("int8 by row", 96, columns)
    assert byte_matvec.suits(either_ops._gpu, x, matrix) == (either_ops._gpu.capability >= 90)
    check_products(either_ops, x, matrix)


@pytest.mark.parametrize("rows", [1, 13, 30, 70, 200])
def test_every_number_of_rows(either_ops, rows, monkeypatch):
    monkeypatch.setattr(either_ops, "_gpu", replace(either_ops._gpu, scratch_bytes=2**18))
    height, width = (1568, 5376 + 64) if DEVICE == "cuda" else (96, 2112)
    check_products(either_ops, draw(rows, width), random_matrix("int4 with zeros", height, width))


@in_cuda
@pytest.mark.parametrize(("rows", "warpgroups"), [(5, True), (37, True), (130, True), (40, False)])
def test_the_shapes_of_large_matrices(either_ops, gpu, monkeypatch, rows, warpgroups):
    """The last block of rows is partly empty, and is split between programs."""
    monkeypatch.setattr(problem, "_SMALL_BYTES", 0)
    monkeypatch.setattr(type(gpu), "hopper", warpgroups and gpu.hopper)
    height, width = (4640, 5376 + 64) if DEVICE == "cuda" else (96, 1088 if rows == 5 else 576)
    check_products(either_ops, draw(rows, width), random_matrix("int4", height, width))


@in_cuda
@pytest.mark.parametrize(("rows", "height", "scale_type"), [(5, 160, BF16), (1, 736, FP16)])
def test_scaled_sums(either_ops, gpu, monkeypatch, rows, height, scale_type):
    """Q4_0's scales are float16. The inputs' mean and outliers try the sums' large common terms."""
    if not gpu.hopper:
        pytest.skip("the kernel is Hopper's")
    monkeypatch.setattr(scaled_sums, "_SMALL_BYTES", 0)
    height, width = (height * 44, 5376) if DEVICE == "cuda" else (height, 5376 if rows > 1 else 1280)
    x, matrix = draw(rows, width) + 1, random_matrix("int4", height, width, dtype=scale_type)
    x[:, ::199] *= 300
    for activation in None, "gelu_tanh":
        assert scaled_sums.choose_shape(gpu, problem.Problem.of(matrix, BF16, activation))
    check_products(either_ops, x, matrix)


@pytest.mark.parametrize("multiprocessors", [60, 78, 114, 132])
def test_scaled_sums_asks_for_no_box_that_the_driver_refuses(multiprocessors):
    """Under LoRA, gate and up are one product with no activation, whose boxes are twice as tall."""
    gpu, codes = GpuInfo(multiprocessors=multiprocessors), {"code": "uint4", "group": 32, "has_scales": True}
    problems = [problem.Problem(5376, rows, True, None, **codes) for rows in range(4096, 50_000, 512)]
    heights = [shape.rows for each in problems if (shape := scaled_sums.choose_shape(gpu, each))]
    assert max(heights) == 256


@in_cuda
def test_a_few_rows_by_plain_weights(either_ops):
    check_products(either_ops, draw(5, 1056), draw(96, 1056) / 32)


@in_cuda
def test_float16_keeps_its_range_under_large_scales(either_ops):
    """A gate's scales grow a thousandfold when its input is shrunk to make headroom."""
    x, matrix = draw(3, 704, dtype=FP16) / 2**10, random_matrix("int4", 96, 704, dtype=FP16)
    matrix = replace(matrix, scales=matrix.scales * 2**15)
    expected = x.double() @ dequantize(matrix, torch.float64).T
    assert relative_error(either_ops.linear(x, matrix), expected) < BOUND


@pytest.mark.parametrize(
    ("scheme", "bound", "rows", "capability"),
    [
        ("fp8 by row", 0.03, 130, 90),
        ("fp8 by row", 0.03, 40, 90),
        ("fp8 in blocks", 0.03, 130, 89),
        ("int8 by row", 0.01, 130, 86),
    ],
)
@in_cuda
def test_eight_bit_inputs(either_ops, gpu, monkeypatch, scheme, bound, rows, capability):
    """The product is that of the rounded inputs, and those are as near as their code allows."""
    if capability > gpu.capability or (rows <= 128 and not gpu.hopper):
        pytest.skip("this GPU keeps these inputs in 16 bits")
    ops = either_ops
    monkeypatch.setattr(ops, "_gpu", replace(gpu, capability=capability))
    x, matrix = draw(rows, 704), replace(random_matrix(scheme, 96, 704), eight_bit_inputs=True)
    x[0], x[1] = 0, x[1] * 1000
    rounded, plain = rounded_inputs(x, matrix.code).double(), dequantize(matrix, torch.float64)
    assert relative_error(rounded[2:], x[2:]) < bound
    found = ops.linear(x, matrix)
    assert relative_error(found[2:], rounded[2:] @ plain.T) < BOUND
    assert relative_error(found[:2], rounded[:2] @ plain.T) < 2 * BOUND
    expected = ReferenceOps().gated_linear(rounded[2:], plain, "silu")
    assert relative_error(ops.gated_linear(x, matrix, "silu")[2:], expected) < 2 * BOUND


def test_rounding_within_the_activation_changes_nothing(ops, gpu):
    if gpu.capability < 89:
        pytest.skip("this GPU has no FP8")
    y = draw(3, 2 * 704)
    apart = inputs.quantized(gpu, gated_product(gpu, *y.chunk(2, dim=1), "gelu_tanh"), "e4m3")
    for found, expected in zip(inputs.quantized(gpu, y, "e4m3", activation="gelu_tanh"), apart, strict=True):
        assert torch.equal(found.float(), expected.float())
    shapes = (256, 64), (64, 128)
    gate_up, down = (replace(random_matrix("fp8 by row", *shape), eight_bit_inputs=True) for shape in shapes)
    x = draw(130 if DEVICE == "cuda" else 2, 64)
    assert torch.equal(
        ops.mlp(x, gate_up, "silu", down), ops.linear(ops.gated_linear(x, gate_up, "silu"), down)
    )


@pytest.mark.parametrize(
    ("scheme", "rows"),
    [("int4", 9), ("int4 with zeros", 1), ("nvfp4", 20), ("fp8 by row", 90), ("int4 reordered", 5)],
)
def test_experts(either_ops, scheme, rows):
    count, hidden, width = (40, 2816, 704) if DEVICE == "cuda" else (5, 96, 32)
    rows *= count // 5 if rows > 1 else 1
    gate_up, down = (
        random_matrix(scheme, count, 2 * width, hidden),
        random_matrix(scheme, count, hidden, width),
    )
    scales, x = draw(count), draw(rows, hidden)
    scores = torch.rand(rows, count, device=DEVICE).argsort() / 4 - 3  # exact in 16 bits, and distinct
    found = either_ops.experts(x, scores.to(BF16), Experts(scales, gate_up, down, 2), "silu")
    plain = Experts(scales, *(dequantize(m, torch.float64) for m in (gate_up, down)), 2)
    expected = ReferenceOps().experts(x.double(), scores.double(), plain, "silu")
    assert relative_error(found.double().sum(1), expected.sum(1)) < 1.5 * BOUND
