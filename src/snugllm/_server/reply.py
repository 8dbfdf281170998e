"""A reply to a generation request, whole or as a stream of server-sent events."""

import json
import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from json.encoder import encode_basestring_ascii
from typing import Any, ClassVar

from snugllm._engine.grammar.matcher import Grammar
from snugllm._errors import ReplyError, RequestError
from snugllm._frontend.input_processor import InputProcessor
from snugllm._frontend.output.sequence import LogprobRow, SequenceOutput
from snugllm._server import limits
from snugllm._server.errors import openai_error, status_of
from snugllm._server.schemas import GenerationRequest
from snugllm._step import Media
from snugllm.sampling_params import SamplingParams

Json = dict[str, Any]

_LOWEST_LOGPROB = -9999.0  # JSON has no minus infinity
_ITEMS_AT_ONCE = 256
_MOST_LIVE_PROMPT_LOGPROBS = 2**14

# Escaping all but ASCII keeps characters like U+2028 from breaking clients that split lines.
to_json = json.JSONEncoder(separators=(",", ":")).encode
quoted = encode_basestring_ascii


class Reply(ABC):
    """Making one checks and tokenises the request, which may take a while. Subclasses give the shapes.

    Chunks are joined from strings, since encoding a dict for every token would cost more than all else.
    """

    ID_PREFIX: ClassVar[str]
    OBJECT: ClassVar[str]
    CHUNK_OBJECT: ClassVar[str]

    def __init__(
        self,
        request: GenerationRequest,
        params: SamplingParams,
        prompts: Iterable[list[int]],
        model_name: str,
        processor: InputProcessor,
        grammar: Grammar | None,
        markers: tuple[str, ...] = (),
        media: tuple[Media, ...] = (),
    ) -> None:
        if (asked := request.max_tokens or 0) > processor.max_model_len:
            raise RequestError(
                f"max_tokens is {asked}, but this model's maximum context length is "
                f"{processor.max_model_len}. "
                "Lower it, or leave it out.",
                "max_tokens",
            )
        reply_id = f"{self.ID_PREFIX}-{uuid.uuid4().hex}"
        self.grammar = grammar
        self.n = params.n
        self.choices: list[SequenceOutput] = []
        self._prompt_tokens = 0  # a prompt counts once, however many choices answer it
        for number, prompt in enumerate(prompts):
            self._prompt_tokens += len(prompt)
            check_sequences((number + 1) * params.n)
            name = f"{reply_id}-{number}"
            self.choices += processor.choices(
                name, prompt, params, request.cache_salt, grammar, markers, media
            )
            _check_volume(self._prompt_tokens, params)

        # Streams are written in the event loop, where this many would hold up all the others.
        self.is_bulky = _prompt_logprob_count(self._prompt_tokens, params) > _MOST_LIVE_PROMPT_LOGPROBS
        self._head = {"id": reply_id, "created": int(time.time()), "model": model_name}
        self._chunk_start = f'data: {to_json(self._head)[:-1]},"object":"{self.CHUNK_OBJECT}","choices":['
        self._final_usage = request.stream_options.include_usage
        self._running_usage = self._final_usage and request.stream_options.continuous_usage_stats
        self._characters_sent = [0] * len(self.choices)
        self._started = [False] * len(self.choices)

    @abstractmethod
    def whole_choice(self, index: int) -> Json:
        """The fields of a finished choice, beside its index and its reasons for finishing."""

    @abstractmethod
    def streamed_fields(self, index: int, text: str, is_first: bool) -> Sequence[str]:
        """The same as JSON without its braces, once for each chunk that the new text makes."""

    def finish_reason(self, index: int) -> str | None:
        return self.choices[index].finish_reason

    def completion_tokens(self) -> int:
        return sum(len(choice.token_ids) for choice in self.choices)

    def whole(self) -> Json:
        """For `long_json`, which takes one choice at a time."""
        choices = (
            {"index": index, **self.whole_choice(index), **self._ending(index)}
            for index in range(len(self.choices))
        )
        return {**self._head, "object": self.OBJECT, "choices": choices, "usage": self._usage()}

    def events(self, changed: Iterable[int]) -> str:
        """What the client has not seen yet of these choices."""
        end = f'}}],"usage":{self._usage_json()}}}\n\n' if self._running_usage else "}]}\n\n"
        events = ""
        for index in changed:
            choice = self.choices[index]
            text, sent = choice.text, self._characters_sent[index]
            chunks = self.streamed_fields(index, text[sent:], not self._started[index])
            self._characters_sent[index], self._started[index] = len(text), True
            for number, fields in enumerate(chunks, 1):
                is_last = choice.finish_reason and number == len(chunks)
                ending = to_json(self._ending(index))[1:-1] if is_last else '"finish_reason":null'
                events += f'{self._chunk_start}{{"index":{index},{fields},{ending}{end}'
        return events

    def all_events(self) -> str:
        """The stream of a reply that has finished."""
        return "".join(
            [*(self.events([index]) for index in range(len(self.choices))), self.last_events(None)]
        )

    def last_events(self, error: ReplyError | None) -> str:
        if error is not None:
            last = f"data: {to_json(openai_error(error, status_of(error)))}\n\n"
        else:
            last = f'{self._chunk_start}],"usage":{self._usage_json()}}}\n\n' if self._final_usage else ""
        return f"{last}data: [DONE]\n\n"

    def _ending(self, index: int) -> Json:
        return {"finish_reason": self.finish_reason(index), "stop_reason": self.choices[index].stop_reason}

    def _usage_json(self) -> str:
        return to_json(self._usage())

    def _usage(self) -> Json:
        read, written = self._prompt_tokens, self.completion_tokens()
        cached = sum(choice.cached_tokens for choice in self.choices[:: self.n])
        return {
            "prompt_tokens": read,
            "completion_tokens": written,
            "total_tokens": read + written,
            "prompt_tokens_details": {"cached_tokens": cached},
        }


def long_json(value: object) -> str:
    """`to_json` keeps the interpreter to itself until it is done. This gives other threads their turns."""
    if isinstance(value, dict):
        return "{" + ",".join(f"{quoted(key)}:{long_json(item)}" for key, item in value.items()) + "}"
    if isinstance(value, Iterator):
        return f"[{','.join(map(long_json, value))}]"
    if isinstance(value, list):
        slices = (value[start : start + _ITEMS_AT_ONCE] for start in range(0, len(value), _ITEMS_AT_ONCE))
        return f"[{','.join(to_json(items)[1:-1] for items in slices)}]"
    return to_json(value)


def check_sequences(count: int) -> None:
    if count > limits.MAX_SEQUENCES:
        raise RequestError(
            f"A request may ask for {limits.MAX_SEQUENCES} sequences at most. Lower n, or split it.", "n"
        )


def _check_volume(prompt_tokens: int, params: SamplingParams) -> None:
    if prompt_tokens * params.n > limits.MAX_PROMPT_TOKENS:
        raise RequestError(
            f"Prompt tokens times n may be {limits.MAX_PROMPT_TOKENS} at most. Lower n, or split them.",
        )
    if _prompt_logprob_count(prompt_tokens, params) > limits.MAX_PROMPT_LOGPROBS:
        raise RequestError(
            f"A request may ask for {limits.MAX_PROMPT_LOGPROBS} prompt logprobs at most. "
            "Ask for fewer alternatives, or split it.",
        )


def _prompt_logprob_count(prompt_tokens: int, params: SamplingParams) -> int:
    return 0 if params.prompt_logprobs is None else prompt_tokens * params.n * (params.prompt_logprobs + 1)


def take_logprobs(choice: SequenceOutput) -> list[tuple[int, LogprobRow]]:
    """The tokens not reported yet, each with its row. The choice forgets the rows."""
    rows, choice.logprobs = choice.logprobs or [], []
    return list(zip(choice.token_ids[len(choice.token_ids) - len(rows) :], rows, strict=True))


def finite(logprob: float) -> float:
    return logprob if logprob > _LOWEST_LOGPROB else _LOWEST_LOGPROB


def prompt_logprobs(choice: SequenceOutput) -> list[dict[int, Json] | None] | None:
    if (rows := choice.prompt_logprobs) is None:
        return None
    return [
        None
        if row is None
        else {
            token: {
                "logprob": finite(entry.logprob),
                "rank": entry.rank,
                "decoded_token": entry.decoded_token,
            }
            for token, entry in row.items()
        }
        for row in rows
    ]
