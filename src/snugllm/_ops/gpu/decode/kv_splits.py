"""Cuts the rows' contexts into KV splits, and merges what the splits found.

The plan is made on the device, from the lengths there: a CUDA graph fixes only the greatest number of splits.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from snugllm._kv_cache.layout import TOKEN_GRAIN
from snugllm._ops.batch import InputBatch
from snugllm._ops.gpu.basis import from_stored, load_head_basis
from snugllm._ops.gpu.info import GpuInfo, cdiv, padded, rounded
from snugllm._ops.gpu.launch import await_inputs, launch
from snugllm._ops.layer_cache import LayerCache

_GRAIN = tl.constexpr(TOKEN_GRAIN)
_MIN_GRAINS = tl.constexpr(4)  # a shorter split costs more to merge than it saves
_BLOCK = tl.constexpr(256)
# The most splits per row, on average; then how many a merge reads at once, and with how many warps.
_MERGE_SHAPES = ((4, 4, 1), (24, 16, 4), (float("inf"), 64, 8))


class KvSplits(NamedTuple):
    """Splits begin on a multiple of 16 tokens, but for a row's first, which begins where its window does."""

    splits: Tensor  # int32 [entries, 4]: row, slot, start, end. Unused entries are empty, and come last
    by_row: Tensor  # int32 [rows, 2]: first entry, number of entries


class Partials(NamedTuple):
    """What each query head found in each split."""

    means: Tensor  # float32 [entries, heads, head dim], in the basis of the stored codes
    log_sums: Tensor  # float32 [entries, heads]: log2 of the sum of the softmax's terms


@triton.jit
def _extent(position, WINDOW: tl.constexpr):
    """A row's first visible position, and how many grains its context touches."""
    first = position * 0 if WINDOW is None else tl.maximum(position + 1 - WINDOW, 0)
    return first, position // _GRAIN + 1 - first // _GRAIN


@triton.jit
def _split_count(grains, splits_per_grain):
    """A row's share of the splits, by its length. Rounding down keeps equal rows within one wave."""
    share = (grains * splits_per_grain).to(tl.int32)
    return tl.maximum(tl.minimum(share, (grains + _MIN_GRAINS - 1) // _MIN_GRAINS), 1)


@triton.jit(do_not_specialize=["target", "entries"], do_not_specialize_on_alignment=["slots", "positions"])
def _plan_splits(slots, positions, splits, by_row, target, entries, WINDOW: tl.constexpr, PDL: tl.constexpr):
    row, rows, block = tl.program_id(0), tl.num_programs(0), tl.arange(0, _BLOCK)
    await_inputs(PDL)
    total = 0
    for base in range(0, rows, _BLOCK):
        _, others = _extent(tl.load(positions + base + block, mask=base + block < rows, other=0), WINDOW)
        total += tl.sum(tl.where(base + block < rows, others, 0))
    splits_per_grain = (target + 0.5) / total
    first_entry = 0
    for base in range(0, row, _BLOCK):
        _, others = _extent(tl.load(positions + base + block, mask=base + block < row, other=0), WINDOW)
        first_entry += tl.sum(tl.where(base + block < row, _split_count(others, splits_per_grain), 0))

    position, slot = tl.load(positions + row), tl.load(slots + row)
    first, grains = _extent(position, WINDOW)
    count = _split_count(grains, splits_per_grain)
    tl.store(by_row + 2 * row, first_entry)
    tl.store(by_row + 2 * row + 1, count)
    # The last row also empties the unused entries.
    written = tl.where(row == rows - 1, entries - first_entry, count)
    for base in range(0, written, _BLOCK):
        index = base + block
        start = (first // _GRAIN + index * grains // count) * _GRAIN
        end = (first // _GRAIN + (index + 1) * grains // count) * _GRAIN
        entry, mask = splits + 4 * (first_entry + index), index < written
        tl.store(entry, row, mask=mask)
        tl.store(entry + 1, slot, mask=mask)
        tl.store(entry + 2, tl.maximum(start, first), mask=mask)
        tl.store(entry + 3, tl.where(index < count, tl.minimum(end, position + 1), 0), mask=mask)


def plan_splits(gpu: GpuInfo, batch: InputBatch, window: int | None, target: int) -> KvSplits:
    """Cut the decode rows' contexts into about `target` splits of similar length; at least one a row."""
    rows = batch.decode_rows
    entries = target + rows - 1
    if window is not None:
        entries = min(entries, rows * cdiv(cdiv(window, TOKEN_GRAIN) + 1, _MIN_GRAINS.value))
    plan = KvSplits(batch.slots.new_empty((entries, 4)), batch.slots.new_empty((rows, 2)))
    launch(gpu, _plan_splits, (rows,), batch.slots, batch.positions, *plan, target, entries, window)
    return plan


def empty_partials(plan: KvSplits, q_heads: int, head_dim: int) -> Partials:
    shape = (len(plan.splits), q_heads)
    return Partials(
        *(plan.splits.new_empty(size, dtype=torch.float32) for size in ((*shape, head_dim), shape))
    )


@triton.jit
def _merge_splits(
    means, log_sums, by_row, bases, out, HEADS: tl.constexpr, GROUP: tl.constexpr, DIM: tl.constexpr,
    ROTATED: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    row, head, dims = tl.program_id(0), tl.program_id(1), tl.arange(0, padded(DIM))
    basis = None if bases is None else load_head_basis(bases, head // GROUP, DIM)
    await_inputs(PDL)
    first_entry, count = tl.load(by_row + 2 * row), tl.load(by_row + 2 * row + 1)
    peak, total, sums = -1e30, 0.0, tl.zeros((1, padded(DIM)), tl.float32)
    for base in range(0, count, BLOCK):
        index = base + tl.arange(0, BLOCK)[:, None]
        entries, live = (first_entry + index) * HEADS + head, index < count
        mean = tl.load(means + entries * DIM + dims[None, :], mask=live & (dims < DIM)[None, :], other=0.0)
        log_sum = tl.load(log_sums + entries, mask=live, other=-float("inf"))
        new_peak = tl.maximum(peak, tl.max(log_sum))
        decay, weights = tl.exp2(peak - new_peak), tl.exp2(log_sum - new_peak)
        peak, total = new_peak, total * decay + tl.sum(weights)
        sums = sums * decay + tl.sum(mean * weights, 0, keep_dims=True)
    merged = from_stored(sums / total, basis, DIM, ROTATED)
    target = out + (row * HEADS + head) * DIM + dims[None, :]
    tl.store(target, rounded(merged, out.dtype.element_ty), mask=(dims < DIM)[None, :])


def merge_splits(gpu: GpuInfo, plan: KvSplits, partials: Partials, cache: LayerCache, out: Tensor) -> None:
    """Write each decode row's attention to `out`, in the model's own basis."""
    rows, heads, group = len(plan.by_row), partials.means.shape[1], cache.group
    block, warps = next(shape for most, *shape in _MERGE_SHAPES if len(plan.splits) <= most * rows)
    launch(
        gpu, _merge_splits, (rows, heads), *partials, plan.by_row, cache.value_basis, out, heads,
        heads // group.kv_heads, group.value_dim, group.format.rotated, block, num_warps=warps,
    )  # fmt: skip
