"""The layers that hold matrices. A model only calls them: it sees neither their scheme nor their shard."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from snugllm._config.model.spec import Activation
from snugllm._ops.host_memory import map_tensors
from snugllm._ops.interface import Experts, Ops
from snugllm._ops.packed import Matrix
from snugllm._ops.ranks import Ranks
from snugllm._ops.reference.numerics import ACTIVATIONS


class Fused(NamedTuple):
    """Modules of one scheme, whose rows are stacked so that one product serves them all."""

    modules: tuple[str, ...]
    weight: Matrix
    bias: Tensor | None


@dataclass(frozen=True)
class Linear:
    """`x @ weight.T + bias`, for one module, or for several that read the same x, side by side.

    A call names each row's adapter, as `InputBatch.adapters` does. Only an `AdaptedLinear` has any to apply.
    """

    ops: Ops
    parts: list[Fused]  # several only where the modules' schemes differ
    summed_over: Ranks  # where each rank holds some of the columns, and so one term of the result
    in_host: bool = False

    @property
    def weight(self) -> Matrix:
        [part] = self.parts
        return part.weight

    def __call__(self, x: Tensor, adapters: Tensor | None = None) -> Tensor:
        return self.summed_over.sum(self._product(x))

    def glu(self, x: Tensor, activation: Activation, adapters: Tensor | None = None) -> Tensor:
        """`activation(gate) * up`, which are the two halves of the output."""
        if len(self.parts) == 1:
            return self.ops.gated_linear(*self._operands(x, self.parts[0]), activation, self.parts[0].bias)
        gate, up = self(x).chunk(2, dim=1)
        return ACTIVATIONS[activation](gate) * up

    def mlp(
        self, x: Tensor, activation: Activation, down: "Linear", adapters: Tensor | None = None
    ) -> Tensor:
        """`down(self.glu(x))`."""
        if self._is_one_product and down._is_one_product:
            return down.summed_over.sum(self.ops.mlp(x, self.weight, activation, down.weight))
        return down(self.glu(x, activation, adapters), adapters)

    def gate(
        self, x: Tensor, activation: Activation, gated: Tensor, adapters: Tensor | None = None
    ) -> Tensor:
        """`activation(output) * gated`."""
        return self.ops.gate(*self._operands(x, self.parts[0]), activation, gated)

    def embed(
        self, token_ids: Tensor, dtype: torch.dtype, scale: float = 1.0, beside: Tensor | None = None
    ) -> Tensor:
        return self.ops.embed(self.weight, token_ids, dtype, scale, beside)

    @cached_property
    def _is_one_product(self) -> bool:
        """Each subclass does something before or after it."""
        return (
            type(self) is Linear and len(self.parts) == 1 and self.parts[0].bias is None and not self.in_host
        )

    def _product(self, x: Tensor) -> Tensor:
        """This rank's term."""
        products = [self.ops.linear(*self._operands(x, part), part.bias) for part in self.parts]
        return products[0] if len(products) == 1 else torch.cat(products, dim=1)

    def _operands(self, x: Tensor, part: Fused) -> tuple[Tensor, Matrix]:
        """A product reads its weights many times, so those in the host are first copied to the device."""
        if not self.in_host:
            return x, part.weight
        weight = map_tensors(part.weight, torch.clone)
        # Under PDL, a kernel reads its weights while the kernel before it runs. That must not be their copy.
        return x.clone(), weight


@dataclass(frozen=True)
class RoutedExperts:
    """Gives [rows, parts, hidden]. The kernel that reads the parts sums them."""

    ops: Ops
    weights: Experts
    activation: Activation
    summed_over: Ranks
    router: Linear

    def __call__(self, x: Tensor, router_input: Tensor, adapters: Tensor | None = None) -> Tensor:
        parts = self.ops.experts(x, self.router(router_input, adapters), self.weights, self.activation)
        return parts if self.summed_over.count == 1 else self.summed_over.sum(parts.sum(1, keepdim=True))
