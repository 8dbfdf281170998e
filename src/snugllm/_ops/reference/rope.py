"""Rotary embedding."""

import torch
from torch import Tensor

from snugllm._config.model.spec import LayerSpec


def rope_table(positions: Tensor, frequencies: Tensor, amplitude: float) -> Tensor:
    angles = positions.float()[:, None] * frequencies.float()
    return torch.stack([angles.cos(), angles.sin()], dim=1) * amplitude


class Turn:
    """A rope table spread over a whole head, so that turning is `x * cos + partner(x) * sin`."""

    def __init__(self, table: Tensor, spec: LayerSpec) -> None:
        self.table = table
        pairs, distance = spec.rope.pairs, spec.rope.pair_distance
        self._parts = [distance, distance, spec.head_dim - 2 * distance]
        self._cos = table.new_ones(len(table), 1, spec.head_dim)
        self._sin = torch.zeros_like(self._cos)
        for first, sign in (0, -1), (distance, 1):
            self._cos[:, 0, first : first + pairs] = table[:, 0]
            self._sin[:, 0, first : first + pairs] = table[:, 1] * sign

    def __call__(self, x: Tensor) -> Tensor:
        """Turn [rows, heads, head dim]."""
        first, second, rest = x.split_with_sizes(self._parts, -1)
        return torch.cat([second, first, rest], -1).mul_(self._sin).addcmul_(x, self._cos)
