"""Accepts drafts at a stated rate, for benchmarks: on random weights a drafter guesses nothing."""

import torch
from torch import Tensor

_GOLDEN_RATIO = 0.6180339887  # its multiples cover [0, 1) evenly, so even a short run meets the rate


class SyntheticAcceptance:
    def __init__(self, rates: tuple[float, ...], slots: int, device: torch.device) -> None:
        self._rates = torch.tensor(rates, device=device)
        self._phases = torch.arange(slots, device=device) * _GOLDEN_RATIO % 1

    def __call__(self, slots: Tensor, drafts: int) -> Tensor:
        """[slots, drafts]: which count as right."""
        self._phases[slots] = phases = (self._phases[slots] + _GOLDEN_RATIO) % 1
        return phases[:, None] < self._rates[:drafts]
