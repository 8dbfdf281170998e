"""Some of a layer's experts in one buffer, so that one kernel can copy an expert whatever its scheme.

[gate_up's words: expert 0, 1, ...][gate_up's scales: expert 0, 1, ...] ... [down's last tensor: ...]
"""

from itertools import accumulate
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from snugllm._ops.host_memory import map_tensors, tensors_of
from snugllm._ops.packed import Matrix

_ALIGNMENT = 256


class ExpertBuffer(NamedTuple):
    data: Tensor  # uint8
    gate_up: Matrix  # these two are views of `data`
    down: Matrix


class ExpertLayout:
    """In a buffer of n experts, tensor t of expert e lies at byte `n * starts[t] + e * sizes[t]`."""

    def __init__(self, gate_up: Matrix, down: Matrix) -> None:
        self._stacks = gate_up, down
        self.sizes = [tensor[0].nbytes for tensor in _tensors(gate_up, down)]
        padded = (-(-size // _ALIGNMENT) * _ALIGNMENT for size in self.sizes)
        *self.starts, self.expert_bytes = accumulate(padded, initial=0)
        places, first = np.array([self.starts, self.sizes], np.int64).T, len(tensors_of(gate_up))
        self.places = places[:first], places[first:]  # by matrix, each tensor's start and size

    def spans(self, matrix: int, wanted: NDArray[np.int32]) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """The offsets and sizes that cover one matrix of the `wanted` experts. Neighbours share a span."""
        edges = np.zeros(len(wanted) + 1, np.int32)
        edges[:-1] = wanted
        edges[1:] -= wanted
        firsts, ends = edges.nonzero()[0].reshape(-1, 2).T
        starts, sizes = self.places[matrix].T[:, :, None]
        return (len(wanted) * starts + firsts * sizes).ravel(), ((ends - firsts) * sizes).ravel()

    def views(self, data: Tensor, count: int) -> ExpertBuffer:
        places = iter(zip(self.starts, self.sizes, strict=True))

        def view(like: Tensor) -> Tensor:
            start, size = next(places)
            flat = data[count * start : count * (start + size)].view(like.dtype)
            strides = like[0].numel(), *torch.empty_like(like[0], device="meta").stride()
            return flat.as_strided((count, *like.shape[1:]), strides)

        return ExpertBuffer(data, *(map_tensors(stack, view) for stack in self._stacks))

    def filled(self, data: Tensor, count: int) -> ExpertBuffer:
        """With the first `count` experts."""
        buffer = self.views(data, count)
        for target, source in zip(_tensors(*buffer[1:]), _tensors(*self._stacks), strict=True):
            target.copy_(source[:count])
        return buffer


def _tensors(*stacks: Matrix) -> list[Tensor]:
    return [tensor for stack in stacks for tensor in tensors_of(stack).values()]
