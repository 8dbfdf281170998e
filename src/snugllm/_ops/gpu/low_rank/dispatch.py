"""Runs LoRA's products in whichever way suits the number of rows."""

from torch import Tensor
from torch.nn import functional

from snugllm._config.model.spec import Activation
from snugllm._ops.gpu.info import GpuInfo
from snugllm._ops.gpu.low_rank import portable, tiles
from snugllm._ops.gpu.matvec import MAX_INPUTS
from snugllm._ops.interface import LowRank

_MOST_SPLIT_ROWS = 128  # more rows fill the GPU by themselves


def _in_tiles(gpu: GpuInfo, cuda: bool, rows: int, low_rank: LowRank) -> bool:
    return cuda and rows > portable.MOST_LONE_ROWS and tiles.suit(gpu, low_rank)


def shrink(gpu: GpuInfo, cuda: bool, x: Tensor, low_rank: LowRank, adapters: Tensor) -> Tensor:
    if len(x) <= portable.MOST_LONE_ROWS and x.shape[1] <= MAX_INPUTS:
        return portable.shrink_rows(gpu, x, low_rank, adapters)
    if len(x) <= _MOST_SPLIT_ROWS and _in_tiles(gpu, cuda, len(x), low_rank):
        return tiles.shrink(gpu, x.contiguous(), low_rank, adapters)
    return functional.linear(x, low_rank.a.flatten(0, 2))[None]


def expand(
    gpu: GpuInfo,
    cuda: bool,
    base: Tensor,
    shrunk: Tensor,
    low_rank: LowRank,
    adapters: Tensor,
    activation: Activation | None = None,
    gated: Tensor | None = None,
) -> Tensor:
    if _in_tiles(gpu, cuda, len(base), low_rank):
        return tiles.expand(gpu, base, shrunk, low_rank, adapters, activation, gated)
    return portable.expand(gpu, base, shrunk, low_rank, adapters, activation, gated)
