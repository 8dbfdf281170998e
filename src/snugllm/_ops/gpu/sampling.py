"""The two steps of sampling that torch is slow at: maxima of short rows, and the draw from a shortlist."""

import triton
import triton.language as tl
from torch import Tensor

from snugllm._ops.gpu.card import Card, cdiv
from snugllm._ops.gpu.launch import await_inputs, launch
from snugllm._ops.interface import MAX_SHORTLIST, Knobs
from snugllm._ops.reference import sampling as reference

_ROWS = 64


@triton.jit
def _larger(a, b):
    return tl.maximum(a, b, propagate_nan=tl.PropagateNan.ALL)


@triton.jit(do_not_specialize=["count"])
def _row_maxima(x, out, count, WIDTH: tl.constexpr, ROWS: tl.constexpr, CHAINED: tl.constexpr):
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    await_inputs(CHAINED)
    tile = tl.load(x + rows[:, None] * WIDTH + tl.arange(0, WIDTH)[None, :], mask=(rows < count)[:, None])
    maxima = tl.reduce(tile.to(tl.float32), 1, _larger)
    tl.store(out + rows, maxima.to(out.dtype.element_ty), mask=rows < count)


def row_maxima(card: Card, x: Tensor) -> Tensor:
    out = x.new_empty(x.shape[:-1])
    launch(card, _row_maxima, (cdiv(out.numel(), _ROWS),), x, out, out.numel(), x.shape[-1], _ROWS)
    return out


@triton.jit(
    do_not_specialize=["width", "values_stride", "ids_stride"], do_not_specialize_on_alignment=Knobs._fields
)
def _draw(
    values, ids, out, width, values_stride, ids_stride, temperature, top_k, top_p, min_p, uniform,
    BLOCK: tl.constexpr, CHAINED: tl.constexpr,
):  # fmt: skip
    row, ranks = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    await_inputs(CHAINED)
    values += row * values_stride
    gaps = tl.load(values + ranks, mask=ranks < width, other=-float("inf")) - tl.load(values)
    weights = tl.exp(gaps.to(tl.float64) / tl.load(temperature + row))
    kept = (weights > 0) & (weights >= tl.load(min_p + row)) & (ranks < tl.load(top_k + row))
    mass = tl.cumsum(tl.where(kept, weights, 0.0), 0)
    total = tl.max(tl.where(kept, mass, 0.0))
    nucleus = tl.min(tl.where(kept & (mass >= total * tl.load(top_p + row)), mass, total))
    rank = tl.min(tl.where(kept & (mass > nucleus * tl.load(uniform + row)), ranks, width - 1))
    tl.store(out + row, tl.load(ids + row * ids_stride + rank))


def draw(card: Card, values: Tensor, ids: Tensor, knobs: Knobs) -> Tensor:
    rows, width = values.shape
    if width > MAX_SHORTLIST:
        return reference.draw(values, ids, knobs)
    out = ids.new_empty(rows)
    launch(
        card, _draw, (rows,), values, ids, out, width, values.stride(0), ids.stride(0), *knobs, MAX_SHORTLIST
    )
    return out
