"""Drafts by prompt lookup: where the last few tokens occurred before, what followed may follow again."""

import numpy as np
import torch
from torch import Tensor

from snugllm._ops.batch import InputBatch
from snugllm._ops.transfer import upload_into
from snugllm._runner.protocol import RunnerSetup
from snugllm._step import NO_DRAFT, Arrival


class NgramDrafter:
    """Each slot's last tokens lie in a ring on the device. Cells that hold none are negative."""

    def __init__(self, setup: RunnerSetup) -> None:
        assert setup.speculation is not None
        self._shortest, self._longest = setup.speculation.lookup
        slots, size = setup.max_num_seqs + 1, setup.speculation.history_tokens(setup.max_model_len)
        self._rings = torch.full((slots, size), NO_DRAFT, dtype=torch.int32, device=setup.device)
        self._lengths = torch.zeros(slots, dtype=torch.int64, device=setup.device)
        self._cells = torch.arange(size, dtype=torch.int32, device=setup.device)

    def admit(self, arrival: Arrival) -> None:
        length, size = len(arrival.token_ids), len(self._cells)
        ring = np.full(size, NO_DRAFT, np.int32)
        ring[np.arange(max(length - size, 0), length) % size] = arrival.token_ids[-size:]
        upload_into(self._rings[arrival.slot], ring)
        self._lengths[arrival.slot].fill_(length)

    def remember(self, slots: Tensor, token_ids: Tensor, counts: Tensor, hidden: Tensor) -> None:
        positions = self._lengths[slots, None] + self._cells[: token_ids.shape[1]]
        self._rings[slots[:, None], positions % len(self._cells)] = token_ids
        self._lengths.index_add_(0, slots, counts.long())

    def propose(self, batch: InputBatch, count: int) -> Tensor:
        """The longest match wins, and among those the latest."""
        rings, size, last = self._rings[batch.slots], len(self._cells), batch.positions[:, None]
        suffix = rings.gather(1, ((last - self._cells[: self._longest]) % size).long())
        ages = (last - self._cells) % size
        matches, scores = ages > 0, -ages
        for back in range(self._longest):
            matches &= rings.roll(back, 1) == suffix[:, back, None]
            scores.add_(matches, alpha=size)
        score, cell = scores.max(1, keepdim=True)
        # What followed may run up to the present. Then it is taken to repeat.
        period = ages.gather(1, cell).clamp_(min=1)
        drafts = rings.gather(1, (cell + 1 + self._cells[:count] % period) % size)
        return drafts.masked_fill_((score <= (self._shortest - 1) * size) | (drafts < 0), NO_DRAFT)
