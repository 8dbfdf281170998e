"""Where each unfinished request is: waiting for its turn, parked for its adapter, or running in a slot."""

from dataclasses import dataclass

import numpy as np

from snugllm._engine.scheduler.adapter_turns import AdapterTurns
from snugllm._engine.scheduler.admission import FairOrder
from snugllm._engine.scheduler.request import Request
from snugllm._engine.scheduler.step_builder import Limits, StepBuilder
from snugllm._kv_cache.prefix import Hit
from snugllm._kv_cache.tables import SlabTable, SlabTables
from snugllm._step import Arrival


@dataclass
class Totals:
    prompt_tokens: int = 0
    generated_tokens: int = 0
    preemptions: int = 0
    prefix_queried_tokens: int = 0
    prefix_hit_tokens: int = 0
    host_hit_tokens: int = 0
    saved_slabs: int = 0
    loaded_slabs: int = 0


class Roster:
    """Moves requests between those places. A running one holds a slot, slabs and its adapter's place."""

    def __init__(self, tables: SlabTables, limits: Limits, totals: Totals) -> None:
        self.waiting = FairOrder()
        self.adapters = AdapterTurns(limits.max_loras, limits.max_num_seqs)
        self.running: dict[Request, SlabTable] = {}  # oldest first; only one can be part prefilled
        self.free_slots = list(reversed(range(limits.max_num_seqs)))
        self.stalled = False  # the head of the queue did not fit, and no slabs have come free since
        self._tables, self._totals = tables, totals

    def take_turns(self) -> None:
        """Call back those whose adapter can now have a place, and make way for one that is crowded out."""
        if unparked := self.adapters.unpark():
            self.waiting.put_back(unparked)
            self.stalled = False
        is_crowded = self.waiting and (self.stalled or not self.free_slots)
        if is_crowded and (victim := self.waiting.over_share(self.running)):
            self.preempt(victim)

    def park(self, request: Request) -> None:
        self.waiting.remove(request)
        self.adapters.parked[request] = None

    def start(self, builder: StepBuilder, request: Request, hit: Hit) -> SlabTable:
        """Give a slot to a request that has left the queue. It goes on from the end of its cached prefix."""
        table = self._tables.open(self.free_slots.pop(), request.chain, hit, request.prompt_length)
        self.running[request] = table
        self.waiting.started(request)
        request.computed, request.slabs_wanted, request.decoding = hit.length, 0, False
        tokens = np.array(request.tokens, np.int32)
        place = self.adapters.start(request, builder.adapter_loads)
        builder.arrivals.append(Arrival(table.slot, request.sampling, tokens, request.prompt_length, place))
        return table

    def vacate(self, request: Request) -> None:
        table = self.running.pop(request)
        self.waiting.stopped(request)
        self.adapters.stop(request)
        self._tables.close(table, request.computed)
        self.free_slots.append(table.slot)
        self.stalled = False

    def preempt(self, victim: Request) -> None:
        self.vacate(victim)
        self.waiting.put_back([victim])
        self._totals.preemptions += 1

    def remove(self, request: Request) -> None:
        if request in self.running:
            self.vacate(request)
        elif request in self.waiting:
            self.waiting.remove(request)
            self.stalled = False
        self.adapters.parked.pop(request, None)
