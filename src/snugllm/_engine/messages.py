"""What goes into the engine and what comes out: plain data, which crosses a process border cheaply."""

from dataclasses import dataclass
from typing import Literal

from snugllm._engine.grammar.matcher import Grammar, Thought
from snugllm._errors import EngineError, GrammarError, ReplyError
from snugllm._step import Adapter, Logprobs, Media, Sampling

FinishReason = Literal["stop", "length", "abort", "error"]


@dataclass(frozen=True)
class EngineRequest:
    """One sequence to generate. A request for n samples becomes n of these."""

    request_id: str
    prompt_token_ids: list[int]
    max_tokens: int  # at least 1; generation also ends at max_model_len
    sampling: Sampling
    cache_salt: str | None = None
    grammar: Grammar | None = None
    media: tuple[Media, ...] = ()  # in order, and each followed by at least one token of the prompt
    thought: Thought | None = None  # which the grammar waits for
    group: str | None = None  # the sequences of one call to the server share their turn
    streamed: bool = False  # somebody is watching, so long prompts are read in smaller steps beside it
    adapter: Adapter | None = None


@dataclass(frozen=True)
class Failure:
    """Why the engine gave up on one sequence: an error, as plain data."""

    kind: Literal["grammar", "engine"]
    message: str

    def as_error(self) -> ReplyError:
        return (GrammarError if self.kind == "grammar" else EngineError)(self.message)


@dataclass(slots=True)
class EngineOutput:
    """What one step added to one sequence."""

    request_id: str
    token_ids: list[int]  # one or several; a stop token is included, and nothing follows it
    logprobs: Logprobs | None = None  # a row for each of `token_ids`, as wide as the request asked
    prompt_logprobs: Logprobs | None = None  # with the first token: a row for each prompt token but the first
    cached_tokens: int = 0  # prompt tokens that the prefix cache supplied
    finish_reason: FinishReason | None = None
    error: Failure | None = None  # where `finish_reason` is "error"
    queue_seconds: float = 0.0  # from `add` until it first took a slot


@dataclass(frozen=True)
class DraftStats:
    """Totals of speculative decoding."""

    drafts: int  # the times that a request's step had any draft tokens
    draft_tokens: int
    accepted_by_place: tuple[int, ...]

    @property
    def accepted_tokens(self) -> int:
        return sum(self.accepted_by_place)


@dataclass(frozen=True)
class EngineStats:
    """The load now, and totals since start-up."""

    running: int
    waiting: int
    slabs_held: int  # by live requests; cached slabs that can be reclaimed do not count
    slabs_total: int
    prompt_tokens: int
    generated_tokens: int
    preemptions: int
    prefix_queried_tokens: int
    prefix_hit_tokens: int
    host_hit_tokens: int = 0  # those of the hits that the device alone would have missed
    saved_slabs: int = 0  # copied to the host tier
    loaded_slabs: int = 0  # and back
    host_slabs_used: int = 0
    host_slabs_total: int = 0
    slab_bytes: int = 0  # over all ranks
    speculation: DraftStats | None = None
