"""The server's side of the engine: sends it requests, and hands each output to the reply that awaits it."""

import asyncio
from collections.abc import AsyncIterator, Sequence

from snugllm._engine.messages import EngineOutput
from snugllm._frontend.choice import Choice
from snugllm._server import wire
from snugllm._server.errors import ApiError


class Job:
    """The choices of one HTTP request. Outputs pile up in the choices, so a slow reader holds up nobody."""

    def __init__(self, choices: Sequence[Choice]) -> None:
        self.choices = choices
        self._unfinished = len(choices)
        self._changed: dict[int, None] = {}  # a set that keeps its order
        self._error: ApiError | None = None
        self._news = asyncio.Event()
        self._over = asyncio.Event()

    async def finished(self) -> None:
        """Wait for the last token. Raises ApiError if the job fails."""
        await self._over.wait()
        if self._error is not None:
            raise self._error

    async def changes(self) -> AsyncIterator[int]:
        """The index of each choice that has grown or ended since it was last yielded."""
        while self._changed or not self._over.is_set():
            await self._news.wait()
            self._news.clear()
            while self._changed:
                index = next(iter(self._changed))
                del self._changed[index]
                yield index
        await self.finished()

    def note_change(self, index: int) -> None:
        self._changed[index] = None
        self._news.set()
        if self.choices[index].finish_reason is not None:
            self._unfinished -= 1
            if not self._unfinished:
                self._over.set()

    def fail(self, error: ApiError) -> None:
        if not self._over.is_set():
            self._error = error
            self._over.set()
            self._news.set()


class EngineClient:
    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader = reader
        self._writer = writer
        self._open: dict[str, tuple[Job, int]] = {}
        self._alive = True

    def check_alive(self) -> None:
        if not self._alive:
            raise ApiError(503, "The engine has stopped. The server's log has the cause.")

    def submit(self, choices: Sequence[Choice]) -> Job:
        self.check_alive()
        job = Job(choices)
        self._open.update({choice.request.request_id: (job, index) for index, choice in enumerate(choices)})
        self._writer.write(wire.pack(wire.Add([choice.request for choice in choices])))
        return job

    def cancel(self, job: Job, error: ApiError) -> None:
        """Free whatever is left of a job in the engine. A finished job stays as it is."""
        job.fail(error)
        request_ids = (choice.request.request_id for choice in job.choices)
        if left := [request_id for request_id in request_ids if self._open.pop(request_id, None)]:
            self._writer.write(wire.pack(wire.Abort(left)))

    async def relay(self) -> str | None:
        """Deliver outputs until the engine dies. Returns the cause, if the engine could still name it."""
        try:
            while not isinstance(message := await wire.receive_async(self._reader), wire.Failed):
                for output in message:
                    self._deliver(output)
            return message.cause
        except (EOFError, OSError):
            return None
        finally:
            self._alive = False
            for job, _ in self._open.values():
                job.fail(
                    ApiError(500, "The engine stopped during this request. The server's log has the cause.")
                )
            self._open.clear()

    def _deliver(self, output: EngineOutput) -> None:
        if output.request_id not in self._open:  # it crossed an abort on the way
            return
        job, index = self._open[output.request_id]
        if output.error is not None:
            self.cancel(job, ApiError(500, output.error))
            return
        choice = job.choices[index]
        if choice.absorb(output):
            self._writer.write(wire.pack(wire.Abort([output.request_id])))
        if choice.finish_reason is not None:
            del self._open[output.request_id]
        job.note_change(index)
