"""Turns a request's sequences into the outputs of the Python API."""

from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from snugllm._frontend.output.events import LogprobRow, Text
from snugllm._frontend.output.sequence import SequenceOutput
from snugllm.outputs import CompletionOutput, RequestOutput
from snugllm.sampling_params import RequestOutputKind


class LocalRequest(NamedTuple):
    request_id: str
    text: str | None
    choices: list[SequenceOutput]


@dataclass
class _Cursor:
    """How far one sequence has been read."""

    tokens: int = 0
    text: str = ""
    logprob: float = 0.0
    finished: bool = False


class OutputReader:
    """Each read is a snapshot: later tokens do not change it."""

    def __init__(self, request: LocalRequest, kind: RequestOutputKind = RequestOutputKind.FINAL_ONLY) -> None:
        self._request = request
        self._is_delta = kind is RequestOutputKind.DELTA
        self._cursors = [_Cursor() for _ in request.choices]
        self._prompt_logprobs: list[LogprobRow | None] | None = None

    def read(self) -> RequestOutput:
        choices = self._request.choices
        first = choices[0]
        # The prompt's scores come with the first token. They take a while to make, so that is done once.
        has_new_scores = not self._cursors[0].tokens and (first.token_ids or first.finish_reason)
        if has_new_scores:
            self._prompt_logprobs = first.prompt_logprobs
        shown = [index for index in range(len(choices)) if not self._is_delta or self._has_news(index)]
        return RequestOutput(
            request_id=self._request.request_id,
            prompt=self._request.text,
            prompt_token_ids=first.request.prompt_token_ids,
            prompt_logprobs=self._prompt_logprobs if has_new_scores or not self._is_delta else None,
            outputs=list(map(self._completion, shown)),
            finished=all(choice.finish_reason for choice in choices),
            num_cached_tokens=first.cached_tokens,
        )

    def _has_news(self, index: int) -> bool:
        choice, cursor = self._request.choices[index], self._cursors[index]
        return len(choice.token_ids) > cursor.tokens or bool(choice.finish_reason) != cursor.finished

    def _completion(self, index: int) -> CompletionOutput:
        choice, last = self._request.choices[index], self._cursors[index]
        text, rows, total = _text_of(choice, last), choice.logprobs, last.logprob
        if rows is not None:
            total += rows.total_from(last.tokens)
        self._cursors[index] = _Cursor(len(choice.token_ids), text, total, bool(choice.finish_reason))
        start = last if self._is_delta else _Cursor()
        return CompletionOutput(
            index,
            text[len(start.text) :],
            choice.token_ids[start.tokens :],
            None if rows is None else total,
            None if rows is None else partial(rows.between, start.tokens, len(rows)),
            choice.finish_reason,
            choice.stop_reason,
        )


def _text_of(choice: SequenceOutput, last: _Cursor) -> str:
    """Until the end, it leaves out what may be the start of a stop string."""
    if choice.finish_reason is None:
        return last.text + "".join(event.text for event in choice.take_events() if isinstance(event, Text))
    return last.text if last.finished else choice.text
