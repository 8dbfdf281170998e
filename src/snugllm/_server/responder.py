"""Carries a request of any protocol to the engine, and its reply back, whole or as server-sent events."""

import asyncio
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, TypeVar

from fastapi import Request, Response

from snugllm._errors import RequestError
from snugllm._frontend.grammar.trial import has_passed, try_grammar
from snugllm._frontend.media.parts import any_in_messages
from snugllm._frontend.prompts import Prompts
from snugllm._server.bodies import CLIENT_LEFT, claim_of
from snugllm._server.engine_client import EngineClient
from snugllm._server.fields import ModelBody
from snugllm._server.ignored_fields import IgnoredFields
from snugllm._server.job import Job
from snugllm._server.json_text import Json, long_json
from snugllm._server.served_models import ServedModels
from snugllm._server.streaming import STREAM_HEADERS, EventStream, Translator

T = TypeVar("T")
Work = Literal["trivial", "usual", "slow"]  # what it takes to prepare a request

_TRIALS_AT_ONCE = 4


class Responder:
    def __init__(
        self, engine: EngineClient, prompts: Prompts, models: ServedModels, keep_alive: float | None
    ) -> None:
        self.prompts = prompts
        self.models = models
        self._engine = engine
        self._keep_alive = keep_alive
        self._ignored = IgnoredFields()
        self._watchers: set[asyncio.Task[None]] = set()  # the event loop holds its tasks only weakly
        self._trials = asyncio.Semaphore(_TRIALS_AT_ONCE)  # a lane of their own, to hold up no tokenising

    def accept(self, body: ModelBody) -> str:
        """Returns the name under which the model answers."""
        self._ignored.note(body.ignored_fields())
        return self.models.find(body.model)[0]

    async def answer(
        self, request: Request, model: str, prepare: Callable[[], Translator], stream: bool, work: Work
    ) -> Response:
        """`prepare` checks and tokenises the request."""
        arrival, claim = time.monotonic(), claim_of(request)
        _, adapter = self.models.find(model)
        self._engine.check_room(1)
        try:
            translator = await self._prepare(request, prepare, work)
        except RequestError:
            if await request.is_disconnected():
                self._engine.count_abort()
            raise

        is_live = stream and not translator.is_bulky
        job = self._engine.submit(translator.reply.sequences, is_live, arrival, claim, adapter)
        watcher = asyncio.create_task(self._cancel_on_disconnect(job, request))
        self._watchers.add(watcher)
        watcher.add_done_callback(self._watchers.discard)
        if is_live:
            seconds = translator.keep_alive_seconds if self._keep_alive is None else self._keep_alive
            return EventStream(translator, job, seconds)
        await job.changes()
        if job.error is not None:
            raise job.error
        return await claim.run(lambda: _finished(translator, stream))

    async def _prepare(self, request: Request, prepare: Callable[[], Translator], work: Work) -> Translator:
        translator = await run_for(request, prepare, work)
        if (grammar := translator.reply.sequences[0].request.grammar) and not has_passed(grammar.source):
            async with self._trials:
                await _check_connected(request)
                await asyncio.to_thread(try_grammar, grammar.source)
        return translator

    async def _cancel_on_disconnect(self, job: Job, request: Request) -> None:
        # A completed response counts as a disconnect too, so this always ends.
        while (await request.receive())["type"] != "http.disconnect":
            pass
        job.cancel(RequestError(CLIENT_LEFT))


async def run_for(request: Request, task: Callable[[], T], work: Work = "usual") -> T:
    """In the lane that suits the work. A client that gives up and tries again must not fill the lane."""
    if work == "trivial":
        return task()
    claim = claim_of(request)
    async with claim.turn(slow=work == "slow"):
        await _check_connected(request)
        return await claim.run(task)


async def _check_connected(request: Request) -> None:
    if await request.is_disconnected():
        raise RequestError(CLIENT_LEFT)


def work_of_chat(body: ModelBody, messages: Sequence[Mapping[str, Any]]) -> Work:
    return "slow" if body.has_own_grammar() or any_in_messages(messages) else "usual"


def json_response(body: Json) -> Response:
    return Response(long_json(body), media_type="application/json")


def _finished(translator: Translator, stream: bool) -> Response:
    if not stream:
        return json_response(translator.whole())
    events = "".join(map(translator.stream, range(len(translator.reply.sequences))))
    return Response(events + translator.end_stream(None), headers=STREAM_HEADERS)
