"""One sequence of an answer, as it grows."""

from snugllm._engine.grammar.matcher import GrammarMatcher
from snugllm._engine.messages import EngineOutput, EngineRequest, FinishReason
from snugllm._frontend.output.detokenizer import Detokenizer
from snugllm._frontend.text.tokenizer import Tokenizer
from snugllm._step import Logprobs
from snugllm.outputs import Logprob
from snugllm.sampling_params import SamplingParams

LogprobRow = dict[int, Logprob]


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
        """Take one step's output. True means that a stop string came, so the request needs aborting."""
        if not self.token_ids:
            self.cached_tokens, self._prompt_scores = output.cached_tokens, output.prompt_logprobs
        self.token_ids += output.token_ids
        if self.logprobs is not None and output.logprobs is not None:
            self.logprobs += self._rows(output.logprobs)
        if output.finish_reason is not None:
            self._finish(output)
        return bool(self._params.stop) and self._find_stop() and output.finish_reason is None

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

    def _finish(self, output: EngineOutput) -> None:
        self.finish_reason = output.finish_reason
        self.stop_reason = output.error.message if output.error else None
        if output.finish_reason == "stop":
            self._hides_last_token = not self._params.include_stop_str_in_output
            self.stop_reason = None if self.token_ids[-1] == self._plain_eos else self.token_ids[-1]

    def _find_stop(self) -> bool:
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
                return True
        return False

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
