"""What `LLM.generate` and `LLM.chat` return."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

__all__ = ["CompletionOutput", "Logprob", "RequestOutput"]


@dataclass(slots=True)
class Logprob:
    """How likely the model found one token at one position."""

    logprob: float
    rank: int | None = None  # 1 is the likeliest
    decoded_token: str | None = None


_Rows = list[dict[int, Logprob]] | None


class _RowsMadeOnRead:
    """A field that takes the list, or a function that makes it. A large batch's are millions of objects."""

    def __get__(self, output: object, owner: type) -> _Rows:
        if output is None:
            raise AttributeError  # which tells `dataclass` that the field has no default
        if callable(rows := vars(output)["logprobs"]):
            rows = vars(output)["logprobs"] = rows()
        made: _Rows = rows
        return made

    def __set__(self, output: object, rows: _Rows | Callable[[], _Rows]) -> None:
        vars(output)["logprobs"] = rows


@dataclass
class CompletionOutput:
    """One generated sequence."""

    index: int
    text: str
    token_ids: list[int]  # includes the stop token, if one ended the sequence
    cumulative_logprob: float | None  # None, like `logprobs`, unless logprobs were asked for
    logprobs: _RowsMadeOnRead = _RowsMadeOnRead()  # per token, by id: itself, then the likeliest alternatives
    finish_reason: str | None = None  # "stop", "length" or "error"
    stop_reason: int | str | None = None  # the stop token or string, or the error; None for the plain EOS

    def finished(self) -> bool:
        return self.finish_reason is not None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"logprobs": self.logprobs}


@dataclass
class RequestOutput:
    """One prompt and its `n` generated sequences."""

    request_id: str
    prompt: str | None
    prompt_token_ids: list[int]
    prompt_logprobs: list[dict[int, Logprob] | None] | None  # the first token has none
    outputs: list[CompletionOutput]
    finished: bool
    num_cached_tokens: int = 0  # prompt tokens that the prefix cache supplied
