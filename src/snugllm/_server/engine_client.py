"""The server's side of the engine: sends it requests, and hands each output to the reply that awaits it."""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass, replace
from time import monotonic

from snugllm._engine.messages import EngineOutput, EngineRequest
from snugllm._errors import EngineError, QueueFullError, ReplyError, RequestError, UnavailableError
from snugllm._frontend.output.sequence import SequenceOutput
from snugllm._server import limits
from snugllm._server.budget import Claim
from snugllm._server.engine_messages import WIRE, Abort, Add
from snugllm._server.metrics import Metrics
from snugllm._wire import Failed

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
            self._wake()

    def fail(self, error: ReplyError) -> None:
        if not self.is_over:
            self.is_over, self.error = True, error
            self._wake()

    def _wake(self) -> None:
        if self._waiter is not None and not self._waiter.done():
            self._waiter.set_result(None)


@dataclass(slots=True)
class _Sequence:
    job: Job
    index: int
    choice: SequenceOutput
    first_token_at: float = 0.0
    last_token_at: float = 0.0
    prefill_seconds: float = 0.0


class EngineClient:
    def __init__(
        self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter, metrics: Metrics, most_open: int
    ) -> None:
        self.metrics = metrics
        self._reader = reader
        self._writer = writer
        self._most_open = most_open
        self._open: dict[str, _Sequence] = {}
        self._refusal: str | None = None

    @property
    def open_sequences(self) -> int:
        return len(self._open)

    def check_alive(self) -> None:
        if self._refusal is not None:
            raise UnavailableError(self._refusal)

    def check_room(self, sequences: int) -> None:
        self.check_alive()
        limit = f"{self._most_open} sequences (--max-num-queued-reqs)"
        if sequences > self._most_open:
            raise RequestError(f"This server takes {limit} at most. Lower n, or split the request.", "n")
        if len(self._open) + sequences > self._most_open:
            raise QueueFullError(
                f"The queue is full: this server takes {limit} at a time. Try again shortly."
            )

    def submit(self, choices: Sequence[SequenceOutput], streamed: bool, arrival: float, claim: Claim) -> Job:
        self.check_room(len(choices))
        group = choices[0].request.request_id
        requests = [replace(choice.request, group=group, streamed=streamed) for choice in choices]
        claim.take(_bytes_held(requests))
        self._writer.write(WIRE.pack(Add.of(requests)))
        job = Job(choices, streamed, arrival, claim)
        for index, choice in enumerate(choices):
            self._open[choice.request.request_id] = _Sequence(job, index, choice)
        return job

    def cancel(self, job: Job, error: ReplyError) -> None:
        """Free whatever is left of a job in the engine. A finished job stays as it is."""
        job.fail(error)
        request_ids = (choice.request.request_id for choice in job.choices)
        if left := [request_id for request_id in request_ids if self._open.pop(request_id, None)]:
            self.metrics.finished["abort"] += len(left)
            self._writer.write(WIRE.pack(Abort(left)))

    def close(self, error: ReplyError) -> None:
        """Fail every open request, and refuse all later ones."""
        self._refusal = str(error)
        for sequence in self._open.values():
            sequence.job.fail(error)
        self._open.clear()

    async def relay(self) -> str | None:
        """Deliver outputs until the engine dies. Returns the cause, if the engine could still name it."""
        try:
            while not isinstance(message := await WIRE.read(self._reader), Failed):
                self.metrics.stats, now = message.stats, monotonic()
                for output in message.outputs:
                    if sequence := self._open.get(output.request_id):  # or else it crossed an abort
                        self._deliver(sequence, output, now)
            return message.cause
        except (EOFError, OSError):
            return None
        finally:
            self.close(EngineError("The engine has stopped. The server's log has the cause."))

    def _deliver(self, sequence: _Sequence, output: EngineOutput, now: float) -> None:
        job, choice = sequence.job, sequence.choice
        if output.error is not None:
            del self._open[output.request_id]
            self.metrics.finished["error"] += 1
            self.cancel(job, output.error.as_error())
            return
        if sequence.last_token_at:
            tokens = len(output.token_ids) or 1
            self.metrics.between_tokens.observe((now - sequence.last_token_at) / tokens, tokens)
        else:
            self._count_first_token(sequence, output.queue_seconds, now)
        sequence.last_token_at = now
        if choice.absorb(output):
            self._writer.write(WIRE.pack(Abort([output.request_id])))
        job.note_change(sequence.index, len(output.token_ids), is_last=choice.finish_reason is not None)
        if choice.finish_reason is not None:
            del self._open[output.request_id]
            self._count_finish(sequence, choice.finish_reason, now)
        if job.unsent > job.most_unsent:
            remedy = "Read the stream faster." if job.streamed else "Stream it, or ask for less."
            self.cancel(job, RequestError(f"Over {job.most_unsent} tokens were waiting to be sent. {remedy}"))

    def _count_first_token(self, sequence: _Sequence, queue_seconds: float, now: float) -> None:
        waited = now - sequence.job.arrival
        sequence.first_token_at, sequence.prefill_seconds = now, max(waited - queue_seconds, 0)
        self.metrics.first_token.observe(waited)
        self.metrics.queue.observe(queue_seconds)
        self.metrics.prefill.observe(sequence.prefill_seconds)

    def _count_finish(self, sequence: _Sequence, reason: str, now: float) -> None:
        metrics, job, request = self.metrics, sequence.job, sequence.choice.request
        tokens, decode_seconds = len(sequence.choice.token_ids), now - sequence.first_token_at
        metrics.finished[reason] += 1
        metrics.whole.observe(now - job.arrival)
        metrics.decode.observe(decode_seconds)
        metrics.inference.observe(sequence.prefill_seconds + decode_seconds)
        metrics.prompt_tokens.observe(len(request.prompt_token_ids))
        metrics.output_tokens.observe(tokens)
        metrics.max_tokens.observe(request.max_tokens)
        if tokens > 1:
            metrics.per_token.observe(decode_seconds / (tokens - 1))
        if job.is_over:
            metrics.longest_output.observe(max(len(choice.token_ids) for choice in job.choices))


def _bytes_held(requests: Sequence[EngineRequest]) -> int:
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
