"""What a model builds itself from: named tensors and matrices, delivered on its device."""

from dataclasses import dataclass, replace
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from snugllm._config.model.tensors import Shapes
from snugllm._ops.packed import Matrix
from snugllm._ops.ranks import ALONE, Ranks
from snugllm._weights.matrices import can_join, join
from snugllm._weights.storage import Shape


class Source(Protocol):
    def fill(self, name: str, destination: Tensor) -> None:
        """Write the named tensor's values into a tensor of its shape."""

    def is_plain(self, module: str, shape: Shape) -> bool:
        """Whether the module's matrix is simply its tensor `weight`, for `fill` to deliver."""

    def matrix(self, module: str, shape: Shape, device: torch.device, dtype: torch.dtype) -> Matrix:
        """The matrix of any other module."""


class Linear(NamedTuple):
    weight: Matrix
    bias: Tensor | None


@dataclass(frozen=True)
class Weights:
    """This rank's part of the tensors whose names start with `prefix`."""

    source: Source
    shapes: Shapes
    device: torch.device
    dtype: torch.dtype
    prefix: str = ""
    ranks: Ranks = ALONE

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

    def matrix(self, module: str) -> Matrix:
        """A module's weight, which stays packed if it is quantized."""
        if self.source.is_plain(*self._located(module)):
            return self.read(f"{module}.weight")
        return self.source.matrix(*self._located(module), self.device, self.dtype)

    def linears(self, *modules: str) -> list[Linear]:
        """Those of the modules that the model has. Neighbours that are quantized alike become one."""
        present = [module for module in modules if f"{module}.weight" in self]
        if all(self.source.is_plain(*self._located(module)) for module in present):
            return [Linear(self.read(*(f"{module}.weight" for module in present)), self._bias(present))]
        matrices = {module: self.matrix(module) for module in present}
        runs = [present[:1]]
        for module in present[1:]:
            if can_join(matrices[runs[-1][0]], matrices[module]):
                runs[-1].append(module)
            else:
                runs.append([module])
        return [Linear(join([matrices[module] for module in run]), self._bias(run)) for run in runs]

    def _located(self, module: str) -> tuple[str, Shape]:
        return self.prefix + module, self.shapes[f"{self.prefix}{module}.weight"]

    def _bias(self, modules: list[str]) -> Tensor | None:
        biases = [f"{module}.bias" for module in modules if f"{module}.bias" in self]
        return self.read(*biases) if biases else None
