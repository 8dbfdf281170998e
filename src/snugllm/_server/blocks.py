"""What the Messages and Responses APIs share: a reply is a row of blocks, each opened, filled and closed."""

import json
from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal

from snugllm._errors import ReplyError
from snugllm._frontend.chat import start_chat
from snugllm._frontend.chat_request import ChatRequest
from snugllm._frontend.output.events import Arguments, CallStart, Finish, Text, Thought
from snugllm._frontend.output.thought_tokens import count_thought_tokens
from snugllm._frontend.prompts import Prompts
from snugllm._server.fields import UNSUPPORTED_FIELDS
from snugllm._server.json_text import Json, RawJson, long_json
from snugllm._server.streaming import Translator

# These replies have no place for a second choice, nor for logprobs.
UNSUPPORTED_IN_BLOCKS = UNSUPPORTED_FIELDS | {"n": (1,), "prompt_logprobs": (), "top_logprobs": (0,)}


@dataclass
class Block:
    kind: Literal["thought", "text", "call"]
    index: int
    name: str = ""  # of the tool
    pieces: list[str] = field(default_factory=list)
    is_cut_short: bool = False

    @property
    def text(self) -> str:
        """For a call, the JSON of its arguments."""
        return "".join(self.pieces)

    def arguments(self) -> RawJson:
        """As the model wrote them: parsed and written again, 1e999 would be Infinity, which is no JSON."""
        try:
            json.loads(self.text)
        except (ValueError, RecursionError):  # it was cut short, and half a call must not be run
            return RawJson("{}")
        return RawJson(self.text)


class BlockTranslator(Translator):
    """Subclasses give each stage's server-sent events, as JSON objects whose `type` names them."""

    keep_alive_seconds = 15.0  # agents give up on a silent stream, and a long prompt can take minutes

    def __init__(self, request: ChatRequest, prompts: Prompts) -> None:
        self.reply = start_chat(request, prompts)
        self.blocks: list[Block] = []
        self.finish: Finish | None = None
        self._processor = prompts.processor
        self._has_begun = False

    @abstractmethod
    def begin(self) -> Iterator[Json]: ...

    @abstractmethod
    def open(self, block: Block) -> Iterator[Json]: ...

    @abstractmethod
    def extend(self, block: Block, text: str) -> Iterator[Json]: ...

    @abstractmethod
    def close(self, block: Block) -> Iterator[Json]: ...

    @abstractmethod
    def end(self, error: ReplyError | None) -> Iterator[Json]: ...

    @abstractmethod
    def finished_body(self) -> Json: ...

    def thought_tokens(self) -> int:
        return count_thought_tokens(self.reply.sequences[0], self._processor)

    def whole(self) -> Json:
        for _ in self._advance():  # the same steps as for a stream, so the two cannot differ
            pass
        return self.finished_body()

    def stream(self, index: int) -> str:
        return self.begin_once() + "".join(map(self.frame, self._advance()))

    def end_stream(self, error: ReplyError | None) -> str:
        return self.begin_once() + "".join(map(self.frame, self.end(error)))

    def frame(self, event: Json) -> str:
        return f"event: {event['type']}\ndata: {long_json(event)}\n\n"

    def begin_once(self) -> str:
        """This waits for the first token, which tells how much of the prompt was cached."""
        has_begun, self._has_begun = self._has_begun, True
        return "" if has_begun else "".join(map(self.frame, self.begin()))

    def _advance(self) -> Iterator[Json]:
        for event in self.reply.events(0):
            match event:
                case Thought(text) | Text(text):
                    kind: Literal["thought", "text"] = "thought" if isinstance(event, Thought) else "text"
                    if not self.blocks or self.blocks[-1].kind != kind:
                        yield from self._open_next(Block(kind, len(self.blocks)))
                    yield from self._extend_last(text)
                case CallStart(name=name):
                    yield from self._open_next(Block("call", len(self.blocks), name))
                case Arguments(text=text):
                    yield from self._extend_last(text)
                case Finish(reason=reason):
                    self.finish = event
                    if self.blocks:
                        self.blocks[-1].is_cut_short = reason == "length"
                        yield from self.close(self.blocks[-1])

    def _open_next(self, block: Block) -> Iterator[Json]:
        if self.blocks:
            yield from self.close(self.blocks[-1])
        self.blocks.append(block)
        yield from self.open(block)

    def _extend_last(self, text: str) -> Iterator[Json]:
        self.blocks[-1].pieces.append(text)
        return self.extend(self.blocks[-1], text)
