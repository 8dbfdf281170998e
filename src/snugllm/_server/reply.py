"""A reply to a generation request, whole or as a stream of server-sent events."""

import json
import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from snugllm._frontend.choice import Choice, LogprobRow
from snugllm._frontend.intake import Intake
from snugllm._server.engine_client import Job
from snugllm._server.errors import ApiError
from snugllm._server.schemas import GenerationRequest

Json = dict[str, Any]

MAX_SEQUENCES = 4096  # in one request: its prompts times n
_LOWEST_LOGPROB = -9999.0  # JSON has no minus infinity


@dataclass(slots=True)
class Piece:
    """The part of a choice that the client has not seen yet. Without streaming, that is all of it."""

    index: int
    text: str
    token_ids: list[int]
    logprobs: list[LogprobRow] | None


class Reply(ABC):
    """Making one checks and tokenises the request, which may take a while. Subclasses give the shapes."""

    ID_PREFIX: ClassVar[str]
    OBJECT: ClassVar[str]
    CHUNK_OBJECT: ClassVar[str]

    def __init__(
        self, request: GenerationRequest, prompts: Sequence[list[int]], model_name: str, intake: Intake
    ) -> None:
        params = request.sampling_params(intake.default_params)
        if (asked := request.max_tokens or 0) > intake.max_model_len:
            raise ApiError(
                400,
                f"max_tokens is {asked}, but this model's maximum context length is {intake.max_model_len}. "
                "Lower it, or leave it out.",
                "max_tokens",
            )
        if len(prompts) * params.n > MAX_SEQUENCES:
            raise ApiError(
                400, f"A request may ask for {MAX_SEQUENCES} sequences at most. Lower n, or split it.", "n"
            )

        reply_id = f"{self.ID_PREFIX}-{uuid.uuid4().hex}"
        self.choices = [
            choice
            for number, prompt in enumerate(prompts)
            for choice in intake.choices(f"{reply_id}-{number}", prompt, params, request.cache_salt)
        ]
        self.n = params.n
        self._head = {"id": reply_id, "created": int(time.time()), "model": model_name}
        self._options = request.stream_options
        self._sent = [(0, 0)] * len(self.choices)  # characters and tokens

    @abstractmethod
    def whole_choice(self, piece: Piece) -> Json:
        """The fields of a finished choice, beside its index and its reasons for finishing."""

    @abstractmethod
    def streamed_choice(self, piece: Piece) -> Json:
        """The same, for one chunk of a stream."""

    def opening_choice(self) -> Json | None:
        """What each choice streams before its first token."""
        return None

    def whole(self) -> Json:
        pieces = map(self._take_piece, range(len(self.choices)))
        choices = [self._numbered(piece.index, self.whole_choice(piece)) for piece in pieces]
        return {**self._head, "object": self.OBJECT, "choices": choices, "usage": self._usage()}

    async def events(self, job: Job) -> AsyncIterator[str]:
        # The opening waits for the first token, since benchmarks take the first event to be that token.
        unopened = set(range(len(self.choices)))
        try:
            async for index in job.changes():
                events = ""
                if index in unopened:
                    unopened.remove(index)
                    if opening := self.opening_choice():
                        events = self._chunk([{"index": index, **opening, "finish_reason": None}])
                piece = self._take_piece(index)
                if piece.text or piece.logprobs or self.choices[index].finish_reason:
                    events += self._chunk([self._numbered(index, self.streamed_choice(piece))])
                if events:
                    yield events
            if self._options.include_usage:
                yield self._chunk([])
        except ApiError as error:
            yield _event(error.body())
        yield "data: [DONE]\n\n"

    def _take_piece(self, index: int) -> Piece:
        choice = self.choices[index]
        text, (characters, tokens) = choice.text, self._sent[index]
        self._sent[index] = len(text), len(choice.token_ids)
        logprobs = None if choice.logprobs is None else choice.logprobs[tokens:]
        return Piece(index, text[characters:], choice.token_ids[tokens:], logprobs)

    def _numbered(self, index: int, fields: Json) -> Json:
        choice = self.choices[index]
        return {
            "index": index,
            **fields,
            "finish_reason": choice.finish_reason,
            "stop_reason": choice.stop_reason,
        }

    def _chunk(self, choices: list[Json]) -> str:
        chunk = {**self._head, "object": self.CHUNK_OBJECT, "choices": choices}
        if self._options.include_usage and (not choices or self._options.continuous_usage_stats):
            chunk["usage"] = self._usage()
        return _event(chunk)

    def _usage(self) -> Json:
        firsts = self.choices[:: self.n]  # a prompt counts once, however many choices answer it
        read = sum(len(choice.request.prompt_token_ids) for choice in firsts)
        written = sum(len(choice.token_ids) for choice in self.choices)
        return {
            "prompt_tokens": read,
            "completion_tokens": written,
            "total_tokens": read + written,
            "prompt_tokens_details": {"cached_tokens": sum(choice.cached_tokens for choice in firsts)},
        }


def finite(logprob: float) -> float:
    return logprob if logprob > _LOWEST_LOGPROB else _LOWEST_LOGPROB


def prompt_logprobs(choice: Choice) -> list[dict[int, Json] | None] | None:
    if choice.prompt_logprobs is None:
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
        for row in choice.prompt_logprobs
    ]


def _event(data: Json) -> str:
    # Escaping all but ASCII keeps characters like U+2028 from breaking clients that split lines.
    return f"data: {json.dumps(data, separators=(',', ':'))}\n\n"
