"""The policy of admission: which waiting request starts next, and which running one makes way.

A *group* is the sequences of one call to the server: its prompts, times its `n`. Groups go in order of
arrival, but one that holds a share of the batch goes after those that do not.
"""

from collections import Counter, OrderedDict
from collections.abc import Iterable, Reversible

from snugllm._engine.scheduler.request import Request

# A share is this part of the batch. Were it one sequence, a prompt's samples could not share its slabs.
_SHARES = 8


class FairOrder:
    """Holds the waiting requests, and counts the running ones."""

    def __init__(self) -> None:
        self._queues: OrderedDict[str, OrderedDict[Request, None]] = OrderedDict()  # by group
        self._waiting = 0
        self._running: Counter[str] = Counter()
        self._batch = 0

    def __len__(self) -> int:
        return self._waiting

    def __contains__(self, request: Request) -> bool:
        return request in self._queues.get(request.group, ())

    def add(self, request: Request) -> None:
        self._queues.setdefault(request.group, OrderedDict())[request] = None
        self._waiting += 1

    def put_back(self, requests: Iterable[Request]) -> None:
        """These have had their turn, so they go before all others."""
        for request in reversed(list(requests)):
            self.add(request)
            self._queues[request.group].move_to_end(request, last=False)
            self._queues.move_to_end(request.group, last=False)

    def remove(self, request: Request) -> None:
        del self._queues[request.group][request]
        self._waiting -= 1
        if not self._queues[request.group]:
            del self._queues[request.group]

    def first(self) -> Request:
        share = self._share()
        group = next((group for group in self._queues if self._running[group] < share), None)
        if group is None:
            group = min(self._queues, key=lambda group: self._running[group] // share)
        return next(iter(self._queues[group]))

    def groups_besides(self, request: Request | None) -> int:
        """How many others have a prompt waiting."""
        return len(self._queues) - (request is not None and request.group in self._queues)

    def started(self, request: Request) -> None:
        self._running[request.group] += 1
        self._batch += 1

    def stopped(self, request: Request) -> None:
        self._running[request.group] -= 1
        self._batch -= 1
        if not self._running[request.group]:
            del self._running[request.group]

    def victim(self, running: Reversible[Request]) -> Request:
        """Who is preempted when slabs run out: the newest, so that the oldest always advances."""
        return next(reversed(running))

    def over_share(self, running: Reversible[Request]) -> Request | None:
        """Who is preempted when the first in line finds no room: the newest of a group with far more."""
        if len(self._running) == self._batch:
            return None
        ((largest, held),) = self._running.most_common(1)
        own, share = self._running[self.first().group], self._share()
        if own >= share or held <= share:
            return None
        return next(request for request in reversed(running) if request.group == largest)

    def _share(self) -> int:
        return max(self._batch // _SHARES, 1)
