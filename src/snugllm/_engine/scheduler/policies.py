"""The scheduler's choices that are a matter of policy: who goes first, and how many drafts a step checks."""

from collections import OrderedDict
from collections.abc import Iterable, Reversible
from typing import Protocol

from snugllm._engine.scheduler.request import Request
from snugllm._step import Step, StepResult


class ArrivalOrder:
    """The waiting requests, first come, first served. Any other order of admission has these methods."""

    def __init__(self) -> None:
        self._queue: OrderedDict[Request, None] = OrderedDict()

    def __len__(self) -> int:
        return len(self._queue)

    def __contains__(self, request: Request) -> bool:
        return request in self._queue

    def add(self, request: Request) -> None:
        self._queue[request] = None

    def put_back(self, requests: Iterable[Request]) -> None:
        """These have had their turn, so they go before all others."""
        for request in reversed(list(requests)):
            self._queue[request] = None
            self._queue.move_to_end(request, last=False)

    def remove(self, request: Request) -> None:
        del self._queue[request]

    def first(self) -> Request:
        return next(iter(self._queue))

    def victim(self, running: Reversible[Request]) -> Request:
        """Who is preempted when slabs run out: the newest, so that the oldest always advances."""
        return next(reversed(running))


class DraftPolicy(Protocol):
    def choose(self, requests: int, most: int) -> int:
        """How many drafts each of this many decoding requests gets in the next step: `most` or fewer."""

    def observe(self, step: Step, result: StepResult, seconds: float) -> None:
        """A step in which every request decoded has come back, and took this long."""
