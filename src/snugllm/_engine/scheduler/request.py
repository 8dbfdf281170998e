"""One sequence's progress. Only the scheduler changes it."""

from array import array
from time import monotonic

import numpy as np

from snugllm._engine.grammar.matcher import GrammarMatcher
from snugllm._engine.messages import EngineOutput, EngineRequest, Failure
from snugllm._kv_cache.prefix import HashChain
from snugllm._step import Logprobs


class Request:
    """Progress counts what has been scheduled, which runs up to a step ahead of what has come back."""

    def __init__(
        self,
        message: EngineRequest,
        max_model_len: int,
        block_size: int,
        matcher: GrammarMatcher | None = None,
    ) -> None:
        self.id = message.request_id
        self.group = message.group or self.id
        self.streamed = message.streamed
        self.sampling = message.sampling
        self.matcher = matcher
        self.tokens = array("i", message.prompt_token_ids)  # the prompt, then each token that has come back
        self.media = message.media
        self.adapter = message.adapter
        self.chain = HashChain(self.tokens, block_size, message.cache_salt, self.media, self.adapter)
        self.prompt_length = len(self.tokens)
        self.max_length = min(self.prompt_length + message.max_tokens, max_model_len)
        # Once the scheduled steps have run, the cache has the rows of at least `computed` positions, and
        # at most `unverified` more.
        self.computed = 0
        self.unverified = 0  # drafts in the steps that have not come back
        self.awaited = 0  # steps that sample for it, and have not come back
        self.decoding = False  # whether it has sampled since it took its slot
        self.restoring = False  # whether a long load from the host tier is under way
        self.slabs_wanted = 0  # what admission last found it to need
        self.cached_tokens = 0
        self.started = False  # stays true through preemption
        self.finished = False
        self.queue_seconds = 0.0
        self._arrival = monotonic()
        self._scored = 0
        self._scores: list[Logprobs] = []

    def start(self, cached_tokens: int) -> None:
        self.started, self.cached_tokens = True, cached_tokens
        self.queue_seconds = monotonic() - self._arrival

    def add_scores(self, start: int, scores: Logprobs) -> None:
        """Keep a chunk's prompt logprobs, bar those from before a preemption made it run again."""
        fresh = _rows(scores, slice(self._scored - start, None), self.sampling.prompt_logprobs or 0)
        self._scores.append(fresh)
        self._scored += len(fresh.ranks)

    def needs_scores(self, start: int, end: int) -> bool:
        return self.sampling.prompt_logprobs is not None and (
            max(start, self._scored) < min(end, self.prompt_length - 1)
        )

    def add_tokens(self, token_ids: list[int], logprobs: Logprobs | None, first_row: int) -> EngineOutput:
        """Take a step's tokens, up to the one that ends the sequence. Its matcher has had them already."""
        sampling, before = self.sampling, len(self.tokens)
        output = EngineOutput(
            self.id, token_ids, None, None, self.cached_tokens, None, None, self.queue_seconds
        )
        for count, token in enumerate(token_ids, 1):
            self.tokens.append(token)
            if (matcher := self.matcher) is not None and (error := matcher.error) and count > matcher.taken:
                return EngineOutput(self.id, [], finish_reason="error", error=Failure("grammar", error))
            if token in sampling.stop_token_ids or before + count == self.max_length:
                output.finish_reason = "stop" if token in sampling.stop_token_ids else "length"
                output.token_ids = token_ids[:count]
                break
        if logprobs is not None and sampling.logprobs is not None:
            rows = slice(first_row, first_row + len(output.token_ids))
            output.logprobs = _rows(logprobs, rows, sampling.logprobs)
        if sampling.prompt_logprobs is not None and before == self.prompt_length:
            output.prompt_logprobs = _joined(self._scores, sampling.prompt_logprobs)
            self._scores = []
        return output


def _rows(logprobs: Logprobs, rows: slice, top: int) -> Logprobs:
    """Views of a whole step's arrays. Whoever keeps them for long should copy them."""
    cells = rows, slice(top + 1)
    return Logprobs(logprobs.token_ids[cells], logprobs.values[cells], logprobs.ranks[rows])


def _joined(parts: list[Logprobs], top: int) -> Logprobs:
    if not parts:
        shape = 0, top + 1
        return Logprobs(np.empty(shape, np.int32), np.empty(shape, np.float32), np.empty(0, np.int32))
    return Logprobs(
        np.concatenate([part.token_ids for part in parts]),
        np.concatenate([part.values for part in parts]),
        np.concatenate([part.ranks for part in parts]),
    )
