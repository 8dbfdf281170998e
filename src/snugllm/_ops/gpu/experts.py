"""Runs the routed experts as two grouped matrix products, whose tiles are found on the device."""

import functools
from collections.abc import Callable
from dataclasses import dataclass

import triton
import triton.language as tl
from torch import Tensor

from snugllm._config.model.spec import Activation
from snugllm._ops.gpu.activation import activate
from snugllm._ops.gpu.info import GpuInfo, cdiv, dot, rounded
from snugllm._ops.gpu.launch import await_inputs, launch
from snugllm._ops.gpu.matvec import matvec
from snugllm._ops.gpu.packed import eight_bit, fused, warpgroup
from snugllm._ops.gpu.packed.problem import Problem
from snugllm._ops.gpu.packed.unpack import load_packed, matrix_arguments
from snugllm._ops.gpu.routing import Rosters, Routes, list_pairs, tile_pairs
from snugllm._ops.interface import Experts
from snugllm._ops.packed import Matrix, PackedMatrix


@dataclass(frozen=True)
class Tile:
    """A program multiplies `pairs` inputs by `width` rows of weights, `depth` columns at a time."""

    pairs: int
    width: int
    depth: int
    warps: int
    stages: int


# The most pairs per expert, on average, and the tiles of the first and second product for that load.
_TILES = (
    (12, Tile(16, 64, 256, 4, 3), Tile(16, 64, 128, 4, 4)),
    (64, Tile(64, 128, 64, 4, 4), Tile(64, 128, 64, 4, 4)),
    (float("inf"), Tile(128, 256, 64, 8, 4), Tile(128, 256, 64, 8, 4)),
)


def choose_tiles(gpu: GpuInfo, pairs_per_expert: float) -> tuple[Tile, Tile]:
    def fitted(tile: Tile) -> Tile:
        stages = min(tile.stages, gpu.shared_memory // (2 * tile.depth * (tile.pairs + tile.width)))
        return Tile(tile.pairs, tile.width, tile.depth, tile.warps, stages)

    first, second = next(tiles for most, *tiles in _TILES if pairs_per_expert <= most)
    return fitted(first), fitted(second)


@triton.jit(do_not_specialize=["rows"])
def _grouped_product(
    x, shares, out, rosters, counts, rows, column_order, tables, FORMAT: tl.constexpr,
    EXPERTS: tl.constexpr, PER_ROW: tl.constexpr, INPUTS: tl.constexpr, OUTPUTS: tl.constexpr,
    ACTIVATION: tl.constexpr, PAIRS: tl.constexpr, WIDTH: tl.constexpr, DEPTH: tl.constexpr,
    PDL: tl.constexpr,
):  # fmt: skip
    """With an activation, x has a row per token and the weights stack gate over up. Else, a row per pair."""
    STACK: tl.constexpr = 1 if ACTIVATION is None else 2
    tl.static_assert(PAIRS >= 16 and WIDTH >= 16 * STACK and DEPTH >= 16, "the tensor cores' least tile")
    COLUMNS: tl.constexpr = WIDTH // STACK
    BLOCKS: tl.constexpr = (OUTPUTS + COLUMNS - 1) // COLUMNS
    tile, block = tl.program_id(0) // BLOCKS, tl.program_id(0) % BLOCKS
    await_inputs(PDL)
    expert, pairs, live = tile_pairs(rosters, counts, rows, tile, EXPERTS, PAIRS)
    if expert >= EXPERTS:
        return

    # A gate's row lies next to its up row, so that one thread ends up with both results.
    lanes, depth = tl.arange(0, WIDTH), tl.arange(0, DEPTH)
    weight_rows = lanes % STACK * OUTPUTS + tl.minimum(block * COLUMNS + lanes // STACK, OUTPUTS - 1)
    expert = expert.to(tl.int64)
    x += (pairs if ACTIVATION is None else pairs // PER_ROW).to(tl.int64)[:, None] * INPUTS
    y = tl.zeros((PAIRS, WIDTH), tl.float32)
    for first in range(0, INPUTS, DEPTH):
        columns = (first + depth)[None, :]
        real = depth[None, :] >= 0 if INPUTS % DEPTH == 0 else columns < INPUTS
        if FORMAT is None:
            cells = weight_rows[:, None] * INPUTS + columns
            weights = tl.load(tables + expert * (STACK * OUTPUTS * INPUTS) + cells, mask=real, other=0.0)
        else:
            unpacked = load_packed(tables, expert, weight_rows, first, STACK * OUTPUTS, INPUTS, FORMAT, DEPTH)
            weights = rounded(unpacked, out.dtype.element_ty)
        if column_order is not None:
            columns = tl.load(column_order + expert * INPUTS + columns, mask=real, other=0)
        y = dot(tl.load(x + columns, mask=live[:, None] & real, other=0.0), tl.trans(weights), y)

    if ACTIVATION is None:
        y *= tl.load(shares + pairs)[:, None]
    else:
        gate, up = tl.split(tl.reshape(y, (PAIRS, COLUMNS, 2)))
        y = activate(gate, ACTIVATION) * up
    outputs = block * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    target = out + pairs.to(tl.int64)[:, None] * OUTPUTS + outputs
    tl.store(target, rounded(y, out.dtype.element_ty), mask=live[:, None] & (outputs < OUTPUTS))


def grouped_product(
    gpu: GpuInfo,
    x: Tensor,
    weights: Matrix,
    activation: Activation | None,
    routes: Routes,
    rosters: Rosters,
    tile: Tile,
) -> Tensor:
    """[pairs, outputs]"""
    (rows, per_row), (experts, weight_rows, inputs) = routes.chosen.shape, weights.shape
    out = x.new_empty((rows * per_row, weight_rows // (1 if activation is None else 2)))
    order = weights.column_order if isinstance(weights, PackedMatrix) else None
    launch(
        gpu, _grouped_product,
        (routes.most_tiles(experts, tile.pairs) * cdiv(weight_rows, tile.width),), x, routes.shares,
        out, *rosters, rows, order, **matrix_arguments(weights), EXPERTS=experts, PER_ROW=per_row,
        INPUTS=inputs, OUTPUTS=out.shape[1], ACTIVATION=activation, PAIRS=tile.pairs, WIDTH=tile.width,
        DEPTH=tile.depth, num_warps=tile.warps, num_stages=tile.stages,
    )  # fmt: skip
    return out


def run_experts(
    gpu: GpuInfo,
    cuda: bool,
    x: Tensor,
    routes: Routes,
    experts: Experts,
    activation: Activation,
    between: Callable[[], None] = lambda: None,
) -> Tensor:
    """[rows, experts per row, hidden], each part already times its share. Calls `between` the products."""
    gate_up, down = experts.gate_up, experts.down
    if len(x) == 1 and isinstance(gate_up, Tensor) and isinstance(down, Tensor):
        inner = matvec(gpu, x, gate_up, activation, chosen=routes.chosen)
        between()
        return matvec(gpu, inner, down, chosen=routes.chosen, shares=routes.shares)[None]
    rosters = functools.cache(lambda: list_pairs(gpu, routes, gate_up.shape[0]))
    inner = _product(gpu, cuda, x, gate_up, activation, routes, rosters)
    between()
    return _product(gpu, cuda, inner, down, None, routes, rosters).view(*routes.chosen.shape, -1)


def _product(
    gpu: GpuInfo,
    cuda: bool,
    x: Tensor,
    weights: Matrix,
    activation: Activation | None,
    routes: Routes,
    rosters: Callable[[], Rosters],
) -> Tensor:
    """[pairs, outputs], by the kernel that suits the weights and the pairs of an average expert."""
    rows, pairs = len(routes.chosen), routes.chosen.numel()
    load = pairs / weights.shape[0]
    tile = choose_tiles(gpu, load)[0 if activation else 1]
    if isinstance(weights, PackedMatrix):
        problem = Problem.of(weights, x.dtype, activation, pairs // len(x))
        in_cuda = cuda and weights.column_order is None and problem.runs_on(gpu)
        rounds = eight_bit.suits(gpu, weights)
        if in_cuda and rows <= fused.MOST_UNLISTED_ROWS:
            return fused.expert_product(gpu, x, weights, problem, routes, None)
        if in_cuda and gpu.hopper and load > 4:
            e4m3 = rounds and weights.code == "e4m3"
            return warpgroup.expert_product(gpu, x, weights, problem, routes, rosters(), e4m3)
        if rounds and load > 64:
            return eight_bit.product(gpu, x, weights, activation, (routes, rosters()))
        if in_cuda:
            return fused.expert_product(gpu, x, weights, problem, routes, rosters())
        tile = Tile(min(tile.pairs, 64), 64, 64, 4, 2)  # unpacking takes registers
    return grouped_product(gpu, x, weights, activation, routes, rosters(), tile)
