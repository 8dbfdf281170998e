"""The best logit of a row, in two kernels: the maximum of each block, and then the best block's best."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from snugllm._ops.gpu.info import GpuInfo, cdiv, padded
from snugllm._ops.gpu.launch import await_inputs, launch
from snugllm._step import BAD_LOGITS

_MAXIMA_PER_PROGRAM = 64
_BAD_LOGITS = tl.constexpr(BAD_LOGITS)


@triton.jit
def _larger(a, b):
    return tl.maximum(a, b, propagate_nan=tl.PropagateNan.ALL)


@triton.jit(do_not_specialize=["count"])
def _block_maxima(x, out, count, WIDTH: tl.constexpr, ROWS: tl.constexpr, PDL: tl.constexpr):
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    await_inputs(PDL)
    tile = tl.load(x + rows[:, None] * WIDTH + tl.arange(0, WIDTH)[None, :], mask=(rows < count)[:, None])
    maxima = tl.reduce(tile.to(tl.float32), 1, _larger)
    tl.store(out + rows, maxima.to(out.dtype.element_ty), mask=rows < count)


@triton.jit
def _pick_best(logits, maxima, out, BLOCKS: tl.constexpr, WIDTH: tl.constexpr, PDL: tl.constexpr):
    row, blocks = tl.program_id(0).to(tl.int64), tl.arange(0, padded(BLOCKS))
    await_inputs(PDL)
    tops = tl.load(maxima + row * BLOCKS + blocks, mask=blocks < BLOCKS, other=-float("inf")).to(tl.float32)
    peak = tl.reduce(tops, 0, _larger)
    ids = tl.min(tl.where(tops == peak, blocks, BLOCKS - 1)) * WIDTH + tl.arange(0, WIDTH)
    best = tl.min(tl.where(tl.load(logits + row * (BLOCKS * WIDTH) + ids).to(tl.float32) == peak, ids, 2**30))
    tl.store(out + row, tl.where(tl.abs(peak) < float("inf"), best, _BAD_LOGITS))


def argmax(gpu: GpuInfo, blocks: Tensor) -> Tensor:
    maxima, out = blocks.new_empty(blocks.shape[:2]), blocks.new_empty(len(blocks), dtype=torch.int32)
    grid = (cdiv(maxima.numel(), _MAXIMA_PER_PROGRAM),)
    launch(gpu, _block_maxima, grid, blocks, maxima, maxima.numel(), blocks.shape[2], _MAXIMA_PER_PROGRAM)
    launch(gpu, _pick_best, (len(out),), blocks, maxima, out, *blocks.shape[1:], num_warps=8)
    return out
