"""Cuts the contexts into KV splits, and merges what the splits found.

A *run* is the `query_len` decode rows of one request. They share its splits, and so one pass over its cache.
The plan is made on the device, from the lengths there: a CUDA graph fixes only the greatest number of splits.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from snugllm._kv_cache.layout import TOKEN_GRAIN, GroupLayout
from snugllm._ops.batch import InputBatch
from snugllm._ops.gpu.basis import from_stored, load_head_basis
from snugllm._ops.gpu.info import GpuInfo, cdiv, padded, rounded
from snugllm._ops.gpu.launch import await_inputs, launch
from snugllm._ops.layer_cache import AttentionLayer, LayerCache

_GRAIN = tl.constexpr(TOKEN_GRAIN)
MIN_GRAINS = tl.constexpr(4)  # a shorter split costs more to merge than it saves
_BLOCK = tl.constexpr(256)
SPLIT_FIELDS = tl.constexpr(8)
# The most partials per row, on average; then how many a merge reads at once, and with how many warps.
_MERGE_SHAPES = ((8, 8, 1), (24, 16, 2), (float("inf"), 32, 4))


class Demand(NamedTuple):
    """What a kernel asks of the plan."""

    splits: int  # about this many in all fill the GPU
    # What precise copies cost a run's first split and its last, in grains of other tokens.
    edge_grains: int = 0
    cuts_lone_run: bool = False  # the only run of a batch needs no plan, which saves a launch


class KvSplits(NamedTuple):
    """Splits begin on a multiple of 16 tokens, but for a run's first, which begins where its window does."""

    # int32 [entries, SPLIT_FIELDS]: run, slot, start, end, the position of the run's first row, and padding.
    # Unused entries are empty, and come last.
    splits: Tensor
    by_run: Tensor  # int32 [runs, 2]: first entry, number of entries
    query_len: int
    # The slot and the position of a run that is left to the kernels to cut. Then nothing above is written.
    lone_run: tuple[Tensor, Tensor] | None


class Partials(NamedTuple):
    """What each query head of each row found in each split. A kernel may give it in several parts."""

    means: Tensor  # [entries * parts, query_len, heads, head dim], in the basis of the stored codes
    log_sums: Tensor  # float32 [entries * parts, query_len, heads]: log2 of the sum of the softmax's terms


@triton.jit
def _extent(positions, runs, live, query_len, WINDOW: tl.constexpr):
    """The first position that a run sees, and how many grains its context touches."""
    position = tl.load(positions + runs * query_len, mask=live, other=0)
    first = position * 0 if WINDOW is None else tl.maximum(position + 1 - WINDOW, 0)
    return first, (position + query_len - 1) // _GRAIN + 1 - first // _GRAIN


@triton.jit
def _split_count(grains, splits_per_grain):
    """A run's share of the splits, by its length. Rounding down keeps equal runs within one wave."""
    share = (grains * splits_per_grain).to(tl.int32)
    return tl.maximum(tl.minimum(share, (grains + MIN_GRAINS - 1) // MIN_GRAINS), 1)


@triton.jit(
    do_not_specialize=["query_len", "target", "edge", "entries"],
    do_not_specialize_on_alignment=["slots", "positions"],
)
def _plan_splits(
    slots,
    positions,
    splits,
    by_run,
    query_len,
    target,
    edge,
    entries,
    WINDOW: tl.constexpr,
    PDL: tl.constexpr,
):
    """`LoneRun` in splits.cu must cut as this does."""
    run, runs, block = tl.program_id(0), tl.num_programs(0), tl.arange(0, _BLOCK)
    await_inputs(PDL)
    total = 0
    for base in range(0, runs, _BLOCK):
        _, others = _extent(positions, base + block, base + block < runs, query_len, WINDOW)
        total += tl.sum(tl.where(base + block < runs, others, 0))
    splits_per_grain = (target + 0.5) / total
    first_entry = 0
    for base in range(0, run, _BLOCK):
        _, others = _extent(positions, base + block, base + block < run, query_len, WINDOW)
        first_entry += tl.sum(tl.where(base + block < run, _split_count(others, splits_per_grain), 0))

    position, slot = tl.load(positions + run * query_len), tl.load(slots + run * query_len)
    first, grains = _extent(positions, run, run < runs, query_len, WINDOW)
    count = _split_count(grains, splits_per_grain)
    tl.store(by_run + 2 * run, first_entry)
    tl.store(by_run + 2 * run + 1, count)
    # The first split and the last give up `edge` grains to the others, and keep at least two.
    edge = tl.maximum(tl.minimum(edge, grains // count - 2), 0)
    origin, stretched = first // _GRAIN - edge, grains + 2 * edge
    # The last run also empties the unused entries.
    written = tl.where(run == runs - 1, entries - first_entry, count)
    for base in range(0, written, _BLOCK):
        index = base + block
        start = (origin + index * stretched // count) * _GRAIN
        end = (origin + (index + 1) * stretched // count) * _GRAIN
        entry, mask = splits + SPLIT_FIELDS * (first_entry + index), index < written
        tl.store(entry, run, mask=mask)
        tl.store(entry + 1, slot, mask=mask)
        tl.store(entry + 2, tl.maximum(start, first), mask=mask)
        tl.store(entry + 3, tl.where(index < count, tl.minimum(end, position + query_len), 0), mask=mask)
        tl.store(entry + 4, position, mask=mask)


def plan_splits(gpu: GpuInfo, batch: InputBatch, window: int | None, demand: Demand) -> KvSplits:
    """Cut the runs' contexts into splits of similar cost; at least one a run."""
    runs = batch.decode_rows // batch.query_len
    entries = demand.splits + runs - 1
    if window is not None:
        most_grains = cdiv(window + batch.query_len - 1, TOKEN_GRAIN) + 1
        entries = min(entries, runs * cdiv(most_grains, MIN_GRAINS.value))
    splits, by_run = batch.slots.new_empty((entries, SPLIT_FIELDS.value)), batch.slots.new_empty((runs, 2))
    lone = runs == 1 and demand.cuts_lone_run  # its empty launch still precompiles the kernel
    launch(
        gpu, _plan_splits, (0 if lone else runs,), batch.slots, batch.positions, splits, by_run,
        batch.query_len, demand.splits, demand.edge_grains, entries, window,
    )  # fmt: skip
    return KvSplits(splits, by_run, batch.query_len, (batch.slots, batch.positions) if lone else None)


def means_dtype(group: GroupLayout) -> torch.dtype:
    """Codes of 8 bits or fewer are weighted in float16, and their means need be no finer."""
    return torch.float16 if group.format.bits <= 8 else torch.float32


def empty_partials(plan: KvSplits, layer: AttentionLayer, parts: int = 1) -> Partials:
    shape = len(plan.splits) * parts, plan.query_len, layer.spec.q_heads
    means = plan.splits.new_empty((*shape, layer.spec.head_dim), dtype=means_dtype(layer.cache.group))
    return Partials(means, means.new_empty(shape, dtype=torch.float32))


@triton.jit(do_not_specialize=["query_len"])
def _merge_splits(
    means, log_sums, by_run, query_len, bases, out, HEADS: tl.constexpr, GROUP: tl.constexpr,
    DIM: tl.constexpr, ROTATED: tl.constexpr, PARTS: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    row, head, dims = tl.program_id(0), tl.program_id(1), tl.arange(0, padded(DIM))
    run, row_in_run = row // query_len, row % query_len
    basis = None if bases is None else load_head_basis(bases, head // GROUP, DIM)
    # The plan was settled before the kernel in heads.py let the next one start.
    first = tl.load(by_run + 2 * run, cache_modifier=".cg") * PARTS
    count = tl.load(by_run + 2 * run + 1, cache_modifier=".cg") * PARTS
    await_inputs(PDL)
    peak, total, sums = -1e30, 0.0, tl.zeros((1, padded(DIM)), tl.float32)
    for base in range(0, count, BLOCK):
        index = base + tl.arange(0, BLOCK)[:, None]
        entries, live = ((first + index) * query_len + row_in_run) * HEADS + head, index < count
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
    group, (count, query_len, heads) = cache.group, partials.log_sums.shape
    runs, parts = len(plan.by_run), count // len(plan.splits)
    block, warps = next(shape for most, *shape in _MERGE_SHAPES if count <= most * runs)
    launch(
        gpu, _merge_splits, (runs * query_len, heads), *partials, plan.by_run, query_len, cache.value_basis,
        out, heads, heads // group.kv_heads, group.value_dim, group.format.rotated, parts, block,
        num_warps=warps,
    )  # fmt: skip
