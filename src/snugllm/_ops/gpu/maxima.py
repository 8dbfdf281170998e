"""Maxima of short rows. Sampling takes them over all logits, and torch needs several times as long."""

import triton
import triton.language as tl
from torch import Tensor

from snugllm._ops.gpu.card import Card
from snugllm._ops.gpu.launch import await_inputs, launch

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
    launch(card, _row_maxima, (triton.cdiv(out.numel(), _ROWS),), x, out, out.numel(), x.shape[-1], _ROWS)
    return out
