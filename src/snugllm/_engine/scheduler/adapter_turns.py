"""Which adapters have the device's few places, and whose turn is next.

A request whose adapter finds no place is *parked*, so that it holds up nobody behind it. While any is, each
place takes only one more batch of requests. So a place falls idle, and goes to the oldest that is parked.
"""

from dataclasses import dataclass

from snugllm._engine.scheduler.request import Request
from snugllm._step import NO_ADAPTER, Adapter


@dataclass
class _Place:
    index: int
    running: int = 0
    passed_parked: int = 0  # the requests that it took while others were parked


class AdapterTurns:
    def __init__(self, places: int, batch: int) -> None:
        self.parked: dict[Request, None] = {}  # oldest first
        self._count, self._batch = places, batch
        self._places: dict[bytes, _Place] = {}  # by their adapters' digests, the least recently used first

    def has_place(self, request: Request) -> bool:
        if request.adapter is None:
            return True
        if place := self._places.get(request.adapter.digest):
            return not self.parked or place.passed_parked < self._batch
        return self._has_idle_place()

    def start(self, request: Request, loads: list[tuple[int, Adapter]]) -> int:
        """The place of a request that `has_place`. If its adapter is not there yet, it joins `loads`."""
        if (adapter := request.adapter) is None:
            return NO_ADAPTER
        if (place := self._places.pop(adapter.digest, None)) is None:
            place = _Place(self._free_index())
            loads.append((place.index, adapter))
        self._places[adapter.digest] = place
        place.running += 1
        place.passed_parked += bool(self.parked)
        return place.index

    def stop(self, request: Request) -> None:
        if request.adapter:
            self._places[request.adapter.digest].running -= 1

    def unpark(self) -> list[Request]:
        """All of them, once a place is idle. Those that do not get it are parked again, in the same order."""
        if not (self.parked and self._has_idle_place()):
            return []
        requests, self.parked = list(self.parked), {}
        for place in self._places.values():
            place.passed_parked = 0
        return requests

    def _has_idle_place(self) -> bool:
        return len(self._places) < self._count or not all(place.running for place in self._places.values())

    def _free_index(self) -> int:
        if len(self._places) < self._count:
            return len(self._places)
        return self._places.pop(next(key for key, place in self._places.items() if not place.running)).index
