"""Shares the server's memory and threads among requests, so that large ones cannot shut out small ones."""

import asyncio
from bisect import bisect
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from typing import TypeVar

from snugllm._errors import QueueFullError
from snugllm._server.limits import MAX_HELD_BYTES

T = TypeVar("T")

# A request waits for a thread only behind others of about its own size. These sizes part the lanes.
_LANE_BYTES = (2**17, 2**20, 2**23, 2**25)
_LANE_THREADS = (4, 4, 2, 1, 1)
_SLOW_FACTOR = 4  # work that mostly waits, for a download or another process, has wider lanes of its own


class _Lane:
    """It has threads of its own, since the allocator keeps the memory of each thread's largest work."""

    def __init__(self, width: int) -> None:
        self.turns = asyncio.Semaphore(width)
        self.threads = ThreadPoolExecutor(width)


class Budget:
    """What all requests hold together, by a generous estimate. Only the event loop may use it."""

    def __init__(self) -> None:
        self.held = 0
        self.lanes = [_Lane(threads) for threads in _LANE_THREADS]
        self.slow_lanes = [_Lane(threads * _SLOW_FACTOR) for threads in _LANE_THREADS]


class Claim:
    """One request's part of the budget, from its first byte to the last of its reply."""

    def __init__(self, budget: Budget) -> None:
        self._budget = budget
        self._held = 0
        self._lane: _Lane | None = None
        self._is_released = False

    def check(self, size: int) -> None:
        """Leave room for smaller requests: as much again as this one, and half of all if it is large."""
        most = MAX_HELD_BYTES // 2 if size > _LANE_BYTES[-1] else MAX_HELD_BYTES
        if self._budget.held - self._held + 2 * min(size, most // 4) > most:
            raise QueueFullError("Other requests fill the server's memory. Try again shortly, or send less.")

    def take(self, count: int) -> None:
        self.check(self._held + count)
        self.record(count)

    def record(self, count: int) -> None:
        """Memory that is too late to refuse, such as a reply's. It counts against later requests."""
        if not self._is_released:  # a sequence may end just after its client has left
            self._held += count
            self._budget.held += count

    def release(self) -> None:
        self.record(-self._held)
        self._is_released = True

    @asynccontextmanager
    async def turn(self, slow: bool = False) -> AsyncIterator[ThreadPoolExecutor]:
        """The right to keep one of these threads busy."""
        if self._lane is not None:
            yield self._lane.threads
            return
        lanes = self._budget.slow_lanes if slow else self._budget.lanes
        lane = lanes[bisect(_LANE_BYTES, self._held)]
        async with lane.turns:
            self._lane = lane
            try:
                yield lane.threads
            finally:
                self._lane = None

    async def run(self, work: Callable[[], T]) -> T:
        async with self.turn() as threads:
            return await asyncio.wrap_future(threads.submit(work))
