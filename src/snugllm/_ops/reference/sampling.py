"""Draws from a whole vocabulary, after min_p, top_k and top_p, with no sort.

min_p and top_k only set a floor. top_p is met by rejection: draw a token, and weigh those that rank ahead
of it. If they already fill the nucleus, the token lies outside, so draw again among them alone. Each round
keeps the whole nucleus in proportion, and with a top_p of 0.9, nine in ten draws need only one.
"""

import itertools
import math

import torch
from torch import Tensor
from torch.nn.functional import pad

from snugllm._ops.reference.adjust import biased, capped, masked, penalized
from snugllm._ops.sampling import BLOCK, SampleRows, SlotSettings
from snugllm._step import BAD_LOGITS

LEAST_WEIGHT = math.exp(-50)  # beside the best token's 1. All lighter ones together could never be drawn
ROUND = 2**32  # each round draws from a stretch of the seed's stream of its own
# SplitMix64's constants: the stream's step, and the two multipliers that scramble a state.
GAMMA, MIX_1, MIX_2 = 0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB


def argmax(logits: Tensor) -> Tensor:
    peaks, token_ids = logits.max(-1)
    return token_ids.int().masked_fill_(~peaks.isfinite(), BAD_LOGITS)


def sample(logits: Tensor, cap: float | None, rows: SampleRows) -> Tensor:
    settings, width = rows.settings, len(logits) // len(rows.slots)
    tokens, all_masks = argmax(logits).tolist(), rows.masks.rows[: len(logits)].tolist()
    by_slot = zip(*(field[rows.slots].tolist() for field in settings[:-1]), strict=True)
    for request, (slot, own) in enumerate(zip(rows.slots.tolist(), by_slot, strict=True)):
        temperature, top_p, min_p, *penalties, top_k, seed, has_biases, banned_until, _ = own
        is_penalized = penalties != [1, 0, 0]
        is_capped = top_k > 1 or is_penalized or has_biases  # a greedy row needs only the order
        for depth, row in enumerate(range(request * width, (request + 1) * width)):
            place, closer = all_masks[row]
            if not is_capped and place < 0:
                continue
            raw, position = logits[row], int(rows.positions[slot, depth]) + 1
            x = capped(raw, cap if is_capped else None)
            if raw.amin() == -torch.inf:
                x.masked_fill_(raw == -torch.inf, -torch.inf)
            if has_biases:
                x = biased(x, rows.biases[slot], position < banned_until)
            if is_penalized:
                drafts = rows.token_ids[slot, 1 : 1 + depth].tolist()
                x = penalized(x, settings.tallies[slot], drafts, *penalties)
            if place >= 0:
                x = masked(x, rows.masks, place, closer)
            is_sound = (tokens[row] != BAD_LOGITS or raw.max() < torch.inf) and x.amax().isfinite()
            tokens[row] = (
                _draw(x, seed, position, temperature, top_k, top_p, min_p) if is_sound else BAD_LOGITS
            )
    return torch.tensor(tokens, dtype=torch.int32, device=logits.device)


def _draw(
    logits: Tensor, seed: int, position: int, temperature: float, top_k: int, top_p: float, min_p: float
) -> int:
    """By inverse CDF. Sums are float64, so that the order of additions cannot tip a draw."""
    if top_k == 1:
        return int(logits.argmax())
    ids = _candidates(logits, temperature * math.log(max(min_p, LEAST_WEIGHT)), top_k)
    logits = logits[ids]
    weights = ((logits - logits.max()) / temperature).exp_().double()
    nucleus = weights.sum() * top_p
    for round_ in itertools.count():
        mass = weights.cumsum(0)
        drawn = torch.searchsorted(mass, mass[-1] * _uniform(seed, position + round_ * ROUND), right=True)
        weights = weights * ((logits > logits[drawn]) | (logits == logits[drawn]) & (ids < ids[drawn]))
        if top_p >= 1 or weights.sum() < nucleus or not weights.any():
            break
    return int(ids[drawn])


def _candidates(logits: Tensor, least_gap: float, top_k: int) -> Tensor:
    """The ids that min_p and top_k leave. Only the blocks whose maxima reach the floor are searched."""
    blocks = pad(logits, (0, -len(logits) % BLOCK), value=-torch.inf).view(-1, BLOCK)
    maxima = blocks.amax(1)
    floor = _kth_largest(maxima, top_k, maxima.max() + least_gap)  # the k-th logit is no lower
    live = (maxima >= floor).nonzero()[:, 0]
    blocks = blocks[live]
    if top_k < len(logits):
        floor = _kth_largest(blocks.flatten(), top_k, floor)
    places, columns = (blocks >= floor).nonzero().T
    return live[places].mul_(BLOCK).add_(columns)


def _kth_largest(values: Tensor, k: int, least: Tensor) -> Tensor:
    return least.maximum(values.topk(k, sorted=False).values.min()) if k <= len(values) else least


def _uniform(seed: int, position: int) -> float:
    """In [0, 1): the SplitMix64 stream of the scrambled seed, at the position."""
    return (_scramble(_scramble(seed) + position * GAMMA) >> 24) * 2.0**-40


def _scramble(x: int) -> int:
    x %= 2**64
    x = (x ^ x >> 30) * MIX_1 % 2**64
    x = (x ^ x >> 27) * MIX_2 % 2**64
    return x ^ x >> 31


def tally(settings: SlotSettings, slots: Tensor, token_ids: Tensor) -> None:
    cells = slots[:, None] * settings.tallies.shape[1] + token_ids.clamp(min=0)
    settings.tallies.view(-1).index_add_(0, cells.view(-1), (token_ids >= 0).view(-1).short(), alpha=2)


def logprobs(logits: Tensor, cap: float | None, token_ids: Tensor, tops: Tensor, most: int) -> Tensor:
    table = token_ids.new_zeros((3 + 2 * most, len(logits)))
    for row, (token, top) in enumerate(zip(token_ids.tolist(), tops.tolist(), strict=True)):
        if token < 0 or top < 0:
            continue
        raw, ids = logits[row], token_ids[row : row + 1]
        if top:
            leaders = (~(raw < raw.topk(top).values[-1])).nonzero()[:, 0]
            ids = torch.cat([ids, leaders[raw[leaders].argsort(descending=True, stable=True)[:top]]])
        x = capped(raw, cap)
        table[0, row], table[1 : 3 + 2 * top : 2, row] = (raw > raw[token]).sum() + 1, ids
        table[2 : 3 + 2 * top : 2, row] = (x[ids] - x.logsumexp(0)).view(torch.int32)
    return table
