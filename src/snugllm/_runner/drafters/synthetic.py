"""Accepts drafts at a stated rate, for benchmarks: on random weights a drafter guesses nothing."""

import torch
from torch import Tensor

_GOLDEN_RATIO = 0.6180339887  # its multiples cover [0, 1) evenly, so even a short run meets the rate


class SyntheticAcceptance:
    def __init__(self, rates: tuple[float, ...], slots: int, device: torch.device) -> None:
        self._rates = torch.tensor(rates, device=device)
        self._phases = torch.arange(slots, device=device) * _GOLDEN_RATIO % 1

    def __call__(self, slots: Tensor, sampled: Tensor, drafts: Tensor) -> Tensor:
        """Which drafts count as right. They take the samples' place, as the cache holds their rows."""
        self._phases[slots] = phases = (self._phases[slots] + _GOLDEN_RATIO) % 1
        right = (phases[:, None] < self._rates[: drafts.shape[1]]) & (drafts >= 0)
        sampled[:, :-1] = torch.where(right, drafts, sampled[:, :-1])
        return right
