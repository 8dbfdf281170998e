"""Pieces of a conversation in the form that the frontend takes, for protocols that have another."""

import json
import reprlib
from collections.abc import Iterator
from typing import Any

from snugllm._errors import RequestError
from snugllm._server.json_text import Json


def text_part(text: str) -> Json:
    return {"type": "text", "text": text}


def image_part(url: str) -> Json:
    return {"type": "image_url", "image_url": {"url": url}}


def tool_call(call_id: object, name: str, arguments: object) -> Json:
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def message(role: str, parts: list[Json], **more: object) -> Json:
    """A lone text is a string however it was sent, so that a client's two ways give one prompt."""
    is_plain = len(parts) <= 1 and all(part["type"] == "text" for part in parts)
    content = "".join(part["text"] for part in parts) if is_plain else parts
    return {"role": role, "content": content, **{name: value for name, value in more.items() if value}}


def result_content(given: object) -> object:
    """A tool's result that was sent as data, and not as text or parts, becomes its JSON."""
    are_parts = isinstance(given, list) and any(isinstance(part, dict) and "type" in part for part in given)
    is_content = are_parts or given == [] or isinstance(given, str | None)
    return given if is_content else json.dumps(given, ensure_ascii=False)


def refuse_chat_calls(given: Json, place: str, remedy: str) -> None:
    """Passing over these, as over any other unknown field, would lose a part of the conversation."""
    if given.get("tool_calls"):
        raise RequestError(f"{place}.tool_calls belongs to /v1/chat/completions. {remedy}", place)


def placed(content: object, place: str) -> Iterator[tuple[Any, str]]:
    """Each part of some content with its path in the request. A string counts as one text part."""
    if isinstance(content, str):
        yield text_part(content), place
    elif isinstance(content, list):
        yield from ((part, f"{place}[{index}]") for index, part in enumerate(content))
    elif content is not None:
        raise RequestError(f"{place} must be a string or a list, not {reprlib.repr(content)}.", place)


def unreadable(part: object, place: str, remedy: str) -> RequestError:
    kind = part.get("type") if isinstance(part, dict) else None
    what = reprlib.repr(part) if kind is None else f"of type {reprlib.repr(kind)}"
    return RequestError(f"{place} ({what}) is incomplete, or not supported here. {remedy}", place)
