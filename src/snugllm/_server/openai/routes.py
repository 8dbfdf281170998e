"""The routes of OpenAI's API, and vLLM's two for tokens."""

import time

from fastapi import FastAPI, Request, Response

from snugllm._errors import RequestError
from snugllm._server import limits
from snugllm._server.json_text import Json
from snugllm._server.openai.chat_completions import ChatTranslator
from snugllm._server.openai.completions import CompletionTranslator
from snugllm._server.openai.schemas import (
    ChatBody,
    ChoicesBody,
    CompletionBody,
    DetokenizeBody,
    StreamOptions,
    TokenizeBody,
)
from snugllm._server.responder import Responder, Work, json_response, run_for, work_of_chat

_SHORT_BODY_BYTES = 2**14  # tokenised within a few milliseconds


class OpenAIRoutes:
    def __init__(self, responder: Responder, forces_usage: bool) -> None:
        self._forces_usage = forces_usage
        self._responder = responder
        self._prompts = responder.prompts
        self._processor = responder.prompts.processor
        self._started = int(time.time())

    def add_to(self, app: FastAPI) -> None:
        app.post("/v1/chat/completions")(self.create_chat_completion)
        app.post("/v1/completions")(self.create_completion)
        app.get("/v1/models")(self.list_models)
        app.post("/tokenize")(self.tokenize)
        app.post("/detokenize")(self.detokenize)

    async def create_chat_completion(self, body: ChatBody, request: Request) -> Response:
        """Write a conversation's next message."""
        name = self._accept(body)
        work = work_of_chat(body, body.messages)
        return await self._responder.answer(
            request, name, lambda: ChatTranslator(body, name, self._prompts), body.stream, work
        )

    async def create_completion(self, body: CompletionBody, request: Request) -> Response:
        """Continue a prompt, or a batch of them, given as text or token ids."""
        name = self._accept(body)
        work: Work = "slow" if body.has_own_grammar() else "usual"
        # Without a thread in between, the first of a burst reaches the engine before the last has been read.
        if len(await request.body()) < _SHORT_BODY_BYTES and body.is_simple():
            work = "trivial"
        return await self._responder.answer(
            request, name, lambda: CompletionTranslator(body, name, self._prompts), body.stream, work
        )

    async def list_models(self) -> Json:
        """The model, once under each name that it is served as, and then its adapters."""
        models = self._responder.models
        card = {
            "object": "model",
            "created": self._started,
            "owned_by": "snugllm",
            "root": models.root,
            "parent": None,
            "max_model_len": self._processor.max_model_len,
        }
        cards = [{"id": name, **card} for name in models.base_names]
        for name, served in models.adapters.items():
            cards.append({"id": name, **card, "root": served.path, "parent": served.parent})
        return {"object": "list", "data": cards}

    async def tokenize(self, body: TokenizeBody, request: Request) -> Response:
        """The token ids that a prompt or a conversation would reach the model as."""
        self._responder.accept(body)
        return await run_for(request, lambda: self._tokenize(body), work_of_chat(body, body.messages))

    async def detokenize(self, body: DetokenizeBody, request: Request) -> Response:
        """The text of token ids, special tokens included."""
        self._responder.accept(body)
        return await run_for(request, lambda: self._detokenize(body))

    def _tokenize(self, body: TokenizeBody) -> Response:
        if (body.prompt is None) == (not body.messages):
            raise RequestError("Give either prompt or messages.", "prompt")
        if body.prompt is None:
            tokens = self._prompts.read_chat(body.conversation(), most=limits.MAX_TOKENIZED).token_ids
        else:
            tokens = self._prompts.encode(body.prompt, body.add_special_tokens, most=limits.MAX_TOKENIZED)
        pieces = self._processor.tokenizer.convert_ids_to_tokens(tokens) if body.return_token_strs else None
        length = self._processor.max_model_len
        return json_response(
            {"count": len(tokens), "max_model_len": length, "tokens": tokens, "token_strs": pieces}
        )

    def _detokenize(self, body: DetokenizeBody) -> Response:
        tokenizer = self._processor.tokenizer
        known = range(max(len(tokenizer), self._processor.vocab_size))
        if not all(token in known for token in body.tokens):
            raise RequestError(f"tokens must be token ids from 0 to {known[-1]}.", "tokens")
        return json_response({"prompt": tokenizer.decode(body.tokens)})

    def _accept(self, body: ChoicesBody) -> str:
        if self._forces_usage:
            body.stream_options = StreamOptions(include_usage=True, continuous_usage_stats=True)
        return self._responder.accept(body)
