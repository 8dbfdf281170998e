"""Orders the copies between device and host against the steps that run beside them."""

import numpy as np

from snugllm._step import HostCopies


class CopyQueue:
    """Copies run in the order they are added. So a step need only wait for the last that it depends on."""

    def __init__(self) -> None:
        self._rows: list[int] = []
        self._added = 0
        self._awaited = 0
        self._last_copy: dict[int, int] = {}  # by device slab, counted from 1

    def add(self, source: int, target: int) -> None:
        """One of the two is a host slab, and so negative."""
        self._rows += source, target
        self._added += 1
        self._last_copy[source if source > 0 else target] = self._added

    def wait_for(self, slab: int) -> None:
        """The step being planned uses this device slab, so the copies from and to it must be over."""
        if (last := self._last_copy.pop(slab, 0)) > self._awaited:
            self._awaited = last

    def take(self) -> HostCopies:
        rows, self._rows = self._rows, []
        return HostCopies(np.array(rows, np.int32).reshape(-1, 2), self._added - self._awaited)
