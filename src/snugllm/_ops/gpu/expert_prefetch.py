"""Brings a prompt's experts from the host into the staging buffer, on a second stream, under the compute.

Each of a layer's two matrices is fetched as soon as the layer before is done with its own. So the link has
work during the products too, and one buffer is enough:

    compute   | gate_up 0 | down 0 | attention 1 |  | gate_up 1 |  | down 1 | attention 2 |
    copies                | gate_up 1               | down 1       | gate_up 2               |
"""

from collections import deque
from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from snugllm._ops.copy_engine import start_copies
from snugllm._ops.expert_buffer import ExpertLayout
from snugllm._ops.transfer import upload_into


class ExpertPrefetch:
    """The host starts these copies, and knows only which experts were missing a pass or two ago.

    That is a good guess, and a wrong one costs only time: the layer gathers whatever was not `fetched`.
    """

    def __init__(
        self, homes: Tensor, experts: int, layers: Sequence[tuple[ExpertLayout, Tensor]], staging: Tensor
    ) -> None:
        """`homes` has a row for each layer. The `layers` to prefetch come with their host buffers."""
        self._homes, self._experts, self._layers, self._staging = homes, experts, layers, staging
        self._last_seen = torch.empty(homes.shape, dtype=homes.dtype, pin_memory=homes.is_cuda).copy_(homes)
        self._missing = np.zeros(homes.shape, np.int32)
        self.fetched = torch.zeros_like(homes)
        self._stream = torch.cuda.Stream(homes.device) if homes.is_cuda else None
        self._compute = self._stream
        if self._stream:
            self._released, *self._arrived = (torch.cuda.Event() for _ in range(3))
        self._arrivals: deque[int] = deque()  # the matrices on their way
        self._copies = [self._plan(layer) for layer in range(len(layers))]

    @property
    def under_way(self) -> bool:
        return bool(self._arrivals)

    def begin(self) -> None:
        """Choose the experts for the whole pass, and start on the first layer's."""
        if not self._layers:
            return
        before, self._missing = self._missing, (self._last_seen.numpy() < self._experts).astype(np.int32)
        for layer in np.flatnonzero((before != self._missing)[: len(self._layers)].any(1)).tolist():
            self._copies[layer] = self._plan(layer)
        if self._stream:
            self._compute = torch.cuda.current_stream()
        upload_into(self.fetched, self._missing)
        self._start(0, 0)
        self._start(0, 1)

    def release(self, layer: int, matrix: int) -> None:
        """The work queued so far is the last to use this matrix, so the next layer's may take its place."""
        if layer + 1 >= len(self._layers):
            return
        # A layer of another scheme cuts the buffer elsewhere, and so must wait for all of it.
        alike = self._layers[layer][0].sizes == self._layers[layer + 1][0].sizes
        for each in [matrix] if alike else [0, 1] * matrix:
            self._start(layer + 1, each)

    def await_next(self) -> None:
        """Make the pass's stream, not the host, wait for the oldest matrix."""
        matrix = self._arrivals.popleft()
        if self._stream:
            self._arrived[matrix].wait(self._compute)

    def end_pass(self) -> None:
        while self.under_way:  # it was interrupted
            self.await_next()
        self._last_seen.copy_(self._homes, non_blocking=True)

    def _start(self, layer: int, matrix: int) -> None:
        if self._stream:
            self._released.record(self._compute)
            self._released.wait(self._stream)
        self._arrivals.append(matrix)
        try:
            start_copies(self._copies[layer][matrix], self._stream)
        finally:
            if self._stream:
                self._arrived[matrix].record(self._stream)

    def _plan(self, layer: int) -> list[NDArray[np.int64]]:
        layout, in_host = self._layers[layer]
        spans = (layout.spans(matrix, self._missing[layer, : self._experts]) for matrix in range(2))
        return [
            np.array([self._staging.data_ptr() + at, in_host.data_ptr() + at, sizes]) for at, sizes in spans
        ]
