"""The replies of /v1/completions."""

from collections.abc import Sequence

from snugllm._frontend.grammar.local import grammar_of
from snugllm._frontend.output.sequence import LogprobRow, SequenceOutput
from snugllm._server.prompts import Prompts
from snugllm._server.reply import (
    Json,
    Reply,
    check_sequences,
    finite,
    long_json,
    prompt_logprobs,
    quoted,
    take_logprobs,
    to_json,
)
from snugllm._server.schemas import CompletionRequest


class CompletionReply(Reply):
    ID_PREFIX = "cmpl"
    OBJECT = CHUNK_OBJECT = "text_completion"

    def __init__(self, request: CompletionRequest, model_name: str, prompts: Prompts) -> None:
        processor, given = prompts.processor, request.prompts()
        params = request.sampling_params(processor.default_params)
        check_sequences(len(given) * params.n)
        encoded = (prompts.encode(p, request.add_special_tokens) if isinstance(p, str) else p for p in given)
        super().__init__(request, params, encoded, model_name, processor, grammar_of(params))
        self._echoes: list[str] | None = None
        if request.echo:
            self._echoes = [p if isinstance(p, str) else processor.tokenizer.decode(p) for p in given]
        self._prompt_only = request.max_tokens == 0
        self._shows_prompt_logprobs = request.prompt_logprobs is not None
        self._offsets = [0] * len(self.choices)

    def finish_reason(self, index: int) -> str | None:
        return "length" if self._prompt_only else super().finish_reason(index)

    def completion_tokens(self) -> int:
        return 0 if self._prompt_only else super().completion_tokens()

    def whole_choice(self, index: int) -> Json:
        return {
            "text": self._with_echo(index, self.choices[index].text),
            "logprobs": self._logprobs(index, is_first=True),
            "prompt_logprobs": prompt_logprobs(self._scorer(index)) if self._shows_prompt_logprobs else None,
        }

    def streamed_fields(self, index: int, text: str, is_first: bool) -> Sequence[str]:
        choice = self.choices[index]
        if is_first:
            text = self._with_echo(index, text)
        if choice.logprobs is not None:
            logprobs = (long_json if self.is_bulky else to_json)(self._logprobs(index, is_first))
            return (f'"text":{quoted(text)},"logprobs":{logprobs}',)
        return (f'"text":{quoted(text)},"logprobs":null',) if text or choice.finish_reason else ()

    def _with_echo(self, index: int, text: str) -> str:
        if self._echoes is None:
            return text
        return self._echoes[index // self.n] + ("" if self._prompt_only else text)

    def _scorer(self, index: int) -> SequenceOutput:
        """The first of a prompt's choices scores it."""
        return self.choices[index - index % self.n]

    def _logprobs(self, index: int, is_first: bool) -> Json | None:
        choice = self.choices[index]
        if choice.logprobs is None:
            return None
        positions: list[tuple[int, LogprobRow | None]] = []
        if is_first and self._echoes is not None:
            rows = self._scorer(index).prompt_logprobs or ()
            positions += zip(choice.request.prompt_token_ids, rows, strict=True)
        if not self._prompt_only:
            positions += take_logprobs(choice)

        def name(token: int) -> str:
            spelling = choice.spelling(token)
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
