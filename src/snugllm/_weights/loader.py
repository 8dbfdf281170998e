"""What a model builds itself from: tensors and `Linear`s by name, delivered on its device."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby
from typing import Protocol

import torch
from torch import Tensor

from snugllm._config.lora import is_adaptable
from snugllm._config.model.spec import Activation
from snugllm._config.model.split import Cut
from snugllm._config.model.tensors import Shapes
from snugllm._ops.expert_buffer import ExpertLayout
from snugllm._ops.interface import Experts, Ops
from snugllm._ops.packed import Matrix
from snugllm._ops.ranks import ALONE, Ranks
from snugllm._ops.reference import ReferenceOps
from snugllm._weights.adapted_linear import AdapterPlaces, Rearrangement
from snugllm._weights.allocator import WeightAllocator
from snugllm._weights.linear import Fused, Linear, RoutedExperts
from snugllm._weights.matrices import can_join, join, reorder_rows, reordered, scale_rows, split_order
from snugllm._weights.rounded_linear import RoundedLinear
from snugllm._weights.storage import Shape


class Source(Protocol):
    def fill(self, name: str, destination: Tensor) -> None:
        """Write the named tensor's values into a tensor of its shape."""

    def is_plain(self, module: str, shape: Shape) -> bool:
        """Whether the module's matrix is simply its tensor `weight`, for `fill` to deliver."""

    def matrix(self, module: str, shape: Shape, device: torch.device, dtype: torch.dtype) -> Matrix:
        """The matrix of any other module."""

    def activation_steps(self, module: str, shape: Shape) -> tuple[float, float]:
        """The steps to which the module rounds its inputs and its outputs. 0 is no rounding."""


@dataclass(frozen=True)
class Weights:
    """This rank's part of the tensors whose names start with `prefix`."""

    source: Source
    shapes: Shapes
    device: torch.device
    dtype: torch.dtype
    ops: Ops = field(default_factory=ReferenceOps)
    ranks: Ranks = ALONE
    cuts: Mapping[str, Cut] = field(default_factory=dict)
    allocator: WeightAllocator | None = None  # with none, every tensor is by itself on the device
    adapters: AdapterPlaces | None = None
    experts_in_host: list[Experts] = field(default_factory=list)  # gains each layer's, as they load
    prefix: str = ""

    def under(self, name: str) -> "Weights":
        return replace(self, prefix=f"{self.prefix}{name}.")

    def __contains__(self, name: str) -> bool:
        return self.prefix + name in self.shapes

    def read(self, *names: str, dtype: torch.dtype | None = None) -> Tensor:
        """The named tensors joined along dim 0."""
        return self._filled(
            torch.empty(self._joined_shape(names), dtype=dtype or self.dtype, device=self.device), names
        )

    def matrix(self, module: str) -> Matrix:
        """A module's weight, which stays packed if it is quantized."""
        if self.source.is_plain(*self._located(module)):
            return self.read(f"{module}.weight")
        return self.source.matrix(*self._located(module), self.device, self.dtype)

    def linear(self, *modules: str) -> Linear:
        """Those of the modules that the model has, as one layer."""
        return self._placed(self._linear(*modules))

    def gate_up_and_down(self, input_scale: float = 1.0) -> tuple[Linear, Linear]:
        """A gated MLP's layers. Its input comes times `input_scale`, which the gate undoes."""
        gate_up, down, order = self._gate_up_and_down(input_scale)
        return (
            self._placed(gate_up, Rearrangement(row_order=order, gate_scale=1 / input_scale)),
            self._placed(down, Rearrangement(column_order=order)),
        )

    def experts(self, per_token: int, activation: Activation, input_scale: float = 1.0) -> RoutedExperts:
        gate_up, down, _ = self.under("experts")._gate_up_and_down(input_scale)
        router, scales = self.linear("router.proj"), self.read("router.per_expert_scale")
        module = down.parts[0].modules[0]
        if self.allocator and self.allocator.in_host(module):
            layout, count = ExpertLayout(gate_up.weight, down.weight), len(scales)
            host = layout.filled(
                self.allocator.empty(module, [count * layout.expert_bytes], torch.uint8), count
            )
            experts = Experts(scales, host.gate_up, host.down, per_token, host.data)
            self.experts_in_host.append(experts)
        else:
            experts = Experts(scales, self._placed(gate_up).weight, self._placed(down).weight, per_token)
        return RoutedExperts(self.ops, experts, activation, down.summed_over, router)

    def _linear(self, *modules: str) -> Linear:
        present = [module for module in modules if f"{module}.weight" in self]
        cut = self.cuts.get(f"{self.prefix}{present[0]}.weight")
        summed_over = self.ranks if cut and cut.side == "columns" else ALONE
        steps = {module: self.source.activation_steps(*self._located(module)) for module in present}
        if any(map(any, steps.values())):
            return self._rounded(steps, summed_over)
        return Linear(self.ops, self._fused(present), summed_over)

    def _placed(self, linear: Linear, rearrangement: Rearrangement | None = None) -> Linear:
        if not (allocator := self.allocator):
            return linear
        module = linear.parts[0].modules[0]
        linear = replace(linear, in_host=allocator.in_host(module))
        if self.adapters and is_adaptable(module):
            linear = self.adapters.add_to(linear, rearrangement or Rearrangement())
        linear.parts[:] = [
            part._replace(weight=allocator.place(module, part.weight)) for part in linear.parts
        ]
        return linear

    def _gate_up_and_down(self, input_scale: float) -> tuple[Linear, Linear, Tensor | None]:
        gate_up, down = self._linear("gate_up_proj", "gate_proj", "up_proj"), self._linear("down_proj")
        # Gate and up can just as well give their outputs in the order in which down's columns are stored.
        weight, order = split_order(down.weight)
        down.parts[0] = down.parts[0]._replace(weight=weight)
        if order is not None:
            gate_up.parts[:] = [
                Fused(modules, reorder_rows(weight, order), None if bias is None else reordered(bias, order))
                for modules, weight, bias in gate_up.parts
            ]
        if input_scale != 1:
            scale_rows(gate_up.parts[0].weight, down.weight.shape[-1], 1 / input_scale)
        return gate_up, down, order

    def _rounded(self, steps: dict[str, tuple[float, float]], summed_over: Ranks) -> RoundedLinear:
        """Only modules that round their inputs alike can share a product."""
        runs = groupby(steps, lambda module: steps[module][0])
        parts = [(part, step) for step, modules in runs for part in self._fused(list(modules))]
        outputs = [torch.full(self._located(module)[1][:1], float(own[1])) for module, own in steps.items()]
        return RoundedLinear(
            self.ops,
            [part for part, _ in parts],
            summed_over,
            input_steps=[torch.tensor([float(step)], device=self.device) for _, step in parts],
            output_steps=torch.cat(outputs).to(self.device),
        )

    def _fused(self, modules: list[str]) -> list[Fused]:
        """Neighbours that are quantized alike become one."""
        if all(self.source.is_plain(*self._located(module)) for module in modules):
            return [self._part(modules, self._plain(modules))]
        matrices = {module: self.matrix(module) for module in modules}
        runs = [modules[:1]]
        for module in modules[1:]:
            if can_join(matrices[runs[-1][0]], matrices[module]):
                runs[-1].append(module)
            else:
                runs.append([module])
        return [self._part(run, join([matrices[module] for module in run])) for run in runs]

    def _plain(self, modules: list[str]) -> Tensor:
        """Straight into its lasting memory, since a table may be larger than all of the GPU's."""
        names, first = [f"{module}.weight" for module in modules], self.prefix + modules[0]
        shape = self._joined_shape(names)
        # Offloaded experts go on into an ExpertBuffer, and adapters may be joined to a matrix.
        is_adapted = self.adapters and is_adaptable(first)
        if not self.allocator or is_adapted or (len(shape) == 3 and self.allocator.in_host(first)):
            return self.read(*names)
        return self._filled(self.allocator.empty(first, shape, self.dtype), names)

    def _joined_shape(self, names: Sequence[str]) -> Shape:
        shapes = [self.shapes[self.prefix + name] for name in names]
        return sum(shape[0] for shape in shapes), *shapes[0][1:]

    def _filled(self, joined: Tensor, names: Sequence[str]) -> Tensor:
        heights = [self.shapes[self.prefix + name][0] for name in names]
        for name, part in zip(names, joined.split_with_sizes(heights), strict=True):
            self.source.fill(self.prefix + name, part)
        return joined

    def _part(self, modules: list[str], weight: Matrix) -> Fused:
        biases = [f"{module}.bias" for module in modules if f"{module}.bias" in self]
        names = tuple(self.prefix + module for module in modules)
        return Fused(names, weight, self.read(*biases) if biases else None)

    def _located(self, module: str) -> tuple[str, Shape]:
        return self.prefix + module, self.shapes[f"{self.prefix}{module}.weight"]
