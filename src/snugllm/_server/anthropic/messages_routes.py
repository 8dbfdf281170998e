"""The routes of the Messages API."""

from fastapi import FastAPI, Request, Response

from snugllm._server import limits
from snugllm._server.anthropic.messages_body import CountTokensBody, MessagesBody
from snugllm._server.anthropic.messages_reply import MessagesTranslator
from snugllm._server.json_text import Json
from snugllm._server.responder import Responder, run_for, work_of_chat


def add_messages_routes(app: FastAPI, responder: Responder) -> None:
    prompts = responder.prompts

    @app.post("/v1/messages")
    async def create_message(body: MessagesBody, request: Request) -> Response:
        """Write a conversation's next message, in Anthropic's format."""
        name = responder.accept(body)
        chat = await run_for(request, lambda: body.chat_request(prompts))
        work = work_of_chat(body, chat.conversation.messages)
        return await responder.answer(
            request, name, lambda: MessagesTranslator(chat, name, prompts), body.stream, work
        )

    @app.post("/v1/messages/count_tokens")
    async def count_tokens(body: CountTokensBody, request: Request) -> Json:
        """The length of the prompt that the same request for a message would have."""
        responder.accept(body)
        chat = await run_for(request, lambda: body.conversation(prompts))
        work = work_of_chat(body, chat.messages)
        prompt = await run_for(request, lambda: prompts.read_chat(chat, most=limits.MAX_TOKENIZED), work)
        return {"input_tokens": len(prompt.token_ids)}
