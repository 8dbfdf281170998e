"""The host tier's memory, and the copies to and from it. On a GPU they have a stream of their own.

compute   | step 1      | step 2         | step 3 |
copies                  | save save load | save   |
                        ^ waits for      ^ step 3 waits for the load, and not for the save after it
                          step 1
"""

from collections import deque
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from snugllm._ops.copy_engine import start_copies
from snugllm._ops.host_memory import empty_in_host
from snugllm._runner.protocol import RunnerSetup
from snugllm._step import HostCopies, Ints


class HostSlabs:
    """Row -1 is host slab -1. On a CPU, a copy is over as soon as it is started."""

    def __init__(self, setup: RunnerSetup) -> None:
        shape = setup.host_slabs, setup.layout.slab_bytes
        self.slabs = empty_in_host(shape, torch.uint8, torch.device(setup.device))

    def start(self, copies: HostCopies, pool: Tensor) -> Callable[[], bool]:
        """Call this before a step's own work is queued. Returns a check for a load that is under way."""
        for source, target in copies.rows.tolist():
            if source < 0:
                pool[target] = self.slabs[source]
            else:
                self.slabs[target] = pool[source]
        return lambda: False

    def close(self) -> None:
        del self.slabs


class PinnedSlabs(HostSlabs):
    """The GPU's copy engines move these, so they take nothing from the kernels that run meanwhile."""

    def __init__(self, setup: RunnerSetup) -> None:
        super().__init__(setup)
        self._stream = torch.cuda.Stream()  # type: ignore[no-untyped-call]
        self._started = 0
        self._awaited = 0
        self._marks: deque[tuple[int, torch.cuda.Event]] = deque()  # each follows that many copies
        self._loaded = torch.cuda.Event()  # type: ignore[no-untyped-call]

    def start(self, copies: HostCopies, pool: Tensor) -> Callable[[], bool]:
        rows, compute = copies.rows, torch.cuda.current_stream()
        if len(rows):
            self._stream.wait_stream(compute)
            loads_end = int(np.flatnonzero(rows[:, 0] < 0).max(initial=-1)) + 1
            start = 0
            for end in sorted({max(len(rows) - copies.unawaited, 0), loads_end, len(rows)} - {0}):
                self._queue(rows[start:end], pool)
                start = end
                if end == loads_end:
                    _, self._loaded = self._marks[-1]
        while self._awaited < self._started - copies.unawaited:
            self._awaited, mark = self._marks.popleft()
            if self._awaited >= self._started - copies.unawaited:  # the last implies the others
                compute.wait_event(mark)
        loaded = self._loaded
        return lambda: not loaded.query()  # type: ignore[no-untyped-call]

    def close(self) -> None:
        self._stream.synchronize()
        super().close()

    def _queue(self, rows: Ints, pool: Tensor) -> None:
        """Slabs can be small and many, so the driver gets them in batches."""
        size = pool.shape[1]
        origins = np.where(rows < 0, self.slabs.data_ptr() + self.slabs.nbytes, pool.data_ptr())
        copies = np.full((3, len(rows)), size, np.int64)
        copies[1::-1] = (origins + rows.astype(np.int64) * size).T
        try:
            for batch in independent_batches(rows):
                start_copies(copies[:, batch], self._stream)
        finally:  # an interrupted engine starts afresh, and its first step must wait for these too
            self._started += len(rows)
            self._marks.append((self._started, self._stream.record_event()))


def independent_batches(rows: Ints) -> list[Ints] | list[slice]:
    """Which rows may be copied in any order. Those that share a slab go in batches of their own, in turn."""
    if len(set(rows.ravel().tolist())) == rows.size:
        return [slice(None)]
    latest: dict[int, int] = {}
    turns = np.empty(len(rows), np.int32)
    for index, (source, target) in enumerate(rows.tolist()):
        turns[index] = latest[source] = latest[target] = 1 + max(latest.get(source, 0), latest.get(target, 0))
    return [np.flatnonzero(turns == turn).astype(np.int32) for turn in range(1, turns.max() + 1)]


def open_host_slabs(setup: RunnerSetup) -> HostSlabs | None:
    if not setup.host_slabs:
        return None
    return PinnedSlabs(setup) if setup.device == "cuda" else HostSlabs(setup)
