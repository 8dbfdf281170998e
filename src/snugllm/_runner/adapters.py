"""Which adapter each slot has. That is data on the device, so one graph serves any mix of adapters."""

import numpy as np
import torch
from torch import Tensor

from snugllm._ops.transfer import upload_into
from snugllm._runner.protocol import RunnerSetup
from snugllm._step import NO_ADAPTER, Adapter, Step
from snugllm._weights.adapted_linear import AdapterPlaces


class SlotAdapters:
    def __init__(self, places: AdapterPlaces, setup: RunnerSetup) -> None:
        self._places = places
        self._held: dict[int, Adapter] = {}  # by place
        self._in_host = np.full(setup.max_num_seqs + 1, NO_ADAPTER, np.int32)  # with the spare slot
        self._by_slot = torch.tensor(self._in_host, device=setup.device)

    def prepare(self, step: Step) -> None:
        for place, adapter in step.adapter_loads:
            self._places.load(place, adapter)
            self._held[place] = adapter
        for arrival in step.arrivals:
            self._in_host[arrival.slot] = arrival.adapter_place
        if step.arrivals:
            upload_into(self._by_slot, self._in_host)

    def for_towers(self, slot: int) -> Adapter | None:
        return self._held.get(int(self._in_host[slot]))

    def of(self, slots: Tensor) -> Tensor:
        return self._by_slot.index_select(0, slots)
