"""The residual stream, and the norms around it.

One kernel normalises a branch, adds it to the stream, and normalises the sum for the next branch. So that a
model can still write these as separate steps, an addition waits until the stream is next read.
"""

import math
from typing import NamedTuple, Self

import torch
from torch import Tensor

from snugllm._ops.batch import InputBatch
from snugllm._ops.interface import Ops, SideBranch

_LARGEST_NORM_WEIGHT = 4
_MOST_HALVINGS = 10  # with more, a gate's weights could overflow instead


class Branch(NamedTuple):
    """What is to be added to the stream. `Ops.add_norm` explains the fields."""

    output: Tensor
    norm: Tensor | None = None
    side: SideBranch | None = None
    shrunk: float = 1.0


class Stream:
    """The hidden states of a batch's rows, on their way through the layers."""

    def __init__(
        self, ops: Ops, eps: float, batch: InputBatch, value: Tensor, per_layer: Tensor | None = None
    ) -> None:
        self.ops, self.eps, self.batch = ops, eps, batch
        self.per_layer = per_layer  # [rows, layers, dim]: each layer's own embedding, in models that have one
        self._value = value
        self._branch: Branch | None = None
        self._scale: Tensor | None = None

    def __iadd__(self, branch: Branch | Tensor) -> Self:
        self.read()
        self._branch = branch if isinstance(branch, Branch) else Branch(branch)
        return self

    def __imul__(self, scale: Tensor) -> Self:
        assert self._branch is not None, "a scale is fused with the addition before it"
        self._scale = scale
        return self

    def read(self, norm: Tensor | None = None) -> Tensor:
        """The hidden states, as they are or under a norm."""
        if self._branch is None:
            return self._value if norm is None else self.ops.norm(self._value, norm, self.eps)
        (output, branch_norm, side, shrunk), scale = self._branch, self._scale
        self._branch = self._scale = None
        self._value, normed = self.ops.add_norm(
            self._value, output, self.eps,
            next_norm=norm, branch_norm=branch_norm, side=side, scale=scale, shrunk=shrunk,
        )  # fmt: skip
        return normed

    def replace(self, value: Tensor) -> None:
        self._value, self._branch, self._scale = value, None, None

    def keep(self, rows: Tensor) -> None:
        """Drop all other rows."""
        self.batch, self._value = self.batch.select(rows), self.read()[rows]
        self.per_layer = None if self.per_layer is None else self.per_layer[rows]


class PreNorm(NamedTuple):
    """The RMSNorm through which a branch reads the stream. Weights [n, hidden] give [n, rows, hidden]."""

    weight: Tensor

    def __call__(self, stream: Stream) -> Tensor:
        return stream.read(self.weight)


class PostNorm(NamedTuple):
    """The RMSNorm at the end of a branch, whose output comes multiplied by `shrunk`."""

    weight: Tensor
    shrunk: float = 1.0

    def __call__(self, output: Tensor, side: SideBranch | None = None) -> Branch:
        return Branch(output, self.weight, side, self.shrunk)


def make_headroom(pre_norm: Tensor, dtype: torch.dtype) -> float:
    """In float16, shrink a norm's large weights in place. Returns the factor.

    Gemma 4's reach a thousand, and a gated MLP multiplies two results of that size, which passes 65,504. But
    every branch ends in a norm, which undoes any factor, and a power of two is exact. Only two things must
    follow suit: the gate, whose activation needs its true input, and the eps of the norm at the end.
    """
    if dtype is not torch.float16:
        return 1.0
    _, halvings = math.frexp(pre_norm.abs().max().item() / _LARGEST_NORM_WEIGHT)
    factor = 0.5 ** min(max(halvings, 0), _MOST_HALVINGS)
    pre_norm.mul_(factor)
    return factor
