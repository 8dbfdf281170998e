"""Finds each row's best logits, and draws one of them."""

import torch
from torch import Tensor

from snugllm._ops.interface import SamplingTensors, TopK


def top_k(blocks: Tensor, count: int) -> TopK:
    """The largest logits lie in the blocks with the largest maxima, so only those blocks are sorted."""
    width, maxima = blocks.shape[2], blocks.amax(-1)
    chosen = maxima.argsort(descending=True, stable=True)[:, :count].sort().values
    candidates = blocks.gather(1, chosen[:, :, None].expand(-1, -1, width)).flatten(1)
    values, places = candidates.sort(descending=True, stable=True)
    places = places[:, :count]
    ids = chosen.gather(1, places // width) * width + places % width
    return TopK(values[:, :count], ids, maxima.amax(-1))


def draw(values: Tensor, ids: Tensor, knobs: SamplingTensors) -> Tensor:
    """By inverse CDF. Sums are float64, so that the order of additions cannot tip a draw."""
    width = values.shape[1]
    weights = ((values - values[:, :1]) / knobs.temperature).exp_()
    ranks = torch.arange(width, device=values.device)
    mass = weights.masked_fill_((weights < knobs.min_p) | (ranks >= knobs.top_k), 0).cumsum_(-1)
    nucleus = mass.gather(1, torch.searchsorted(mass, mass[:, -1:] * knobs.top_p).clamp_(max=width - 1))
    return ids.gather(1, first_above(mass, nucleus * knobs.uniform))[:, 0]


def first_above(mass: Tensor, target: Tensor) -> Tensor:
    """The clamp keeps a row of NaN within bounds."""
    return torch.searchsorted(mass, target, right=True).clamp_(max=mass.shape[1] - 1)
