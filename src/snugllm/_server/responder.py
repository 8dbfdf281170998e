"""Carries a request of any protocol to the engine, and its reply back, whole or as server-sent events."""

import asyncio
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Literal

from fastapi import Request, Response
from starlette.types import Receive, Scope, Send

from snugllm._errors import ReplyError, RequestError, UnknownModelError
from snugllm._frontend.grammar.trial import has_passed, try_grammar
from snugllm._frontend.media.parts import any_in_messages
from snugllm._frontend.output.reply import Reply
from snugllm._frontend.prompts import Prompts
from snugllm._server.bodies import claim_of
from snugllm._server.engine_client import EngineClient
from snugllm._server.fields import GenerationBody, ModelBody
from snugllm._server.ignored_fields import IgnoredFields
from snugllm._server.job import Job
from snugllm._server.json_text import Json, long_json

Work = Literal["trivial", "usual", "slow"]  # what it takes to prepare a request

_TRIALS_AT_ONCE = 4
_STREAM_HEADERS = {"content-type": "text/event-stream; charset=utf-8", "cache-control": "no-cache"}


class Translator(ABC):
    """Puts one reply's events into a protocol's words."""

    reply: Reply
    is_bulky = False  # streams are written in the event loop, where a bulky one would hold up the others

    @abstractmethod
    def whole(self) -> Json:
        """The body of a finished reply."""

    @abstractmethod
    def stream(self, index: int) -> str:
        """Server-sent events for what the client has not seen yet of one sequence."""

    @abstractmethod
    def end_stream(self, error: ReplyError | None) -> str: ...


class Responder:
    def __init__(self, engine: EngineClient, prompts: Prompts, served_names: Sequence[str]) -> None:
        self.prompts = prompts
        self.served_names = served_names
        self._engine = engine
        self._ignored = IgnoredFields()
        self._watchers: set[asyncio.Task[None]] = set()  # the event loop holds its tasks only weakly
        self._trials = ThreadPoolExecutor(_TRIALS_AT_ONCE)  # their own, so they hold up no tokenising

    def accept(self, body: ModelBody) -> str:
        """Returns the name under which the model answers."""
        self._ignored.note(body.ignored_fields())
        model, name = body.model, self.served_names[0]
        if model and model not in self.served_names:
            raise UnknownModelError(f"The model `{model[:200]}` does not exist. Use `{name}`.", "model")
        return name

    async def answer(
        self, request: Request, prepare: Callable[[], Translator], stream: bool, work: Work
    ) -> Response:
        """`prepare` checks and tokenises the request."""
        arrival, claim = time.monotonic(), claim_of(request)
        self._engine.check_room(1)
        translator = prepare() if work == "trivial" else await claim.run(prepare, slow=work == "slow")
        sequences = translator.reply.sequences
        if (grammar := sequences[0].request.grammar) and not has_passed(grammar.source):
            await asyncio.wrap_future(self._trials.submit(try_grammar, grammar.source))

        is_live = stream and not translator.is_bulky
        job = self._engine.submit(sequences, is_live, arrival, claim)
        watcher = asyncio.create_task(self._cancel_on_disconnect(job, request))
        self._watchers.add(watcher)
        watcher.add_done_callback(self._watchers.discard)
        if is_live:
            return _EventStream(translator, job)
        await job.changes()
        if job.error is not None:
            raise job.error
        return await claim.run(lambda: _finished(translator, stream))

    async def _cancel_on_disconnect(self, job: Job, request: Request) -> None:
        # A completed response counts as a disconnect too, so this always ends.
        while (await request.receive())["type"] != "http.disconnect":
            pass
        job.cancel(RequestError("The client closed the connection."))


def work_of_chat(body: GenerationBody, messages: Sequence[Mapping[str, Any]]) -> Work:
    return "slow" if body.has_own_grammar() or any_in_messages(messages) else "usual"


def json_response(body: Json) -> Response:
    return Response(long_json(body), media_type="application/json")


def _finished(translator: Translator, stream: bool) -> Response:
    if not stream:
        return json_response(translator.whole())
    events = "".join(map(translator.stream, range(len(translator.reply.sequences))))
    return Response(events + translator.end_stream(None), headers=_STREAM_HEADERS)


class _EventStream(Response):
    """While a write waits for the client, tokens gather in the job, and then leave as one chunk."""

    def __init__(self, translator: Translator, job: Job) -> None:
        super().__init__()
        self._translator, self._job = translator, job

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        translator, job = self._translator, self._job
        headers = [(name.encode(), value.encode()) for name, value in _STREAM_HEADERS.items()]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        more = True
        while more:
            changed = await job.changes()
            events, more = "" if job.error else "".join(map(translator.stream, changed)), not job.is_over
            if not more:
                events += translator.end_stream(job.error)
            if events:
                await send({"type": "http.response.body", "body": events.encode(), "more_body": more})
