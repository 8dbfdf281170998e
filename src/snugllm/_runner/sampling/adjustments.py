"""What a request adds to its logits before a token is picked: biases, bans, penalties and masks."""

from collections.abc import Mapping

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from snugllm._ops.transfer import upload
from snugllm._step import Arrival, Ints, TokenMasks

_Offsets = tuple[NDArray[np.int64], NDArray[np.float32]]  # token ids, and what is added to their logits
_NO_PENALTIES = (1.0, 0.0, 0.0)
_MAX_TALLY = torch.iinfo(torch.int16).max
_FOR_EVER = np.iinfo(np.int32).max
_UNMASKED = -1
_LOWEST_ALLOWED = -1e30


class Adjustments:
    """Each slot's logit_bias, min_tokens and penalties, and its mask in this step."""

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
        self._masks: TokenMasks | None = None
        self._mask_rows = np.full(slots, _UNMASKED)
        self._bit_values = (2 ** torch.arange(8, device=device)).to(torch.uint8)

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

    def set_masks(self, slots: Ints, masks: TokenMasks | None) -> None:
        self._masks = masks
        if masks is not None:
            self._mask_rows[:] = _UNMASKED
            self._mask_rows[slots[masks.rows]] = np.arange(len(masks.rows))

    def active(self, slots: Ints, positions: Ints) -> NDArray[np.bool_]:
        """Which rows have anything to adjust."""
        active = positions < self._active_until[slots]
        return active if self._masks is None else active | (self._mask_rows[slots] != _UNMASKED)

    def apply(self, logits: Tensor, slots: Ints, positions: Ints) -> Tensor:
        """Adjust float32 logits. They may be changed in place."""
        return self._mask(self._bias_and_penalize(logits, slots, positions), slots)

    def _mask(self, logits: Tensor, slots: Ints) -> Tensor:
        if self._masks is None or not (masked := self._mask_rows[slots] != _UNMASKED).any():
            return logits
        eos_redirects = self._masks.eos_redirects
        rows, which = np.nonzero(self._mask_rows[slots][:, None] == eos_redirects[:, 0])
        if len(rows):
            tokens, heirs = upload(rows * self._vocab_size + eos_redirects[which, 1:].T.copy(), self._device)
            logits.view(-1).scatter_reduce_(0, heirs, logits.view(-1)[tokens], "amax")
        bits = self._masks.bits[self._mask_rows[slots]]
        bits[~masked] = 0xFF
        banned = (upload(bits, self._device)[:, :, None] & self._bit_values).flatten(1) == 0
        # A grammar outranks bans, or min_tokens could leave it with no token at all.
        floors = np.where(masked, _LOWEST_ALLOWED, -np.inf).astype(np.float32)[:, None]
        logits = torch.maximum(logits, upload(floors, self._device))
        return logits.masked_fill_(banned[:, : self._vocab_size], -torch.inf)

    def _bias_and_penalize(self, logits: Tensor, slots: Ints, positions: Ints) -> Tensor:
        offsets = [(row, self._biases[slot]) for row, slot in enumerate(slots)]
        offsets += [
            (row, self._bans[slots[row]])
            for row in np.flatnonzero(positions < self._banned_until[slots]).tolist()
        ]
        cells = np.concatenate([row * self._vocab_size + ids for row, (ids, _) in offsets])
        if len(cells):
            amounts = np.concatenate([amounts for _, (_, amounts) in offsets])
            logits.view(-1).index_add_(0, upload(cells, self._device), upload(amounts, self._device))
        if not self._penalized[slots].any():
            return logits

        # Other slots' tallies are stale, but neutral penalties leave their logits exactly as they are.
        repetition, presence, frequency = upload(self._penalties[slots], self._device).T[:, :, None]
        tallies = self._tallies.index_select(0, upload(slots, self._device))
        damped = torch.where(logits > 0, logits / repetition, logits * repetition)
        damped.addcmul_(tallies - 1, frequency, value=-1).addcmul_(tallies > 1, presence, value=-1)
        return torch.where(tallies > 0, damped, logits)

    def record(self, slots: Ints, token_ids: Tensor) -> None:
        """Count the tokens that these slots have just sampled."""
        if self._penalized[slots].any():
            cells = upload(slots.astype(np.int64), self._device), token_ids
            self._tallies[cells] = self._tallies[cells].clamp_(1, _MAX_TALLY - 1) + 1

    def _offsets(self, amounts: Mapping[int, float]) -> _Offsets:
        known = {token: amount for token, amount in amounts.items() if 0 <= token < self._vocab_size}
        return np.array(list(known), np.int64), np.array(list(known.values()), np.float32)
