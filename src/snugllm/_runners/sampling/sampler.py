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

from snugllm._ops.interface import MAX_SHORTLIST, USUAL_SHORTLIST, Knobs, Ops
from snugllm._ops.transfer import upload
from snugllm._runners.sampling.adjustments import Adjustments
from snugllm._runners.sampling.draws import draw_ranked, draw_unranked, uniforms
from snugllm._runners.sampling.logits import capped
from snugllm._runners.sampling.logprobs import LogprobsReport
from snugllm._step import BAD_LOGITS, Arrival, Ints, TokenMasks

_SLICE_LOGITS = 2**23  # work that makes copies of whole rows takes this many logits at a time
_MIN_TEMPERATURE = 1e-5
_NO_LOGPROBS = -1
_GREEDY_KNOBS = 1, 1, 1, 0  # a draw among the best one


class _Method(IntEnum):
    GREEDY = 0
    SHORTLIST = 1  # a small top_k: one pass over the logits
    UNRANKED = 2  # neither top_k nor top_p: no order is needed
    SORTED = 3


def row_slices(rows: int, vocab_size: int) -> Iterator[slice]:
    """Runs of rows that are short enough to keep temporaries small."""
    size = max(_SLICE_LOGITS // vocab_size, 1)
    return (slice(first, min(first + size, rows)) for first in range(0, rows, size))


class Sampler:
    """In order: the cap, logit_bias, min_tokens, penalties, masks, temperature, min_p, top_k and top_p."""

    def __init__(
        self, seats: int, vocab_size: int, cap: float | None, device: torch.device, ops: Ops
    ) -> None:
        self._ops = ops
        self._vocab_size, self._cap, self._device = vocab_size, cap, device
        self._adjustments = Adjustments(seats, vocab_size, device)
        self._methods = np.zeros(seats, np.int8)
        self._plain = np.zeros(seats, np.bool_)
        self._knobs = np.zeros((4, seats))  # the first four of `Knobs`
        self._seeds = np.zeros(seats, np.uint64)
        self._logprobs = np.full(seats, _NO_LOGPROBS)

    def admit(self, arrival: Arrival) -> None:
        seat, sampling = arrival.seat, arrival.sampling
        top_k = sampling.top_k if 0 < sampling.top_k < self._vocab_size else self._vocab_size
        self._knobs[:, seat] = sampling.temperature, top_k, sampling.top_p, sampling.min_p
        if sampling.temperature < _MIN_TEMPERATURE or top_k == 1:
            self._methods[seat], self._knobs[:, seat], top_k = _Method.GREEDY, _GREEDY_KNOBS, 1
        elif top_k == self._vocab_size and sampling.top_p >= 1:
            self._methods[seat] = _Method.UNRANKED
        else:
            self._methods[seat] = _Method.SHORTLIST if top_k <= MAX_SHORTLIST else _Method.SORTED
        ranked = self._methods[seat] != _Method.UNRANKED
        self._plain[seat] = ranked and top_k <= USUAL_SHORTLIST and sampling.logprobs is None
        self._seeds[seat] = sampling.seed % 2**64
        self._logprobs[seat] = (
            _NO_LOGPROBS if sampling.logprobs is None else min(sampling.logprobs, self._vocab_size)
        )
        self._adjustments.admit(arrival)

    def sample(
        self, logits: Tensor, seats: Ints, positions: Ints, masks: TokenMasks | None = None
    ) -> tuple[Tensor, LogprobsReport | None]:
        """Pick the token at each position from raw logits: an int32 id, or BAD_LOGITS."""
        self._adjustments.set_masks(seats, masks)
        groups = list(self._groups(seats, positions))
        if len(groups) == 1:
            token_ids = self._pick(logits, seats, positions)
        else:
            token_ids = torch.empty(len(seats), dtype=torch.int32, device=self._device)
            for rows in groups:
                at = self._index(rows)
                token_ids[at] = self._pick(logits[at], seats[rows], positions[rows])
        return token_ids, self._report(logits, seats, token_ids)

    def are_plain(self, seats: Ints, positions: Ints) -> bool:
        """Whether all rows are greedy or have a usual top_k, with no logprobs and nothing to adjust."""
        self._adjustments.set_masks(seats, None)
        return bool(self._plain[seats].all()) and not self._adjustments.active(seats, positions).any()

    def are_greedy(self, seats: Ints) -> bool:
        return bool((self._methods[seats] == _Method.GREEDY).all())

    def knobs(self, seats: Ints, positions: Ints) -> NDArray[np.float64]:
        """A row for each field of `Knobs`, and a column for each seat."""
        return np.vstack([self._knobs[:, seats], uniforms(self._seeds[seats], positions)])

    def sample_plain(self, logits: Tensor, knobs: Knobs | None) -> Tensor:
        """What `sample` gives for plain rows, by device work alone. Greedy rows alone need no knobs."""
        if knobs is None:
            return _checked(*_greedy(logits))
        return _checked(*draw_ranked(logits, self._cap, knobs, USUAL_SHORTLIST, self._ops))

    def _groups(self, seats: Ints, positions: Ints) -> Iterator[Ints]:
        """Rows that share a method, and all of which or none of which need adjusting."""
        kinds = self._methods[seats] * 2 + self._adjustments.active(seats, positions)
        for kind in np.bincount(kinds).nonzero()[0].tolist():
            method, adjusted = divmod(kind, 2)
            rows = np.flatnonzero(kinds == kind).astype(np.int32)
            if method <= _Method.SHORTLIST and not adjusted:
                yield rows
            else:
                yield from (rows[part] for part in row_slices(len(rows), self._vocab_size))

    def _pick(self, logits: Tensor, seats: Ints, positions: Ints) -> Tensor:
        if not self._adjustments.active(seats[:1], positions[:1])[0]:
            token_ids, peaks = self._choose(logits, self._cap, seats, positions)
        else:
            adjusted = self._adjustments.apply(capped(logits, self._cap), seats, positions)
            token_ids, peaks = self._choose(adjusted, None, seats, positions)
            self._adjustments.record(seats, token_ids.clamp(max=self._vocab_size - 1))
            peaks = peaks + logits.amax(-1)  # the cap hides an infinite logit
        return _checked(token_ids, peaks)

    def _choose(
        self, logits: Tensor, cap: float | None, seats: Ints, positions: Ints
    ) -> tuple[Tensor, Tensor]:
        """Each row's token and its largest logit. The cap keeps the order, so it can wait until needed."""
        method = self._methods[seats[0]]
        if method == _Method.GREEDY:
            return _greedy(logits)
        host = self.knobs(seats, positions)
        knobs = Knobs(*upload(np.ascontiguousarray(host[:, :, None]), self._device).unbind())
        if method == _Method.UNRANKED:
            return draw_unranked(logits, cap, knobs)
        return draw_ranked(logits, cap, knobs, int(host[1].max()), self._ops)

    def _report(self, logits: Tensor, seats: Ints, token_ids: Tensor) -> LogprobsReport | None:
        tops = self._logprobs[seats]
        asking = np.flatnonzero(tops != _NO_LOGPROBS).astype(np.int32)
        if not len(asking):
            return None
        report = LogprobsReport(len(seats), int(tops.max()), self._cap, self._ops)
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
