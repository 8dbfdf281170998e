"""What a model builds itself from: named tensors, delivered on its device."""

from dataclasses import dataclass, replace
from typing import Protocol

import torch
from torch import Tensor

from snugllm._spec.tensors import Shapes


class Source(Protocol):
    def fill(self, name: str, destination: Tensor) -> None:
        """Write the named tensor's values into a tensor of its shape."""


@dataclass(frozen=True)
class Weights:
    """The tensors whose names start with `prefix`."""

    source: Source
    shapes: Shapes
    device: torch.device
    dtype: torch.dtype
    prefix: str = ""

    def under(self, name: str) -> "Weights":
        return replace(self, prefix=f"{self.prefix}{name}.")

    def __contains__(self, name: str) -> bool:
        return self.prefix + name in self.shapes

    def read(self, *names: str, dtype: torch.dtype | None = None) -> Tensor:
        """The named tensors joined along dim 0. Each goes straight to its place in the result."""
        shapes = [self.shapes[self.prefix + name] for name in names]
        heights = [shape[0] for shape in shapes]
        joined = torch.empty(sum(heights), *shapes[0][1:], dtype=dtype or self.dtype, device=self.device)
        for name, part in zip(names, joined.split_with_sizes(heights), strict=True):
            self.source.fill(self.prefix + name, part)
        return joined

    def linear(self, *names: str) -> tuple[Tensor, Tensor | None]:
        """The weight and bias of one projection that stacks those of `names` which the model has."""
        weights = [f"{name}.weight" for name in names if f"{name}.weight" in self]
        biases = [f"{name}.bias" for name in names if f"{name}.bias" in self]
        return self.read(*weights), self.read(*biases) if biases else None
