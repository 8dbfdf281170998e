"""Random weights at a trained model's scale, for measuring speed and memory without a download."""

import torch
from torch import Tensor


class DummyWeights:
    """Draws each tensor in place, so it needs no host memory and no temporaries."""

    def __init__(self, device: torch.device, seed: int) -> None:
        self._generator = torch.Generator(device).manual_seed(seed)

    def fill(self, name: str, destination: Tensor) -> None:
        if destination.ndim > 1:
            destination.normal_(std=0.02, generator=self._generator)
        elif name.endswith(".bias"):
            destination.zero_()
        else:
            # Gemma 4 does not scale its scores: a small k_norm is what keeps its softmax from saturating.
            destination.fill_(0.1 if name.endswith("k_norm.weight") else 1.0)
