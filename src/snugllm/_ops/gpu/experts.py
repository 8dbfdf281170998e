"""Runs the routed experts as two grouped matrix products, whose tiles are found on the device."""

from dataclasses import dataclass

import triton
import triton.language as tl
from torch import Tensor

from snugllm._ops.gpu.activation import activate
from snugllm._ops.gpu.card import Card, dot, padded, rounded
from snugllm._ops.gpu.launch import await_inputs, launch
from snugllm._ops.gpu.matvec import matvec
from snugllm._ops.gpu.routing import Rosters, Routes, list_pairs
from snugllm._ops.interface import Experts
from snugllm._spec.model import Activation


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


def choose_tiles(card: Card, pairs_per_expert: float) -> tuple[Tile, Tile]:
    def fitted(tile: Tile) -> Tile:
        stages = min(tile.stages, card.shared_memory // (2 * tile.depth * (tile.pairs + tile.width)))
        return Tile(tile.pairs, tile.width, tile.depth, tile.warps, stages)

    first, second = next(tiles for most, *tiles in _TILES if pairs_per_expert <= most)
    return fitted(first), fitted(second)


@triton.jit(do_not_specialize=["rows"])
def _grouped_product(
    x, weights, shares, out, rosters, counts, rows, EXPERTS: tl.constexpr, PER_ROW: tl.constexpr,
    INPUTS: tl.constexpr, OUTPUTS: tl.constexpr, ACTIVATION: tl.constexpr, PAIRS: tl.constexpr,
    WIDTH: tl.constexpr, DEPTH: tl.constexpr, CHAINED: tl.constexpr,
):  # fmt: skip
    """With an activation, x has a row per token and the weights stack gate over up. Else, a row per pair."""
    STACK: tl.constexpr = 1 if ACTIVATION is None else 2
    COLUMNS: tl.constexpr = WIDTH // STACK
    BLOCKS: tl.constexpr = (OUTPUTS + COLUMNS - 1) // COLUMNS
    tile, block, experts = (
        tl.program_id(0) // BLOCKS,
        tl.program_id(0) % BLOCKS,
        tl.arange(0, padded(EXPERTS)),
    )
    await_inputs(CHAINED)
    sizes = tl.load(counts + experts, mask=experts < EXPERTS, other=0)
    tiles = (sizes + PAIRS - 1) // PAIRS
    passed = tl.cumsum(tiles) <= tile
    expert = tl.sum(passed.to(tl.int32))
    if expert >= EXPERTS:
        return
    places = (tile - tl.sum(tl.where(passed, tiles, 0))) * PAIRS + tl.arange(0, PAIRS)
    live = places < tl.load(counts + expert)
    pairs = tl.load(rosters + expert * rows + places, mask=live, other=0)

    # A gate's row lies next to its up row, so that one thread ends up with both results.
    lanes, depth = tl.arange(0, WIDTH), tl.arange(0, DEPTH)
    weight_rows = lanes % STACK * OUTPUTS + tl.minimum(block * COLUMNS + lanes // STACK, OUTPUTS - 1)
    weights += expert.to(tl.int64) * (STACK * OUTPUTS * INPUTS)
    right = weights + (weight_rows[None, :] * INPUTS + depth[:, None])
    left = (
        x
        + (pairs if ACTIVATION is None else pairs // PER_ROW).to(tl.int64)[:, None] * INPUTS
        + depth[None, :]
    )
    y = tl.zeros((PAIRS, WIDTH), tl.float32)
    for first in range(0, INPUTS, DEPTH):
        if INPUTS % DEPTH == 0:
            y = dot(tl.load(left + first, mask=live[:, None], other=0.0), tl.load(right + first), y)
        else:
            real = first + depth < INPUTS
            a = tl.load(left + first, mask=live[:, None] & real[None, :], other=0.0)
            y = dot(a, tl.load(right + first, mask=real[:, None], other=0.0), y)

    if ACTIVATION is None:
        y *= tl.load(shares + pairs)[:, None]
    else:
        gate, up = tl.split(tl.reshape(y, (PAIRS, COLUMNS, 2)))
        y = activate(gate, ACTIVATION) * up
    columns = block * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    target = out + pairs.to(tl.int64)[:, None] * OUTPUTS + columns
    tl.store(target, rounded(y, out.dtype.element_ty), mask=live[:, None] & (columns < OUTPUTS))


def grouped_product(
    card: Card,
    x: Tensor,
    weights: Tensor,
    activation: Activation | None,
    routes: Routes,
    rosters: Rosters,
    tile: Tile,
) -> Tensor:
    """[pairs, outputs]"""
    (rows, per_row), (experts, weight_rows, inputs) = routes.chosen.shape, weights.shape
    pairs = rows * per_row
    out = x.new_empty((pairs, weight_rows // (1 if activation is None else 2)))
    most_tiles = (pairs + min(pairs, experts) * (tile.pairs - 1)) // tile.pairs
    launch(
        card, _grouped_product, (most_tiles * triton.cdiv(weight_rows, tile.width),), x, weights,
        routes.shares, out, *rosters, rows, experts, per_row, inputs, out.shape[1], activation, tile.pairs,
        tile.width, tile.depth, num_warps=tile.warps, num_stages=tile.stages,
    )  # fmt: skip
    return out


def run_experts(card: Card, x: Tensor, routes: Routes, experts: Experts, activation: Activation) -> Tensor:
    """[rows, experts per row, hidden], each part already times its share."""
    if len(x) == 1:
        inner = matvec(card, x, experts.gate_up, activation, chosen=routes.chosen)
        return matvec(card, inner, experts.down, chosen=routes.chosen, shares=routes.shares)[None]
    rosters = list_pairs(card, routes, len(experts.down))
    first, second = choose_tiles(card, routes.chosen.numel() / len(experts.down))
    inner = grouped_product(card, x, experts.gate_up, activation, routes, rosters, first)
    return grouped_product(card, inner, experts.down, None, routes, rosters, second).view(
        *routes.chosen.shape, -1
    )
