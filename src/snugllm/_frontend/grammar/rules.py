"""Builds a grammar in llguidance's dialect of Lark."""

import json
from collections.abc import Mapping
from typing import Any

# Whitespace has a place only after a comma or colon, so a model that loves it cannot run on for ever.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
_MOST_CHARACTERS = 2**23  # repeated rules included, since writing them takes time too


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")  # JSON allows it bare, Lark not


def with_layout(schema: Mapping[str, Any], **options: Any) -> dict[str, Any]:
    return {**schema, "x-guidance": _LAYOUT | options}


class Rules:
    """Each method returns the name of a rule. Equal rules are written once."""

    def __init__(self) -> None:
        self._bodies: dict[str, str] = {}
        self._names: dict[str, str] = {}
        self._characters = 0

    def reserve(self) -> str:
        """For a rule that refers to itself. `define` gives it its body."""
        name = f"r{len(self._bodies)}"
        self._bodies[name] = ""
        return name

    def define(self, name: str, body: str) -> str:
        self._bodies[name] = body
        return name

    def add(self, body: str) -> str:
        self._characters += len(body)
        if self._characters > _MOST_CHARACTERS:
            raise ValueError("the schema unfolds into too many rules. Simplify it")
        if body not in self._names:
            self._names[body] = self.define(self.reserve(), body)
        return self._names[body]

    def json(self, schema: Mapping[str, Any], strict: bool) -> str:
        text = json.dumps(with_layout(schema, lenient=not strict, coerce_one_of=not strict), allow_nan=False)
        return self.add(f"%json {text}")

    def text(self, start: str) -> str:
        return "\n".join([f"start: {start}", *(f"{name}: {body}" for name, body in self._bodies.items())])
