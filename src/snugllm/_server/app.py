"""The routes."""

import asyncio
import time
from collections.abc import Sequence

from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse, StreamingResponse

from snugllm._frontend.intake import Intake
from snugllm._server.chat import ChatReply
from snugllm._server.completions import CompletionReply
from snugllm._server.engine_client import EngineClient, Job
from snugllm._server.errors import ApiError, add_error_handlers
from snugllm._server.reply import Json, Reply
from snugllm._server.schemas import ChatRequest, CompletionRequest
from snugllm._version import __version__


def build_app(engine: EngineClient, intake: Intake, model: str, served_names: Sequence[str]) -> FastAPI:
    app = FastAPI(title="snugllm", version=__version__)
    add_error_handlers(app)
    api = _Api(engine, intake, model, served_names)
    app.get("/health")(api.health)
    app.get("/v1/models")(api.list_models)
    app.post("/v1/completions")(api.create_completion)
    app.post("/v1/chat/completions")(api.create_chat_completion)
    return app


class _Api:
    def __init__(self, engine: EngineClient, intake: Intake, model: str, served_names: Sequence[str]) -> None:
        self._engine = engine
        self._intake = intake
        self._model = model
        self._served_names = served_names
        self._started = int(time.time())
        self._watchers: set[asyncio.Task[None]] = set()  # the event loop holds its tasks only weakly

    async def health(self) -> Response:
        """200 while the engine runs."""
        self._engine.check_alive()
        return Response()

    async def list_models(self) -> Json:
        """The model, once under each name that it is served as."""
        card = {
            "object": "model",
            "created": self._started,
            "owned_by": "snugllm",
            "root": self._model,
            "parent": None,
            "max_model_len": self._intake.max_model_len,
        }
        return {"object": "list", "data": [{"id": name, **card} for name in self._served_names]}

    async def create_completion(self, body: CompletionRequest, request: Request) -> Response:
        """Continue a prompt, or a batch of them, given as text or token ids."""
        reply = await asyncio.to_thread(CompletionReply, body, self._served_name(body.model), self._intake)
        return await self._answer(reply, request, body.stream)

    async def create_chat_completion(self, body: ChatRequest, request: Request) -> Response:
        """Write a conversation's next message."""
        reply = await asyncio.to_thread(ChatReply, body, self._served_name(body.model), self._intake)
        return await self._answer(reply, request, body.stream)

    def _served_name(self, asked: str | None) -> str:
        if asked and asked not in self._served_names:
            raise ApiError(
                404, f"The model `{asked[:200]}` does not exist. Use `{self._served_names[0]}`.", "model"
            )
        return self._served_names[0]

    async def _answer(self, reply: Reply, request: Request, stream: bool) -> Response:
        job = self._engine.submit(reply.choices)
        watcher = asyncio.create_task(self._cancel_on_disconnect(job, request))
        self._watchers.add(watcher)
        watcher.add_done_callback(self._watchers.discard)
        if stream:
            return StreamingResponse(reply.events(job), media_type="text/event-stream")
        await job.finished()
        return JSONResponse(reply.whole())

    async def _cancel_on_disconnect(self, job: Job, request: Request) -> None:
        # A completed response counts as a disconnect too, so this always ends.
        while (await request.receive())["type"] != "http.disconnect":
            pass
        self._engine.cancel(job, ApiError(400, "The client closed the connection."))
