"""Chooses each row's experts, and lists each expert's rows. A *pair* is one row with one of its experts.

Routes.chosen      pair     Rosters.pairs    counts
row 0: [2, 0]      0  1     expert 0: [1, 2]   2
row 1: [0, 3]      2  3     expert 1: []       0
                            expert 2: [0]      1
                            expert 3: [3]      1
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from snugllm._ops.gpu.info import GpuInfo, padded
from snugllm._ops.gpu.launch import await_inputs, launch
from snugllm._ops.interface import Experts

_SCAN_ROWS = 512


class Routes(NamedTuple):
    chosen: Tensor  # int32 [rows, experts per row]
    shares: Tensor  # float32, of the same shape

    def most_tiles(self, experts: int, size: int) -> int:
        """How many tiles the pairs can need, where no tile mixes experts."""
        pairs = self.chosen.numel()
        return (pairs + min(pairs, experts) * (size - 1)) // size


class Rosters(NamedTuple):
    pairs: Tensor  # int32 [experts, rows]: indices into the flattened `Routes`
    counts: Tensor  # int32 [experts]: how many of them are real


@triton.jit
def _route(logits, scales, chosen, shares, EXPERTS: tl.constexpr, PER_ROW: tl.constexpr, PDL: tl.constexpr):
    tl.static_assert(PER_ROW <= EXPERTS and EXPERTS <= 4096, "an expert's index takes 12 bits of its key")
    row, experts = tl.program_id(0), tl.arange(0, padded(EXPERTS))
    scale = tl.load(scales + experts, mask=experts < EXPERTS, other=0.0).to(tl.float32)
    await_inputs(PDL)
    scores = tl.load(logits + row * EXPERTS + experts, mask=experts < EXPERTS, other=0.0).to(tl.float32)
    # The logits had 16 bits, which leaves room for the expert's index. So no two keys tie, even for NaN.
    bits = scores.to(tl.int32, bitcast=True)
    keys = tl.where(bits < 0, bits ^ 0x7FFFFFFF, bits) & -4096 | 4095 - experts
    keys = tl.where(experts < EXPERTS, keys, -(2**31))
    ranks = tl.full(experts.shape, PER_ROW, tl.int32)
    for rank in tl.static_range(PER_ROW):
        best = keys == tl.max(keys)
        ranks, keys = tl.where(best, rank, ranks), tl.where(best, -(2**31), keys)
    taken = ranks < PER_ROW
    weights = tl.where(taken, tl.exp(scores - tl.max(tl.where(taken, scores, -float("inf")))), 0.0)
    tl.store(chosen + row * PER_ROW + ranks, experts, mask=taken)
    tl.store(shares + row * PER_ROW + ranks, weights / tl.sum(weights) * scale, mask=taken)


def route(gpu: GpuInfo, logits: Tensor, experts: Experts) -> Routes:
    shape = (len(logits), experts.per_token)
    routes = Routes(logits.new_empty(shape, dtype=torch.int32), logits.new_empty(shape, dtype=torch.float32))
    rows, count = logits.shape
    launch(gpu, _route, (rows,), logits, experts.scales, *routes, count, experts.per_token, num_warps=1)
    return routes


@triton.jit(do_not_specialize=["rows"])
def _list_pairs(chosen, pairs, counts, rows, PER_ROW: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr):
    expert, ranks = tl.program_id(0), tl.arange(0, padded(PER_ROW))[None, :]
    await_inputs(PDL)
    count = 0
    for first in range(0, rows, BLOCK):
        block = first + tl.arange(0, BLOCK)[:, None]
        cells = block * PER_ROW + ranks
        mine = tl.load(chosen + cells, mask=(block < rows) & (ranks < PER_ROW), other=-1) == expert
        pair = tl.max(tl.where(mine, cells, -1), 1)
        found = (pair >= 0).to(tl.int32)
        tl.store(pairs + expert * rows + count + tl.cumsum(found) - 1, pair, mask=pair >= 0)
        count += tl.sum(found)
    tl.store(counts + expert, count)


@triton.jit
def tile_pairs(rosters, counts, rows, tile, EXPERTS: tl.constexpr, PAIRS: tl.constexpr):
    """A tile's expert, its PAIRS pairs, and which of those are real. Past the last tile, none is."""
    experts = tl.arange(0, padded(EXPERTS))
    sizes = tl.load(counts + experts, mask=experts < EXPERTS, other=0)
    tiles = (sizes + PAIRS - 1) // PAIRS
    passed = tl.cumsum(tiles) <= tile
    expert = tl.sum(passed.to(tl.int32))
    places = (tile - tl.sum(tl.where(passed, tiles, 0))) * PAIRS + tl.arange(0, PAIRS)
    live = places < tl.sum(tl.where(experts == expert, sizes, 0))
    return expert, tl.load(rosters + expert * rows + places, mask=live, other=0), live


def list_pairs(gpu: GpuInfo, routes: Routes, experts: int) -> Rosters:
    rows, per_row = routes.chosen.shape
    rosters = Rosters(routes.chosen.new_empty((experts, rows)), routes.chosen.new_empty(experts))
    launch(gpu, _list_pairs, (experts,), routes.chosen, *rosters, rows, per_row, _SCAN_ROWS, num_warps=8)
    return rosters
