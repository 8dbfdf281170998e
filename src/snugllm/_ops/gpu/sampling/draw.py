"""Draws each row's token by the method of `reference/sampling.py`: first a block, and then a token in it."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from snugllm._ops.gpu.info import LOG2_E, GpuInfo, cdiv, padded
from snugllm._ops.gpu.launch import await_inputs, launch
from snugllm._ops.gpu.sampling.adjust import (
    BLOCK,
    INFINITY,
    adjusted,
    best_ending,
    ids_in,
    penalties_of,
    raw_logits,
    read_row,
)
from snugllm._ops.reference import sampling as reference
from snugllm._ops.sampling import SampleRows, SlotSettings
from snugllm._step import BAD_LOGITS

_SURVEY_TILE, _DRAW_TILE = 16, 128  # the blocks that a program reads at once
_SURVEYS_PER_MULTIPROCESSOR = 16  # past that, a program takes several tiles, and reads its settings once
_MOST_SURVEY_TILES = 16  # or a row with slow settings would finish long after the others
_LOG2_E, _BAD_LOGITS = tl.constexpr(LOG2_E), tl.constexpr(BAD_LOGITS)
_LEAST_WEIGHT, _ROUND = tl.constexpr(reference.LEAST_WEIGHT), tl.constexpr(reference.ROUND)
_GAMMA, _MIX_1, _MIX_2 = map(tl.constexpr, (reference.GAMMA, reference.MIX_1, reference.MIX_2))
_any_rows = triton.jit(
    do_not_specialize=["width", "stride"], do_not_specialize_on_alignment=["token_ids", "positions"]
)


@triton.jit
def _weights(x, base, temperature):
    """Beside that of the logit `base`, which is 1."""
    return tl.exp2((x - tl.where(base > -INFINITY, base, 0.0)) * (_LOG2_E / temperature))


@_any_rows
def _survey(
    logits, slots, width, token_ids, positions, stride, settings, masks, maxima, sums,
    VOCAB: tl.constexpr, CAP: tl.constexpr, BLOCKS: tl.constexpr, TILE: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """Each block's maximum. Where no setting cuts off the tail, also its weight beside that maximum's."""
    number = tl.program_id(1)
    await_inputs(PDL)
    row = read_row(number, logits, slots, width, token_ids, positions, stride, settings, masks, VOCAB)
    temperature, keeps_all = tl.load(settings.temperature + row.slot), _keeps_all(settings, row.slot, VOCAB)
    ending = best_ending(row, masks.end_ids, VOCAB, CAP)
    for tile in tl.range(tl.program_id(0), BLOCKS // TILE, tl.num_programs(0), num_stages=3):
        blocks = tile * TILE + tl.arange(0, TILE)
        raw = raw_logits(row.logits, blocks, VOCAB)
        x = adjusted(raw, blocks, row, ending, VOCAB, CAP)
        tops = tl.max(tl.where(raw < INFINITY, x, INFINITY), 1)  # NaN too shows in the maximum
        tl.store(maxima + number * BLOCKS + blocks, tops)
        if keeps_all:
            tl.store(sums + number * BLOCKS + blocks, tl.sum(_weights(x, tops[:, None], temperature), 1))


@triton.jit
def _keeps_all(settings, slot, VOCAB: tl.constexpr):
    return (tl.load(settings.top_k + slot) == VOCAB) & (tl.load(settings.min_p + slot) == 0)


@triton.jit
def _list_live(maxima, floor, live):
    """Write the numbers of the *live* blocks, whose maxima reach the floor. Returns their count."""
    reaching = (maxima >= floor).to(tl.int32)
    tl.debug_barrier()
    tl.store(live + tl.cumsum(reaching) - 1, tl.arange(0, maxima.shape[0]), mask=reaching > 0)
    tl.debug_barrier()
    return tl.sum(reaching)


@triton.jit
def _live_tile(row, ending, live, count, first, VOCAB: tl.constexpr, CAP: tl.constexpr, TILE: tl.constexpr):
    """Some live blocks' logits, and their numbers. Past the last come blocks beyond the vocabulary."""
    places = first + tl.arange(0, TILE)
    blocks = tl.load(live + places, mask=places < count, other=VOCAB)
    return adjusted(raw_logits(row.logits, blocks, VOCAB), blocks, row, ending, VOCAB, CAP), blocks


@triton.jit
def _split(x, pivot):
    """How many reach the pivot, the least of those, and the largest of the others."""
    reach = x >= pivot
    above, below = tl.min(tl.where(reach, x, INFINITY)), tl.max(tl.where(reach, -INFINITY, x))
    return tl.sum(reach.to(tl.int32)), above, below


@triton.jit
def _kth_largest(
    row, ending, maxima, live, k, low, high, VOCAB: tl.constexpr, CAP: tl.constexpr, TILE: tl.constexpr
):  # fmt: skip
    """By bisection, whose bounds snap to values that occur. `low`, if fewer than k reach that."""
    while low < high:
        pivot = (low + high) / 2
        pivot = tl.where(pivot > low, pivot, high)
        reaching, above, below = _split(maxima, pivot)
        if reaching <= k:  # or else the maxima alone show that the pivot is too low
            count, reaching = _list_live(maxima, pivot, live), 0
            for first in range(0, count, TILE):
                x, _ = _live_tile(row, ending, live, count, first, VOCAB, CAP, TILE)
                more, least, largest = _split(x, pivot)
                reaching, above, below = reaching + more, tl.minimum(above, least), tl.maximum(below, largest)
        high = tl.where(reaching < k, below, tl.where(reaching == k, above, high))
        low = tl.where(reaching < k, low, above)
    return low


@triton.jit
def _weights_ahead(x, blocks, temperature, bound, bound_id):
    """Of the tokens that rank ahead of `bound_id`, whose logit is `bound`. The others weigh nothing."""
    ahead = (x > bound) | (x == bound) & (ids_in(blocks) < bound_id)
    return tl.where(ahead, _weights(x, tl.max(x, 1)[:, None], temperature), 0.0)


@triton.jit
def _reweigh(
    row, ending, maxima, sums, live, peak, temperature, bound, bound_id, surplus,
    VOCAB: tl.constexpr, CAP: tl.constexpr, TILE: tl.constexpr,
):  # fmt: skip
    """Leave in `sums` only what ranks ahead of `bound_id`. Stop early once they have shed the `surplus`."""
    count, first = _list_live(maxima, bound, live), 0
    while (first < count) & (surplus >= 0):
        x, blocks = _live_tile(row, ending, live, count, first, VOCAB, CAP, TILE)
        after = tl.sum(_weights_ahead(x, blocks, temperature, bound, bound_id), 1)
        if surplus < INFINITY:
            before = tl.load(sums + blocks, mask=blocks < VOCAB, other=0.0)
            surplus -= tl.sum((before - after) * _weights(tl.max(x, 1), peak, temperature))
        tl.store(sums + blocks, after, mask=blocks < VOCAB)
        first += TILE
    tl.debug_barrier()


@triton.jit
def _inverse_cdf(weights, share):
    """The place at which the running sum passes this share of all, and the share of its weight used."""
    places, mass = tl.arange(0, weights.shape[0]), tl.cumsum(weights)
    target, last = tl.sum(weights) * share, tl.max(tl.where(weights > 0, places, 0))
    place = tl.min(tl.where((weights > 0) & (mass > target), places, last))
    here = places == place
    return place, 1 - tl.sum(tl.where(here, mass - target, 0.0)) / tl.sum(tl.where(here, weights, 0.0))


@triton.jit
def _scramble(x):
    x = (x ^ x >> 30) * _MIX_1
    x = (x ^ x >> 27) * _MIX_2
    return x ^ x >> 31


@triton.jit
def _uniform(seed, position):
    state = _scramble(seed.to(tl.uint64)) + position.to(tl.uint64) * _GAMMA
    return (_scramble(state) >> 24).to(tl.float64) * 2.0**-40


@triton.jit
def _one_block(row, ending, number, VOCAB: tl.constexpr, CAP: tl.constexpr):
    block = number + tl.zeros((1,), tl.int32)
    return adjusted(raw_logits(row.logits, block, VOCAB), block, row, ending, VOCAB, CAP), block


@_any_rows
def _draw(
    logits, slots, width, token_ids, positions, stride, settings, masks, all_maxima, sums, live, out,
    VOCAB: tl.constexpr, CAP: tl.constexpr, BLOCKS: tl.constexpr, TILE: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    number, every = tl.program_id(0), tl.arange(0, padded(BLOCKS))
    sums, live = sums + number * BLOCKS, live + number * BLOCKS
    await_inputs(PDL)
    maxima = tl.load(all_maxima + number * BLOCKS + every, mask=every < BLOCKS, other=-INFINITY)
    row = read_row(number, logits, slots, width, token_ids, positions, stride, settings, masks, VOCAB)
    top_k, ending = tl.load(settings.top_k + row.slot), best_ending(row, masks.end_ids, VOCAB, CAP)
    peak, token = tl.max(maxima), tl.full((), VOCAB, tl.int32)
    if tl.abs(peak) == INFINITY:
        token = tl.full((), _BAD_LOGITS, tl.int32)
    elif top_k == 1:
        best, block = _one_block(row, ending, tl.min(tl.where(maxima == peak, every, BLOCKS)), VOCAB, CAP)
        token = tl.min(tl.where(best == peak, ids_in(block), VOCAB))
    else:
        temperature, top_p = tl.load(settings.temperature + row.slot), tl.load(settings.top_p + row.slot)
        seed, position = tl.load(settings.seed + row.slot), row.position.to(tl.int64)
        bound = peak + temperature * tl.log(tl.maximum(tl.load(settings.min_p + row.slot), _LEAST_WEIGHT))
        if top_k < VOCAB:
            bound = _kth_largest(row, ending, maxima, live, top_k, bound, peak, VOCAB, CAP, TILE)

        # Each round draws among the tokens ahead of the last round's. At first, that is all from `bound` up.
        is_weighed, drawing = _keeps_all(settings, row.slot, VOCAB), top_k > 1
        nucleus, surplus = tl.full((), 0, tl.float32), tl.full((), INFINITY, tl.float32)
        while drawing:
            if (token < VOCAB) | ~is_weighed:
                _reweigh(
                    row, ending, maxima, sums, live, peak, temperature, bound, token, surplus,
                    VOCAB, CAP, TILE,
                )  # fmt: skip
            weights = tl.load(sums + every, maxima >= bound, other=0.0) * _weights(maxima, peak, temperature)
            ahead = tl.sum(weights)
            nucleus = tl.where(token == VOCAB, ahead * top_p, nucleus)
            drawing = (ahead >= nucleus) & (ahead > 0)
            if drawing:
                place, share = _inverse_cdf(weights.to(tl.float64), _uniform(seed, position))
                x, chosen = _one_block(row, ending, place, VOCAB, CAP)
                in_block = _weights_ahead(x, chosen, temperature, bound, token).reshape(BLOCK)
                token = place * BLOCK + _inverse_cdf(in_block.to(tl.float64), share)[0]
                bound = tl.max(tl.where(ids_in(chosen) == token, x, -INFINITY))
                # The token stands once less than the nucleus can be ahead of it. The margin is for rounding.
                surplus = 1.001 * tl.sum(tl.where(maxima >= bound, weights, 0.0)) - nucleus
                position, drawing = position + _ROUND, top_p < 1
    tl.store(out + number, token)


def sample(gpu: GpuInfo, logits: Tensor, cap: float | None, rows: SampleRows) -> Tensor:
    count, vocab_size = logits.shape
    tiles = cdiv(vocab_size, _SURVEY_TILE * BLOCK.value)
    maxima, sums, live = logits.new_empty((3, count, tiles * _SURVEY_TILE), dtype=torch.float32)
    out, width = logits.new_empty(count, dtype=torch.int32), count // len(rows.slots)
    fed = rows.token_ids, rows.positions, rows.positions.stride(0)
    given = logits.contiguous(), rows.slots, width, *fed, rows.settings, rows.masks, maxima, sums
    wanted = _SURVEYS_PER_MULTIPROCESSOR * gpu.multiprocessors
    grid, blocks = (cdiv(tiles, min(cdiv(count * tiles, wanted), _MOST_SURVEY_TILES)), count), maxima.shape[1]
    # With no fused multiply-adds but those that are written, every pass gives a logit the very same bits.
    launch(
        gpu, _survey, grid, *given, vocab_size, cap, blocks, _SURVEY_TILE, num_warps=2, enable_fp_fusion=False
    )
    launch(
        gpu, _draw, (count,), *given, live.view(torch.int32), out, vocab_size, cap, blocks, _DRAW_TILE,
        num_warps=16, enable_fp_fusion=False,
    )  # fmt: skip
    return out


@triton.jit(do_not_specialize=["width"])
def _tally(settings, slots, token_ids, width, VOCAB: tl.constexpr, PDL: tl.constexpr):
    request = tl.program_id(0)
    await_inputs(PDL)
    slot = tl.load(slots + request)
    if penalties_of(settings, slot)[0]:
        for depth in range(width):
            token = tl.load(token_ids + request * width + depth)
            cell = settings.tallies + slot * VOCAB + token
            tl.store(cell, tl.load(cell, mask=token >= 0) + 2, mask=token >= 0)


def tally(gpu: GpuInfo, settings: SlotSettings, slots: Tensor, token_ids: Tensor) -> None:
    sizes = token_ids.shape[1], settings.tallies.shape[1]
    launch(gpu, _tally, (len(slots),), settings, slots, token_ids.contiguous(), *sizes, num_warps=1)
