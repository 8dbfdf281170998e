"""What a sequence says, in order. Each protocol translates these, and reads nothing of the model's markup."""

from dataclasses import dataclass

from snugllm._engine.messages import FinishReason
from snugllm.outputs import Logprob

LogprobRow = dict[int, Logprob]


@dataclass(slots=True)
class Thought:
    text: str


@dataclass(slots=True)
class Text:
    text: str


@dataclass(slots=True)
class CallStart:
    index: int  # among the sequence's calls
    name: str


@dataclass(slots=True)
class Arguments:
    """More of the latest call's JSON object."""

    index: int
    text: str


@dataclass(slots=True)
class Finish:
    reason: FinishReason
    stop: int | str | None  # the stop string, or a stop token other than the usual one
    has_calls: bool


Event = Thought | Text | CallStart | Arguments | Finish


@dataclass(slots=True)
class Usage:
    prompt_tokens: int  # a prompt counts once, however many sequences answer it
    cached_tokens: int  # of those
    output_tokens: int
