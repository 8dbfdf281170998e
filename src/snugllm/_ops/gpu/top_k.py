"""A row's best logits in two kernels, and with no sort. The method is that of `reference/sampling.py`."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from snugllm._ops.gpu.info import GpuInfo, cdiv, padded
from snugllm._ops.gpu.launch import await_inputs, launch
from snugllm._ops.interface import USUAL_TOP_K, TopK
from snugllm._step import BAD_LOGITS

_MAXIMA_PER_PROGRAM = 64
_BAD_LOGITS = tl.constexpr(BAD_LOGITS)
_LAST = tl.constexpr(-(2**31))  # a key below that of any logit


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
def _keys(logits, real, BITS: tl.constexpr):
    """Integers in the order of the logits, with NaN highest. Only their top BITS are used."""
    x = logits.to(tl.float32)
    bits = x.to(tl.int32, bitcast=True)
    keys = tl.where(x != x, 0x7FFFFFFF, tl.where(bits < 0, -(bits & 0x7FFFFFFF), bits))
    return tl.where(real, keys & -(1 << (32 - BITS)), _LAST)


@triton.jit
def _keep_largest(keys, labels, count, kept, BITS: tl.constexpr):
    """Write the labels of the `count` largest keys to `kept`, unsorted. Among equals, the first win."""
    lowest = tl.full((), _LAST, tl.int32)
    for bit in range(31, 31 - BITS, -1):  # a binary search for the lowest key that is kept
        trial = lowest ^ (tl.full((), 1, tl.int32) << bit)
        lowest = tl.where(tl.sum((keys >= trial).to(tl.int32)) >= count, trial, lowest)
    above, tied = keys > lowest, keys == lowest
    keep = above | tied & (tl.cumsum(tied.to(tl.int32)) <= count - tl.sum(above.to(tl.int32)))
    tl.store(kept + tl.cumsum(keep.to(tl.int32)) - 1, labels, mask=keep)
    tl.debug_barrier()  # other threads read them next


@triton.jit
def _rank_best(
    logits, kept_blocks, kept_ids, values, ids, count, WIDTH: tl.constexpr, MOST: tl.constexpr,
    BITS: tl.constexpr,
):  # fmt: skip
    """Keep the best logits of the kept blocks. A logit's rank is the number that are ahead of it."""
    cells = tl.arange(0, MOST * WIDTH)
    chosen = cells // WIDTH < count
    candidates = tl.load(kept_blocks + cells // WIDTH, mask=chosen, other=0) * WIDTH + cells % WIDTH
    rivals = tl.load(logits + candidates, mask=chosen, other=0.0)
    _keep_largest(_keys(rivals, chosen, BITS), candidates, count, kept_ids, BITS)

    places = tl.arange(0, MOST)
    best_ids = tl.load(kept_ids + places, mask=places < count, other=0)
    best = tl.load(logits + best_ids)
    keys = _keys(best, places < count, BITS)
    others, own = keys[:, None], keys[None, :]
    ahead = tl.where(places[:, None] < places[None, :], others >= own, others > own)
    ranks = tl.sum(ahead.to(tl.int32), 0)
    tl.store(values + ranks, best, mask=places < count)
    tl.store(ids + ranks, best_ids, mask=places < count)


@triton.jit(do_not_specialize=["count"])
def _pick_top_k(
    logits, maxima, scratch, values, ids, peaks, count, BLOCKS: tl.constexpr, WIDTH: tl.constexpr,
    MOST: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    BITS: tl.constexpr = 9 + logits.dtype.element_ty.fp_mantissa_width  # a float32's sign and exponent, too
    row = tl.program_id(0).to(tl.int64)
    logits, values, ids = logits + row * (BLOCKS * WIDTH), values + row * count, ids + row * count
    kept_blocks, kept_ids = scratch + 2 * row * MOST, scratch + (2 * row + 1) * MOST
    await_inputs(PDL)

    blocks = tl.arange(0, padded(BLOCKS))
    tops = tl.load(maxima + row * BLOCKS + blocks, mask=blocks < BLOCKS, other=-float("inf"))
    tl.store(peaks + row, tl.reduce(tops.to(tl.float32), 0, _larger).to(peaks.dtype.element_ty))
    _keep_largest(_keys(tops, blocks < BLOCKS, BITS), blocks, count, kept_blocks, BITS)
    _rank_best(logits, kept_blocks, kept_ids, values, ids, count, WIDTH, MOST, BITS)


@triton.jit
def _pick_best(logits, maxima, out, BLOCKS: tl.constexpr, WIDTH: tl.constexpr, PDL: tl.constexpr):
    row, blocks = tl.program_id(0).to(tl.int64), tl.arange(0, padded(BLOCKS))
    await_inputs(PDL)
    tops = tl.load(maxima + row * BLOCKS + blocks, mask=blocks < BLOCKS, other=-float("inf")).to(tl.float32)
    peak = tl.reduce(tops, 0, _larger)
    ids = tl.min(tl.where(tops == peak, blocks, BLOCKS - 1)) * WIDTH + tl.arange(0, WIDTH)
    best = tl.min(tl.where(tl.load(logits + row * (BLOCKS * WIDTH) + ids).to(tl.float32) == peak, ids, 2**30))
    tl.store(out + row, tl.where(tl.abs(peak) < float("inf"), best, _BAD_LOGITS))


def _maxima_of(gpu: GpuInfo, blocks: Tensor) -> Tensor:
    maxima = blocks.new_empty(blocks.shape[:2])
    grid = (cdiv(maxima.numel(), _MAXIMA_PER_PROGRAM),)
    launch(gpu, _block_maxima, grid, blocks, maxima, maxima.numel(), blocks.shape[2], _MAXIMA_PER_PROGRAM)
    return maxima


def argmax(gpu: GpuInfo, blocks: Tensor) -> Tensor:
    out = blocks.new_empty(len(blocks), dtype=torch.int32)
    launch(gpu, _pick_best, (len(out),), blocks, _maxima_of(gpu, blocks), out, *blocks.shape[1:], num_warps=8)
    return out


def top_k(gpu: GpuInfo, blocks: Tensor, count: int) -> TopK:
    (rows, per_row, width), maxima = blocks.shape, _maxima_of(gpu, blocks)
    scratch = blocks.new_empty((rows, 2, USUAL_TOP_K), dtype=torch.int32)
    shape = rows, count
    out = TopK(blocks.new_empty(shape), blocks.new_empty(shape, dtype=torch.int64), blocks.new_empty(rows))
    launch(
        gpu, _pick_top_k, (rows,), blocks, maxima, scratch, *out, count, per_row, width, USUAL_TOP_K,
        num_warps=16,
    )  # fmt: skip
    return out
