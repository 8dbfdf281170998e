"""The tools of the Responses API. The model knows only functions, so each other kind becomes one."""

import json
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from pydantic import ValidationError

from snugllm._errors import RequestError
from snugllm._frontend.chat_request import Tool, ToolChoice
from snugllm._server import limits
from snugllm._server.fields import FunctionDefinition
from snugllm._server.history import unreadable
from snugllm._server.json_text import Json

SEARCH_TOOL = "tool_search"

_CALL_TYPES = {"function": "function_call", "custom": "custom_tool_call", SEARCH_TOOL: "tool_search_call"}
_READ_FIELDS = {"type", "execution", "format", *FunctionDefinition.model_fields}
_FREE_TEXT = {
    "type": "object",
    "properties": {"input": {"type": "string", "description": "All of the tool's free-form text"}},
    "required": ["input"],
}


def full_name(namespace: object, name: str) -> str:
    """What the model calls a function."""
    return f"{str(namespace).rstrip('_')}__{name}" if namespace else name


def ignored_in(tools: Sequence[Json]) -> Iterator[str]:
    for tool in tools:
        if _is_left_out(tool):
            yield f"tools.{tool['type']}"
        elif tool.get("type") != "namespace":
            yield from (f"tools.{name}" for name, value in tool.items() if value and name not in _READ_FIELDS)


def names_of(tools: Sequence[object], place: str) -> list[str]:
    return [tool.name for given in tools for tool, _ in _flattened(given, place)]


def free_text(arguments: str) -> str:
    """What a custom tool is given. It is empty for a call that was cut short, which must not be run."""
    with suppress(ValueError, RecursionError):
        given = json.loads(arguments)
        texts = [given["input"]] if "input" in given else list(given.values())  # the model may slip
        return texts[0] if len(texts) == 1 and isinstance(texts[0], str) else arguments
    return ""


class Toolbox:
    """A request's functions as one flat list, narrowed to those that its `tool_choice` allows."""

    def __init__(
        self, tools: Sequence[Json], choice: object, items: Iterable[tuple[object, str]] = ()
    ) -> None:
        """`items` are the conversation, in which searches may have found more tools."""
        self.tools: list[Tool] = []
        self.choice: ToolChoice = "auto"
        self.named: str | None = None
        self._addresses: dict[str, Json] = {}  # by the name that the model sees
        for index, tool in enumerate(tools):
            self._add(tool, f"tools[{index}]")
        for item, place in items:
            match item:
                case {"type": "tool_search_output", "tools": list(found)}:
                    for index, tool in enumerate(found):
                        self._add(tool, f"{place}.tools[{index}]", is_found=True)
        self._choose(choice)

    def address(self, called: str) -> Json:
        """The `type` of the item that calls a tool, and the `name` and `namespace` that its client knows."""
        return self._addresses.get(called, {"type": "function_call", "name": called})

    def _add(self, given: object, place: str, is_found: bool = False) -> None:
        for tool, address in _flattened(given, place):
            if is_found and tool.name in self._addresses:
                continue
            if self._addresses.setdefault(tool.name, address) != address:
                raise RequestError(f"{place} makes a second tool named {tool.name}. Rename one.", place)
            if len(self.tools) == limits.MAX_TOOLS:
                raise RequestError(f"A request may come to {limits.MAX_TOOLS} tools at most.", place)
            self.tools.append(tool)

    def _resolve(self, name: str) -> str:
        """A `tool_choice` may leave the namespace out where the name alone is clear."""
        if any(tool.name == name for tool in self.tools):
            return name
        matches = [full for full, address in self._addresses.items() if address["name"] == name]
        return matches[0] if len(matches) == 1 else name

    def _names(self, tool: Tool) -> set[str]:
        """Its full name, its own, and its namespace's."""
        address = self._addresses[tool.name]
        return {tool.name, address["name"], address.get("namespace", tool.name)}

    def _choose(self, choice: Any) -> None:
        match choice:
            case "none" | "auto" | "required":
                self.choice = choice
            case {"type": "function" | "custom", "name": str(name)}:
                self.choice, self.named = "required", self._resolve(full_name(choice.get("namespace"), name))
            case {"type": "allowed_tools", "mode": "auto" | "required" as mode, "tools": list(allowed)}:
                names = {str(one.get("name") or one.get("type")) for one in allowed if isinstance(one, dict)}
                known = {name for tool in self.tools for name in self._names(tool)}
                if unknown := names - known - {name for name in names if name.startswith("web_search")}:
                    raise RequestError(
                        f"tool_choice allows {min(unknown)[:80]!r}, which is not in tools.", "tool_choice"
                    )
                self.choice = mode
                self.tools = [tool for tool in self.tools if names & self._names(tool)]
            case _:
                raise RequestError(
                    'tool_choice must be "none", "auto", "required", a function or allowed_tools.',
                    "tool_choice",
                )


def _is_left_out(tool: Json) -> bool:
    """Codex offers a web search in every request. A server's search for tools has none left to find."""
    kind = str(tool.get("type"))
    return kind.startswith("web_search") or (kind == SEARCH_TOOL and tool.get("execution") != "client")


def _flattened(given: Any, place: str) -> Iterator[tuple[Tool, Json]]:
    """Each tool with its address."""
    match given:
        case {"type": "namespace", "name": str(namespace), "tools": list(members)}:
            if len(namespace) > 256:
                raise RequestError(f"{place}.name may have 256 characters at most.", place)
            for index, member in enumerate(members):
                tool, address = _as_function(member, f"{place}.tools[{index}]")
                text = tool.description
                if index == 0 and (about := given.get("description")):  # a template has no place for it
                    text = f"{text or ''}\n\nAbout all {namespace} tools: {about}".lstrip()
                tool = replace(tool, name=full_name(namespace, tool.name), description=text)
                yield tool, address | {"namespace": namespace}
        case _ if not (isinstance(given, dict) and _is_left_out(given)):
            yield _as_function(given, place)


def _as_function(given: Any, place: str) -> tuple[Tool, Json]:
    match given:
        case {"type": "function" as kind}:
            tool = _function(given, place)
        case {"type": "tool_search" as kind}:
            tool = _function(given | {"name": SEARCH_TOOL}, place)
        case {"type": "custom" as kind}:
            tool = _with_format(_function(given | {"parameters": _FREE_TEXT}, place), given.get("format"))
        case _:
            raise unreadable(given, place, 'Give tools of type "function" or "custom", or a "namespace".')
    return tool, {"type": _CALL_TYPES[kind], "name": tool.name}


def _with_format(tool: Tool, form: object) -> Tool:
    match form:
        case {"syntax": str(syntax), "definition": str(grammar)}:
            text = f"{tool.description or ''}\n\n`input` must match this {syntax} grammar:\n{grammar}"
            return replace(tool, description=text.strip())
    return tool


def _function(fields: Json, place: str) -> Tool:
    try:
        return FunctionDefinition.model_validate(fields).tool()
    except ValidationError as error:
        problem = error.errors()[0]
        raise RequestError(f"{place}.{problem['loc'][0]}: {problem['msg']}.", place) from None
