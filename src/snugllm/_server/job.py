"""One HTTP request on its way through the engine."""

import asyncio
from collections.abc import Callable, Sequence

from snugllm._engine.messages import EngineRequest
from snugllm._errors import ReplyError
from snugllm._frontend.output.sequence import SequenceOutput
from snugllm._server import limits
from snugllm._server.budget import Claim

# What the two processes hold, between them.
_SEQUENCE_BYTES = 4096
_TOKEN_BYTES = 40  # in a list; each sequence also has its prompt as an array
_MEDIA_COPIES = 2


class Job:
    """The choices of one HTTP request. Outputs pile up in the choices, so a slow reader holds up nobody."""

    def __init__(
        self, choices: Sequence[SequenceOutput], streamed: bool, arrival: float, claim: Claim
    ) -> None:
        self.choices = choices
        self.streamed = streamed
        self.arrival = arrival
        self.claim = claim
        self.aborts: list[Callable[[], None]] = []  # each frees what one replica still has of it
        self.is_over = False
        self.error: ReplyError | None = None
        top = choices[0].request.sampling.logprobs
        self.weight = 1 if top is None else 1 + (top + 1) * limits.TOKENS_PER_LOGPROB
        most = limits.MAX_UNSENT_STREAMED if streamed else limits.MAX_UNSENT_WHOLE
        self.most_unsent = most // self.weight
        self.unsent = 0
        self._unfinished = len(choices)
        self._changed: set[int] = set()
        self._loop = asyncio.get_running_loop()
        self._waiter: asyncio.Future[None] | None = None

    async def changes(self) -> list[int]:
        """The choices that have grown or ended since the last call. Unless streamed, it waits for the end."""
        if not (self.is_over or (self.streamed and self._changed)):
            self._waiter = self._loop.create_future()
            await self._waiter
        changed = sorted(self._changed)
        self._changed.clear()
        self.unsent = 0
        return changed

    def note_change(self, index: int, tokens: int, is_last: bool) -> None:
        self._changed.add(index)
        self.unsent += tokens
        if is_last:
            self.claim.record(len(self.choices[index].token_ids) * self.weight * _TOKEN_BYTES)
            self._unfinished -= 1
            self.is_over = not self._unfinished
        if self.streamed or self.is_over:
            self.wake()

    def cancel(self, error: ReplyError) -> None:
        """Free whatever is left of it in the engines. A finished job stays as it is."""
        if not self.is_over:
            self.is_over, self.error = True, error
            self.wake()
        while self.aborts:
            self.aborts.pop()()

    def wake(self) -> None:
        """Makes `changes` return, even with none."""
        if self._waiter is not None and not self._waiter.done():
            self._waiter.set_result(None)


def bytes_held(requests: Sequence[EngineRequest]) -> int:
    """The samples of one prompt share its list of tokens and its media."""
    total = 0
    for request in requests:
        length, sampling = len(request.prompt_token_ids), request.sampling
        scores = 0 if sampling.prompt_logprobs is None else sampling.prompt_logprobs + 1
        total += _SEQUENCE_BYTES + length * (4 + scores * limits.TOKENS_PER_LOGPROB * _TOKEN_BYTES)
    for request in {id(request.prompt_token_ids): request for request in requests}.values():
        listed = request.prompt_token_ids, request.sampling.logit_bias, request.sampling.stop_token_ids
        total += sum(map(len, listed)) * _TOKEN_BYTES
        total += sum(array.nbytes for item in request.media for array in item.inputs) * _MEDIA_COPIES
    return total
