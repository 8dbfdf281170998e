"""The replies of /v1/responses."""

import time
import uuid
from collections.abc import Iterator
from itertools import count

from snugllm._errors import ReplyError
from snugllm._frontend.prompts import Prompts
from snugllm._server.blocks import Block, BlockTranslator
from snugllm._server.errors import status_of
from snugllm._server.json_text import Json, RawJson, long_json
from snugllm._server.openai.responses_body import ResponseRequest, ResponsesBody
from snugllm._server.openai.responses_store import ResponseStore, Stored, item_id
from snugllm._server.openai.responses_tools import free_text

_ID_PREFIXES = {"thought": "rs", "text": "msg", "call": "fc"}
_EVENT_NAMES = {"thought": "reasoning_text", "text": "output_text", "call": "function_call_arguments"}


class ResponsesTranslator(BlockTranslator):
    def __init__(
        self,
        body: ResponsesBody,
        request: ResponseRequest,
        model_name: str,
        prompts: Prompts,
        store: ResponseStore,
    ) -> None:
        super().__init__(request.chat, prompts)
        self._id = f"resp_{uuid.uuid4().hex}"
        self._request, self._store = request, store
        self._numbers = count()
        head = {"id": self._id, "object": "response", "created_at": int(time.time()), "model": model_name}
        # Three events repeat these, and they can be large, so they are written once, outside the event loop.
        self._head = head | {
            name: RawJson(long_json(value)) for name, value in _settings(body, request).items()
        }

    def finished_body(self) -> Json:
        assert self.finish is not None
        is_cut_short = self.finish.reason == "length"
        response = self._response(
            "incomplete" if is_cut_short else "completed",
            output=RawJson(long_json(map(self._item, self.blocks))),
            incomplete_details={"reason": "max_output_tokens"} if is_cut_short else None,
            completed_at=None if is_cut_short else int(time.time()),
            usage=self._usage(),
        )
        if self._request.items_to_store is not None:
            self._store.add(self._id, Stored(self._request.items_to_store, long_json(response)))
        return response

    def frame(self, event: Json) -> str:
        return super().frame(event | {"sequence_number": next(self._numbers)})

    def begin(self) -> Iterator[Json]:
        yield {"type": "response.created", "response": self._response("in_progress")}
        yield self._in_progress()

    def keep_alive(self) -> str:
        """Codex waits for an event, and a comment is none."""
        return self.begin_once() or self.frame(self._in_progress())

    def open(self, block: Block) -> Iterator[Json]:
        item = self._item(block) | {"status": "in_progress"}
        if block.kind != "call":
            item["content"] = []
        yield {"type": "response.output_item.added", "output_index": block.index, "item": item}
        if block.kind != "call":
            yield self._event("content_part.added", block, part=_part(block))

    def extend(self, block: Block, text: str) -> Iterator[Json]:
        if block.kind != "call" or self._request.toolbox.address(block.name)["type"] == "function_call":
            yield self._text_event("delta", block, delta=text)

    def close(self, block: Block) -> Iterator[Json]:
        match item := self._item(block):
            case {"type": "function_call", "name": name}:
                yield self._text_event("done", block, arguments=block.text, name=name)
            case {"type": "custom_tool_call", "input": text}:
                yield self._event("custom_tool_call_input.delta", block, delta=text)
                yield self._event("custom_tool_call_input.done", block, input=text)
            case {"content": [part]}:
                yield self._text_event("done", block, text=block.text)
                yield self._event("content_part.done", block, part=part)
        yield {"type": "response.output_item.done", "output_index": block.index, "item": item}

    def end(self, error: ReplyError | None) -> Iterator[Json]:
        if error is None:
            response = self.finished_body()
        else:
            code = "server_error" if status_of(error) >= 500 else "invalid_prompt"
            response = self._response("failed", error={"code": code, "message": str(error)})
        yield {"type": f"response.{response['status']}", "response": response}

    def _in_progress(self) -> Json:
        return {"type": "response.in_progress", "response": self._response("in_progress")}

    def _response(self, status: str, **fields: object) -> Json:
        unset = dict.fromkeys(("error", "incomplete_details", "completed_at", "usage"))
        return {**self._head, "status": status, "output": [], **unset, **fields}

    def _item(self, block: Block) -> Json:
        item = {"id": self._item_id(block), "status": "incomplete" if block.is_cut_short else "completed"}
        if block.kind == "thought":
            return {"type": "reasoning", **item, "summary": [], "content": [_part(block)]}
        if block.kind == "text":
            return {"type": "message", **item, "role": "assistant", "content": [_part(block)]}
        item |= {"call_id": item_id("call", self._id, block.index)}
        match address := self._request.toolbox.address(block.name):
            case {"type": "custom_tool_call"}:
                return {**address, **item, "input": free_text(block.text)}
            case {"type": "tool_search_call" as kind}:
                return {"type": kind, **item, "execution": "client", "arguments": block.arguments()}
        return {**address, **item, "arguments": block.text}

    def _item_id(self, block: Block) -> str:
        return item_id(_ID_PREFIXES[block.kind], self._id, block.index)

    def _event(self, name: str, block: Block, /, **fields: object) -> Json:
        place = {"item_id": self._item_id(block), "output_index": block.index}
        part = {} if block.kind == "call" else {"content_index": 0}
        return {"type": f"response.{name}", **place, **part, **fields}

    def _text_event(self, stage: str, block: Block, **fields: object) -> Json:
        event = self._event(f"{_EVENT_NAMES[block.kind]}.{stage}", block, **fields)
        return event | {"logprobs": []} if block.kind == "text" else event

    def _usage(self) -> Json:
        usage = self.reply.usage()
        return {
            "input_tokens": usage.prompt_tokens,
            "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": usage.output_tokens,
            "output_tokens_details": {"reasoning_tokens": self.thought_tokens()},
            "total_tokens": usage.prompt_tokens + usage.output_tokens,
        }


def _part(block: Block) -> Json:
    if block.kind == "thought":
        return {"type": "reasoning_text", "text": block.text}
    return {"type": "output_text", "text": block.text, "annotations": [], "logprobs": []}


def _settings(body: ResponsesBody, request: ResponseRequest) -> Json:
    """What a response repeats of its request."""
    as_given = "instructions", "max_output_tokens", "metadata", "parallel_tool_calls", "previous_response_id"
    form = body.text.format
    return {name: getattr(body, name) for name in (*as_given, "tool_choice", "tools")} | {
        "background": False,
        "reasoning": {"effort": request.chat.conversation.reasoning_effort, "summary": None},
        "store": request.items_to_store is not None,
        "temperature": request.chat.params.temperature,
        "text": {"format": {"type": form.type} | form.model_dump(by_alias=True, exclude_unset=True)},
        "top_p": request.chat.params.top_p,
        "truncation": "disabled",
    }
