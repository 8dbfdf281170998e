"""How to sample a request's tokens, and when to stop."""

import math
import reprlib
from collections.abc import Mapping
from dataclasses import dataclass, replace
from enum import Enum
from numbers import Integral, Real
from typing import Any

from snugllm._errors import RequestError

__all__ = ["RequestOutputKind", "SamplingParams", "StructuredOutputsParams"]

_LARGEST = 1e9  # leaves room for float32 arithmetic on the logits
_LEAST_IF_GIVEN = {"max_tokens": 1, "logprobs": 0, "prompt_logprobs": 0, "thinking_token_budget": 0}


class RequestOutputKind(Enum):
    """What each output of `AsyncLLM.generate` holds."""

    CUMULATIVE = 0  # all of the answer so far
    DELTA = 1  # what is new
    FINAL_ONLY = 2  # there is one output, as from `LLM`


@dataclass(kw_only=True)
class StructuredOutputsParams:
    """The form that an answer must have. Give exactly one of the first five fields."""

    json: str | dict[str, Any] | None = None  # a JSON schema
    regex: str | None = None
    choice: list[str] | None = None
    grammar: str | None = None  # in Lark or GBNF
    json_object: bool | None = None  # any JSON object
    disable_any_whitespace: bool = False  # by default, JSON may have one space after a comma or colon
    whitespace_pattern: str | None = None  # or else what this regex matches, between any two of its tokens

    def __post_init__(self) -> None:
        for name in ("regex", "grammar", "whitespace_pattern"):
            if not isinstance(getattr(self, name), str | None):
                raise _refusal(name, "a string", getattr(self, name))
        for name in ("json_object", "disable_any_whitespace"):
            if not isinstance(getattr(self, name), bool | None):
                raise _refusal(name, "True or False", getattr(self, name))
        if not isinstance(self.json, str | dict | None):
            raise _refusal("json", "a JSON schema, as a dict or a string", self.json)
        if self.choice is not None:
            options = _list("choice", self.choice)
            self.choice = [option for option in options if isinstance(option, str)]
            if not options or options != self.choice:
                raise _refusal("choice", "a list of one or more strings", options)
        forms = self.json, self.regex, self.choice, self.grammar, self.json_object or None
        if sum(form is not None for form in forms) != 1:
            raise RequestError(
                "Structured output needs exactly one of json, regex, choice, grammar and json_object."
            )


@dataclass(kw_only=True)
class SamplingParams:
    """Sampling options, under the names of vLLM and the OpenAI API. A bad value raises ValueError."""

    n: int = 1  # sequences per prompt
    temperature: float = 1.0  # 0 is greedy
    top_p: float = 1.0
    top_k: int = 0  # 0 or -1 keeps all tokens
    min_p: float = 0.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    seed: int | None = None  # None or -1 draws one from the engine's seed
    stop: str | list[str] | None = None
    stop_token_ids: list[int] | None = None
    ignore_eos: bool = False
    max_tokens: int | None = 16  # None runs to the end of the context
    min_tokens: int = 0  # nothing stops the sequence sooner
    thinking_token_budget: int | None = None  # a thought is closed after this many; -1 is no limit
    logit_bias: dict[int, float] | None = None
    logprobs: int | None = None  # how many alternatives to report beside each generated token
    prompt_logprobs: int | None = None  # and beside each prompt token
    detokenize: bool = True
    skip_special_tokens: bool = True
    include_stop_str_in_output: bool = False
    structured_outputs: StructuredOutputsParams | None = None
    output_kind: RequestOutputKind = RequestOutputKind.CUMULATIVE

    def __post_init__(self) -> None:
        self.n = _integer("n", self.n, 1)
        self.temperature = _number("temperature", self.temperature, 0, _LARGEST)
        self.top_p = _number("top_p", self.top_p, 0, 1, above_low=True)
        self.top_k = _integer("top_k", self.top_k, -1)
        self.min_p = _number("min_p", self.min_p, 0, 1)
        self.presence_penalty = _number("presence_penalty", self.presence_penalty, -2, 2)
        self.frequency_penalty = _number("frequency_penalty", self.frequency_penalty, -2, 2)
        self.repetition_penalty = _number(
            "repetition_penalty", self.repetition_penalty, 1 / _LARGEST, _LARGEST
        )
        self.seed = None if self.seed in (None, -1) else _integer("seed", self.seed)
        self.stop = _stop_strings(self.stop)
        self.stop_token_ids = [
            _integer("Each of stop_token_ids", token, 0)
            for token in _list("stop_token_ids", self.stop_token_ids)
        ]
        self.min_tokens = _integer("min_tokens", self.min_tokens, 0)
        self.logit_bias = _biases(self.logit_bias)
        if self.thinking_token_budget == -1:
            self.thinking_token_budget = None
        for name, low in _LEAST_IF_GIVEN.items():
            if getattr(self, name) is not None:
                setattr(self, name, _integer(name, getattr(self, name), low))
        for name in ("ignore_eos", "detokenize", "skip_special_tokens", "include_stop_str_in_output"):
            if not isinstance(getattr(self, name), bool):
                raise _refusal(name, "True or False", getattr(self, name))
        if not isinstance(self.output_kind, RequestOutputKind):
            raise _refusal("output_kind", "a RequestOutputKind", self.output_kind)
        if self.structured_outputs is not None:
            if not isinstance(self.structured_outputs, StructuredOutputsParams):
                raise _refusal("structured_outputs", "a StructuredOutputsParams", self.structured_outputs)
            self.structured_outputs = replace(self.structured_outputs)

        if self.max_tokens is not None and self.min_tokens > self.max_tokens:
            raise _refusal("min_tokens", f"at most max_tokens ({self.max_tokens})", self.min_tokens)
        if self.stop and not self.detokenize:
            raise RequestError("Stop strings need text. Set detokenize=True, or use stop_token_ids.")

    def clone(self) -> "SamplingParams":
        """An independent copy, checked afresh."""
        return replace(self)


def _refusal(name: str, wanted: str, value: object) -> RequestError:
    return RequestError(f"{name} must be {wanted}, not {reprlib.repr(value)}.")


def _integer(name: str, value: object, low: int | None = None) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise _refusal(name, "an integer", value)
    if low is not None and int(value) < low:
        raise _refusal(name, f"at least {low}", value)
    return int(value)


def _number(name: str, value: object, low: float, high: float, *, above_low: bool = False) -> float:
    if isinstance(value, bool) or not isinstance(value, Real):
        raise _refusal(name, "a number", value)
    if not value <= high or value < low or (above_low and value == low):  # NaN fails the first test
        raise _refusal(name, f"in {'(' if above_low else '['}{low:g}, {high:g}]", value)
    return float(value)


def _list(name: str, value: object) -> list[object]:
    if value is None:
        return []
    if not isinstance(value, list | tuple | set | frozenset):
        raise _refusal(name, "a list", value)
    return list(value)


def _stop_strings(value: object) -> list[str]:
    strings = []
    for string in [value] if isinstance(value, str) else _list("stop", value):
        if not isinstance(string, str) or not string:
            raise _refusal("Each stop", "a string that is not empty", string)
        strings.append(string)
    return strings


def _biases(value: object) -> dict[int, float] | None:
    if value is None:
        return None
    if not isinstance(value, Mapping):
        raise _refusal("logit_bias", "a mapping from token id to bias", value)
    return {
        _integer("Each key of logit_bias", token, 0): _number("Each logit_bias", bias, -math.inf, _LARGEST)
        for token, bias in value.items()
    }
