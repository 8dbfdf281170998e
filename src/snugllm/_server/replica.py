"""The server's side of one engine: sends it requests, and hands each output to the reply that awaits it."""

import asyncio
import logging
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from time import monotonic
from weakref import WeakValueDictionary

from snugllm._engine.messages import EngineOutput, EngineRequest
from snugllm._errors import EngineError, ReplyError, RequestError
from snugllm._frontend.output.sequence import SequenceOutput
from snugllm._server.affinity import Load
from snugllm._server.engine_messages import WIRE, Abort, Add, NewAdapter
from snugllm._server.errors import SERVER_FAULT
from snugllm._server.job import Job
from snugllm._server.metrics import Metrics
from snugllm._step import Adapter
from snugllm._wire import Failed

logger = logging.getLogger(__name__)


@dataclass(slots=True)
class _Sequence:
    job: Job
    index: int
    choice: SequenceOutput
    first_token_at: float = 0.0
    last_token_at: float = 0.0
    prefill_seconds: float = 0.0


class Replica:
    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter, metrics: Metrics) -> None:
        self.metrics = metrics
        self.is_alive = True
        self._reader = reader
        self._writer = writer
        self._open: dict[str, _Sequence] = {}
        self._sent: WeakValueDictionary[bytes, Adapter] = WeakValueDictionary()  # and still served

    @property
    def load(self) -> Load:
        return Load(len(self._open), self.metrics.stats.waiting)

    def add(self, job: Job, requests: Mapping[int, EngineRequest]) -> None:
        """Some or all of a job's sequences, by their place among its choices."""
        adapter = next(iter(requests.values())).adapter
        if adapter and adapter.digest not in self._sent:
            self._writer.write(WIRE.pack(NewAdapter(adapter, list(self._sent))))
            self._sent[adapter.digest] = adapter
        self._writer.write(WIRE.pack(Add.of(list(requests.values()))))
        for index, request in requests.items():
            self._open[request.request_id] = _Sequence(job, index, job.choices[index])
        job.aborts.append(partial(self._abort, [request.request_id for request in requests.values()]))

    def cancel_all(self, error: ReplyError) -> None:
        for job in {sequence.job for sequence in self._open.values()}:
            job.cancel(error)

    async def relay(self) -> str | None:
        """Deliver outputs until the engine dies. Returns the cause, if the engine could still name it."""
        try:
            while not isinstance(message := await WIRE.read(self._reader), Failed):
                self.metrics.stats, now = message.stats, monotonic()
                for output in message.outputs:
                    if sequence := self._open.get(output.request_id):  # or else it crossed an abort
                        try:
                            self._deliver(sequence, output, now)
                        except Exception:  # reading one reply must not end the others
                            logger.exception("A reply could not be read.")
                            sequence.job.cancel(ReplyError(SERVER_FAULT))
            return message.cause
        except (EOFError, OSError):
            return None
        finally:
            self.is_alive = False
            self.metrics.finished["error"] += len(self._open)
            self.metrics.stats = replace(self.metrics.stats, running=0, waiting=0, slabs_held=0)
            self.cancel_all(EngineError("The engine has stopped. The server's log has the cause."))
            self._writer.close()

    def _abort(self, request_ids: list[str]) -> None:
        left = [request_id for request_id in request_ids if self._open.pop(request_id, None)]
        if left and self.is_alive:
            self.metrics.finished["abort"] += len(left)
            self._writer.write(WIRE.pack(Abort(left)))

    def _deliver(self, sequence: _Sequence, output: EngineOutput, now: float) -> None:
        job, choice = sequence.job, sequence.choice
        if output.error is not None:
            del self._open[output.request_id]
            self.metrics.finished["error"] += 1
            job.cancel(output.error.as_error())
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
            job.cancel(RequestError(f"Over {job.most_unsent} tokens were waiting to be sent. {remedy}"))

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
