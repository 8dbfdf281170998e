"""Draws from a whole vocabulary, after min_p, top_k and top_p, with no sort.

min_p and top_k only set a floor. top_p is met by rejection: draw a token, and weigh those that rank ahead
of it. If they already fill the nucleus, the token lies outside, so draw again among them alone. Each round
keeps the whole nucleus in proportion, and with a top_p of 0.9, nine in ten draws need only one.
"""

import itertools
import math

import torch
from torch import Tensor

from snugllm._ops.interface import FullRows
from snugllm._ops.reference.adjust import capped, masked, penalized
from snugllm._ops.reference.sampling import first_above, uniforms
from snugllm._step import BAD_LOGITS

LEAST_WEIGHT = math.exp(-50)  # beside the best token's 1. All lighter ones together could never be drawn
ROUND = 2**32  # each round draws from a stretch of the seed's stream of its own


def sample(logits: Tensor, cap: float | None, rows: FullRows) -> Tensor:
    tokens = []
    for n, (indices, settings) in enumerate(zip(rows.indices.tolist(), rows.settings.tolist(), strict=True)):
        row, slot, _, mask, first_redirect, end_redirect = indices
        own = capped(logits[row], cap).masked_fill_(logits[row] == -torch.inf, -torch.inf)
        if rows.biases is not None:
            own += rows.biases[n]
        if settings[4:] != [1, 0, 0]:
            own = penalized(own, rows.tallies[slot], rows.earlier_drafts[row].tolist(), *settings[4:])
        if mask >= 0:
            own = masked(own, rows.masks[mask], rows.eos_redirects[first_redirect:end_redirect].tolist())
        sound = logits[row].max() < torch.inf and own.max().isfinite()
        seed, position = rows.indices[n, 2], rows.positions[row].long()
        tokens.append(_draw(own, seed, position, *settings[:4]) if sound else BAD_LOGITS)
    return torch.tensor(tokens, dtype=torch.int32, device=logits.device)


def _draw(
    logits: Tensor,
    seed: Tensor,
    position: Tensor,
    temperature: float,
    top_k: float,
    top_p: float,
    min_p: float,
) -> int:
    if top_k == 1:
        return int(logits.argmax())
    floor = logits.max() + temperature * math.log(max(min_p, LEAST_WEIGHT))
    if top_k < len(logits):
        floor = floor.maximum(logits.topk(int(top_k), sorted=False).values.min())
    ids = (logits >= floor).nonzero()[:, 0]
    logits = logits[ids]
    weights = ((logits - logits.max()) / temperature).exp_().double()
    nucleus = weights.sum() * top_p
    for round_ in itertools.count():
        mass = weights.cumsum(0)
        drawn = first_above(mass[None], (mass[-1] * uniforms(seed, position + round_ * ROUND)).view(1, 1))[
            0, 0
        ]
        weights = weights * ((logits > logits[drawn]) | (logits == logits[drawn]) & (ids < ids[drawn]))
        if top_p >= 1 or weights.sum() < nucleus or not weights.any():
            break
    return int(ids[drawn])
