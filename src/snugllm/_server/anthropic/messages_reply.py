"""The replies of /v1/messages."""

import hashlib
import uuid
from collections.abc import Iterator

from snugllm._errors import ReplyError
from snugllm._frontend.chat_request import ChatRequest
from snugllm._frontend.prompts import Prompts
from snugllm._server.blocks import Block, BlockTranslator
from snugllm._server.errors import anthropic_error, status_of
from snugllm._server.json_text import Json

_DELTAS = {
    "thought": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}


class MessagesTranslator(BlockTranslator):
    def __init__(self, request: ChatRequest, model_name: str, prompts: Prompts) -> None:
        super().__init__(request, prompts)
        self._id = uuid.uuid4().hex
        self._head = {"id": f"msg_{self._id}", "type": "message", "role": "assistant", "model": model_name}
        self._max_tokens = request.params.max_tokens

    def finished_body(self) -> Json:
        content = map(self._filled, self.blocks)
        return {**self._head, "content": content, **self._stop(), "usage": self._final_usage()}

    def begin(self) -> Iterator[Json]:
        empty: Json = {"content": [], "stop_reason": None, "stop_sequence": None, "usage": self._usage()}
        yield {"type": "message_start", "message": self._head | empty}

    def keep_alive(self) -> str:
        return self.frame({"type": "ping"})

    def open(self, block: Block) -> Iterator[Json]:
        yield {"type": "content_block_start", "index": block.index, "content_block": self._empty(block)}

    def extend(self, block: Block, text: str) -> Iterator[Json]:
        kind, key = _DELTAS[block.kind]
        yield _delta(block, {"type": kind, key: text})

    def close(self, block: Block) -> Iterator[Json]:
        if block.kind == "thought":
            yield _delta(block, {"type": "signature_delta", "signature": _signature(block)})
        yield {"type": "content_block_stop", "index": block.index}

    def end(self, error: ReplyError | None) -> Iterator[Json]:
        if error is not None:
            yield anthropic_error(error, status_of(error))
        else:
            yield {"type": "message_delta", "delta": self._stop(), "usage": self._final_usage()}
            yield {"type": "message_stop"}

    def _empty(self, block: Block) -> Json:
        if block.kind == "call":
            call_id = f"toolu_{self._id[:20]}{block.index:04}"
            return {"type": "tool_use", "id": call_id, "name": block.name, "input": {}}
        if block.kind == "thought":
            return {"type": "thinking", "thinking": "", "signature": ""}
        return {"type": "text", "text": ""}

    def _filled(self, block: Block) -> Json:
        if block.kind == "call":
            return self._empty(block) | {"input": block.arguments()}
        if block.kind == "thought":
            return self._empty(block) | {"thinking": block.text, "signature": _signature(block)}
        return self._empty(block) | {"text": block.text}

    def _stop(self) -> Json:
        finish, stop_sequence = self.finish, None
        assert finish is not None
        if finish.reason == "length":
            has_used_all = self.reply.usage().output_tokens == self._max_tokens
            reason = "max_tokens" if has_used_all else "model_context_window_exceeded"
        elif finish.has_calls:
            reason = "tool_use"
        elif isinstance(finish.stop, str):
            reason, stop_sequence = "stop_sequence", finish.stop
        else:
            reason = "end_turn"
        return {"stop_reason": reason, "stop_sequence": stop_sequence}

    def _usage(self) -> Json:
        usage = self.reply.usage()
        return {
            "input_tokens": usage.prompt_tokens - usage.cached_tokens,
            "cache_read_input_tokens": usage.cached_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": usage.output_tokens,
        }

    def _final_usage(self) -> Json:
        return self._usage() | {"output_tokens_details": {"thinking_tokens": self.thought_tokens()}}


def _delta(block: Block, delta: Json) -> Json:
    return {"type": "content_block_delta", "index": block.index, "delta": delta}


def _signature(thought: Block) -> str:
    """Some clients drop a thought that has none. It is never checked."""
    return hashlib.sha256(thought.text.encode()).hexdigest()
