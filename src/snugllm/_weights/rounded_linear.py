"""The linear layer of Google's mobile checkpoints, whose activations have 8 bits and a fixed range."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from snugllm._config.model.spec import Activation
from snugllm._ops.ranks import ALONE
from snugllm._ops.reference.numerics import ACTIVATIONS
from snugllm._weights.linear import Linear


@dataclass(frozen=True, kw_only=True)
class RoundedLinear(Linear):
    """Inputs and outputs become whole numbers of steps, from -128 to 127. A step of 0 leaves them alone."""

    input_steps: list[Tensor]  # float32 [1] for each part
    output_steps: Tensor  # float32 [outputs]

    def __call__(self, x: Tensor, adapters: Tensor | None = None) -> Tensor:
        products = [
            Linear.__call__(replace(self, parts=[part], summed_over=ALONE), self.ops.round_to_steps(x, step))
            for part, step in zip(self.parts, self.input_steps, strict=True)
        ]
        whole = self.summed_over.sum(products[0] if len(products) == 1 else torch.cat(products, dim=1))
        return self.ops.round_to_steps(whole, self.output_steps)

    def glu(self, x: Tensor, activation: Activation, adapters: Tensor | None = None) -> Tensor:
        gate, up = self(x).chunk(2, dim=1)
        return ACTIVATIONS[activation](gate) * up

    def gate(
        self, x: Tensor, activation: Activation, gated: Tensor, adapters: Tensor | None = None
    ) -> Tensor:
        return ACTIVATIONS[activation](self(x)) * gated
