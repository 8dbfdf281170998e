"""LoRA's products in Triton: both for a few rows, and the second where tiles.py cannot serve."""

from itertools import accumulate

import torch
import triton
import triton.language as tl
from torch import Tensor

from snugllm._config.model.spec import Activation
from snugllm._ops.gpu.activation import activate
from snugllm._ops.gpu.info import GpuInfo, cdiv, dot, next_power_of_2, padded, rounded
from snugllm._ops.gpu.launch import await_inputs, launch
from snugllm._ops.gpu.matvec import choose_shape, load_rows, products
from snugllm._ops.interface import LowRank

MOST_LONE_ROWS = 8  # up to here, each row goes by itself, without the tensor cores
_TILE = 16
_WARPS = 4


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
def _factors(b, columns, live, own, corner, OUTPUTS: tl.constexpr, RANK: tl.constexpr, PIECE: tl.constexpr):
    """[places * ranks, columns] of b. A PIECE is so many places and ranks, from those in `corner` on."""
    index = tl.arange(0, PIECE[0] * PIECE[1])
    places, ranks = corner[0] + index // PIECE[1], corner[1] + index % PIECE[1]
    wanted = (tl.max((own[:, None] == places[None, :]).to(tl.int32), 0) > 0) & (ranks < RANK)
    starts = b + (places * RANK + ranks).to(tl.int64)[:, None] * OUTPUTS
    return tl.load(starts + columns[None, :], mask=wanted[:, None] & live[None, :], other=0.0)


@triton.jit
def _updated(
    total, factors, starts, term_stride, own, corner, TERMS: tl.constexpr, RANK: tl.constexpr,
    PIECE: tl.constexpr,
):  # fmt: skip
    """`total`, plus a piece's factors times the rows' own parts of `shrunk`, which begin at `starts`."""
    terms, ranks = tl.arange(0, padded(TERMS))[:, None], corner[1] + tl.arange(0, PIECE[1])[None, :]
    cells, mask = terms * term_stride + ranks, (terms < TERMS) & (ranks < RANK)
    if total.shape[0] == 1:
        shrunk = tl.load(starts[:, None] + cells, mask=mask & (own >= 0)[:, None], other=0.0).to(tl.float32)
        return total + tl.sum(tl.sum(shrunk, 0)[:, None] * factors.to(tl.float32), 0, keep_dims=True)
    else:
        cells, mask = starts[None, :, None] + cells[:, None, :], mask[:, None, :] & (own >= 0)[None, :, None]
        shrunk = tl.sum(tl.load(cells, mask=mask, other=0.0).to(tl.float32), 0)
        is_own = own[:, None, None] == corner[0] + tl.arange(0, PIECE[0])[None, :, None]
        spread = rounded(tl.where(is_own, shrunk[:, None, :], 0.0), factors.dtype)
        return dot(tl.reshape(spread, (total.shape[0], factors.shape[0])), factors, total)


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
    RANK: tl.constexpr, TERMS: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, PIECE: tl.constexpr,
    PDL: tl.constexpr,
):  # fmt: skip
    """With an UP_MODULE, BORDERS are those of the gate, and its up columns lie WIDTH further on."""
    WIDTH: tl.constexpr = BORDERS[len(BORDERS) - 1]
    OUTPUTS: tl.constexpr = WIDTH if UP_MODULE is None else 2 * WIDTH
    columns, live, module = _columns_of(tl.program_id(0), BORDERS, COLUMNS)
    rows = tl.program_id(1).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    own = tl.load(adapters + rows, mask=rows < count, other=-1)
    corner = tl.maximum(tl.load(adapters + tl.program_id(1)), 0) if ROWS == 1 else 0, 0
    factors = _factors(b, columns, live, own, corner, OUTPUTS, RANK, PIECE)
    if UP_MODULE is not None:
        up_factors = _factors(b + WIDTH, columns, live, own, corner, OUTPUTS, RANK, PIECE)
    await_inputs(PDL)

    mask, cells = (rows < count)[:, None] & live[None, :], rows[:, None] * base_stride + columns[None, :]
    starts, term_stride = (
        shrunk + rows * shrunk_stride + (module * PLACES + own) * RANK,
        count * shrunk_stride,
    )
    total = tl.load(base + cells, mask=mask, other=0.0).to(tl.float32)
    if gated is not None:
        up = tl.load(gated + rows[:, None] * gated_stride + columns[None, :], mask=mask, other=0.0)
    if UP_MODULE is not None:
        up, up_starts = (
            tl.load(base + WIDTH + cells, mask=mask, other=0.0),
            starts + UP_MODULE * PLACES * RANK,
        )
        up = _updated(up.to(tl.float32), up_factors, up_starts, term_stride, own, corner, TERMS, RANK, PIECE)
    total = _updated(total, factors, starts, term_stride, own, corner, TERMS, RANK, PIECE)
    DEEP: tl.constexpr = (RANK + PIECE[1] - 1) // PIECE[1]
    if ROWS > 1 and (PIECE[0] < PLACES or DEEP > 1):
        for piece in range(1, (PLACES + PIECE[0] - 1) // PIECE[0] * DEEP):
            later = piece // DEEP * PIECE[0], piece % DEEP * PIECE[1]
            if tl.max(((own >= later[0]) & (own < later[0] + PIECE[0])).to(tl.int32)) > 0:
                more = _factors(b, columns, live, own, later, OUTPUTS, RANK, PIECE)
                total = _updated(total, more, starts, term_stride, own, later, TERMS, RANK, PIECE)
                if UP_MODULE is not None:
                    more = _factors(b + WIDTH, columns, live, own, later, OUTPUTS, RANK, PIECE)
                    up = _updated(up, more, up_starts, term_stride, own, later, TERMS, RANK, PIECE)
    if ACTIVATION is not None:
        total = activate(total, ACTIVATION) * up.to(tl.float32)
    tl.store(out + rows[:, None] * WIDTH + columns[None, :], rounded(total, out.dtype.element_ty), mask=mask)


def _expand_shape(rows: int, terms: int, places: int, rank: int) -> tuple[int, int, tuple[int, int], int]:
    """A program's rows and columns, its piece, and its warps."""
    places, rank, terms = map(next_power_of_2, (min(places, 4), rank, terms))
    if rows <= MOST_LONE_ROWS:
        warps = min(rank // _TILE, 8)
        return 1, 2048 * warps // rank, (1, rank), warps
    depth = max(min(rank, 64 // places, 512 // terms), _TILE)
    return 16 if rows <= 16 or terms * depth > 128 else 64, 128, (places, depth), _WARPS


def expand(
    gpu: GpuInfo,
    base: Tensor,
    shrunk: Tensor,
    low_rank: LowRank,
    adapters: Tensor,
    activation: Activation | None = None,
    gated: Tensor | None = None,
) -> Tensor:
    (places, rank, outputs), widths, up_module = low_rank.b.shape, low_rank.widths, None
    if activation is not None and gated is None:
        widths, up_module = (outputs // 2,), len(widths) - 1
    rows, columns, piece, warps = _expand_shape(len(base), len(shrunk), places, rank)
    out = base.new_empty((len(base), sum(widths)))
    launch(
        gpu, _expand, (sum(cdiv(width, columns) for width in widths), cdiv(len(base), rows)), base,
        base.stride(0), shrunk, shrunk.stride(1), low_rank.b, adapters, gated,
        0 if gated is None else gated.stride(0), out, len(base), (0, *accumulate(widths)), up_module,
        activation, places, rank, len(shrunk), rows, columns, piece, num_warps=warps,
    )  # fmt: skip
    return out
