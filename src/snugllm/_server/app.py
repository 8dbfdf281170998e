"""The routes."""

import asyncio
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from fastapi import FastAPI, Request, Response
from fastapi.middleware.cors import CORSMiddleware
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.types import Receive, Scope, Send

from snugllm._errors import RequestError, UnknownModelError
from snugllm._frontend.grammar.trial import has_passed, try_grammar
from snugllm._frontend.media.parts import any_in_messages
from snugllm._server import limits
from snugllm._server.bounded_json import QUICK_BYTES
from snugllm._server.chat import ChatReply
from snugllm._server.completions import CompletionReply
from snugllm._server.engine_client import EngineClient, Job
from snugllm._server.errors import add_error_handlers
from snugllm._server.guards import BoundedRoute, RequireKey
from snugllm._server.prompts import Prompts
from snugllm._server.reply import Json, Reply, long_json
from snugllm._server.schemas import (
    ChatRequest,
    CompletionRequest,
    DetokenizeRequest,
    GenerationRequest,
    ModelRequest,
    TokenizeRequest,
)
from snugllm._version import __version__

_TRIALS_AT_ONCE = 4
_SLOW_AT_ONCE = 16
_SHORT_BODY_BYTES = 2**14  # tokenised within a few milliseconds
_STREAM_HEADERS = {"content-type": "text/event-stream; charset=utf-8", "cache-control": "no-cache"}


def build_app(engine: EngineClient, prompts: Prompts, model: str) -> FastAPI:
    options = prompts.options
    openapi_url = None if options.disable_fastapi_docs else "/openapi.json"
    app = FastAPI(title="snugllm", version=__version__, openapi_url=openapi_url, redoc_url=None)
    app.router.route_class = BoundedRoute
    add_error_handlers(app)
    if options.api_key:
        app.add_middleware(RequireKey, keys=options.api_key)
    if options.allowed_origins:  # added last, so it comes first: a browser's preflight carries no key
        app.add_middleware(
            CORSMiddleware,
            allow_origins=options.allowed_origins,
            allow_methods=options.allowed_methods,
            allow_headers=options.allowed_headers,
            allow_credentials=options.allow_credentials,
        )
    api = _Api(engine, prompts, model)
    app.post("/v1/chat/completions")(api.create_chat_completion)
    app.post("/v1/completions")(api.create_completion)
    app.get("/v1/models")(api.list_models)
    app.post("/tokenize")(api.tokenize)
    app.post("/detokenize")(api.detokenize)
    app.get("/health")(api.health)
    app.get("/version")(api.version)
    app.get("/metrics")(api.metrics)
    return app


class _Api:
    """FastAPI runs the routes that are not async in a thread."""

    def __init__(self, engine: EngineClient, prompts: Prompts, model: str) -> None:
        self._engine = engine
        self._prompts = prompts
        self._processor = prompts.processor
        self._model = model
        self._served_names = prompts.options.served_model_name or (model,)
        self._started = int(time.time())
        self._watchers: set[asyncio.Task[None]] = set()  # the event loop holds its tasks only weakly
        self._trials = ThreadPoolExecutor(_TRIALS_AT_ONCE)  # their own, so they hold up no tokenising
        self._slow = ThreadPoolExecutor(_SLOW_AT_ONCE)  # likewise for long bodies, media and GBNF

    async def health(self) -> Response:
        """200 while the engine runs."""
        self._engine.check_alive()
        return Response()

    async def version(self) -> Json:
        """The release of snugllm."""
        return {"version": __version__}

    async def metrics(self) -> Response:
        """Load, cache use and latencies for Prometheus, under vLLM's names."""
        return Response(self._engine.metrics.render(), media_type=CONTENT_TYPE_LATEST)

    async def list_models(self) -> Json:
        """The model, once under each name that it is served as."""
        card = {
            "object": "model",
            "created": self._started,
            "owned_by": "snugllm",
            "root": self._model,
            "parent": None,
            "max_model_len": self._processor.max_model_len,
        }
        return {"object": "list", "data": [{"id": name, **card} for name in self._served_names]}

    def tokenize(self, body: TokenizeRequest) -> Response:
        """The token ids that a prompt or a conversation would reach the model as."""
        self._served_name(body)
        if (body.prompt is None) == (not body.messages):
            raise RequestError("Give either prompt or messages.", "prompt")
        if body.prompt is None:
            tokens = self._prompts.encode_chat(body, most=limits.MAX_TOKENIZED)
        else:
            tokens = self._prompts.encode(body.prompt, body.add_special_tokens, most=limits.MAX_TOKENIZED)
        pieces = self._processor.tokenizer.convert_ids_to_tokens(tokens) if body.return_token_strs else None
        length = self._processor.max_model_len
        return _json({"count": len(tokens), "max_model_len": length, "tokens": tokens, "token_strs": pieces})

    def detokenize(self, body: DetokenizeRequest) -> Response:
        """The text of token ids, special tokens included."""
        self._served_name(body)
        tokenizer = self._processor.tokenizer
        known = range(max(len(tokenizer), self._processor.vocab_size))
        if not all(token in known for token in body.tokens):
            raise RequestError(f"tokens must be token ids from 0 to {known[-1]}.", "tokens")
        return _json({"prompt": tokenizer.decode(body.tokens)})

    async def create_completion(self, body: CompletionRequest, request: Request) -> Response:
        """Continue a prompt, or a batch of them, given as text or token ids."""
        # Without a thread in between, the first of a burst reaches the engine before the last has been read.
        quick = len(await request.body()) < _SHORT_BODY_BYTES and body.is_simple()
        return await self._answer(
            body, request, lambda name: CompletionReply(body, name, self._prompts), quick
        )

    async def create_chat_completion(self, body: ChatRequest, request: Request) -> Response:
        """Write a conversation's next message."""
        return await self._answer(body, request, lambda name: ChatReply(body, name, self._prompts))

    def _served_name(self, body: ModelRequest) -> str:
        if body.model and body.model not in self._served_names:
            raise UnknownModelError(
                f"The model `{body.model[:200]}` does not exist. Use `{self._served_names[0]}`.", "model"
            )
        return self._served_names[0]

    async def _answer(
        self,
        body: GenerationRequest,
        request: Request,
        make_reply: Callable[[str], Reply],
        quick: bool = False,
    ) -> Response:
        arrival, name = time.monotonic(), self._served_name(body)
        self._engine.check_room(1)
        if len(await request.body()) >= QUICK_BYTES or _may_be_slow(body):
            reply = await asyncio.wrap_future(self._slow.submit(make_reply, name))
        else:
            reply = make_reply(name) if quick else await asyncio.to_thread(make_reply, name)
        if reply.grammar is not None and not has_passed(reply.grammar.source):
            await asyncio.wrap_future(self._trials.submit(try_grammar, reply.grammar.source))
        is_live = body.stream and not reply.is_bulky
        job = self._engine.submit(reply.choices, is_live, arrival)
        watcher = asyncio.create_task(self._cancel_on_disconnect(job, request))
        self._watchers.add(watcher)
        watcher.add_done_callback(self._watchers.discard)
        if is_live:
            return _EventStream(reply, job)
        await job.changes()
        if job.error is not None:
            raise job.error
        if body.stream:
            return await asyncio.to_thread(lambda: Response(reply.all_events(), headers=_STREAM_HEADERS))
        return await asyncio.to_thread(lambda: _json(reply.whole()))

    async def _cancel_on_disconnect(self, job: Job, request: Request) -> None:
        # A completed response counts as a disconnect too, so this always ends.
        while (await request.receive())["type"] != "http.disconnect":
            pass
        self._engine.cancel(job, RequestError("The client closed the connection."))


def _may_be_slow(body: GenerationRequest) -> bool:
    has_grammar = body.structured_outputs is not None and body.structured_outputs.grammar is not None
    return has_grammar or (isinstance(body, ChatRequest) and any_in_messages(body.messages))


def _json(body: Json) -> Response:
    return Response(long_json(body), media_type="application/json")


class _EventStream(Response):
    """While a write waits for the client, tokens gather in the job, and then leave as one chunk."""

    def __init__(self, reply: Reply, job: Job) -> None:
        super().__init__()
        self._reply, self._job = reply, job

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        reply, job = self._reply, self._job
        headers = [(name.encode(), value.encode()) for name, value in _STREAM_HEADERS.items()]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        more = True
        while more:
            changed = await job.changes()
            events, more = "" if job.error else reply.events(changed), not job.is_over
            if not more:
                events += reply.last_events(job.error)
            if events:
                await send({"type": "http.response.body", "body": events.encode(), "more_body": more})
