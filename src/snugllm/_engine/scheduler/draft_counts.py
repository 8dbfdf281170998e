"""How many drafts a step checks: as many as the user's table says, or as many as pay."""

import math
from bisect import bisect_right
from collections import defaultdict, deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from statistics import median_low
from typing import Protocol

import numpy as np

from snugllm._step import Ints

_MEMORY = 0.985  # what is left of the evidence on acceptance after a step
_USUAL_ACCEPTANCE = 0.75
_USUAL_DRAFT_COST = 0.25  # of a step with none
_FIRST_TIMINGS = 2  # a graph's first replay is slow
_FASTEST_RISE, _DOUBTFUL_FALL = 1.1, 2
_PROBE_SHARE = 0.01  # of all time may be lost to trying counts that seem worse
_RETIMING_SHARE = 0.002  # the same, for those of which only a confirmed timing could have changed
_FIRST_PROBE_STEPS, _MOST_BACKOFFS = 16, 6
_LARGEST_BONUS = 1.05  # so that noise alone does not change the count


class DraftPolicy(Protocol):
    def choose(self, requests: int, most: int) -> int:
        """How many drafts each of this many decoding requests gets in the next step: `most` or fewer."""

    def observe(self, drafts: int, accepted: Ints, seconds: float) -> None:
        """A step of decodes alone took this long, and accepted so many of each request's drafts."""


class ScheduledDrafts:
    """Follows pairs of a batch size and the drafts from there on."""

    def __init__(self, schedule: Sequence[tuple[int, int]]) -> None:
        self._sizes, self._drafts = zip(*schedule, strict=True)

    def choose(self, requests: int, most: int) -> int:
        drafts: int = self._drafts[bisect_right(self._sizes, requests) - 1]
        return drafts if drafts <= most else 0

    def observe(self, drafts: int, accepted: Ints, seconds: float) -> None:
        """A table learns nothing."""


@dataclass
class _Timings:
    """Of the steps with one count of drafts, at one load."""

    seconds: deque[float] = field(default_factory=lambda: deque(maxlen=3))
    chosen: int = 0
    idle_steps: int = 0  # since it was last chosen
    probes: int = 0  # since it last seemed the best
    is_stale: bool = False
    is_confirmed: bool = False  # its last probe took as long as was expected

    def add(self, seconds: float) -> None:
        """A stall of the host must not condemn a count. What a probe finds replaces all that was known."""
        if self.seconds:
            known = median_low(self.seconds)
            if self.is_stale:
                self.is_confirmed = known / _FASTEST_RISE < seconds < known * _FASTEST_RISE
            elif seconds < known / _DOUBTFUL_FALL:  # too few to move the median, so probe at once
                self.probes, self.idle_steps, self.is_confirmed = 0, _FIRST_PROBE_STEPS, False
            seconds = min(seconds, known * _FASTEST_RISE)
        if self.is_stale:
            self.seconds.clear()
        self.seconds.append(seconds)
        self.is_stale = False

    def is_due(self, loss: float, is_fewer: bool) -> bool:
        """`loss` is a probe's cost in steps. It may itself be a bad timing, so the first probes come soon."""
        if is_fewer and self.is_confirmed:  # steps with more drafts already show how these would be accepted
            return self.idle_steps >= max(loss / _RETIMING_SHARE, 2 * _FIRST_PROBE_STEPS)
        backoff = _FIRST_PROBE_STEPS * 2**self.probes
        return self.idle_steps >= min(backoff, max(loss / _PROBE_SHARE, 2 * _FIRST_PROBE_STEPS))


class AdaptiveDrafts:
    """Takes the count that gives the most tokens a second, from measured acceptance and measured times.

    No model of the hardware could cover experts, offloading and long contexts on every card. So the others
    are tried now and then, and what those tries lose is kept to a small share of the time.
    """

    def __init__(self, most_requests: Mapping[int, int]) -> None:
        self._most_requests = dict(sorted(most_requests.items()))
        # For each place, the drafts that were checked there since all before were right, and those accepted.
        self._checked = np.full(max(most_requests, default=0), 4.0)
        self._accepted = self._checked * _USUAL_ACCEPTANCE
        self._timings: defaultdict[tuple[int, int], _Timings] = defaultdict(_Timings)

    def choose(self, requests: int, most: int) -> int:
        counts = [0, *(k for k, limit in self._most_requests.items() if k <= most and requests <= limit)]
        timings = {count: self._timings[_load(requests), count] for count in counts}
        drafts = self._choose_among(timings) if len(counts) > 1 else 0
        timings[drafts].chosen += 1
        for count, own in timings.items():
            own.idle_steps = 0 if count == drafts else own.idle_steps + 1
        return drafts

    def observe(self, drafts: int, accepted: Ints, seconds: float) -> None:
        self._timings[_load(len(accepted)), drafts].add(seconds)
        self._checked *= _MEMORY
        self._accepted *= _MEMORY
        if drafts:
            reached = np.bincount(accepted, minlength=drafts + 1)[::-1].cumsum()[::-1]
            self._checked[:drafts] += reached[:-1]
            self._accepted[:drafts] += reached[1:]

    def _choose_among(self, timings: dict[int, _Timings]) -> int:
        largest = max(timings)
        chances = (self._accepted + 0.01 * _USUAL_ACCEPTANCE) / (self._checked + 0.01)
        tokens = [1.0, *(1 + chances.cumprod().cumsum()).tolist()]
        if timings[largest].chosen < _FIRST_TIMINGS and tokens[largest] > 1 + _USUAL_DRAFT_COST:
            return largest
        if timings[0].chosen < _FIRST_TIMINGS or not timings[0].seconds:
            return 0

        seconds = _estimated_seconds(timings)
        rates = {count: tokens[count] / seconds[count] for count in timings}
        best = max(rates, key=lambda count: rates[count] * (_LARGEST_BONUS if count == largest else 1))
        timings[best].probes = 0
        for count, own in reversed(timings.items()):
            loss = (seconds[count] - tokens[count] / rates[best]) / seconds[best]
            if count != best and own.is_due(loss * (len(timings) - 1), count < best):
                own.probes, own.is_stale = min(own.probes + 1, _MOST_BACKOFFS), True
                return count
        return best


def _estimated_seconds(timings: dict[int, _Timings]) -> dict[int, float]:
    """Where a count has not been timed, each draft is taken to cost the same."""
    known = {count: median_low(own.seconds) for count, own in timings.items() if own.seconds}
    most = max(known)
    each = max(known[most] - known[0], 0) / most if most else known[0] * _USUAL_DRAFT_COST
    return {count: known.get(count, known[0] + count * each) for count in timings}


def _load(requests: int) -> int:
    """Batches of about the same size share their timings."""
    return round(2 * math.log2(requests))
