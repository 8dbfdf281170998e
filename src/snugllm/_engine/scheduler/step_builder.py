"""Gathers the chunks of one step, and remembers whose they are until the result comes back."""

from array import array
from dataclasses import dataclass
from operator import attrgetter
from typing import NamedTuple

import numpy as np

from snugllm._engine.scheduler.request import Request
from snugllm._step import (
    LAST_SAMPLED,
    Adapter,
    Arrival,
    HostCopies,
    Ints,
    Media,
    MediaKind,
    PromptScoring,
    Step,
)

_MATCHER = attrgetter("matcher")


@dataclass(frozen=True)
class Limits:
    max_model_len: int
    max_num_seqs: int
    max_num_batched_tokens: int
    whole_media: frozenset[MediaKind] = frozenset()  # no chunk may end inside one of these
    long_prefill_token_threshold: int = 0  # what each prompt adds to a step that decodes; 0 is the default
    max_loras: int = 0
    fetches_weights: bool = False  # from the host, so a short chunk takes nearly as long as a full one


@dataclass(frozen=True)
class Plan:
    """A step, and the requests that the rows of its result belong to."""

    step: Step
    sampled: list[Request]
    scored: list[tuple[Request, int]]  # with the chunk's first position
    decodes_only: bool
    restoring: Request | None  # sits this step out, while its slabs come back from the host


class Prefill(NamedTuple):
    """Positions [start, end) of a request, whose tokens are all known."""

    request: Request
    slot: int
    start: int
    end: int


class StepBuilder:
    """A step in the making. Decodes are most of the work, so they go straight into the step's columns."""

    def __init__(self) -> None:
        self.decoding: list[Request] = []
        self.slots: list[int] = []
        self.starts: list[int] = []
        self.token_ids = array("i")
        self.prefills: list[Prefill] = []
        self.arrivals: list[Arrival] = []
        self.adapter_loads: list[tuple[int, Adapter]] = []
        self.leaving: list[Request] = []  # this step samples their last token
        self.restoring: Request | None = None
        self.drafts = 0
        self.short_of_slabs = False

    @property
    def prefill_tokens(self) -> int:
        return sum(chunk.end - chunk.start for chunk in self.prefills)

    def finish(self, table_updates: Ints, slab_copies: Ints, host_copies: HostCopies | None) -> Plan:
        sampled = self.decoding
        counts, samples = [1] * len(sampled), [True] * len(sampled)
        scorings, scored = [], []
        media: list[tuple[int, Media]] = []
        for request, slot, start, end in sorted(self.prefills, key=lambda chunk: chunk.end - chunk.start):
            if request.needs_scores(start, end):
                targets = np.array(request.tokens[start + 1 : min(end + 1, request.prompt_length)], np.int32)
                scorings.append(PromptScoring(len(counts), targets, request.sampling.prompt_logprobs or 0))
                scored.append((request, start))
            media += ((len(counts), item) for item in request.media if item.start < end and start < item.end)
            self.slots.append(slot)
            self.starts.append(start)
            self.token_ids += request.tokens[start:end]
            counts.append(end - start)
            samples.append(end == len(request.tokens))
            if samples[-1]:
                sampled.append(request)
        step = Step(
            slots=np.array(self.slots, np.int32),
            starts=np.array(self.starts, np.int32),
            counts=np.array(counts, np.int32),
            samples=np.array(samples, np.bool_),
            token_ids=np.array([LAST_SAMPLED] * len(counts) if self.drafts else self.token_ids, np.int32),
            table_updates=table_updates,
            slab_copies=slab_copies,
            host_copies=host_copies,
            drafts=self.drafts,
            arrivals=tuple(self.arrivals),
            adapter_loads=tuple(self.adapter_loads),
            scorings=tuple(scorings),
            media=tuple(media),
            awaits_masks=any(map(_MATCHER, sampled)),
        )
        return Plan(step, sampled, scored, decodes_only=not self.prefills, restoring=self.restoring)
