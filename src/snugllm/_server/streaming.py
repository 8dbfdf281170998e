"""How a reply leaves as server-sent events, whatever its protocol."""

import asyncio
from abc import ABC, abstractmethod

from fastapi import Response
from starlette.types import Receive, Scope, Send

from snugllm._errors import ReplyError
from snugllm._frontend.output.reply import Reply
from snugllm._server.job import Job
from snugllm._server.json_text import Json

# The last one keeps nginx from holding events back until its buffer is full.
STREAM_HEADERS = {
    "content-type": "text/event-stream; charset=utf-8",
    "cache-control": "no-cache",
    "x-accel-buffering": "no",
}


class Translator(ABC):
    """Puts one reply's events into a protocol's words."""

    reply: Reply
    is_bulky = False  # streams are written in the event loop, where a bulky one would hold up the others
    keep_alive_seconds = 0.0  # unless the operator says otherwise; 0 is never

    @abstractmethod
    def whole(self) -> Json:
        """The body of a finished reply."""

    @abstractmethod
    def stream(self, index: int) -> str:
        """Server-sent events for what the client has not seen yet of one sequence."""

    @abstractmethod
    def end_stream(self, error: ReplyError | None) -> str: ...

    def keep_alive(self) -> str:
        """What a silent stream sends, so that neither its client nor a proxy gives up on it."""
        return ": keep-alive\n\n"


class EventStream(Response):
    """While a write waits for the client, tokens gather in the job, and then leave as one chunk."""

    def __init__(self, translator: Translator, job: Job, keep_alive_seconds: float) -> None:
        super().__init__()
        self._translator, self._job, self._seconds = translator, job, keep_alive_seconds
        self._loop = asyncio.get_running_loop()
        self._last_sent = self._loop.time()
        self._is_silent = False
        self._timer: asyncio.TimerHandle | None = None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = [(name.encode(), value.encode()) for name, value in STREAM_HEADERS.items()]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        if self._seconds:
            self._watch_silence()
        try:
            await self._send_events(send)
        finally:
            if self._timer:
                self._timer.cancel()

    async def _send_events(self, send: Send) -> None:
        translator, job, more = self._translator, self._job, True
        while more:
            changed = await job.changes()
            events, more = "" if job.error else "".join(map(translator.stream, changed)), not job.is_over
            if not more:
                events += translator.end_stream(job.error)
            if events or self._is_silent:
                body = (events or translator.keep_alive()).encode()
                await send({"type": "http.response.body", "body": body, "more_body": more})
                self._last_sent, self._is_silent = self._loop.time(), False

    def _watch_silence(self) -> None:
        """One timer follows the last write, since one for each token would cost more than the token."""
        if (left := self._last_sent + self._seconds - self._loop.time()) <= 0:
            self._is_silent, left = True, self._seconds
            self._job.wake()
        self._timer = self._loop.call_later(left, self._watch_silence)
