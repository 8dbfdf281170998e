"""Picks each row's token by the cheapest method that its request allows.

A row's token never depends on the other rows, and a draw depends only on the seed and the position. So
a request gets the same tokens from the same logits in any batch, and after any preemption.
"""

from collections.abc import Iterator
from enum import IntEnum

import numpy as np
import torch
from torch import Tensor

from snugllm._ops.interface import MAX_TOP_K, USUAL_TOP_K, Ops, SamplingTensors
from snugllm._ops.transfer import upload, upload_into
from snugllm._runner.sampling.adjustments import Adjustments
from snugllm._runner.sampling.draws import draw_ranked, draw_unranked
from snugllm._runner.sampling.logits import capped
from snugllm._runner.sampling.logprobs import LogprobsReport
from snugllm._runner.sampling.masks import UNMASKED, apply_masks, mask_of_each_row
from snugllm._runner.sampling.rows import SampleRows
from snugllm._step import BAD_LOGITS, Arrival, Ints, TokenMasks

_SLICE_LOGITS = 2**23  # work that makes copies of whole rows takes this many logits at a time
_MIN_TEMPERATURE = 1e-5
_NO_LOGPROBS = -1
_AS_GREEDY = 1, 1, 1, 0  # a draw among the best one


class _Method(IntEnum):
    GREEDY = 0
    TOP_K = 1  # a small top_k: one pass over the logits
    UNRANKED = 2  # neither top_k nor top_p: no order is needed
    SORTED = 3


def row_slices(rows: int, vocab_size: int) -> Iterator[slice]:
    """Runs of rows that are short enough to keep temporaries small."""
    size = max(_SLICE_LOGITS // vocab_size, 1)
    return (slice(first, min(first + size, rows)) for first in range(0, rows, size))


class Sampler:
    """In order: the cap, logit_bias, min_tokens, penalties, masks, temperature, min_p, top_k and top_p."""

    def __init__(
        self, slots: int, vocab_size: int, cap: float | None, device: torch.device, ops: Ops
    ) -> None:
        self._ops = ops
        self._vocab_size, self._cap, self._device = vocab_size, cap, device
        self._adjustments = Adjustments(slots, vocab_size, device)
        self._methods = np.zeros(slots, np.int8)
        self._plain = np.zeros(slots, np.bool_)
        self._top_k = np.ones(slots, np.int64)
        self._logprobs = np.full(slots, _NO_LOGPROBS)
        # A column for each slot and the spare one: the first four of `SamplingTensors`, then the seed's bits.
        self._settings = torch.ones(5, slots + 1, dtype=torch.float64, device=device).view(torch.int64)

    def admit(self, arrival: Arrival) -> None:
        slot, sampling = arrival.slot, arrival.sampling
        top_k = sampling.top_k if 0 < sampling.top_k < self._vocab_size else self._vocab_size
        settings: tuple[float, ...] = sampling.temperature, top_k, sampling.top_p, sampling.min_p
        if sampling.temperature < _MIN_TEMPERATURE or top_k == 1:
            method, settings, top_k = _Method.GREEDY, _AS_GREEDY, 1
        elif top_k == self._vocab_size and sampling.top_p >= 1:
            method = _Method.UNRANKED
        else:
            method = _Method.TOP_K if top_k <= MAX_TOP_K else _Method.SORTED
        self._methods[slot], self._top_k[slot] = method, top_k
        self._plain[slot] = method != _Method.UNRANKED and top_k <= USUAL_TOP_K and sampling.logprobs is None
        self._logprobs[slot] = (
            _NO_LOGPROBS if sampling.logprobs is None else min(sampling.logprobs, self._vocab_size)
        )
        bits = np.append(np.array(settings, np.float64).view(np.uint64), np.uint64(sampling.seed % 2**64))
        upload_into(self._settings[:, slot], bits.view(np.int64))
        self._adjustments.admit(arrival)

    def sample(
        self, logits: Tensor, rows: SampleRows, masks: TokenMasks | None = None
    ) -> tuple[Tensor, LogprobsReport | None]:
        """Pick each row's token from raw logits: an int32 id, or BAD_LOGITS."""
        mask_indices = mask_of_each_row(masks, len(logits))
        adjusted = self._adjustments.active(rows.slots, rows.least_positions) | (mask_indices != UNMASKED)
        token_ids = torch.empty(len(logits), dtype=torch.int32, device=self._device)
        for group in self._groups(self._methods[rows.slots] * 2 + adjusted):
            at = self._index(group)
            raw, own = logits[at], rows.take(group, at)
            if adjusted[group[0]]:
                changed = self._adjustments.apply(capped(raw, self._cap), own)
                chosen, peaks = self._choose(apply_masks(changed, masks, mask_indices[group]), None, own)
                token_ids[at] = _checked(chosen, peaks + raw.amax(-1))  # the cap hides an infinite logit
            else:
                token_ids[at] = _checked(*self._choose(raw, self._cap, own))
        return token_ids, self._report(logits, rows.slots, token_ids)

    def record(self, slots: Ints, token_ids: Tensor) -> None:
        """Count the samples that were kept, [slots, 1 + drafts], towards the penalties."""
        self._adjustments.record(slots, token_ids)

    def are_plain(self, slots: Ints, least_positions: Ints) -> bool:
        """Whether all are greedy or have a usual top_k, with no logprobs and nothing to adjust."""
        return bool(self._plain[slots].all()) and not self._adjustments.active(slots, least_positions).any()

    def are_greedy(self, slots: Ints) -> bool:
        return bool((self._methods[slots] == _Method.GREEDY).all())

    def sample_plain(self, logits: Tensor, slots: Tensor, positions: Tensor) -> Tensor:
        """What `sample` gives for plain rows, by device work alone."""
        sampling = self._tensors(slots, positions)
        return _checked(*draw_ranked(logits, self._cap, sampling, USUAL_TOP_K, self._ops))

    def sample_greedy(self, logits: Tensor) -> Tensor:
        return _checked(*_greedy(logits))

    def _groups(self, kinds: Ints) -> Iterator[Ints]:
        """Rows that share a method, and all of which or none of which need adjusting."""
        for kind in np.bincount(kinds).nonzero()[0].tolist():
            method, adjusted = divmod(kind, 2)
            rows = np.flatnonzero(kinds == kind).astype(np.int32)
            if method <= _Method.TOP_K and not adjusted:
                yield rows
            else:
                yield from (rows[part] for part in row_slices(len(rows), self._vocab_size))

    def _choose(self, logits: Tensor, cap: float | None, rows: SampleRows) -> tuple[Tensor, Tensor]:
        """Each row's token and its largest logit. The cap keeps the order, so it can wait until needed."""
        method = self._methods[rows.slots[0]]
        if method == _Method.GREEDY:
            return _greedy(logits)
        sampling = self._tensors(upload(rows.slots, self._device), rows.positions)
        if method == _Method.UNRANKED:
            return draw_unranked(logits, cap, sampling)
        return draw_ranked(logits, cap, sampling, int(self._top_k[rows.slots].max()), self._ops)

    def _tensors(self, slots: Tensor, positions: Tensor) -> SamplingTensors:
        settings = self._settings.index_select(1, slots)
        uniforms = self._ops.uniforms(settings[4], positions)
        return SamplingTensors._make((*settings[:4, :, None].view(torch.float64), uniforms[:, None]))

    def _report(self, logits: Tensor, slots: Ints, token_ids: Tensor) -> LogprobsReport | None:
        tops = self._logprobs[slots]
        asking = np.flatnonzero(tops != _NO_LOGPROBS).astype(np.int32)
        if not len(asking):
            return None
        report = LogprobsReport(len(slots), int(tops.max()), self._cap, self._ops)
        for part in row_slices(len(asking), self._vocab_size):
            at = self._index(asking[part])
            report.add(asking[part], logits[at], token_ids[at].clamp(min=0))
        return report

    def _index(self, rows: Ints) -> Tensor | slice:
        """Selects rising rows: with no copy where they are neighbours."""
        if rows[-1] - rows[0] < len(rows):
            return slice(int(rows[0]), int(rows[-1]) + 1)
        return upload(rows.astype(np.int64), self._device)


def _greedy(logits: Tensor) -> tuple[Tensor, Tensor]:
    peaks, token_ids = logits.max(-1)
    return token_ids, peaks


def _checked(token_ids: Tensor, peaks: Tensor) -> Tensor:
    return token_ids.int().masked_fill_((peaks * 0).isnan(), BAD_LOGITS)  # fewer launches than isfinite
