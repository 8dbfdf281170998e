"""Translates the blocks of Anthropic's messages into the messages that the frontend takes."""

import re
from collections.abc import Iterator, Sequence
from typing import Any

from snugllm._errors import RequestError
from snugllm._server.history import (
    image_part,
    message,
    placed,
    refuse_chat_calls,
    result_content,
    text_part,
    tool_call,
    unreadable,
)
from snugllm._server.json_text import Json

# Claude Code's first system block. It changes between requests, which would defeat the prefix cache.
_BILLING_LINE = re.compile(r"\Ax-anthropic-billing-header:.*\n*")
_REMEDY = (
    "Send text, images by URL or base64, plain-text documents, or calls of your own tools and their results."
)


def read_history(system: object, turns: Sequence[Json]) -> list[Json]:
    messages = list(_system(system, "system"))
    for index, turn in enumerate(turns):
        content, place = turn.get("content"), f"messages[{index}].content"
        refuse_chat_calls(turn, f"messages[{index}]", "Send tool_use blocks.")
        if content is None:
            raise RequestError(f"{place} is missing. Give a string or a list of blocks.", place)
        match turn.get("role"):
            case "system":
                messages += _system(content, place)
            case "user":
                messages += _user(content, place)
            case "assistant":
                messages.append(_assistant(content, place))
            case _:
                place = f"messages[{index}].role"
                raise RequestError(f'{place} must be "user", "assistant" or "system".', place)
    return messages


def _system(content: object, place: str) -> Iterator[Json]:
    parts = _parts(content, place)
    if parts and parts[0]["type"] == "text":
        parts[0] = text_part(_BILLING_LINE.sub("", parts[0]["text"]))
    if parts := [part for part in parts if part != text_part("")]:
        yield message("system", parts)


def _user(content: object, place: str) -> list[Json]:
    """Results become messages of their own, ahead of what the user says beside them."""
    results, parts = [], []
    for block, block_place in placed(content, place):
        match block:
            case {"type": "tool_result"}:
                result = _parts(result_content(block.get("content")), f"{block_place}.content")
                result = _failed(result) if block.get("is_error") else result
                results.append(message("tool", result, tool_call_id=block.get("tool_use_id")))
            case _:
                parts += _block_parts(block, block_place)
    return results if results and not parts else [*results, message("user", parts)]


def _failed(result: list[Json]) -> list[Json]:
    """Templates have no mark for a failed call, so the text must say it."""
    if result and result[0]["type"] == "text":
        return [text_part(f"Error: {result[0]['text']}"), *result[1:]]
    return [text_part("Error"), *result]


def _assistant(content: object, place: str) -> Json:
    thoughts, calls, parts = [], [], []
    for block, block_place in placed(content, place):
        match block:
            case {"type": "thinking", "thinking": str(thought)}:
                thoughts.append(thought)
            case {"type": "redacted_thinking"}:  # only Anthropic can read it
                pass
            case {"type": "tool_use", "name": str(name)}:
                calls.append(tool_call(block.get("id"), name, block.get("input")))
            case _:
                parts += _block_parts(block, block_place)
    return message("assistant", parts, reasoning="\n".join(filter(None, thoughts)), tool_calls=calls)


def _parts(content: object, place: str) -> list[Json]:
    return [
        part for block, block_place in placed(content, place) for part in _block_parts(block, block_place)
    ]


def _block_parts(block: Any, place: str) -> list[Json]:
    match block:
        case str(text) | {"type": "text", "text": str(text)}:
            return [text_part(text)]
        case {"type": "image", "source": {"type": "base64", "media_type": str(kind), "data": str(data)}}:
            return [image_part(f"data:{kind};base64,{data}")]
        case {"type": "image", "source": {"type": "url", "url": str(url)}}:
            return [image_part(url)]
        case {"type": "tool_reference", "tool_name": str(name)}:  # its definition has joined `tools`
            return [text_part(f"The tool {name} can now be called.")]
        case {"type": "document", "source": {"type": "text", "data": str(text)}}:
            return _titled([block.get("title"), block.get("context")], [text_part(text)])
        case {"type": "document", "source": {"type": "content", "content": content}}:
            return _titled(
                [block.get("title"), block.get("context")], _parts(content, f"{place}.source.content")
            )
        case {"type": "search_result", "content": content}:
            return _titled([block.get("title"), block.get("source")], _parts(content, f"{place}.content"))
    raise unreadable(block, place, _REMEDY)


def _titled(headings: list[object], parts: list[Json]) -> list[Json]:
    """One text, a line for each piece, since templates join parts with nothing between them."""
    lines = [str(heading) for heading in headings if heading]
    lines += [part["text"] for part in parts if part["type"] == "text"]
    return [text_part("\n".join(lines)), *(part for part in parts if part["type"] != "text")]
