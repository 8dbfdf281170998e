"""What requests change in their logits: biases, bans until min_tokens, and the tallies behind penalties."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from snugllm._ops.transfer import upload
from snugllm._runner.sampling.rows import SampleRows
from snugllm._step import Arrival, Ints

_Offsets = tuple[NDArray[np.int64], NDArray[np.float32]]  # token ids, and what is added to their logits
NO_PENALTIES = (1.0, 0.0, 0.0)
_FOR_EVER = np.iinfo(np.int32).max


class Adjustments:
    def __init__(self, slots: int, vocab_size: int, device: torch.device) -> None:
        self._vocab_size, self._device = vocab_size, device
        self._biases: dict[int, _Offsets] = {}
        self._bans: dict[int, _Offsets] = {}
        self._banned_until = np.zeros(slots, np.int64)
        self._biased_until = np.zeros(slots, np.int64)
        self._penalized = np.zeros(slots, np.bool_)
        self.tallies = torch.empty(slots, vocab_size, dtype=torch.int16, device=device)  # as in `FullRows`

    def admit(self, arrival: Arrival) -> bool:
        """Returns whether the request changes anything."""
        slot, sampling = arrival.slot, arrival.sampling
        self._biases[slot] = self._offsets(sampling.logit_bias)
        self._bans[slot] = self._offsets(dict.fromkeys(sampling.stop_token_ids, -np.inf))
        self._banned_until[slot] = arrival.prompt_length + sampling.min_tokens
        self._biased_until[slot] = _FOR_EVER if sampling.logit_bias else self._banned_until[slot]
        self._penalized[slot] = sampling.penalties != NO_PENALTIES
        return bool(self._penalized[slot] or sampling.logit_bias or sampling.min_tokens)

    def start_tallies(self, arrivals: Sequence[Arrival]) -> None:
        """From the tokens that these requests, which have been admitted, have so far."""
        if not (penalized := [arrival for arrival in arrivals if self._penalized[arrival.slot]]):
            return
        staged = upload(np.concatenate(list(map(self._tallied_cells, penalized)), axis=1), self._device)
        slots = upload(np.array([arrival.slot for arrival in penalized], np.int64), self._device)
        self.tallies.index_fill_(0, slots, 0).view(-1).index_copy_(0, staged[0], staged[1].short())

    def record(self, slots: Ints, token_ids: Tensor) -> None:
        """Count the new tokens of these slots, [slots, 1 + drafts]."""
        if self._penalized[slots].any():
            cells = upload(slots[:, None] * np.int64(self._vocab_size), self._device) + token_ids.clamp(min=0)
            self.tallies.view(-1).index_add_(0, cells.view(-1), (token_ids >= 0).view(-1).short(), alpha=2)

    def biases(self, rows: SampleRows, chosen: Ints) -> Tensor | None:
        """What is added to the chosen rows' logits. A ban ends at a position that only the device knows."""
        slots, least = rows.slots[chosen], rows.least_positions[chosen]
        parts = []
        for place in np.flatnonzero(least < self._biased_until[slots]).tolist():
            slot = int(slots[place])
            parts.append((place, _FOR_EVER, *self._biases[slot]))
            parts.append((place, self._banned_until[slot], *self._bans[slot]))
        if not sum(counts := [len(ids) for _, _, ids, _ in parts]):
            return None
        places, ends, ids, amounts = zip(*parts, strict=True)
        owners = np.repeat(places, counts)
        columns = owners * self._vocab_size + np.concatenate(ids), chosen[owners], np.repeat(ends, counts)
        cells, row, end = upload(np.array(columns, np.int64), self._device)
        added = upload(np.concatenate(amounts), self._device).masked_fill(rows.positions[row] >= end, 0)
        biases = torch.zeros(len(chosen) * self._vocab_size, device=self._device)
        return biases.index_add_(0, cells, added).view(len(chosen), -1)

    def _tallied_cells(self, arrival: Arrival) -> NDArray[np.int64]:
        """A row of cells in `tallies`, and a row of their values."""
        seen, places = np.unique(arrival.token_ids, return_inverse=True)
        tallies = 2 * np.bincount(places[arrival.prompt_length :], minlength=len(seen))
        tallies[places[: arrival.prompt_length]] += 1
        return np.array([seen.astype(np.int64) + arrival.slot * self._vocab_size, tallies], np.int64)

    def _offsets(self, amounts: Mapping[int, float]) -> _Offsets:
        known = {token: amount for token, amount in amounts.items() if 0 <= token < self._vocab_size}
        with np.errstate(over="ignore"):  # below the range of float32, a bias is a ban
            return np.array(list(known), np.int64), np.array(list(known.values()), np.float32)
