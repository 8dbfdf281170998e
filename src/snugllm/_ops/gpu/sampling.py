"""The random numbers and the draw among the top k: a kernel each, where torch takes a dozen."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from snugllm._ops.gpu.info import GpuInfo
from snugllm._ops.gpu.launch import await_inputs, launch
from snugllm._ops.interface import USUAL_TOP_K, SamplingTensors
from snugllm._ops.reference import sampling as reference

_GAMMA, _MIX_1, _MIX_2 = (
    tl.constexpr(n % 2**64) for n in (reference.GAMMA, reference.MIX_1, reference.MIX_2)
)


@triton.jit
def _scramble(x):
    x = (x ^ x >> 30) * _MIX_1
    x = (x ^ x >> 27) * _MIX_2
    return x ^ x >> 31


@triton.jit
def uniform(seed, position):
    state = _scramble(seed.to(tl.uint64)) + position.to(tl.uint64) * _GAMMA
    return (_scramble(state) >> 24).to(tl.float64) * 2.0**-40


@triton.jit(do_not_specialize_on_alignment=["seeds", "positions"])
def _uniforms(seeds, positions, out, PDL: tl.constexpr):
    row = tl.program_id(0)
    await_inputs(PDL)
    tl.store(out + row, uniform(tl.load(seeds + row), tl.load(positions + row)))


def uniforms(gpu: GpuInfo, seeds: Tensor, positions: Tensor) -> Tensor:
    out = seeds.new_empty(len(seeds), dtype=torch.float64)
    launch(gpu, _uniforms, (len(seeds),), seeds, positions, out, num_warps=1)
    return out


@triton.jit(
    do_not_specialize=["width", "values_stride", "ids_stride"],
    do_not_specialize_on_alignment=["temperature", "top_k", "top_p", "min_p", "uniforms"],
)
def _draw(
    values, ids, out, width, values_stride, ids_stride, temperature, top_k, top_p, min_p, uniforms,
    BLOCK: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    row, ranks = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    await_inputs(PDL)
    values += row * values_stride
    gaps = tl.load(values + ranks, mask=ranks < width, other=-float("inf")) - tl.load(values)
    weights = tl.exp(gaps.to(tl.float64) / tl.load(temperature + row))
    kept = (weights > 0) & (weights >= tl.load(min_p + row)) & (ranks < tl.load(top_k + row))
    mass = tl.cumsum(tl.where(kept, weights, 0.0), 0)
    total = tl.max(tl.where(kept, mass, 0.0))
    nucleus = tl.min(tl.where(kept & (mass >= total * tl.load(top_p + row)), mass, total))
    rank = tl.min(tl.where(kept & (mass > nucleus * tl.load(uniforms + row)), ranks, width - 1))
    tl.store(out + row, tl.load(ids + row * ids_stride + rank))


def draw(gpu: GpuInfo, values: Tensor, ids: Tensor, sampling: SamplingTensors) -> Tensor:
    rows, width = values.shape
    out = ids.new_empty(rows)
    launch(
        gpu, _draw, (rows,), values, ids, out, width, values.stride(0), ids.stride(0), *sampling, USUAL_TOP_K
    )
    return out
