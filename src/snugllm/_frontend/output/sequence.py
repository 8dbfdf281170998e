"""One sequence of an answer, as it grows."""

from snugllm._engine.grammar.matcher import GrammarMatcher
from snugllm._engine.messages import EngineOutput, EngineRequest, Failure, FinishReason
from snugllm._frontend.output.detokenizer import Detokenizer
from snugllm._frontend.output.events import Event, Finish, LogprobRow
from snugllm._frontend.output.logprobs import LogprobRows, Spelling, rows_of
from snugllm._frontend.output.reply_parser import ReplyFormat, ReplyParser
from snugllm._frontend.output.stop_strings import StopStrings
from snugllm._frontend.text.tokenizer import Tokenizer
from snugllm._step import Logprobs
from snugllm.sampling_params import SamplingParams


class SequenceOutput:
    """Collects the engine's outputs for one request. Text is made only when read, or to find stop strings."""

    def __init__(
        self,
        request: EngineRequest,
        params: SamplingParams,
        tokenizer: Tokenizer | None,
        plain_eos: int | None,
        form: ReplyFormat | None = None,
    ) -> None:
        self.request = request
        self.matcher: GrammarMatcher | None = None  # for an engine in this process
        self.token_ids: list[int] = []
        self.spelling: Spelling = _unspelled if tokenizer is None else tokenizer.spelling
        self.logprobs = None if params.logprobs is None else LogprobRows(self.spelling)
        self.cached_tokens = 0
        self.finish_reason: FinishReason | None = None
        self.stop_reason: int | str | None = None  # the stop token or string, or the error

        self._params = params
        self._tokenizer = tokenizer
        self._plain_eos = plain_eos
        self._prompt_scores: Logprobs | None = None
        self._hides_last_token = False

        form = form or ReplyFormat()
        self._markers = {} if tokenizer is None else _marker_tokens(form, tokenizer)
        self._stops = StopStrings(params.stop or (), params.include_stop_str_in_output)
        self._parser = ReplyParser(form, set(form.markers) - set(self._markers.values()), self._stops)
        self._detokenizer = self._new_detokenizer()
        self._tokens_parsed = 0
        self._is_parsed = False  # to the end

    def absorb(self, output: EngineOutput) -> bool:
        """Take one step's tokens, up to the first that ends the sequence.

        True means that it has ended though the engine goes on, so the request needs aborting.
        """
        if not self.token_ids:
            self.cached_tokens, self._prompt_scores = output.cached_tokens, output.prompt_logprobs
        count, reason = self._until_end(output)
        self.token_ids += output.token_ids[:count]
        if self.logprobs is not None and output.logprobs is not None:
            self.logprobs.add(output.logprobs)
            if count < len(output.token_ids):
                self.logprobs.drop_last(len(output.token_ids) - count)
        if reason is not None:
            self._finish(reason, output.error)
        if self._params.stop:
            self._find_stop()
        return self.finish_reason is not None and output.finish_reason is None

    def take_logprobs(self) -> list[tuple[int, LogprobRow]]:
        """The tokens not taken yet, each with its row, which the sequence then forgets."""
        rows = [] if self.logprobs is None else self.logprobs.take()
        return list(zip(self.token_ids[len(self.token_ids) - len(rows) :], rows, strict=True))

    def take_events(self) -> list[Event]:
        """What the sequence has said since the last call. `Finish` comes last."""
        self._parse(self._shown_length)
        if self.finish_reason is None:
            return self._parser.take_events()
        self._finish_parsing()
        events = self._parser.take_events()
        return [*events, Finish(self.finish_reason, self.stop_reason, self._parser.call_count > 0)]

    @property
    def text(self) -> str:
        """All that a finished sequence has written, with its thought and its calls left in."""
        detokenizer = self._new_detokenizer()
        text = "" if detokenizer is None else detokenizer.add(self.token_ids[: self._shown_length])
        stop = self._stops.found
        if stop is None or (start := text.find(stop, max(len(text) - self._stops.overrun, 0))) < 0:
            return text
        return text[: start + len(stop) * self._params.include_stop_str_in_output]

    @property
    def prompt_logprobs(self) -> list[LogprobRow | None] | None:
        """Made afresh on each read, which takes a while for a long prompt."""
        if self.request.sampling.prompt_logprobs is None:
            return None
        return [None, *(() if self._prompt_scores is None else rows_of(self._prompt_scores, self.spelling))]

    def _until_end(self, output: EngineOutput) -> tuple[int, FinishReason | None]:
        room = self.request.max_tokens - len(self.token_ids)
        for count, token in enumerate(output.token_ids[:-1], 1):  # the engine has judged the last one
            if token in self.request.sampling.stop_token_ids:
                return count, "stop"
            if count == room:
                return count, "length"
        return len(output.token_ids), output.finish_reason

    def _finish(self, reason: FinishReason, failure: Failure | None) -> None:
        self.finish_reason = reason
        self.stop_reason = failure.message if failure else None
        if reason == "stop":
            self._hides_last_token = not self._params.include_stop_str_in_output
            self.stop_reason = None if self.token_ids[-1] == self._plain_eos else self.token_ids[-1]

    @property
    def _shown_length(self) -> int:
        return len(self.token_ids) - self._hides_last_token

    def _new_detokenizer(self) -> Detokenizer | None:
        if self._tokenizer is None:
            return None
        return Detokenizer(self._tokenizer.token_bytes(self._params.skip_special_tokens))

    def _parse(self, end: int) -> None:
        """The new tokens, up to `end`."""
        tokens, self._tokens_parsed = self.token_ids[self._tokens_parsed : end], end
        if self._detokenizer is None:
            return
        start = 0
        for position, token in enumerate(tokens):
            if token in self._markers:
                self._parser.add_text(self._detokenizer.add(tokens[start:position]))
                self._parser.add_marker(self._markers[token])
                start = position + 1
        self._parser.add_text(self._detokenizer.add(tokens[start:]))

    def _finish_parsing(self) -> None:
        if not self._is_parsed:
            self._is_parsed = True
            self._parser.finish(cut_short=self.finish_reason != "stop")

    def _find_stop(self) -> None:
        """Token by token, so that none is kept past the stop string."""
        while self._tokens_parsed < self._shown_length and self._stops.found is None:
            self._stops.is_armed = self._tokens_parsed >= self._params.min_tokens
            self._parse(self._tokens_parsed + 1)
        if self._stops.found is not None:
            if self.logprobs is not None:
                self.logprobs.drop_last(len(self.token_ids) - self._tokens_parsed)
            del self.token_ids[self._tokens_parsed :]
            self.finish_reason, self._hides_last_token = "stop", False
        if self.finish_reason in ("stop", "length"):
            self._finish_parsing()  # what the parser has held back may hold one too
            if self._stops.found is not None:
                self.finish_reason, self.stop_reason = "stop", self._stops.found


def _unspelled(_token: int) -> None:
    return None


def _marker_tokens(form: ReplyFormat, tokenizer: Tokenizer) -> dict[int, str]:
    return {token: marker for marker in form.markers if (token := tokenizer.token_id(marker)) is not None}
