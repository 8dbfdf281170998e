"""What Chat Completions and Completions share: a list of choices, whole or in chunks."""

import time
import uuid
from abc import abstractmethod
from collections.abc import Sequence
from typing import ClassVar

from snugllm._errors import ReplyError, RequestError
from snugllm._frontend.output.events import Event, Finish, Usage
from snugllm._frontend.output.reply import Reply
from snugllm._frontend.output.sequence import SequenceOutput
from snugllm._server import limits
from snugllm._server.errors import openai_error, status_of
from snugllm._server.json_text import Json, to_json
from snugllm._server.openai.schemas import StreamOptions
from snugllm._server.streaming import Translator
from snugllm.outputs import Logprob
from snugllm.sampling_params import SamplingParams

_LOWEST_LOGPROB = -9999.0  # JSON has no minus infinity


class ChoicesTranslator(Translator):
    """Chunks are joined from strings, since encoding a dict for every token would cost more than all else."""

    ID_PREFIX: ClassVar[str]
    OBJECT: ClassVar[str]
    CHUNK_OBJECT: ClassVar[str]

    def __init__(self, reply: Reply, model_name: str, options: StreamOptions) -> None:
        self.reply = reply
        reply_id = f"{self.ID_PREFIX}-{uuid.uuid4().hex}"
        self._head = {"id": reply_id, "created": int(time.time()), "model": model_name}
        self._chunk_start = f'data: {to_json(self._head)[:-1]},"object":"{self.CHUNK_OBJECT}","choices":['
        self._final_usage = options.include_usage
        self._running_usage = options.include_usage and options.continuous_usage_stats
        self._started = [False] * len(reply.sequences)

    @abstractmethod
    def whole_choice(self, index: int, events: list[Event]) -> Json:
        """The fields of a finished choice, beside its index and its reasons for finishing."""

    @abstractmethod
    def streamed_fields(self, index: int, events: list[Event], is_first: bool) -> Sequence[str]:
        """The same as JSON without its braces, once for each chunk that the events make."""

    @abstractmethod
    def finish_reason(self, finish: Finish) -> str: ...

    def usage(self) -> Usage:
        return self.reply.usage()

    def whole(self) -> Json:
        """For `long_json`, which takes one choice at a time."""
        choices = (
            {"index": index, **self.whole_choice(index, events), **self._ending(events)}
            for index, events in enumerate(map(self.reply.events, range(len(self.reply.sequences))))
        )
        return {**self._head, "object": self.OBJECT, "choices": choices, "usage": self._usage_fields()}

    def stream(self, index: int) -> str:
        events = self.reply.events(index)
        chunks = self.streamed_fields(index, events, not self._started[index])
        self._started[index] = True
        end = f'}}],"usage":{to_json(self._usage_fields())}}}\n\n' if self._running_usage else "}]}\n\n"
        text = ""
        for number, fields in enumerate(chunks, 1):
            is_last = number == len(chunks) and self.reply.sequences[index].finish_reason
            ending = to_json(self._ending(events))[1:-1] if is_last else '"finish_reason":null'
            text += f'{self._chunk_start}{{"index":{index},{fields},{ending}{end}'
        return text

    def end_stream(self, error: ReplyError | None) -> str:
        last = ""
        if error is not None:
            last = f"data: {to_json(openai_error(error, status_of(error)))}\n\n"
        elif self._final_usage:
            last = f'{self._chunk_start}],"usage":{to_json(self._usage_fields())}}}\n\n'
        return f"{last}data: [DONE]\n\n"

    def _ending(self, events: list[Event]) -> Json:
        finish = events[-1]
        assert isinstance(finish, Finish)
        return {"finish_reason": self.finish_reason(finish), "stop_reason": finish.stop}

    def _usage_fields(self) -> Json:
        usage = self.usage()
        return {
            "prompt_tokens": usage.prompt_tokens,
            "completion_tokens": usage.output_tokens,
            "total_tokens": usage.prompt_tokens + usage.output_tokens,
            "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
        }


def check_volume(prompts: int, prompt_tokens: int, params: SamplingParams) -> None:
    if prompts * params.n > limits.MAX_SEQUENCES:
        raise RequestError(
            f"A request may ask for {limits.MAX_SEQUENCES} sequences at most. Lower n, or split it.", "n"
        )
    if prompt_tokens * params.n > limits.MAX_PROMPT_TOKENS:
        raise RequestError(
            f"Prompt tokens times n may be {limits.MAX_PROMPT_TOKENS} at most. Lower n, or split them."
        )
    if prompt_logprob_count(prompt_tokens, params) > limits.MAX_PROMPT_LOGPROBS:
        raise RequestError(
            f"A request may ask for {limits.MAX_PROMPT_LOGPROBS} prompt logprobs at most. "
            "Ask for fewer alternatives, or split it."
        )


def prompt_logprob_count(prompt_tokens: int, params: SamplingParams) -> int:
    return 0 if params.prompt_logprobs is None else prompt_tokens * params.n * (params.prompt_logprobs + 1)


def finite(logprob: float) -> float:
    return logprob if logprob > _LOWEST_LOGPROB else _LOWEST_LOGPROB


def prompt_logprobs(sequence: SequenceOutput) -> list[dict[int, Json] | None] | None:
    def fields(entry: Logprob) -> Json:
        return {"logprob": finite(entry.logprob), "rank": entry.rank, "decoded_token": entry.decoded_token}

    if (rows := sequence.prompt_logprobs) is None:
        return None
    return [None if row is None else {token: fields(entry) for token, entry in row.items()} for row in rows]
