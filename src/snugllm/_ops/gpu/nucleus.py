"""Draws from a whole vocabulary by the method of `reference/nucleus.py`. One program takes one row.

Its passes read only the *live* blocks: those whose maximum reaches the floor.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from snugllm._ops.gpu.adjust import BLOCK, adjusted_blocks
from snugllm._ops.gpu.info import GpuInfo, padded
from snugllm._ops.gpu.launch import await_inputs, launch
from snugllm._ops.gpu.sampling import uniform
from snugllm._ops.interface import FullRows
from snugllm._ops.reference.nucleus import LEAST_WEIGHT, ROUND
from snugllm._step import BAD_LOGITS

_BLOCK, _TILE_BLOCKS = tl.constexpr(BLOCK), tl.constexpr(128)
_LEAST_WEIGHT, _ROUND, _BAD_LOGITS = tl.constexpr(LEAST_WEIGHT), tl.constexpr(ROUND), tl.constexpr(BAD_LOGITS)


@triton.jit
def _list_live(maxima, floor, live):
    """Write the live blocks' numbers, in order. Returns their count."""
    reaching = (maxima >= floor).to(tl.int32)
    tl.debug_barrier()
    tl.store(live + tl.cumsum(reaching) - 1, tl.arange(0, maxima.shape[0]), mask=reaching > 0)
    tl.debug_barrier()
    return tl.sum(reaching)


@triton.jit
def _tile(logits, live, count, first):
    """Some live blocks' logits, and their ids."""
    places = first + tl.arange(0, _TILE_BLOCKS)
    blocks = tl.load(live + places, mask=places < count, other=0)
    ids = blocks[:, None] * _BLOCK + tl.arange(0, _BLOCK)[None, :]
    return tl.load(logits + ids, mask=(places < count)[:, None], other=-float("inf")), ids


@triton.jit
def _split(x, pivot):
    """How many reach the pivot, the least of those, and the largest of the others."""
    reach = x >= pivot
    above, below = tl.min(tl.where(reach, x, float("inf"))), tl.max(tl.where(reach, -float("inf"), x))
    return tl.sum(reach.to(tl.int32)), above, below


@triton.jit
def _kth_largest(maxima, logits, live, count, k, low, high, OF_MAXIMA: tl.constexpr):
    """By bisection, whose bounds snap to values that occur. `low`, if fewer than k reach that."""
    while low < high:
        pivot = (low + high) / 2
        pivot = tl.where(pivot > low, pivot, high)
        if OF_MAXIMA:
            reaching, above, below = _split(maxima, pivot)
        else:
            reaching, above, below = 0, high, low
            for first in range(0, count, _TILE_BLOCKS):
                more, least, largest = _split(_tile(logits, live, count, first)[0], pivot)
                reaching, above, below = reaching + more, tl.minimum(above, least), tl.maximum(below, largest)
        high = tl.where(reaching < k, below, tl.where(reaching == k, above, high))
        low = tl.where(reaching < k, low, above)
    return low


@triton.jit
def _weights(x, ids, peak, temperature, bound, bound_id):
    """Of the tokens that rank ahead of `bound_id`, whose logit is `bound`. The others weigh nothing."""
    ahead = (x > bound) | (x == bound) & (ids < bound_id)
    return tl.where(ahead, tl.exp((x - peak) * (1 / temperature)), 0.0)


@triton.jit
def _weigh_blocks(logits, live, count, sums, peak, temperature, bound, bound_id, BLOCKS: tl.constexpr):
    """The weight of each live block."""
    for first in range(0, count, _TILE_BLOCKS):
        x, ids = _tile(logits, live, count, first)
        places = first + tl.arange(0, _TILE_BLOCKS)
        tl.store(
            sums + places, tl.sum(_weights(x, ids, peak, temperature, bound, bound_id), 1), places < count
        )
    tl.debug_barrier()
    places = tl.arange(0, padded(BLOCKS))
    return tl.load(sums + places, mask=places < count, other=0.0)


@triton.jit
def _inverse_cdf(weights, share):
    """The place at which the running sum passes this share of all, and the share of its weight used."""
    places, mass = tl.arange(0, weights.shape[0]), tl.cumsum(weights)
    target, last = tl.sum(weights) * share, tl.max(tl.where(weights > 0, places, 0))
    place = tl.min(tl.where((weights > 0) & (mass > target), places, last))
    return place, tl.sum(tl.where(places == place, 1 - (mass - target) / weights, 0.0))


@triton.jit(do_not_specialize_on_alignment=["indices", "settings", "positions"])
def _draw(
    logits, all_maxima, indices, settings, positions, live, sums, out,
    VOCAB: tl.constexpr, BLOCKS: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    n, blocks, within = tl.program_id(0).to(tl.int64), tl.arange(0, padded(BLOCKS)), tl.arange(0, _BLOCK)
    logits, live, sums = logits + n * BLOCKS * _BLOCK, live + n * BLOCKS, sums + n * BLOCKS
    await_inputs(PDL)
    temperature, top_k = tl.load(settings + 7 * n), tl.load(settings + 7 * n + 1).to(tl.int32)
    top_p, min_p = tl.load(settings + 7 * n + 2), tl.load(settings + 7 * n + 3)
    maxima = tl.load(all_maxima + n * BLOCKS + blocks, mask=blocks < BLOCKS, other=-float("inf"))
    peak, token = tl.max(maxima), tl.full((), _BAD_LOGITS, tl.int32)
    if tl.abs(peak) < float("inf"):
        if top_k == 1:
            ids = tl.min(tl.where(maxima == peak, blocks, BLOCKS)) * _BLOCK + within
            token = tl.min(tl.where(tl.load(logits + ids) == peak, ids, VOCAB))
        else:
            floor = peak + temperature * tl.log(tl.maximum(min_p, _LEAST_WEIGHT))
            if top_k < VOCAB:
                floor = _kth_largest(maxima, logits, live, 0, top_k, floor, peak, True)  # a lower bound
                count = _list_live(maxima, floor, live)
                floor = _kth_largest(maxima, logits, live, count, top_k, floor, peak, False)

            seed = tl.load(indices + 6 * n + 2)
            position = tl.load(positions + tl.load(indices + 6 * n)).to(tl.int64)
            bound, token = floor, tl.full((), VOCAB, tl.int32)  # at first, all from the floor up rank ahead
            nucleus, drawing = tl.full((), 0, tl.float32), top_k > 0
            while drawing:
                count = _list_live(maxima, bound, live)
                weights = _weigh_blocks(logits, live, count, sums, peak, temperature, bound, token, BLOCKS)
                ahead = tl.sum(weights)
                nucleus = tl.where(token == VOCAB, ahead * top_p, nucleus)
                drawing = (ahead >= nucleus) & (ahead > 0)
                if drawing:
                    place, share = _inverse_cdf(weights.to(tl.float64), uniform(seed, position))
                    ids = tl.load(live + place) * _BLOCK + within
                    in_block = _weights(tl.load(logits + ids), ids, peak, temperature, bound, token)
                    token = tl.min(ids) + _inverse_cdf(in_block.to(tl.float64), share)[0]
                    bound, position, drawing = tl.load(logits + token), position + _ROUND, top_p < 1
    tl.store(out + n, token)


def sample(gpu: GpuInfo, logits: Tensor, cap: float | None, rows: FullRows) -> Tensor:
    blocks, maxima = adjusted_blocks(gpu, logits, cap, rows)
    live, sums = torch.empty_like(maxima, dtype=torch.int32), torch.empty_like(maxima)
    out = live.new_empty(len(live))
    launch(
        gpu, _draw, (len(out),), blocks, maxima, rows.indices, rows.settings, rows.positions, live, sums, out,
        logits.shape[1], maxima.shape[1], num_warps=16,
    )  # fmt: skip
    return out
