"""The CPU's fast paths give the reference's results."""

import pytest
import torch

from snugllm._ops import cpu
from snugllm._ops.cpu import CpuOps
from snugllm._ops.reference import ReferenceOps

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
    monkeypatch.setattr(cpu, "_BLOCK_WEIGHTS", 1000)
    monkeypatch.setattr(cpu, "_native_16_bit_types", set)
    x, weight, bias = (tensor.to(dtype) for tensor in (random(rows, 64), random(50, 64), random(50)))
    product = CpuOps().linear(x, weight, bias)
    assert product.dtype == dtype
    assert error(product, x.double() @ weight.double().T + bias) < torch.finfo(dtype).eps / 2


@pytest.mark.parametrize("size", [0, 1e-4, 1, 1e4])
def test_the_norm_is_the_references(size):
    x, weight = random(5, 96) * size, random(96)
    assert error(CpuOps().norm(x, weight, 1e-6), ReferenceOps().norm(x.double(), weight, 1e-6)) < 1e-6
