"""Random choice by inverse CDF: one uniform number picks a token, so a draw needs no generator state."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from snugllm._ops.interface import Ops, SamplingTensors
from snugllm._ops.reference.sampling import first_above
from snugllm._runner.sampling.logits import best, capped, in_blocks
from snugllm._step import Ints

_BLOCK = 512
_BELOW_ONE = 1 - 2.0**-40


def uniforms(seeds: NDArray[np.uint64], positions: Ints) -> NDArray[np.float64]:
    """A number in [0, 1) for each pair: the SplitMix64 stream of the scrambled seed, at that position."""
    state = _scramble(seeds) + positions.astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    return (_scramble(state) >> np.uint64(24)) * 2.0**-40


def draw_ranked(
    logits: Tensor, cap: float | None, knobs: SamplingTensors, width: int, ops: Ops
) -> tuple[Tensor, Tensor]:
    """Draw among each row's `width` best, after min_p, top_k and top_p. Returns the ids and row maxima."""
    values, ids, peaks = best(logits, width, ops)
    return ops.draw(capped(values, cap), ids, knobs), peaks


def draw_unranked(logits: Tensor, cap: float | None, knobs: SamplingTensors) -> tuple[Tensor, Tensor]:
    """Draw from the whole vocabulary after min_p: first a block, then a token within it."""
    peaks = logits.amax(-1)
    weights = capped(logits, cap).sub_(capped(peaks, cap)[:, None]).div_(knobs.temperature.float()).exp_()
    blocks = in_blocks(weights.masked_fill_(weights < knobs.min_p.float(), 0), _BLOCK, 0)
    sums = blocks.sum(-1).double()
    mass = sums.cumsum(-1)
    target = mass[:, -1:] * knobs.uniform
    block = first_above(mass, target)
    depth = (1 - (mass.gather(1, block) - target) / sums.gather(1, block)).clamp_(0, _BELOW_ONE)
    inner = blocks.gather(1, block[:, :, None].expand(-1, -1, _BLOCK))[:, 0].cumsum(-1, dtype=torch.float64)
    return (block * _BLOCK + first_above(inner, inner[:, -1:] * depth))[:, 0], peaks


def _scramble(x: NDArray[np.uint64]) -> NDArray[np.uint64]:
    x = (x ^ x >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ x >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return x ^ x >> np.uint64(31)
