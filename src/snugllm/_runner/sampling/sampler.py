"""Picks each row's token by the cheapest method that its request allows.

A row's token never depends on the other rows, and a draw depends only on the seed and the position. So
a request gets the same tokens from the same logits in any batch, and after any preemption.
"""

from collections.abc import Iterator
from enum import IntEnum

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from snugllm._ops.interface import MAX_TOP_K, USUAL_TOP_K, Ops, SamplingTensors
from snugllm._ops.transfer import upload
from snugllm._runner.sampling.adjustments import Adjustments
from snugllm._runner.sampling.draws import draw_ranked, draw_unranked, uniforms
from snugllm._runner.sampling.logits import capped
from snugllm._runner.sampling.logprobs import LogprobsReport
from snugllm._step import BAD_LOGITS, Arrival, Ints, TokenMasks

_SLICE_LOGITS = 2**23  # work that makes copies of whole rows takes this many logits at a time
_MIN_TEMPERATURE = 1e-5
_NO_LOGPROBS = -1
_GREEDY_KNOBS = 1, 1, 1, 0  # a draw among the best one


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
        self._knobs = np.zeros((4, slots))  # the first four of `SamplingTensors`
        self._seeds = np.zeros(slots, np.uint64)
        self._logprobs = np.full(slots, _NO_LOGPROBS)

    def admit(self, arrival: Arrival) -> None:
        slot, sampling = arrival.slot, arrival.sampling
        top_k = sampling.top_k if 0 < sampling.top_k < self._vocab_size else self._vocab_size
        self._knobs[:, slot] = sampling.temperature, top_k, sampling.top_p, sampling.min_p
        if sampling.temperature < _MIN_TEMPERATURE or top_k == 1:
            self._methods[slot], self._knobs[:, slot], top_k = _Method.GREEDY, _GREEDY_KNOBS, 1
        elif top_k == self._vocab_size and sampling.top_p >= 1:
            self._methods[slot] = _Method.UNRANKED
        else:
            self._methods[slot] = _Method.TOP_K if top_k <= MAX_TOP_K else _Method.SORTED
        ranked = self._methods[slot] != _Method.UNRANKED
        self._plain[slot] = ranked and top_k <= USUAL_TOP_K and sampling.logprobs is None
        self._seeds[slot] = sampling.seed % 2**64
        self._logprobs[slot] = (
            _NO_LOGPROBS if sampling.logprobs is None else min(sampling.logprobs, self._vocab_size)
        )
        self._adjustments.admit(arrival)

    def sample(
        self, logits: Tensor, slots: Ints, positions: Ints, masks: TokenMasks | None = None
    ) -> tuple[Tensor, LogprobsReport | None]:
        """Pick the token at each position from raw logits: an int32 id, or BAD_LOGITS."""
        self._adjustments.set_masks(slots, masks)
        groups = list(self._groups(slots, positions))
        if len(groups) == 1:
            token_ids = self._pick(logits, slots, positions)
        else:
            token_ids = torch.empty(len(slots), dtype=torch.int32, device=self._device)
            for rows in groups:
                at = self._index(rows)
                token_ids[at] = self._pick(logits[at], slots[rows], positions[rows])
        return token_ids, self._report(logits, slots, token_ids)

    def are_plain(self, slots: Ints, positions: Ints) -> bool:
        """Whether all rows are greedy or have a usual top_k, with no logprobs and nothing to adjust."""
        self._adjustments.set_masks(slots, None)
        return bool(self._plain[slots].all()) and not self._adjustments.active(slots, positions).any()

    def are_greedy(self, slots: Ints) -> bool:
        return bool((self._methods[slots] == _Method.GREEDY).all())

    def knobs(self, slots: Ints, positions: Ints) -> NDArray[np.float64]:
        """A row for each field of `SamplingTensors`, and a column for each slot."""
        return np.vstack([self._knobs[:, slots], uniforms(self._seeds[slots], positions)])

    def sample_plain(self, logits: Tensor, knobs: SamplingTensors | None) -> Tensor:
        """What `sample` gives for plain rows, by device work alone. Greedy rows alone need no knobs."""
        if knobs is None:
            return _checked(*_greedy(logits))
        return _checked(*draw_ranked(logits, self._cap, knobs, USUAL_TOP_K, self._ops))

    def _groups(self, slots: Ints, positions: Ints) -> Iterator[Ints]:
        """Rows that share a method, and all of which or none of which need adjusting."""
        kinds = self._methods[slots] * 2 + self._adjustments.active(slots, positions)
        for kind in np.bincount(kinds).nonzero()[0].tolist():
            method, adjusted = divmod(kind, 2)
            rows = np.flatnonzero(kinds == kind).astype(np.int32)
            if method <= _Method.TOP_K and not adjusted:
                yield rows
            else:
                yield from (rows[part] for part in row_slices(len(rows), self._vocab_size))

    def _pick(self, logits: Tensor, slots: Ints, positions: Ints) -> Tensor:
        if not self._adjustments.active(slots[:1], positions[:1])[0]:
            token_ids, peaks = self._choose(logits, self._cap, slots, positions)
        else:
            adjusted = self._adjustments.apply(capped(logits, self._cap), slots, positions)
            token_ids, peaks = self._choose(adjusted, None, slots, positions)
            self._adjustments.record(slots, token_ids.clamp(max=self._vocab_size - 1))
            peaks = peaks + logits.amax(-1)  # the cap hides an infinite logit
        return _checked(token_ids, peaks)

    def _choose(
        self, logits: Tensor, cap: float | None, slots: Ints, positions: Ints
    ) -> tuple[Tensor, Tensor]:
        """Each row's token and its largest logit. The cap keeps the order, so it can wait until needed."""
        method = self._methods[slots[0]]
        if method == _Method.GREEDY:
            return _greedy(logits)
        host = self.knobs(slots, positions)
        knobs = SamplingTensors(*upload(np.ascontiguousarray(host[:, :, None]), self._device).unbind())
        if method == _Method.UNRANKED:
            return draw_unranked(logits, cap, knobs)
        return draw_ranked(logits, cap, knobs, int(host[1].max()), self._ops)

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
