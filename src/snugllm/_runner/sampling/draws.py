"""Random choice by inverse CDF: one uniform number picks a token, so a draw needs no generator state."""

import torch
from torch import Tensor

from snugllm._ops.interface import Ops, SamplingTensors
from snugllm._ops.reference.sampling import first_above
from snugllm._runner.sampling.logits import best, capped, in_blocks

_BLOCK = 512
_BELOW_ONE = 1 - 2.0**-40


def draw_ranked(
    logits: Tensor, cap: float | None, sampling: SamplingTensors, width: int, ops: Ops
) -> tuple[Tensor, Tensor]:
    """Draw among each row's `width` best, after min_p, top_k and top_p. Returns the ids and row maxima."""
    values, ids, peaks = best(logits, width, ops)
    return ops.draw(capped(values, cap), ids, sampling), peaks


def draw_unranked(logits: Tensor, cap: float | None, sampling: SamplingTensors) -> tuple[Tensor, Tensor]:
    """Draw from the whole vocabulary after min_p: first a block, then a token within it."""
    peaks = logits.amax(-1)
    weights = capped(logits, cap).sub_(capped(peaks, cap)[:, None]).div_(sampling.temperature.float()).exp_()
    blocks = in_blocks(weights.masked_fill_(weights < sampling.min_p.float(), 0), _BLOCK, 0)
    sums = blocks.sum(-1).double()
    mass = sums.cumsum(-1)
    target = mass[:, -1:] * sampling.uniform
    block = first_above(mass, target)
    depth = (1 - (mass.gather(1, block) - target) / sums.gather(1, block)).clamp_(0, _BELOW_ONE)
    inner = blocks.gather(1, block[:, :, None].expand(-1, -1, _BLOCK))[:, 0].cumsum(-1, dtype=torch.float64)
    return (block * _BLOCK + first_above(inner, inner[:, -1:] * depth))[:, 0], peaks
