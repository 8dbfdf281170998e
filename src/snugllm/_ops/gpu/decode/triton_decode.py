"""Attends to splits in Triton: any head size, any GPU, and the interpreter."""

import triton
import triton.language as tl
from torch import Tensor

from snugllm._kv_cache.layout import GroupLayout
from snugllm._ops.gpu.cache_rows import cache_arguments, load_side, locate
from snugllm._ops.gpu.codec import MIN_SCALE, is_integer, plane_of, plane_unit
from snugllm._ops.gpu.decode.kv_splits import KvSplits, Partials
from snugllm._ops.gpu.info import LOG2_E, GpuInfo, dot, padded
from snugllm._ops.gpu.launch import await_inputs, launch
from snugllm._ops.layer_cache import AttentionLayer

_DEPTH = tl.constexpr(16)  # the shortest sum that a dot accepts


@triton.jit
def _load_query(query, live_heads, DIM: tl.constexpr, ROWS: tl.constexpr):
    """The query as one [words, heads] matrix for each plane, and each head's sum."""
    words = tl.arange(0, padded(DIM // ROWS.planes, _DEPTH))
    mask = (words[:, None] < DIM // ROWS.planes) & live_heads[None, :]
    planes = ()
    total = tl.zeros(live_heads.shape, tl.float32)
    for plane in tl.static_range(ROWS.planes):
        part = tl.load(query[None, :] + (words[:, None] * ROWS.planes + plane), mask=mask, other=0.0)
        total += tl.sum(part.to(tl.float32), 0)
        planes += (part,)
    return planes, total


@triton.jit
def _scores(words, step, low, query, query_sum, ROWS: tl.constexpr):
    """[tokens, heads]. Scales apply to this small result, never to the tile."""
    scores = tl.zeros((words.shape[0], query_sum.shape[0]), tl.float32)
    for plane in tl.static_range(ROWS.planes):
        scores += dot(plane_of(words, ROWS, plane), query[plane], None) * plane_unit(ROWS.code, plane)
    scores *= step[:, None]
    if is_integer(ROWS.code):
        scores += low[:, None] * query_sum[None, :]
    return scores


@triton.jit
def _attend_splits(
    queries, splits, means, log_sums, score_scale, keys, values, key_scales, value_scales, table,
    table_stride, ROWS: tl.constexpr, KV_HEADS: tl.constexpr, GROUP: tl.constexpr, TILE: tl.constexpr,
    PDL: tl.constexpr,
):  # fmt: skip
    """One split, for the query heads of one KV head. Tokens lie on the long side of both dots."""
    COMPACT: tl.constexpr = ROWS.key_dim < ROWS.value_dim
    QUERY_DIM: tl.constexpr = ROWS.key_dim + ROWS.value_dim * COMPACT
    HEADS: tl.constexpr = padded(GROUP, 8)
    WORDS: tl.constexpr = ROWS.value_dim // ROWS.planes
    split, head = tl.program_id(0) // KV_HEADS, tl.program_id(0) % KV_HEADS
    await_inputs(PDL)
    row, slot = tl.load(splits + 4 * split), tl.load(splits + 4 * split + 1)
    start, end = tl.load(splits + 4 * split + 2), tl.load(splits + 4 * split + 3)
    if start >= end:
        return
    table += slot * table_stride
    live_heads = tl.arange(0, HEADS) < GROUP
    q_heads = head * GROUP + tl.arange(0, HEADS)
    query = queries + (row * KV_HEADS * GROUP + q_heads) * QUERY_DIM
    key_query, key_query_sum = _load_query(query, live_heads, ROWS.key_dim, ROWS)
    if COMPACT:
        value_query, value_query_sum = _load_query(query + ROWS.key_dim, live_heads, ROWS.value_dim, ROWS)

    peak = tl.full((HEADS,), -1e30, tl.float32)
    weights = tl.zeros((TILE, HEADS), tl.float32)  # summed over tokens only at the end
    lows = tl.zeros((TILE, HEADS), tl.float32)
    sums = ()
    for _plane in tl.static_range(ROWS.planes):
        sums += (tl.zeros((padded(WORDS, _DEPTH), HEADS), tl.float32),)
    for first in range(start, end, TILE):
        positions = first + tl.arange(0, TILE)
        live = positions < end
        slabs, places = locate(table, positions, live, ROWS)
        k, k_step, k_low = load_side(keys, key_scales, slabs, places, head, live, ROWS.key_dim, ROWS, _DEPTH)
        v, v_step, v_low = load_side(
            values, value_scales, slabs, places, head, live, ROWS.value_dim, ROWS, _DEPTH
        )
        scores = _scores(k, k_step, k_low, key_query, key_query_sum, ROWS)
        if COMPACT:
            scores += _scores(v, v_step, v_low, value_query, value_query_sum, ROWS)
        scores = tl.where(live[:, None], scores * score_scale, -float("inf"))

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

    total, low = tl.sum(weights, 0), tl.sum(lows, 0)
    entries = split * KV_HEADS * GROUP + q_heads
    tl.store(log_sums + entries, peak + tl.log2(total), mask=live_heads)
    words = tl.arange(0, padded(WORDS, _DEPTH))[:, None]
    for plane in tl.static_range(ROWS.planes):
        mean = (sums[plane] * plane_unit(ROWS.code, plane) + low[None, :]) / total[None, :]
        target = means + entries[None, :] * ROWS.value_dim + words * ROWS.planes + plane
        tl.store(target, mean, mask=(words < WORDS) & live_heads[None, :])


class TritonDecode:
    """The Triton kernel, shaped for one group and GPU."""

    def __init__(self, gpu: GpuInfo, group: GroupLayout) -> None:
        self._gpu = gpu
        self._tile = 32 if group.value_dim > 256 or group.format.bits > 8 else 64
        if gpu.shared_memory < 128 * 1024:
            self._tile //= 2
        self.target_splits = max(1, 4 * gpu.multiprocessors // group.kv_heads)

    def __call__(self, layer: AttentionLayer, queries: Tensor, plan: KvSplits, partials: Partials) -> None:
        spec = layer.spec
        launch(
            self._gpu, _attend_splits, (len(plan.splits) * spec.kv_heads,),
            queries, plan.splits, *partials, spec.score_scale * LOG2_E, **cache_arguments(layer.cache),
            KV_HEADS=spec.kv_heads, GROUP=spec.q_heads // spec.kv_heads, TILE=self._tile, num_stages=3,
        )  # fmt: skip
