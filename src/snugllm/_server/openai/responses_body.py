"""The body of a request to /v1/responses."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from pydantic import Field, SkipValidation

from snugllm._errors import RequestError, TooLargeError
from snugllm._frontend.chat_request import ChatRequest
from snugllm._frontend.input_processor import InputProcessor
from snugllm._server import limits
from snugllm._server.blocks import UNSUPPORTED_IN_BLOCKS
from snugllm._server.fields import Body, GenerationBody, TemplateBody
from snugllm._server.history import placed
from snugllm._server.json_text import Json, long_json
from snugllm._server.openai.responses_history import read_items
from snugllm._server.openai.responses_store import MOST_BYTES, ResponseStore
from snugllm._server.openai.responses_tools import Toolbox, ignored_in
from snugllm._server.openai.schemas import JsonSchemaFormat


class TextFormat(JsonSchemaFormat):
    type: Literal["text", "json_object", "json_schema"] = "text"


class TextConfig(Body):
    format: TextFormat = TextFormat()


@dataclass(frozen=True)
class ResponseRequest:
    chat: ChatRequest
    toolbox: Toolbox
    items_to_store: str | None  # the conversation as JSON, if the response is to be stored


class ResponsesBody(GenerationBody, TemplateBody):
    UNSUPPORTED = UNSUPPORTED_IN_BLOCKS | {"background": (False,), "conversation": (), "prompt": ()}

    input: SkipValidation[str | list[Json] | None] = None
    instructions: str | None = None
    previous_response_id: str | None = None
    store: bool = True
    tools: list[Json] = Field([], max_length=limits.MAX_TOOLS, fail_fast=True)
    tool_choice: SkipValidation[str | Json] = "auto"
    parallel_tool_calls: bool = True
    max_output_tokens: int | None = Field(None, ge=1)  # cut to the room that the prompt leaves
    text: TextConfig = TextConfig()
    include: list[str] = Field([], max_length=64)
    metadata: Json = Field({})

    def ignored_fields(self) -> Iterator[str]:
        yield from super().ignored_fields()
        yield from ignored_in(self.tools)

    def read(self, processor: InputProcessor, store: ResponseStore) -> ResponseRequest:
        if "message.output_text.logprobs" in self.include:
            raise RequestError("This route gives no logprobs. Use /v1/chat/completions for them.", "include")
        items = self._items(store)
        if not items:
            raise RequestError("input is missing or empty. Give a string or a list of items.", "input")
        # Unlike the items, a previous response's instructions do not carry over.
        system = [{"role": "system", "content": self.instructions}] if self.instructions else []
        toolbox = Toolbox(self.tools, self.tool_choice, items)
        chat = ChatRequest(
            self._conversation([*system, *read_items(items)], toolbox.tools),
            self.sampling_params(processor),
            toolbox.choice,
            toolbox.named,
            self.parallel_tool_calls,
            self.cache_salt,
        )
        to_store = long_json([item for item, _ in items]) if self.store and store.is_on else None
        if to_store is not None and len(to_store) > MOST_BYTES // 2:
            raise TooLargeError(
                f"A stored conversation may have {MOST_BYTES // 2} bytes at most. Start a new one."
            )
        return ResponseRequest(chat, toolbox, to_store)

    def _items(self, store: ResponseStore) -> list[tuple[object, str]]:
        """The whole conversation, each item with its path in the request."""
        given = [{"role": "user", "content": self.input}] if isinstance(self.input, str) else self.input
        items = list(placed(given, "input"))
        if len(items) > limits.MAX_INPUT_ITEMS:
            raise RequestError(f"input may have {limits.MAX_INPUT_ITEMS} items at most. Send fewer.", "input")
        references = [_reference(item) for item, _ in items]
        wanted = [reference for reference in references if reference is not None]
        if len(set(wanted)) < len(wanted):
            raise RequestError("input refers to one item twice. Refer to each once.", "input")
        stored = store.items(wanted)
        items = [
            (item if ref is None else stored[ref], place)
            for (item, place), ref in zip(items, references, strict=True)
        ]
        earlier = store.conversation(self.previous_response_id) if self.previous_response_id else []
        return [*((item, "previous_response_id") for item in earlier), *items]

    def _answer_format(self) -> Json:
        form = self.text.format
        if form.type == "json_schema":
            if "schema_" not in form.model_fields_set:
                raise RequestError("This text.format needs a schema field, beside its type.", "text")
            return {"json": form.schema_}
        return {"json_object": True} if form.type == "json_object" else {}

    def _with_own_fields(self, values: Json) -> Json:
        return values | {"max_tokens": self.max_output_tokens or values.get("max_tokens")}


def _reference(item: object) -> str | None:
    match item:
        case {"id": str(item_id), **rest} if rest.get("type") == "item_reference" or not any(rest.values()):
            return item_id
    return None
