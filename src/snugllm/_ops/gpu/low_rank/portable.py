"""LoRA's products in Triton: both for a few rows, and the second where tiles.py cannot serve."""

from itertools import accumulate

import torch
import triton
import triton.language as tl
from torch import Tensor

from snugllm._config.model.spec import Activation
from snugllm._ops.gpu.activation import activate
from snugllm._ops.gpu.info import GpuInfo, cdiv, dot, next_power_of_2, rounded
from snugllm._ops.gpu.launch import await_inputs, launch
from snugllm._ops.gpu.matvec import choose_shape, load_rows, products
from snugllm._ops.interface import LowRank

MOST_LONE_ROWS = 8  # up to here, each row goes by itself, without the tensor cores


@triton.jit
def _shrink_row(
    x, a, adapters, out, INPUTS: tl.constexpr, PLACES: tl.constexpr, RANK: tl.constexpr, ROWS: tl.constexpr,
    COLUMNS: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """As `matvec`, by one module's rows of `a` in the place of one row of x."""
    module, row = tl.program_id(1), tl.program_id(2)
    place = tl.load(adapters + row)
    ranks = (module * PLACES + place) * RANK + tl.program_id(0) * ROWS + tl.arange(0, ROWS).to(tl.int64)
    live = tl.full((ROWS,), 0, tl.int32) <= place
    weights = load_rows(a + ranks * INPUTS, live, INPUTS, COLUMNS, "")
    await_inputs(PDL)
    sums = products(weights, load_rows(x + row * INPUTS + ranks * 0, live, INPUTS, COLUMNS, ""))
    tl.store(out + row * tl.num_programs(1) * PLACES * RANK + ranks, sums, mask=live)


def shrink_rows(gpu: GpuInfo, x: Tensor, low_rank: LowRank, adapters: Tensor) -> Tensor:
    modules, places, rank, inputs = low_rank.a.shape
    shape = choose_shape(inputs, 1)
    out = x.new_empty((1, len(x), modules * places * rank), dtype=torch.float32)
    launch(
        gpu, _shrink_row, (rank // shape.rows, modules, len(x)), x.contiguous(), low_rank.a, adapters, out,
        inputs, places, rank, shape.rows, shape.columns, num_warps=shape.warps,
    )  # fmt: skip
    return out


@triton.jit
def _factors(b, columns, live, own, first, OUTPUTS: tl.constexpr, RANK: tl.constexpr, DEPTH: tl.constexpr):
    """[DEPTH, columns] of b, from `first` on along the ranks of all places."""
    ranks = first + tl.arange(0, DEPTH)
    wanted = tl.max((own[:, None] == ranks[None, :] // RANK).to(tl.int32), 0) > 0
    starts = b + ranks.to(tl.int64)[:, None] * OUTPUTS
    return tl.load(starts + columns[None, :], mask=wanted[:, None] & live[None, :], other=0.0)


@triton.jit
def _updated(total, factors, starts, own, first, RANK: tl.constexpr):
    """`total`, plus those factors times the rows of `shrunk` that begin at `starts`."""
    ranks = first + tl.arange(0, factors.shape[0])[None, :]
    shrunk = tl.load(starts[:, None] + ranks, mask=own[:, None] == ranks // RANK, other=0.0).to(tl.float32)
    if total.shape[0] == 1:
        return total + tl.sum(tl.sum(shrunk, 0)[:, None] * factors.to(tl.float32), 0, keep_dims=True)
    else:
        return dot(rounded(shrunk, factors.dtype), factors, total)


@triton.jit
def _columns_of(block, BORDERS: tl.constexpr, COLUMNS: tl.constexpr):
    """A block's columns, which are all of one module; which of them exist; and that module."""
    first, end, module = block * COLUMNS, BORDERS[1], 0
    for i in tl.static_range(1, len(BORDERS) - 1):
        past = first >= BORDERS[i]
        first -= tl.where(past, (COLUMNS - (BORDERS[i] - BORDERS[i - 1]) % COLUMNS) % COLUMNS, 0)
        end, module = tl.where(past, BORDERS[i + 1], end), tl.where(past, i, module)
    columns = first + tl.arange(0, COLUMNS)
    return columns, columns < end, module


@triton.jit(do_not_specialize=["count"])
def _expand(
    base, base_stride, shrunk, shrunk_stride, b, adapters, gated, gated_stride, out, count,
    BORDERS: tl.constexpr, UP_MODULE: tl.constexpr, ACTIVATION: tl.constexpr, PLACES: tl.constexpr,
    RANK: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """With an UP_MODULE, BORDERS are those of the gate, and its up columns lie WIDTH further on."""
    WIDTH: tl.constexpr = BORDERS[len(BORDERS) - 1]
    OUTPUTS: tl.constexpr = WIDTH if UP_MODULE is None else 2 * WIDTH
    columns, live, module = _columns_of(tl.program_id(0), BORDERS, COLUMNS)
    rows = tl.program_id(1).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    own = tl.load(adapters + rows, mask=rows < count, other=-1)
    first = tl.maximum(tl.load(adapters + tl.program_id(1)), 0) * RANK if ROWS == 1 else 0
    factors = _factors(b, columns, live, own, first, OUTPUTS, RANK, DEPTH)
    if UP_MODULE is not None:
        up_factors = _factors(b + WIDTH, columns, live, own, first, OUTPUTS, RANK, DEPTH)
    await_inputs(PDL)

    mask, cells = (rows < count)[:, None] & live[None, :], rows[:, None] * base_stride + columns[None, :]
    starts = shrunk + rows * shrunk_stride + module * PLACES * RANK
    total = tl.load(base + cells, mask=mask, other=0.0).to(tl.float32)
    if gated is not None:
        up = tl.load(gated + rows[:, None] * gated_stride + columns[None, :], mask=mask, other=0.0)
    if UP_MODULE is not None:
        up_starts = starts + UP_MODULE * PLACES * RANK
        up = tl.load(base + WIDTH + cells, mask=mask, other=0.0).to(tl.float32)
        up = _updated(up, up_factors, up_starts, own, first, RANK)
    total = _updated(total, factors, starts, own, first, RANK)
    if ROWS > 1 and PLACES * RANK > DEPTH:
        for later in range(DEPTH, PLACES * RANK, DEPTH):
            more = _factors(b, columns, live, own, later, OUTPUTS, RANK, DEPTH)
            total = _updated(total, more, starts, own, later, RANK)
            if UP_MODULE is not None:
                more = _factors(b + WIDTH, columns, live, own, later, OUTPUTS, RANK, DEPTH)
                up = _updated(up, more, up_starts, own, later, RANK)
    if ACTIVATION is not None:
        total = activate(total, ACTIVATION) * up.to(tl.float32)
    tl.store(out + rows[:, None] * WIDTH + columns[None, :], rounded(total, out.dtype.element_ty), mask=mask)


def _expand_shape(rows: int, places: int, rank: int) -> tuple[int, int, int, int]:
    """A program's rows, columns, depth and warps."""
    if rows > MOST_LONE_ROWS:
        return 16, 128, min(next_power_of_2(places * rank), 64), 4
    depth = next_power_of_2(rank)
    warps = min(depth // 16, 8)
    return 1, 2048 * warps // depth, depth, warps


def expand(
    gpu: GpuInfo,
    base: Tensor,
    shrunk: Tensor,
    low_rank: LowRank,
    adapters: Tensor,
    activation: Activation | None = None,
    gated: Tensor | None = None,
) -> Tensor:
    assert len(shrunk) == 1, "only tiles.py splits a product into terms"
    (places, rank, outputs), widths, up_module = low_rank.b.shape, low_rank.widths, None
    if activation is not None and gated is None:
        widths, up_module = (outputs // 2,), len(widths) - 1
    rows, columns, depth, warps = _expand_shape(len(base), places, rank)
    out = base.new_empty((len(base), sum(widths)))
    launch(
        gpu, _expand, (sum(cdiv(width, columns) for width in widths), cdiv(len(base), rows)), base,
        base.stride(0), shrunk, shrunk.stride(1), low_rank.b, adapters, gated,
        0 if gated is None else gated.stride(0), out, len(base), (0, *accumulate(widths)), up_module,
        activation, places, rank, rows, columns, depth, num_warps=warps,
    )  # fmt: skip
    return out
