"""Turns OpenAI-style messages into the plain form that every chat template reads."""

import json
import reprlib
from collections.abc import Mapping
from typing import Any

from snugllm._errors import RequestError
from snugllm._step import MediaKind

MEDIA_PARTS: dict[str, MediaKind] = {
    "image_url": "image",
    "image_pil": "image",
    "image": "image",
    "input_audio": "audio",
    "audio_url": "audio",
    "audio": "audio",
}


def plain_messages(messages: object, knows_developer: bool = True) -> list[dict[str, Any]]:
    """Checked copies, in which text content is a string and a tool call's arguments are a mapping."""
    if not isinstance(messages, list | tuple) or not messages:
        raise RequestError("messages must be a list with at least one message.")
    plain = [_plain_message(message) for message in messages]
    if knows_developer:
        return plain
    return [message | {"role": "system"} if message["role"] == "developer" else message for message in plain]


def _plain_message(message: object) -> dict[str, Any]:
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        raise RequestError(f"Each message needs a role and content, unlike {reprlib.repr(message)}.")
    # Templates test whether a key is there, so a null must look like an absent key.
    plain = {key: value for key, value in message.items() if value is not None}
    plain["content"] = _content(message.get("content"))
    if thought := plain.get("reasoning") or plain.get("reasoning_content"):
        plain["reasoning"] = plain["reasoning_content"] = thought  # Qwen's templates know only the second
    if calls := plain.pop("tool_calls", None):
        if not isinstance(calls, list | tuple):
            raise RequestError("A message's tool_calls must be a list.")
        plain["tool_calls"] = [_plain_call(call) for call in calls]
    return plain


def _content(content: object) -> str | list[dict[str, str]]:
    if content is None or isinstance(content, str):
        return content or ""
    if not isinstance(content, list | tuple):
        raise RequestError(
            f"A message's content must be text or a list of parts, not {reprlib.repr(content)}."
        )
    parts = [_plain_part(part) for part in content]
    if all(part["type"] == "text" for part in parts):
        return "\n".join(part["text"] for part in parts)
    return parts  # the template writes a placeholder for each image and sound


def _plain_part(part: object) -> dict[str, str]:
    if isinstance(part, str):
        return {"type": "text", "text": part}
    kind = part.get("type") if isinstance(part, Mapping) else None
    if isinstance(kind, str) and kind in MEDIA_PARTS:
        return {"type": MEDIA_PARTS[kind]}
    if not isinstance(part, Mapping) or kind != "text":
        raise RequestError(
            f"Content parts of type {reprlib.repr(kind)} are not supported. Send text, images or audio."
        )
    if not isinstance(text := part.get("text"), str):
        raise RequestError("A text part needs a string under 'text'.")
    return {"type": "text", "text": text}


def _plain_call(call: object) -> dict[str, Any]:
    function = call.get("function") if isinstance(call, Mapping) else None
    if not isinstance(call, Mapping) or not isinstance(function, Mapping):
        raise RequestError("Each tool call needs a function with a name and arguments.")
    arguments = function.get("arguments")
    if isinstance(arguments, str) and arguments:
        try:
            arguments = json.loads(arguments)
        except (ValueError, RecursionError):
            raise RequestError(f"A tool call's arguments are not JSON: {reprlib.repr(arguments)}.") from None
    return {**call, "function": {**function, "arguments": arguments or {}}}
