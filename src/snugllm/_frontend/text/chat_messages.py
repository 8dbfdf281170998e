"""Reads OpenAI-style messages, in the many forms that clients send, into one form."""

import json
import reprlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NoReturn

from snugllm._errors import RequestError
from snugllm._step import MediaKind

Message = Mapping[str, Any]

MEDIA_PARTS: dict[str, MediaKind] = {
    "image_url": "image",
    "input_image": "image",
    "image_pil": "image",
    "image": "image",
    "input_audio": "audio",
    "audio_url": "audio",
    "audio": "audio",
}
_TEXT_PARTS = ("text", "input_text", "output_text", "refusal")
_THOUGHT_PARTS = ("thinking", "reasoning", "reasoning_text", "redacted_thinking")
_THOUGHT_FIELDS = ("reasoning", "reasoning_content", "thinking", "thinking_blocks", "reasoning_details")
_ROLE_ALIASES = {"function": "tool", "ipython": "tool", "model": "assistant"}
_READ_FIELDS = {"role", "content", "refusal", "tool_calls", "function_call", "tool_call_id", *_THOUGHT_FIELDS}


@dataclass(frozen=True)
class MediaPart:
    kind: MediaKind
    given: Mapping[str, Any]  # the part as it was sent


Part = str | MediaPart


@dataclass
class Call:
    id: str | None
    name: str
    arguments: Mapping[str, Any]


@dataclass
class ChatMessage:
    role: str
    content: str | list[Part] = ""  # a template may treat a list of one text differently from that text
    thought: str = ""
    calls: list[Call] = field(default_factory=list)
    call_id: str | None = None  # of the call that a tool's result answers
    extras: dict[str, Any] = field(default_factory=dict)  # such as `name`, for templates that read them

    @property
    def parts(self) -> list[Part]:
        return self.content if isinstance(self.content, list) else [self.content] * bool(self.content)

    @property
    def text(self) -> str:
        return "".join(part for part in self.parts if isinstance(part, str))

    @property
    def media(self) -> list[MediaPart]:
        return [part for part in self.parts if isinstance(part, MediaPart)]


def read_messages(messages: object) -> list[ChatMessage]:
    if not isinstance(messages, list | tuple) or not messages:
        raise RequestError("messages must be a list with at least one message.", "messages")
    return [_read_message(message, f"messages[{index}]") for index, message in enumerate(messages)]


def refuse(place: str, need: str, given: object) -> NoReturn:
    raise RequestError(f"{place} must be {need}, not {reprlib.repr(given)}.", place)


def _read_message(given: object, place: str) -> ChatMessage:
    if not isinstance(given, Mapping) or not isinstance(given.get("role"), str):
        refuse(place, "an object with a role and content", given)
    # Templates test whether a key is there, so a null must look like an absent key.
    extras = {key: value for key, value in given.items() if key not in _READ_FIELDS and value is not None}
    if given.get("images"):
        refuse(
            f"{place}.images", "left out, with each image as an image_url part of content", given["images"]
        )
    role: str = given["role"]
    message = ChatMessage(_ROLE_ALIASES.get(role, role), extras=extras)
    _read_content(message, given.get("content") if message.role != "tool" else _result(given), place)
    if isinstance(refusal := given.get("refusal"), str) and refusal not in message.text:
        message.content = [*message.parts, refusal] if message.content else refusal
    thoughts = (_thought(given.get(name)) for name in _THOUGHT_FIELDS)
    message.thought = next(filter(None, thoughts), message.thought)
    message.calls, message.call_id = list(_calls(given, place)), _id(given.get("tool_call_id"))
    if message.calls and message.role != "assistant":
        refuse(f"{place}.role", '"assistant" in a message with tool_calls', message.role)
    return message


def _result(message: Message) -> object:
    """A tool's result that was sent as data, and not as text or parts, becomes its JSON."""
    content = message.get("content")
    items = content if isinstance(content, list | tuple) else [content]
    kinds = [item.get("type") for item in items if isinstance(item, Mapping)]
    has_parts = any(kind in (*_TEXT_PARTS, *MEDIA_PARTS) for kind in kinds)
    if content is None or has_parts or all(isinstance(item, str) for item in items):
        return content
    return json.dumps(content, ensure_ascii=False, default=str)


def _read_content(message: ChatMessage, content: object, place: str) -> None:
    if content is None or isinstance(content, str):
        message.content = content or ""
        return
    parts = [content] if isinstance(content, Mapping) else content
    if not isinstance(parts, list | tuple):
        refuse(f"{place}.content", "text or a list of parts", content)
    message.content, thoughts = [], []
    for index, part in enumerate(parts):
        if message.role == "assistant" and isinstance(part, Mapping) and part.get("type") in _THOUGHT_PARTS:
            thoughts.append(part)
        else:
            message.content.append(_part(part, f"{place}.content[{index}]"))
    message.content, message.thought = message.content or "", _thought(thoughts)


def _part(part: object, place: str) -> Part:
    if isinstance(part, str):
        return part
    if not isinstance(part, Mapping):
        refuse(place, "text or an object with a type", part)
    kind = part.get("type", "text")
    if isinstance(kind, str) and kind in MEDIA_PARTS:
        return MediaPart(MEDIA_PARTS[kind], part)
    if kind not in _TEXT_PARTS:
        raise RequestError(
            f"{place}: content parts of type {reprlib.repr(kind)} are not supported. "
            "Send text, images or audio.",
            place,
        )
    name = "refusal" if "refusal" in part and kind == "refusal" else "text"
    if not isinstance(text := part.get(name), str):
        refuse(f"{place}.{name}", "a string", text)
    return text


def _thought(given: object) -> str:
    """The text of a thought, however it is wrapped. A signature or an encrypted thought has none."""
    if isinstance(given, Mapping):
        texts = (_thought(given.get(key)) for key in ("thinking", "reasoning", "text", "content", "summary"))
        return next(filter(None, texts), "")
    if isinstance(given, list | tuple):
        return "\n".join(filter(None, map(_thought, given)))
    return given if isinstance(given, str) else ""


def _calls(message: Message, place: str) -> Iterator[Call]:
    calls: Sequence[object] = message.get("tool_calls") or []
    if not isinstance(calls, list | tuple):
        refuse(f"{place}.tool_calls", "a list", calls)
    for index, call in enumerate(calls):
        yield _call(call, f"{place}.tool_calls[{index}]")
    if not calls and (call := message.get("function_call")):
        yield _call(call, f"{place}.function_call")


def _call(call: object, place: str) -> Call:
    function = (call.get("function") or call.get("custom") or call) if isinstance(call, Mapping) else None
    if not (isinstance(call, Mapping) and isinstance(function, Mapping)) or not isinstance(
        function.get("name"), str
    ):
        refuse(place, "a function with a name and arguments", call)
    given = {"input": function["input"]} if "custom" in call and "input" in function else None
    return Call(_id(call.get("id")), function["name"], given or _arguments(function.get("arguments")))


def arguments_text(text: str) -> str:
    """Some clients encode a call's arguments twice."""
    with suppress(ValueError):
        while text.lstrip().startswith('"'):
            text = json.loads(text, strict=False)
    return text


def _arguments(given: object) -> Mapping[str, Any]:
    """A call that was cut off stays in the history for good, so what is no JSON object is shown as it is."""
    value = arguments_text(given) if isinstance(given, str) else given
    if isinstance(value, str):
        with suppress(ValueError, RecursionError):
            value = json.loads(value, strict=False)
    if isinstance(value, Mapping):
        return value
    is_empty = value in (None, []) or (isinstance(value, str) and not value.strip())
    return {} if is_empty else {"malformed_arguments": given}


def _id(given: object) -> str | None:
    return None if given in (None, "") else str(given)
