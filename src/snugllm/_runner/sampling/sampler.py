"""Picks each row's token. A *plain* row needs only its few best logits, and any other all of them.

A row's token never depends on the other rows, and a draw depends only on the seed and the position. So
a request gets the same tokens from the same logits in any batch, and after any preemption.
"""

import numpy as np
import torch
from torch import Tensor

from snugllm._ops.interface import USUAL_TOP_K, FullRows, Ops, SamplingTensors
from snugllm._ops.ranking import argmax, best
from snugllm._ops.reference.adjust import capped
from snugllm._ops.reference.sampling import checked
from snugllm._ops.transfer import upload
from snugllm._runner.sampling.adjustments import Adjustments
from snugllm._runner.sampling.logits import row_slices
from snugllm._runner.sampling.logprobs import LogprobsReport
from snugllm._runner.sampling.rows import SampleRows
from snugllm._step import Arrival, Ints, TokenMasks

_LEAST_TEMPERATURE, _MOST_TEMPERATURE = 1e-5, 1e6
_AS_GREEDY = 1, 1, 1, 0  # a draw among the best one
_NO_LOGPROBS = _UNMASKED = -1
_NO_MASKS = TokenMasks(np.zeros(0, np.int32), np.zeros((0, 0), np.uint8), np.zeros((0, 3), np.int32))


class Sampler:
    """In order: the cap, logit_bias, min_tokens, penalties, masks, temperature, min_p, top_k and top_p."""

    def __init__(
        self, slots: int, vocab_size: int, cap: float | None, device: torch.device, ops: Ops
    ) -> None:
        self._ops = ops
        self._vocab_size, self._cap, self._device = vocab_size, cap, device
        self._adjustments = Adjustments(slots, vocab_size, device)
        self._plain = np.zeros(slots, np.bool_)
        self._settings = np.ones((slots, 7), np.float32)  # as in `FullRows`
        self._seeds = np.zeros(slots, np.int64)
        self._logprobs = np.full(slots, _NO_LOGPROBS)
        # A column for each slot and the spare one: the first four of `SamplingTensors`, then the seed's bits.
        self._plain_settings = torch.ones(5, slots + 1, dtype=torch.float64, device=device).view(torch.int64)
        self._no_masks = self._uploaded(_NO_MASKS)

    def admit(self, *arrivals: Arrival) -> None:
        """All at once, since each launch costs more than the work on a request."""
        columns = [self._note_settings(arrival) for arrival in arrivals]
        staged = upload(np.array(columns, np.int64).T.copy(), self._device)
        self._plain_settings.index_copy_(1, staged[0], staged[1:])
        self._adjustments.start_tallies(arrivals)

    def _note_settings(self, arrival: Arrival) -> list[int]:
        """Returns its slot, and its column of `_plain_settings`."""
        slot, sampling = arrival.slot, arrival.sampling
        top_k = sampling.top_k if 0 < sampling.top_k < self._vocab_size else self._vocab_size
        settings = min(sampling.temperature, _MOST_TEMPERATURE), top_k, sampling.top_p, sampling.min_p
        if sampling.temperature < _LEAST_TEMPERATURE or top_k == 1:
            settings, top_k = _AS_GREEDY, 1
        self._settings[slot] = *settings, *sampling.penalties
        self._seeds[slot] = np.uint64(sampling.seed % 2**64).view(np.int64)
        self._logprobs[slot] = (
            _NO_LOGPROBS if sampling.logprobs is None else min(sampling.logprobs, self._vocab_size)
        )
        self._plain[slot] = not self._adjustments.admit(arrival) and top_k <= USUAL_TOP_K
        return [slot, *np.array(settings, np.float64).view(np.int64).tolist(), int(self._seeds[slot])]

    def sample(
        self, logits: Tensor, rows: SampleRows, masks: TokenMasks | None = None
    ) -> tuple[Tensor, LogprobsReport | None]:
        """Pick each row's token from raw logits: an int32 id, or BAD_LOGITS."""
        mask_of_row = np.full(len(logits), _UNMASKED)
        if masks is not None:
            mask_of_row[masks.rows] = np.arange(len(masks.rows))
        plain = self._plain[rows.slots] & (mask_of_row == _UNMASKED)
        others = np.flatnonzero(~plain).astype(np.int32)
        if not plain.any():
            token_ids = self._sample_fully(logits, rows, others, masks, mask_of_row)[1]
        else:
            if self.are_greedy(rows.slots[plain]):
                token_ids = self.sample_greedy(logits)
            else:
                token_ids = self.sample_plain(logits, upload(rows.slots, self._device), rows.positions)
            if len(others):
                token_ids.index_copy_(0, *self._sample_fully(logits, rows, others, masks, mask_of_row))
        return token_ids, self._report(logits, rows.slots, token_ids)

    def record(self, slots: Ints, token_ids: Tensor) -> None:
        """Count the samples that were kept, [slots, 1 + drafts], towards the penalties."""
        self._adjustments.record(slots, token_ids)

    def are_plain(self, slots: Ints) -> bool:
        """Whether all are greedy or have a usual top_k, with no logprobs and nothing to adjust."""
        return bool((self._plain[slots] & (self._logprobs[slots] == _NO_LOGPROBS)).all())

    def are_greedy(self, slots: Ints) -> bool:
        return bool((self._settings[slots, 1] == 1).all())

    def sample_plain(self, logits: Tensor, slots: Tensor, positions: Tensor) -> Tensor:
        """Device work alone. The cap keeps the order, so only the best logits need it."""
        settings = self._plain_settings.index_select(1, slots)
        uniforms = self._ops.uniforms(settings[4], positions)
        sampling = SamplingTensors._make((*settings[:4, :, None].view(torch.float64), uniforms[:, None]))
        values, ids, peaks = best(logits, USUAL_TOP_K, self._ops)
        return checked(self._ops.draw(capped(values, self._cap), ids, sampling), peaks)

    def sample_greedy(self, logits: Tensor) -> Tensor:
        return argmax(logits, self._ops)

    def _sample_fully(
        self,
        logits: Tensor,
        rows: SampleRows,
        chosen: Ints,
        masks: TokenMasks | None,
        mask_of_row: Ints,
    ) -> tuple[Tensor, Tensor]:
        """The chosen rows on the device, and their tokens."""
        slots, own_masks = rows.slots[chosen], mask_of_row[chosen]
        redirects = (masks or _NO_MASKS).eos_redirects[:, 0].searchsorted([own_masks, own_masks + 1])
        indices = np.column_stack([chosen, slots, self._seeds[slots], own_masks, *redirects])
        by_row = rows.positions, rows.earlier_drafts, self._adjustments.tallies
        on_device = self._no_masks if masks is None else self._uploaded(masks)
        tables = upload(indices, self._device), upload(self._settings[slots], self._device)
        token_ids = []
        for part in row_slices(len(chosen), self._vocab_size, bytes_per_logit=8):
            biases = self._adjustments.biases(rows, chosen[part])
            full = FullRows(tables[0][part], tables[1][part], *by_row, biases, *on_device)
            token_ids.append(self._ops.sample(logits, self._cap, full))
        return tables[0][:, 0], token_ids[0] if len(token_ids) == 1 else torch.cat(token_ids)

    def _uploaded(self, masks: TokenMasks) -> tuple[Tensor, Tensor]:
        return upload(masks.bits, self._device), upload(masks.eos_redirects, self._device)

    def _report(self, logits: Tensor, slots: Ints, token_ids: Tensor) -> LogprobsReport | None:
        tops = self._logprobs[slots]
        asking = np.flatnonzero(tops != _NO_LOGPROBS).astype(np.int32)
        if not len(asking):
            return None
        report = LogprobsReport(len(slots), int(tops.max()), self._cap, self._ops)
        for part in report.slices(len(asking), self._vocab_size):
            at = slice(None) if part == slice(0, len(slots)) else upload(asking[part], self._device)
            report.add(asking[part], logits[at], token_ids[at].clamp(min=0))
        return report
