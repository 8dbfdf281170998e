"""The routes of OpenAI's Responses API, which Codex speaks."""

from fastapi import FastAPI, Request, Response

from snugllm._config.environment import STORE_VARIABLE, is_on
from snugllm._errors import RequestError
from snugllm._server.bodies import claim_of
from snugllm._server.json_text import Json
from snugllm._server.openai.responses_body import ResponsesBody
from snugllm._server.openai.responses_reply import ResponsesTranslator
from snugllm._server.openai.responses_store import ResponseStore
from snugllm._server.responder import Responder, run_for, work_of_chat

_COPIES = 8  # of a stored conversation, which is parsed and rendered as a body is


def add_responses_routes(app: FastAPI, responder: Responder) -> None:
    prompts, store = responder.prompts, ResponseStore(is_on(STORE_VARIABLE))

    @app.post("/v1/responses")
    async def create_response(body: ResponsesBody, request: Request) -> Response:
        """Write a conversation's next items."""
        name, claim = responder.accept(body), claim_of(request)
        if body.previous_response_id:
            claim.take(store.get(body.previous_response_id, "previous_response_id").size * _COPIES)
        asked = await run_for(request, lambda: body.read(prompts.processor, store))
        work = work_of_chat(body, asked.chat.conversation.messages)
        return await responder.answer(
            request, name, lambda: ResponsesTranslator(body, asked, name, prompts, store), body.stream, work
        )

    @app.get("/v1/responses/{response_id}")
    async def retrieve_response(response_id: str, stream: bool = False) -> Response:
        """A stored response."""
        if stream:
            raise RequestError("A stored response is sent only whole. Leave stream out.", "stream")
        return Response(store.get(response_id).response, media_type="application/json")

    @app.delete("/v1/responses/{response_id}")
    async def delete_response(response_id: str) -> Json:
        """Forget a stored response."""
        store.delete(response_id)
        return {"id": response_id, "object": "response.deleted", "deleted": True}
