"""The tools of the Responses API, where functions may be grouped in namespaces."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from pydantic import ValidationError

from snugllm._errors import RequestError
from snugllm._frontend.chat_request import Tool, ToolChoice
from snugllm._server import limits
from snugllm._server.fields import FunctionDefinition
from snugllm._server.history import unreadable
from snugllm._server.json_text import Json


def full_name(namespace: object, name: str) -> str:
    """What the model calls a function."""
    return f"{str(namespace).rstrip('_')}__{name}" if namespace else name


def is_web_search(tool: Json) -> bool:
    """Codex offers it in every request, so it is left out and not refused."""
    return str(tool.get("type")).startswith("web_search")


class Toolbox:
    """A request's functions as one flat list, narrowed to those that its `tool_choice` allows."""

    def __init__(self, tools: Sequence[Json], choice: object) -> None:
        self.tools: list[Tool] = []
        self.choice: ToolChoice = "auto"
        self.named: str | None = None
        self._grouped: dict[str, Json] = {}  # a full name's namespace and name
        for index, tool in enumerate(tools):
            match tool:
                case {"type": "namespace", "name": str(namespace), "tools": list(members)}:
                    self._add_group(namespace, tool.get("description"), members, f"tools[{index}]")
                case _ if not is_web_search(tool):
                    self.tools.append(_function(tool, f"tools[{index}]"))
        self._choose(choice)

    def address(self, called: str) -> Json:
        """The `name`, and the `namespace` if there is one, by which the client knows a function."""
        return self._grouped.get(called, {"name": called})

    def _add_group(self, namespace: str, about: object, members: list[object], place: str) -> None:
        if len(self.tools) + len(members) > limits.MAX_TOOLS or len(namespace) > 256:
            raise RequestError(
                f"{place} is too large: a namespace's name may have 256 characters, and a request "
                f"{limits.MAX_TOOLS} tools.",
                place,
            )
        for index, member in enumerate(members):
            tool = _function(member, f"{place}.tools[{index}]")
            name, description = full_name(namespace, tool.name), tool.description
            if about and index == 0:  # a template has no place of its own for it
                description = f"{description or ''}\n\nAbout all {namespace} tools: {about}".lstrip()
            self.tools.append(replace(tool, name=name, description=description))
            self._grouped[name] = {"namespace": namespace, "name": tool.name}

    def _resolve(self, name: str) -> str:
        """A `tool_choice` may leave the namespace out where the name alone is clear."""
        if any(tool.name == name for tool in self.tools):
            return name
        matches = [full for full, address in self._grouped.items() if address["name"] == name]
        return matches[0] if len(matches) == 1 else name

    def _is_among(self, name: str, names: set[str]) -> bool:
        """By its full name, its own, or its namespace's."""
        return name in names or not names.isdisjoint(self._grouped.get(name, {}).values())

    def _choose(self, choice: Any) -> None:
        match choice:
            case "none" | "auto" | "required":
                self.choice = choice
            case {"type": "function", "name": str(name)}:
                self.choice, self.named = "required", self._resolve(full_name(choice.get("namespace"), name))
            case {"type": "allowed_tools", "mode": "auto" | "required" as mode, "tools": list(allowed)}:
                names = {str(one.get("name")) for one in allowed if isinstance(one, dict)}
                self.choice = mode
                self.tools = [tool for tool in self.tools if self._is_among(tool.name, names)]
            case _:
                raise RequestError(
                    'tool_choice must be "none", "auto", "required", a function or allowed_tools.',
                    "tool_choice",
                )


def _function(tool: object, place: str) -> Tool:
    if not isinstance(tool, dict) or tool.get("type") != "function":
        raise unreadable(tool, place, 'Give tools of type "function", alone or in a "namespace".')
    try:
        return FunctionDefinition.model_validate(tool).tool()
    except ValidationError as error:
        problem = error.errors()[0]
        raise RequestError(f"{place}.{problem['loc'][0]}: {problem['msg']}.", place) from None
