"""Translates the items of the Responses API into the messages that the frontend takes."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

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
from snugllm._server.openai.responses_tools import SEARCH_TOOL, full_name, names_of


@dataclass
class _Turn:
    """The items of one reply, which a template takes as one message."""

    thoughts: list[str] = field(default_factory=list)
    parts: list[Json] = field(default_factory=list)
    calls: list[Json] = field(default_factory=list)

    def is_answered(self) -> bool:
        return bool(self.parts) and not self.calls

    def message(self) -> Json:
        return message("assistant", self.parts, reasoning="\n".join(self.thoughts), tool_calls=self.calls)


def read_items(items: Iterable[tuple[Any, str]]) -> list[Json]:
    """Each item comes with its path in the request."""
    entries: list[Json | _Turn] = []

    def turn(is_call: bool = False) -> _Turn:
        last = entries[-1] if entries else None
        if not isinstance(last, _Turn) or (last.is_answered() and not is_call):
            entries.append(last := _Turn())
        return last

    for item, place in items:
        match item | {"type": item.get("type") or "message"} if isinstance(item, dict) else item:
            case {"type": "message", "role": "assistant", "content": content}:
                refuse_chat_calls(item, place, "Send function_call items.")
                turn().parts.extend(_parts(content, f"{place}.content"))
            case {"type": "message", "role": "user" | "system" | "developer" as role, "content": content}:
                entries.append(message(role, _parts(content, f"{place}.content")))
            case {"type": "reasoning"}:
                if thoughts := _thoughts(item, place):
                    turn().thoughts.extend(thoughts)
            case {"type": "function_call" | "custom_tool_call", "name": str()}:
                turn(is_call=True).calls.append(_call(item))
            case {"type": "function_call_output" | "custom_tool_call_output", "output": output}:
                result = _parts(result_content(output), f"{place}.output")
                entries.append(message("tool", result, tool_call_id=item.get("call_id")))
            case {"type": "tool_search_call", "arguments": arguments}:
                turn(is_call=True).calls.append(tool_call(item.get("call_id"), SEARCH_TOOL, arguments))
            case {"type": "tool_search_output", "tools": list(found)}:  # their definitions join `tools`
                text = f"These tools can now be called: {', '.join(names_of(found, place)) or 'none'}."
                entries.append(message("tool", [text_part(text)], tool_call_id=item.get("call_id")))
            case _:
                raise unreadable(item, place, "Send messages, reasoning, function calls or their outputs.")
    return [entry.message() if isinstance(entry, _Turn) else entry for entry in entries]


def _call(item: Json) -> Json:
    arguments = {"input": item.get("input")} if item["type"] == "custom_tool_call" else item.get("arguments")
    return tool_call(item.get("call_id"), full_name(item.get("namespace"), item["name"]), arguments or "")


def _thoughts(item: Json, place: str) -> list[str]:
    """A summary stands in where the thought itself is missing. Only OpenAI can read an encrypted one."""
    name = "content" if item.get("content") else "summary"
    return [part["text"] for part in _parts(item.get(name), f"{place}.{name}") if part.get("text")]


def _parts(content: object, place: str) -> list[Json]:
    return [_part(part, part_place) for part, part_place in placed(content, place)]


def _part(part: object, place: str) -> Json:
    match part:
        case {
            "type": "input_text" | "output_text" | "reasoning_text" | "summary_text" | "text",
            "text": str(text),
        }:
            return text_part(text)
        case str(text) | {"type": "refusal", "refusal": str(text)}:
            return text_part(text)
        case {"type": "input_image", "image_url": str(url) | {"url": str(url)}}:
            return image_part(url)
        case {"type": "input_audio", "input_audio": dict(audio)}:
            return {"type": "input_audio", "input_audio": audio}
    raise unreadable(part, place, "Send text, an image by its image_url, or input_audio.")
