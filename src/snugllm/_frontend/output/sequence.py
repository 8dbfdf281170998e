"""One sequence of an answer, as it grows."""

from snugllm._engine.grammar.matcher import GrammarMatcher
from snugllm._engine.messages import EngineOutput, EngineRequest, Failure, FinishReason
from snugllm._frontend.output.detokenizer import Detokenizer
from snugllm._frontend.output.events import LogprobRow
from snugllm._frontend.text.tokenizer import Tokenizer
from snugllm._step import Logprobs
from snugllm.outputs import Logprob
from snugllm.sampling_params import SamplingParams


class SequenceOutput:
    """Collects the engine's outputs for one request. Text is made only when read, or to find stop strings."""

    def __init__(
        self,
        request: EngineRequest,
        params: SamplingParams,
        tokenizer: Tokenizer | None,
        plain_eos: int | None,
        markers: tuple[str, ...] = (),
    ) -> None:
        self.request = request
        self.matcher: GrammarMatcher | None = None  # for an engine in this process
        self.token_ids: list[int] = []
        self.logprobs: list[LogprobRow] | None = None if params.logprobs is None else []
        self.cached_tokens = 0
        self.finish_reason: FinishReason | None = None
        self.stop_reason: int | str | None = None  # the stop token or string, or the error

        self._params = params
        self._tokenizer = tokenizer
        self._plain_eos = plain_eos
        self._prompt_scores: Logprobs | None = None
        self._tokens_in_text = 0
        self._hides_last_token = False
        self._detokenizer = (
            None
            if tokenizer is None
            else Detokenizer(
                tokenizer.token_bytes(params.skip_special_tokens, markers),
                params.stop or (),
                params.include_stop_str_in_output,
            )
        )

    def absorb(self, output: EngineOutput) -> bool:
        """Take one step's tokens, up to the first that ends the sequence.

        True means that it has ended though the engine goes on, so the request needs aborting.
        """
        if not self.token_ids:
            self.cached_tokens, self._prompt_scores = output.cached_tokens, output.prompt_logprobs
        count, reason = self._until_end(output)
        self.token_ids += output.token_ids[:count]
        if self.logprobs is not None and output.logprobs is not None:
            self.logprobs += self._rows(output.logprobs)[:count]
        if reason is not None:
            self._finish(reason, output.error)
        if self._params.stop:
            self._find_stop()
        return self.finish_reason is not None and output.finish_reason is None

    def take_logprobs(self) -> list[tuple[int, LogprobRow]]:
        """The tokens not taken yet, each with its row, which the sequence then forgets."""
        rows, self.logprobs = self.logprobs or [], []
        return list(zip(self.token_ids[len(self.token_ids) - len(rows) :], rows, strict=True))

    @property
    def text(self) -> str:
        """The text so far. Later reads only add to it."""
        if self._detokenizer is None:
            return ""
        end = len(self.token_ids) - self._hides_last_token
        self._detokenizer.extend(self.token_ids[self._tokens_in_text : end])
        self._tokens_in_text = end
        may_stop = self._params.stop and not self.finish_reason
        return self._detokenizer.settled_text if may_stop else self._detokenizer.text

    @property
    def prompt_logprobs(self) -> list[LogprobRow | None] | None:
        """Made afresh on each read, which takes a while for a long prompt."""
        if self.request.sampling.prompt_logprobs is None:
            return None
        return [None, *(() if self._prompt_scores is None else self._rows(self._prompt_scores))]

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

    def _find_stop(self) -> None:
        assert self._detokenizer is not None
        for token in self.token_ids[self._tokens_in_text : len(self.token_ids) - self._hides_last_token]:
            self._tokens_in_text += 1
            if self._tokens_in_text <= self._params.min_tokens:
                self._detokenizer.extend((token,))
            elif stop := self._detokenizer.extend_until_stop(token):
                if self.logprobs is not None:  # a stream takes rows away as it sends them
                    del self.logprobs[len(self.logprobs) - len(self.token_ids) + self._tokens_in_text :]
                del self.token_ids[self._tokens_in_text :]
                self.finish_reason, self.stop_reason, self._hides_last_token = "stop", stop, False
                return

    def _rows(self, scored: Logprobs) -> list[LogprobRow]:
        rows = []
        for ids, values, own_rank in zip(
            scored.token_ids.tolist(), scored.values.tolist(), scored.ranks.tolist(), strict=True
        ):
            ranks = [own_rank, *range(1, len(ids))]
            rows.append(
                {
                    token: Logprob(value, rank, self.spelling(token))
                    for token, value, rank in zip(ids, values, ranks, strict=True)
                }
            )
        return rows

    def spelling(self, token: int) -> str | None:
        if self._tokenizer is None:
            return None
        return self._tokenizer.token_bytes()[token].decode(errors="replace")
