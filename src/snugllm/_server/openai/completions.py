"""The replies of /v1/completions."""

import uuid
from collections.abc import Sequence
from dataclasses import replace

from snugllm._frontend.grammar.local import grammar_of
from snugllm._frontend.output.events import Event, Finish, LogprobRow, Text, Usage
from snugllm._frontend.output.reply import Reply
from snugllm._frontend.output.sequence import SequenceOutput
from snugllm._frontend.prompts import Prompts
from snugllm._server.json_text import Json, long_json, quoted, to_json
from snugllm._server.openai import choices
from snugllm._server.openai.choices import ChoicesTranslator, check_volume, finite, prompt_logprobs
from snugllm._server.openai.schemas import CompletionBody

_MOST_LIVE_PROMPT_LOGPROBS = 2**14


class CompletionTranslator(ChoicesTranslator):
    ID_PREFIX = "cmpl"
    OBJECT = CHUNK_OBJECT = "text_completion"

    def __init__(self, body: CompletionBody, model_name: str, prompts: Prompts) -> None:
        processor, given = prompts.processor, body.prompts()
        params = body.sampling_params(processor)
        check_volume(len(given), 0, params)
        grammar, prompt_tokens = grammar_of(params), 0
        sequences: list[SequenceOutput] = []
        for prompt in given:
            token_ids = prompts.encode(prompt, body.add_special_tokens) if isinstance(prompt, str) else prompt
            sequences += processor.choices(uuid.uuid4().hex, token_ids, params, body.cache_salt, grammar)
            prompt_tokens += len(token_ids)
            check_volume(len(given), prompt_tokens, params)
        super().__init__(Reply(sequences, params.n), model_name, body.stream_options)

        self.is_bulky = choices.prompt_logprob_count(prompt_tokens, params) > _MOST_LIVE_PROMPT_LOGPROBS
        self._echoes: list[str] | None = None
        if body.echo:
            self._echoes = [p if isinstance(p, str) else processor.tokenizer.decode(p) for p in given]
        self._prompt_only = body.max_tokens == 0
        self._shows_prompt_logprobs = body.prompt_logprobs is not None
        self._offsets = [0] * len(sequences)

    def finish_reason(self, finish: Finish) -> str:
        return "length" if self._prompt_only else finish.reason

    def usage(self) -> Usage:
        return replace(super().usage(), output_tokens=0) if self._prompt_only else super().usage()

    def whole_choice(self, index: int, events: list[Event]) -> Json:
        return {
            "text": self._text(index, events, is_first=True),
            "logprobs": self._logprobs(index, is_first=True),
            "prompt_logprobs": prompt_logprobs(self._scorer(index)) if self._shows_prompt_logprobs else None,
        }

    def streamed_fields(self, index: int, events: list[Event], is_first: bool) -> Sequence[str]:
        text = self._text(index, events, is_first)
        if self.reply.sequences[index].logprobs is not None:
            logprobs = (long_json if self.is_bulky else to_json)(self._logprobs(index, is_first))
            return (f'"text":{quoted(text)},"logprobs":{logprobs}',)
        return (f'"text":{quoted(text)},"logprobs":null',) if text or events else ()

    def _text(self, index: int, events: list[Event], is_first: bool) -> str:
        text = events[0].text if events and isinstance(events[0], Text) and not self._prompt_only else ""
        return self._echoes[index // self.reply.n] + text if is_first and self._echoes else text

    def _scorer(self, index: int) -> SequenceOutput:
        """The first of a prompt's choices scores it."""
        return self.reply.sequences[index - index % self.reply.n]

    def _logprobs(self, index: int, is_first: bool) -> Json | None:
        sequence = self.reply.sequences[index]
        if sequence.logprobs is None:
            return None
        positions: list[tuple[int, LogprobRow | None]] = []
        if is_first and self._echoes is not None:
            rows = self._scorer(index).prompt_logprobs or ()
            positions += zip(sequence.request.prompt_token_ids, rows, strict=True)
        if not self._prompt_only:
            positions += sequence.take_logprobs()

        def name(token: int) -> str:
            spelling = sequence.spelling(token)
            return f"token_id:{token}" if spelling is None else spelling

        columns: Json = {"tokens": [], "token_logprobs": [], "top_logprobs": [], "text_offset": []}
        for own, row in positions:
            top: dict[str, float] = {}
            for token, entry in (row or {}).items():  # where two tokens read alike, the first has the place
                top.setdefault(name(token), finite(entry.logprob))
            columns["tokens"].append(name(own))
            columns["token_logprobs"].append(row and finite(row[own].logprob))
            columns["top_logprobs"].append(row and top)
            columns["text_offset"].append(self._offsets[index])
            self._offsets[index] += len(name(own))
        return columns
