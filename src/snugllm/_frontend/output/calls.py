"""Reads what lies between a tool call's markers: a header with the name, then the arguments."""

import json
import re
from collections.abc import Collection, Mapping

from snugllm._frontend.output.arguments import ArgumentWriter
from snugllm._frontend.text.json_schema import Schema
from snugllm._frontend.text.markup import CallSyntax

_LONGEST_HEADER = 512
_NAMESPACE_END = re.compile(r"[.:/]|__")


class CallReader:
    """`tools` maps each declared name to the schema of its arguments."""

    def __init__(self, syntax: CallSyntax, tools: Mapping[str, Schema]) -> None:
        self.index: int | None = None  # set once the call has been reported
        self.name: str | None = None
        self.header = ""
        self._syntax, self._tools = syntax, tools
        self._writer: ArgumentWriter | None = None

    def takes(self, marker: str) -> bool:
        return marker == self._syntax.quote or (self._writer is not None and self._writer.in_string)

    def may_go_on_with(self, character: str) -> bool:
        """Whether text that came without an opener would still look like a call."""
        if self._writer is None:
            return character not in self._syntax.never_in_header and len(self.header) < _LONGEST_HEADER
        return not self._writer.is_closed or character.isspace() or character == "}"

    def add_marker(self, marker: str) -> None:
        if self._writer is not None:
            self._writer.add(marker)

    def add_text(self, text: str) -> None:
        if self._writer is None:
            self.header += text
            if not (header := self._syntax.header.match(self.header, 0, _LONGEST_HEADER)):
                return
            self._begin_arguments(header[1], header[0][-1])
            text = self.header[header.end() :]
        assert self._writer is not None
        for character in text:
            self._writer.add(character)

    def take_arguments(self) -> str:
        return "" if self._writer is None else self._writer.take()

    def end(self, cut_short: bool = False) -> None:
        """A call that was `cut_short` stays broken JSON, so that no client runs it."""
        if self._writer is None and not cut_short:
            self._read_unusual_header()
        if self._writer is not None:
            self._writer.break_off() if cut_short else self._writer.close()

    def _begin_arguments(self, written_name: str, bracket: str) -> None:
        self.name = declared_name(written_name, self._tools.keys())
        self._writer = ArgumentWriter(bracket, self._syntax.quote, self._tools.get(self.name, {}))

    def _read_unusual_header(self) -> None:
        """A call with no arguments, or one in JSON that does not begin with its name."""
        if self._syntax.quote is not None:
            if self.header.lstrip().startswith("call:") and self._syntax.header.match(f"{self.header}{{"):
                self.add_text("{")
            return
        try:
            call = json.loads(self.header)
            name, arguments = call["name"], call.get("arguments") or call.get("parameters") or {}
            text = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
        except (ValueError, TypeError, KeyError, RecursionError):
            return
        if isinstance(name, str) and text.startswith("{"):
            self._begin_arguments(name, "{")
            self.add_text(text[1:])


def declared_name(written: str, declared: Collection[str]) -> str:
    """The tool that is meant by a name in another case, or with a namespace added or left out.

    A name that fits no tool, or several, stays as it is: the client's error then tells the model.
    """
    if written in declared:
        return written
    for ending in _endings(written):
        if ending in declared:
            return ending
        if alike := [name for name in declared if _letters(name) == _letters(ending)]:
            return alike[0] if len(alike) == 1 else written
    longer = [name for name in declared if _letters(written) in map(_letters, _endings(name))]
    return longer[0] if len(longer) == 1 else written


def _endings(name: str) -> list[str]:
    """The name, and what is left of it after each namespace."""
    return [name, *(name[end.end() :] for end in _NAMESPACE_END.finditer(name) if end.end() < len(name))]


def _letters(name: str) -> str:
    return re.sub(r"[\W_]", "", name).casefold()
