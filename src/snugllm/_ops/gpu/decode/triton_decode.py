"""Attends to KV splits in Triton: any head size, any GPU, and the interpreter.

The queries that meet one KV head are its *columns*: column c is head `c % GROUP` of the run's row
`c // GROUP`.
"""

import triton
import triton.language as tl
from torch import Tensor

from snugllm._kv_cache.layout import GroupLayout
from snugllm._ops.gpu.cache_rows import KEYS, SINK_TOKENS, VALUES, cache_arguments, load_side, locate
from snugllm._ops.gpu.codec import MIN_SCALE, is_integer, plane_of, plane_unit
from snugllm._ops.gpu.decode.kv_splits import SPLIT_FIELDS, Demand, KvSplits, Partials, empty_partials
from snugllm._ops.gpu.info import LOG2_E, GpuInfo, cdiv, dot, next_power_of_2, padded
from snugllm._ops.gpu.launch import await_inputs, launch
from snugllm._ops.layer_cache import AttentionLayer

_DEPTH = tl.constexpr(16)  # the shortest sum that a dot accepts


@triton.jit
def _load_query(query, live_columns, DIM: tl.constexpr, ROWS: tl.constexpr):
    """The query as one [words, columns] matrix for each plane, and each column's sum."""
    words = tl.arange(0, padded(DIM // ROWS.planes, _DEPTH))
    mask = (words[:, None] < DIM // ROWS.planes) & live_columns[None, :]
    planes = ()
    total = tl.zeros(live_columns.shape, tl.float32)
    for plane in tl.static_range(ROWS.planes):
        part = tl.load(query[None, :] + (words[:, None] * ROWS.planes + plane), mask=mask, other=0.0)
        total += tl.sum(part.to(tl.float32), 0)
        planes += (part,)
    return planes, total


@triton.jit
def _scores(words, step, low, query, query_sum, ROWS: tl.constexpr):
    """[tokens, columns]. Scales apply to this small result, never to the tile."""
    scores = tl.zeros((words.shape[0], query_sum.shape[0]), tl.float32)
    for plane in tl.static_range(ROWS.planes):
        scores += dot(plane_of(words, ROWS, plane), query[plane], None) * plane_unit(ROWS.code, plane)
    scores *= step[:, None]
    if is_integer(ROWS.code):
        scores += low[:, None] * query_sum[None, :]
    return scores


@triton.jit(do_not_specialize=["query_len", "column_tiles"])
def _attend_splits(
    queries, splits, means, log_sums, query_len, column_tiles, score_scale, codes, scales, table,
    table_stride, precise_codes, precise_scales, precise_table, precise_table_stride, ROWS: tl.constexpr,
    PRECISE_ROWS: tl.constexpr, KV_HEADS: tl.constexpr, GROUP: tl.constexpr, WINDOW: tl.constexpr,
    COLUMNS: tl.constexpr, TILE: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """One split, for some columns of one KV head. Precise copies are a second part, with its own program."""
    job, part = tl.program_id(0) // column_tiles, tl.program_id(1)
    entry, head = job // KV_HEADS, job % KV_HEADS
    columns = tl.program_id(0) % column_tiles * COLUMNS + tl.arange(0, COLUMNS)
    rows, q_heads = columns // GROUP, head * GROUP + columns % GROUP
    await_inputs(PDL)
    split = splits + SPLIT_FIELDS * entry
    run, slot, start, end = tl.load(split), tl.load(split + 1), tl.load(split + 2), tl.load(split + 3)
    if start >= end:
        return
    position = tl.load(split + 4)
    sources = (run * query_len + rows) * (KV_HEADS * GROUP) + q_heads
    targets = ((entry * tl.num_programs(1) + part) * query_len + rows) * (KV_HEADS * GROUP) + q_heads
    outputs = means + targets.to(tl.int64) * ROWS.value_dim, log_sums + targets
    work = sources, outputs, head, position + rows, rows < query_len, score_scale
    RECENT: tl.constexpr = ROWS.recent_tokens
    if part == 0:
        reach = start, end, start
        if RECENT:
            reach = tl.maximum(start, SINK_TOKENS), tl.minimum(end, position + query_len - RECENT), start
        _attend(queries, work, reach, codes, scales, table + slot * table_stride, ROWS, WINDOW, RECENT, TILE)
    elif RECENT:
        # The sinks are read as if they lay just before the recent tokens.
        recent = tl.minimum(tl.maximum(position + 1 - RECENT, start), end)
        sinks = tl.where(start < SINK_TOKENS, tl.minimum(recent, SINK_TOKENS), 0)
        copies = precise_table + slot * precise_table_stride
        _attend(
            queries, work, (recent - sinks, end, recent), precise_codes, precise_scales, copies, PRECISE_ROWS,
            WINDOW, RECENT, padded(TILE // 2, _DEPTH),
        )  # fmt: skip


@triton.jit
def _visible(own, positions, ROWS: tl.constexpr, WINDOW: tl.constexpr, RECENT: tl.constexpr):
    """[tokens, columns]: whether a column reads a token in this format. `own` is each column's position."""
    ages = own[None, :] - positions[:, None]
    visible = ages >= 0 if WINDOW is None else (ages >= 0) & (ages < WINDOW)
    if RECENT:
        precise = (ages < RECENT) | (positions < SINK_TOKENS)[:, None]
        visible &= ~precise if ROWS.recent_tokens else precise
    return visible


@triton.jit
def _attend(
    queries, work, reach, codes, scales, slot_table, ROWS: tl.constexpr, WINDOW: tl.constexpr,
    RECENT: tl.constexpr, TILE: tl.constexpr,
):  # fmt: skip
    """The online softmax over [start, end), in one format. Tokens lie on the long side of both dots."""
    sources, outputs, head, own, live_columns, score_scale = work
    start, end, sinks_end = reach
    COMPACT: tl.constexpr = ROWS.key_dim < ROWS.value_dim
    COLUMNS: tl.constexpr = own.shape[0]
    WORDS: tl.constexpr = ROWS.value_dim // ROWS.planes
    query = queries + sources * (ROWS.key_dim + ROWS.value_dim * COMPACT)
    key_query, key_query_sum = _load_query(query, live_columns, ROWS.key_dim, ROWS)
    if COMPACT:
        value_query, value_query_sum = _load_query(query + ROWS.key_dim, live_columns, ROWS.value_dim, ROWS)

    peak = tl.full((COLUMNS,), -1e30, tl.float32)
    weights = tl.zeros((TILE, COLUMNS), tl.float32)  # summed over tokens only at the end
    lows = tl.zeros((TILE, COLUMNS), tl.float32)
    sums = ()
    for _plane in tl.static_range(ROWS.planes):
        sums += (tl.zeros((padded(WORDS, _DEPTH), COLUMNS), tl.float32),)
    for first in range(start, end, TILE):
        positions = first + tl.arange(0, TILE)
        live = positions < end
        if RECENT:
            positions = tl.where(positions < sinks_end, positions - start, positions)
        at = locate(slot_table, positions, live, ROWS)
        k, k_step, k_low = load_side(codes, scales, at, head, live, KEYS, ROWS, _DEPTH)
        v, v_step, v_low = load_side(codes, scales, at, head, live, VALUES, ROWS, _DEPTH)
        scores = _scores(k, k_step, k_low, key_query, key_query_sum, ROWS)
        if COMPACT:
            scores += _scores(v, v_step, v_low, value_query, value_query_sum, ROWS)
        visible = live[:, None] & _visible(own, positions, ROWS, WINDOW, RECENT)
        scores = tl.where(visible, scores * score_scale, -float("inf"))

        # The 16-bit operand is a probability times V's step. Track the peak of that, so it cannot underflow.
        v_step = tl.maximum(v_step, MIN_SCALE)[:, None]
        new_peak = tl.maximum(peak, tl.max(scores + tl.log2(v_step), 0))
        decay = tl.exp2(peak - new_peak)[None, :]
        peak = new_peak
        p = tl.exp2(scores - peak[None, :])
        weights = weights * decay + p
        if is_integer(ROWS.code):
            lows = lows * decay + p * v_low[:, None]
        operand = (p * v_step).to(queries.dtype.element_ty)
        updated = ()
        for plane in tl.static_range(ROWS.planes):
            updated += (dot(tl.trans(plane_of(v, ROWS, plane)), operand, sums[plane] * decay),)
        sums = updated

    total, low = tl.maximum(tl.sum(weights, 0), MIN_SCALE), tl.sum(lows, 0)  # a column may have seen nothing
    means, log_sums = outputs
    tl.store(log_sums, peak + tl.log2(total), mask=live_columns)
    words = tl.arange(0, padded(WORDS, _DEPTH))[:, None]
    for plane in tl.static_range(ROWS.planes):
        mean = (sums[plane] * plane_unit(ROWS.code, plane) + low[None, :]) / total[None, :]
        tl.store(
            means[None, :] + words * ROWS.planes + plane, mean, mask=(words < WORDS) & live_columns[None, :]
        )


class TritonDecode:
    """The Triton kernel, shaped for one group and GPU. One variant serves every `query_len`."""

    def __init__(self, gpu: GpuInfo, group: GroupLayout, query_group: int) -> None:
        self._gpu, self._group, self._query_group = gpu, group, query_group
        self._columns = next_power_of_2(max(query_group, 8))
        self._tile = 32 if group.value_dim > 256 or group.format.bits > 8 else 64
        if gpu.shared_memory < 128 * 1024:
            self._tile //= 2

    def demand(self, runs: int, query_len: int) -> Demand:
        programs_per_split = self._group.kv_heads * self._column_tiles(query_len)
        return Demand(max(1, 4 * self._gpu.multiprocessors // programs_per_split))

    def __call__(self, layer: AttentionLayer, queries: Tensor, plan: KvSplits) -> Partials:
        group, column_tiles = self._group, self._column_tiles(plan.query_len)
        parts = 1 if layer.cache.precise is None else 2
        partials = empty_partials(plan, layer, parts)
        launch(
            self._gpu, _attend_splits, (len(plan.splits) * group.kv_heads * column_tiles, parts), queries,
            plan.splits, *partials, plan.query_len, column_tiles, layer.spec.score_scale * LOG2_E,
            **cache_arguments(layer.cache), KV_HEADS=group.kv_heads, GROUP=self._query_group,
            WINDOW=group.window, COLUMNS=self._columns, TILE=self._tile, num_stages=3,
        )  # fmt: skip
        return partials

    def _column_tiles(self, query_len: int) -> int:
        return cdiv(query_len * self._query_group, self._columns)
