"""Finds each row's best logits, and draws one of them."""

import torch
from torch import Tensor

from snugllm._ops.interface import SamplingTensors, TopK
from snugllm._step import BAD_LOGITS

# SplitMix64's constants, as int64: the stream's step, and the two multipliers that scramble a state.
GAMMA, MIX_1, MIX_2 = (n - 2**64 for n in (0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB))


def uniforms(seeds: Tensor, positions: Tensor) -> Tensor:
    """The SplitMix64 stream of each scrambled seed, at its position."""
    return _shifted(_scramble(_scramble(seeds) + positions.long() * GAMMA), 24).double() * 2.0**-40


def _scramble(x: Tensor) -> Tensor:
    x = (x ^ _shifted(x, 30)) * MIX_1
    x = (x ^ _shifted(x, 27)) * MIX_2
    return x ^ _shifted(x, 31)


def _shifted(x: Tensor, bits: int) -> Tensor:
    """Shifted right as if it had no sign."""
    return x >> bits & (1 << 64 - bits) - 1


def argmax(blocks: Tensor) -> Tensor:
    peaks, token_ids = blocks.flatten(1).max(-1)
    return checked(token_ids, peaks)


def checked(token_ids: Tensor, peaks: Tensor) -> Tensor:
    """As int32, with BAD_LOGITS where a row's maximum is not finite."""
    return token_ids.int().masked_fill_((peaks * 0).isnan(), BAD_LOGITS)  # fewer launches than isfinite


def top_k(blocks: Tensor, count: int) -> TopK:
    """The largest logits lie in the blocks with the largest maxima, so only those blocks are sorted."""
    width, maxima = blocks.shape[2], blocks.amax(-1)
    chosen = maxima.argsort(descending=True, stable=True)[:, :count].sort().values
    candidates = blocks.gather(1, chosen[:, :, None].expand(-1, -1, width)).flatten(1)
    values, places = candidates.sort(descending=True, stable=True)
    places = places[:, :count]
    ids = chosen.gather(1, places // width) * width + places % width
    return TopK(values[:, :count], ids, maxima.amax(-1))


def draw(values: Tensor, ids: Tensor, sampling: SamplingTensors) -> Tensor:
    """By inverse CDF. Sums are float64, so that the order of additions cannot tip a draw."""
    width = values.shape[1]
    weights = ((values - values[:, :1]) / sampling.temperature).exp_()
    ranks = torch.arange(width, device=values.device)
    mass = weights.masked_fill_((weights < sampling.min_p) | (ranks >= sampling.top_k), 0).cumsum_(-1)
    nucleus = mass.gather(1, torch.searchsorted(mass, mass[:, -1:] * sampling.top_p).clamp_(max=width - 1))
    return ids.gather(1, first_above(mass, nucleus * sampling.uniform))[:, 0]


def first_above(mass: Tensor, target: Tensor) -> Tensor:
    """The clamp keeps a row of NaN within bounds."""
    return torch.searchsorted(mass, target, right=True).clamp_(max=mass.shape[1] - 1)
