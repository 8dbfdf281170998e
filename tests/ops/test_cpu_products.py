"""The CPU's fast matrix products give the reference's results."""

import pytest
import torch

from snugllm._ops.cpu import products
from snugllm._ops.cpu.products import CpuOps
from snugllm._ops.packed import PackedMatrix
from snugllm._ops.reference.packed import dequantize, pack_codes

WEIGHTS = {
    "from bfloat16": lambda weight: weight.bfloat16().float(),
    "from float16": lambda weight: weight.half().float(),
    "true float32": lambda weight: weight,
    "beyond float16's range": lambda weight: (weight * 2**20).bfloat16().float(),
}


def random(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


def error(actual, exact):
    assert actual.shape == exact.shape
    return (actual - exact).norm() / exact.norm().clamp(min=1e-30)


@pytest.mark.parametrize("rows", [0, 1, 7, 130])
@pytest.mark.parametrize("kind", WEIGHTS)
def test_float32_products_keep_float32_precision(kind, rows):
    x, weight, bias = random(rows, 1200)[:, :600], WEIGHTS[kind](random(70, 600) / 20), random(70)
    exact = x.double() @ weight.double().T + bias
    assert error(CpuOps().linear(x, weight, bias), exact) < 1e-6


def test_each_expert_gets_its_own_packed_copy_once():
    ops, x, experts = CpuOps(), random(3, 32), random(4, 16, 32).bfloat16().float()
    for expert in [0, 1, 2, 3] * 2:
        assert error(ops.linear(x, experts[expert]), x @ experts[expert].T) < 1e-6
    assert len(ops._packed) == 4


@pytest.mark.parametrize("rows", [1, 40])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_16_bit_products_are_rounded_once(dtype, rows, monkeypatch):
    monkeypatch.setattr(products, "_BLOCK_WEIGHTS", 1000)
    monkeypatch.setattr(products, "_native_16_bit_types", set)
    x, weight, bias = (tensor.to(dtype) for tensor in (random(rows, 64), random(50, 64), random(50)))
    product = CpuOps().linear(x, weight, bias)
    assert product.dtype == dtype
    assert error(product, x.double() @ weight.double().T + bias) < torch.finfo(dtype).eps / 2


@pytest.mark.parametrize("spare_bytes", [0, 2**30])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("rows", "group", "plain"), [(4208, 32, True), (48, 128, False), (40, 96, False)])
def test_quantized_products_agree_in_every_form(rows, group, plain, dtype, spare_bytes):
    torch.manual_seed(0)
    grid = rows, -(-256 // group)
    matrix = PackedMatrix(
        "uint4",
        pack_codes(torch.randint(16, (rows, 256), dtype=torch.uint8), 4),
        group,
        scales=(torch.rand(grid) / 64).to(dtype),
        zeros=None if plain else torch.randint(16, grid, dtype=torch.uint8),
        column_order=None if plain else torch.randperm(256).int(),
    )
    ops, bias = CpuOps(spare_bytes), torch.randn(rows).to(dtype)
    for count in (1, 9):
        x = torch.randn(count, 512).to(dtype)[:, :256]
        expected = x.float() @ dequantize(matrix, torch.float32).T + bias
        product = ops.linear(x, matrix, bias)
        assert product.dtype is dtype
        assert (product - expected).abs().max() < (1e-5 if dtype is torch.float32 else 0.04)


def test_a_quantized_matrix_is_unpacked_once_if_there_is_room(monkeypatch):
    unpacked = []
    monkeypatch.setattr(
        products, "dequantize", lambda block, dtype: unpacked.append(1) or dequantize(block, dtype)
    )
    first, second = (PackedMatrix("uint8", torch.ones(8, 4, dtype=torch.int32)) for _ in range(2))
    ops = CpuOps(spare_bytes=8 * 16 * 4)
    for matrix, times in (first, 1), (second, 3):
        unpacked.clear()
        for _ in range(3):
            ops.linear(torch.ones(1, 16), matrix)
        assert len(unpacked) == times
