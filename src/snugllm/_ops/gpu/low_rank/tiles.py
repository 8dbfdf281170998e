"""Shapes and launches shrink.cu and expand.cu, which take 16 rows at a time to the tensor cores."""

import functools
from pathlib import Path

import torch
from torch import Tensor

from snugllm._config.model.spec import Activation
from snugllm._ops.gpu import nvrtc
from snugllm._ops.gpu.info import GpuInfo, cdiv
from snugllm._ops.gpu.packed.problem import ACTIVATIONS
from snugllm._ops.interface import LowRank

_HERE = Path(__file__).parent
_FILES = {
    "shrink": [_HERE / "shrink.cu"],
    "expand": [_HERE.parent / "packed/outputs.cu", _HERE / "expand.cu"],
}


def suit(gpu: GpuInfo, low_rank: LowRank) -> bool:
    """All is read 16 bytes at a time, also where the outputs are a gate and an up half."""
    sizes = low_rank.a.shape[-1], *low_rank.widths, low_rank.b.shape[-1] // 2
    return gpu.capability >= 75 and all(size % 8 == 0 for size in sizes)


@functools.cache
def _kernel(gpu: GpuInfo, name: str, **constants: int) -> nvrtc.CudaKernel:
    source = nvrtc.source_of(_FILES[name], {key.upper(): value for key, value in constants.items()})
    return nvrtc.CudaKernel(gpu, source, name, 32 * constants["warps"], constants["shared_bytes"])


def shrink(gpu: GpuInfo, x: Tensor, low_rank: LowRank, adapters: Tensor) -> Tensor:
    modules, places, rank, inputs = low_rank.a.shape
    token_tiles, warps, steps = 1 if len(x) <= 16 else 2, 8, 4
    stacked, terms = modules * places * rank, cdiv(inputs, 32 * warps * steps)
    out = x.new_empty((terms, len(x), stacked), dtype=torch.float32)
    kernel = _kernel(
        gpu, "shrink", bfloat=x.dtype is torch.bfloat16, inputs=inputs, stacked=stacked, places=places,
        rank=rank, terms=terms, token_tiles=token_tiles, warps=warps, steps=steps,
        shared_bytes=warps * token_tiles * 16 * 16 * 4,
    )  # fmt: skip
    kernel(stacked // 16 * terms * cdiv(len(x), 16 * token_tiles), x, low_rank.a, adapters, out, len(x))
    return out


def _expand_shape(rows: int, outputs: int, rank: int) -> tuple[int, int]:
    """A block's tiles of 16 rows, and its warps of 32 columns. Larger blocks read less twice."""
    return 2 if rank <= 128 and (rows > 128 or (rows > 16 and outputs >= 16384)) else 1, 4


def expand(
    gpu: GpuInfo,
    base: Tensor,
    shrunk: Tensor,
    low_rank: LowRank,
    adapters: Tensor,
    activation: Activation | None = None,
    gated: Tensor | None = None,
) -> Tensor:
    (places, rank, outputs), widths = low_rank.b.shape, low_rank.widths
    sides, up_module = 1, len(widths) - 1
    if activation is not None and gated is None:
        sides, widths = 2, (outputs // 2,)
    token_tiles, warps = _expand_shape(len(base), outputs, rank)
    first, second, third = (*widths, 0, 0)[:3]
    kernel = _kernel(
        gpu, "expand", bfloat=base.dtype is torch.bfloat16, activation=ACTIVATIONS.index(activation),
        sides=sides, up_module=up_module, width_0=first, width_1=second, width_2=third, places=places,
        rank=rank, terms=len(shrunk), wide_terms=shrunk.dtype is torch.float32, token_tiles=token_tiles,
        warps=warps, shared_bytes=sides * token_tiles * 16 * rank * 2,
    )  # fmt: skip
    out = base.new_empty((len(base), sum(widths)))
    kernel(
        sum(cdiv(width, 32 * warps) for width in widths) * cdiv(len(base), 16 * token_tiles), base,
        base.stride(0), shrunk, shrunk.stride(1), low_rank.b, adapters, gated,
        0 if gated is None else gated.stride(0), out, len(base),
    )  # fmt: skip
    return out
