"""What a request adds to its logits before a token is picked: biases, bans and penalties."""

from collections.abc import Mapping

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from snugllm._ops.transfer import upload
from snugllm._runner.sampling.rows import SampleRows
from snugllm._step import Arrival, Ints

_Offsets = tuple[NDArray[np.int64], NDArray[np.float32]]  # token ids, and what is added to their logits
_NO_PENALTIES = (1.0, 0.0, 0.0)
_MAX_TALLY = torch.iinfo(torch.int16).max
_FOR_EVER = np.iinfo(np.int32).max


class Adjustments:
    """Each slot's logit_bias, min_tokens and penalties."""

    def __init__(self, slots: int, vocab_size: int, device: torch.device) -> None:
        self._vocab_size, self._device = vocab_size, device
        self._biases: dict[int, _Offsets] = {}
        self._bans: dict[int, _Offsets] = {}
        self._banned_until = np.zeros(slots, np.int64)
        self._active_until = np.zeros(slots, np.int64)
        self._penalties = np.zeros((slots, 3), np.float32)  # repetition, presence, frequency
        self._penalized = np.zeros(slots, np.bool_)
        # 0 for a token not seen yet; else 1 plus the times it was generated. Kept for penalized slots only.
        self._tallies = torch.empty(slots, vocab_size, dtype=torch.int16, device=device)

    def admit(self, arrival: Arrival) -> None:
        slot, sampling = arrival.slot, arrival.sampling
        penalties = sampling.repetition_penalty, sampling.presence_penalty, sampling.frequency_penalty
        self._penalties[slot], self._penalized[slot] = penalties, penalties != _NO_PENALTIES
        self._biases[slot] = self._offsets(sampling.logit_bias)
        self._bans[slot] = self._offsets(dict.fromkeys(sampling.stop_token_ids, -np.inf))
        self._banned_until[slot] = arrival.prompt_length + sampling.min_tokens
        lasting = self._penalized[slot] or sampling.logit_bias
        self._active_until[slot] = _FOR_EVER if lasting else self._banned_until[slot]
        if self._penalized[slot]:
            seen, places = np.unique(arrival.token_ids, return_inverse=True)
            tallies = 1 + np.bincount(places[arrival.prompt_length :], minlength=len(seen))
            staged = upload(np.array([seen, tallies.clip(max=_MAX_TALLY)], np.int64), self._device)
            self._tallies[slot].zero_()[staged[0]] = staged[1].short()

    def active(self, slots: Ints, least_positions: Ints) -> NDArray[np.bool_]:
        """Which rows may have anything to adjust."""
        return least_positions < self._active_until[slots]

    def apply(self, logits: Tensor, rows: SampleRows) -> Tensor:
        """Adjust float32 logits. They may be changed in place."""
        self._add_biases(logits, rows)
        return self._penalize(logits, rows) if self._penalized[rows.slots].any() else logits

    def record(self, slots: Ints, token_ids: Tensor) -> None:
        """Count the new tokens of these slots."""
        if self._penalized[slots].any():
            _count(self._tallies, upload(slots.astype(np.int64), self._device), token_ids)

    def _add_biases(self, logits: Tensor, rows: SampleRows) -> None:
        """Each amount holds below some position: a bias for ever, and a ban until min_tokens are met."""
        slots, until = rows.slots.tolist(), self._banned_until[rows.slots]
        parts = [(row, _FOR_EVER, *self._biases[slot]) for row, slot in enumerate(slots)]
        banning = np.flatnonzero(rows.least_positions < until).tolist()
        parts += [(row, until[row], *self._bans[slots[row]]) for row in banning]
        owners, ends, ids, amounts = zip(*parts, strict=True)
        if sum(counts := list(map(len, ids))):
            columns = np.repeat(owners, counts), np.repeat(ends, counts), np.concatenate(ids)
            owner, end, token = upload(np.array(columns, np.int64), self._device)
            added = upload(np.concatenate(amounts), self._device).masked_fill(rows.positions[owner] >= end, 0)
            logits.view(-1).index_add_(0, owner * self._vocab_size + token, added)

    def _penalize(self, logits: Tensor, rows: SampleRows) -> Tensor:
        # Other slots' tallies are stale, but neutral penalties leave their logits exactly as they are.
        repetition, presence, frequency = upload(self._penalties[rows.slots], self._device).T[:, :, None]
        tallies = self._tallies.index_select(0, upload(rows.slots, self._device))
        _count(tallies, torch.arange(len(tallies), device=self._device), rows.earlier_drafts)
        damped = torch.where(logits > 0, logits / repetition, logits * repetition)
        damped.addcmul_(tallies - 1, frequency, value=-1).addcmul_(tallies > 1, presence, value=-1)
        return torch.where(tallies > 0, damped, logits)

    def _offsets(self, amounts: Mapping[int, float]) -> _Offsets:
        known = {token: amount for token, amount in amounts.items() if 0 <= token < self._vocab_size}
        return np.array(list(known), np.int64), np.array(list(known.values()), np.float32)


def _count(tallies: Tensor, rows: Tensor, token_ids: Tensor) -> None:
    """Add [rows, n] tokens, bar negative ones. A row may repeat a token, so the columns take turns."""
    for column in token_ids.unbind(1):
        cells = rows, column.clamp(min=0)
        before = tallies[cells]
        tallies[cells] = torch.where(column < 0, before, before.clamp(1, _MAX_TALLY - 1) + 1)
