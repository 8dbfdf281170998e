"""Flash attention over the scratch memory in Triton: any head size, any GPU, and the interpreter."""

import triton
import triton.language as tl
from torch import Tensor

from snugllm._config.model.spec import LayerSpec
from snugllm._ops.gpu.info import LOG2_E, GpuInfo, cdiv, dot, next_power_of_2, padded, rounded
from snugllm._ops.gpu.launch import await_inputs, launch
from snugllm._ops.gpu.prefill.scratch import (
    PANEL_DIMS,
    TILE,
    ChunkQueries,
    DevicePass,
    offsets_in_tile,
    tile_elements,
)

_MOST_VALUE_DIMS = 256  # what the registers hold. A wider head is split, and each part scores all of K


@triton.jit
def _carried(carry, item, QUERIES: tl.constexpr, PARTS: tl.constexpr, VALUE_DIMS: tl.constexpr):
    """Where this program's peaks, totals and sums wait between two pieces of a context."""
    carry += (tl.load(item + 1) // QUERIES * PARTS + tl.program_id(0) % PARTS) * QUERIES * (VALUE_DIMS + 2)
    rows = tl.arange(0, QUERIES)
    sums = carry + 2 * QUERIES + rows[:, None] * VALUE_DIMS + tl.arange(0, VALUE_DIMS)[None, :]
    return carry + rows, carry + QUERIES + rows, sums


@triton.jit(do_not_specialize=["first_head", "heads", "tile_count"])
def _attend_items(
    queries, scratch, items, lookahead, out, carry, first_head, heads, tile_count, score_scale,
    Q_HEADS: tl.constexpr, GROUP: tl.constexpr, DIM: tl.constexpr, WINDOW: tl.constexpr,
    QUERIES: tl.constexpr, TOKENS: tl.constexpr, VALUE_DIMS: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    PARTS: tl.constexpr = (DIM + VALUE_DIMS - 1) // VALUE_DIMS
    job = tl.program_id(0)
    item, head = items + job // PARTS // heads * 8, job // PARTS % heads
    scratch += (head * tile_count).to(tl.int64) * tile_elements(DIM)
    await_inputs(PDL)
    packed, length = tl.load(item + 1) + tl.arange(0, QUERIES), tl.load(item + 2)
    tokens = tl.minimum(packed // GROUP, length - 1)
    rows = (tl.load(item) + tokens).to(tl.int64)
    starts = (rows * Q_HEADS + (first_head + head) * GROUP + packed % GROUP) * DIM
    own, ahead = (tl.load(item + 3) + tokens)[:, None], tl.load(lookahead + rows)[:, None]
    dims, value_dims = tl.arange(0, padded(DIM)), job % PARTS * VALUE_DIMS + tl.arange(0, VALUE_DIMS)
    q = tl.load(queries + starts[:, None] + dims[None, :], mask=(dims < DIM)[None, :], other=0.0)

    block = tl.arange(0, TOKENS)
    key_offsets = offsets_in_tile(block[:, None], dims[None, :])
    value_offsets = offsets_in_tile(block[:, None], value_dims[None, :]) + tile_elements(DIM) // 2
    peaks = tl.full((QUERIES,), -1e30, tl.float32)
    totals = tl.zeros((QUERIES,), tl.float32)
    sums = tl.zeros((QUERIES, VALUE_DIMS), tl.float32)
    if carry is not None and tl.load(item + 6):
        carried = _carried(carry, item, QUERIES, PARTS, VALUE_DIMS)
        peaks, totals, sums = tl.load(carried[0]), tl.load(carried[1]), tl.load(carried[2])
    for step in range(tl.load(item + 4) * (TILE // TOKENS), tl.load(item + 5) * (TILE // TOKENS)):
        first = step * TOKENS
        base = scratch + (first // TILE).to(tl.int64) * tile_elements(DIM) + first % TILE * PANEL_DIMS
        k = tl.load(base + key_offsets, mask=(dims < DIM)[None, :], other=0.0)
        v = tl.load(base + value_offsets, mask=(value_dims < DIM)[None, :], other=0.0)
        ages = own - (first + block)[None, :]
        visible = ages >= 0 if WINDOW is None else (ages >= -ahead) & (ages < WINDOW)
        scores = tl.where(visible, dot(q, tl.trans(k), None) * score_scale, -float("inf"))
        new_peaks = tl.maximum(peaks, tl.max(scores, 1))
        decay, p = tl.exp2(peaks - new_peaks), tl.exp2(scores - new_peaks[:, None])
        peaks, totals = new_peaks, totals * decay + tl.sum(p, 1)
        sums = dot(rounded(p, v.dtype, False), v, sums * decay[:, None])
    if carry is not None and tl.load(item + 7):
        carried = _carried(carry, item, QUERIES, PARTS, VALUE_DIMS)
        tl.store(carried[0], peaks)
        tl.store(carried[1], totals)
        tl.store(carried[2], sums)
    else:
        tl.store(
            out + starts[:, None] + value_dims[None, :],
            rounded(sums / totals[:, None], out.dtype.element_ty),
            mask=(packed < length * GROUP)[:, None] & (value_dims < DIM)[None, :],
        )


class TritonPrefill:
    """The Triton kernel, with the largest tiles that the GPU's shared memory holds."""

    compact = False  # it reads whole keys
    takes_raw_queries = reads_in_place = bfloat_values = False

    def __init__(self, gpu: GpuInfo, spec: LayerSpec) -> None:
        self._gpu, self._spec = gpu, spec
        dims = next_power_of_2(spec.head_dim)
        self._value_dims = min(dims, _MOST_VALUE_DIMS)
        shapes = ((128, 64, 2), (128, 32, 2), (64, 32, 2), (64, 16, 2), (32, 16, 2), (16, 16, 1))
        self.item_queries, self._tokens, self._stages = next(
            (queries, tokens, stages)
            for queries, tokens, stages in shapes
            if 2 * (queries * (dims + tokens) + stages * tokens * (dims + self._value_dims))
            < gpu.shared_memory
        )

    def __call__(
        self, queries: ChunkQueries, scratch: Tensor, carry: Tensor | None, work: DevicePass, out: Tensor
    ) -> None:
        spec = self._spec
        jobs = len(work.items) * len(work.heads) * cdiv(spec.head_dim, self._value_dims)
        launch(
            self._gpu, _attend_items, (jobs,), queries.heads, scratch, work.items, work.lookahead, out, carry,
            work.heads.start, len(work.heads), len(work.tiles), spec.score_scale * LOG2_E, spec.q_heads,
            spec.q_heads // spec.kv_heads, spec.head_dim, spec.window, self.item_queries, self._tokens,
            self._value_dims, num_stages=self._stages, num_warps=8 if self.item_queries > 64 else 4,
        )  # fmt: skip
