"""Sorts a model's output into its thought, its content and its tool calls, as it arrives.

There is one parser for streams and for whole replies, and the result is the same however the text is split.
"""

import json
import re
from dataclasses import dataclass, field

from snugllm._frontend.output.arguments import ArgumentWriter
from snugllm._frontend.text.markup import CallSyntax, ThoughtSyntax

_LONGEST_HEADER = 512


@dataclass(slots=True)
class CallDelta:
    index: int
    name: str | None  # only in a call's first delta
    arguments: str


@dataclass(slots=True)
class Delta:
    reasoning: str = ""
    content: str = ""
    calls: list[CallDelta] = field(default_factory=list)


class ReplyParser:
    """`in_thought` says that the prompt opened a thought. With `verbatim`, content is never searched for
    markers, since a grammar has shaped it. Calls after the first `most_calls` are dropped.
    """

    def __init__(
        self,
        thoughts: ThoughtSyntax | None,
        calls: CallSyntax | None,
        *,
        in_thought: bool = False,
        verbatim: bool = False,
        most_calls: int | None = None,
    ) -> None:
        self.call_count = 0
        self._thoughts, self._calls = thoughts, calls
        self._verbatim, self._most_calls = verbatim, most_calls
        self._markers = markers_of(thoughts, calls)
        self._splitter = re.compile(f"({'|'.join(map(re.escape, self._markers)) or '(?!)'})")
        self._held = ""  # may be the start of a marker
        self._delta = Delta()
        self._thought = _Thought(thoughts.label) if thoughts and in_thought else None
        self._call: _Call | None = None
        self._in_content = False  # since the last thought or call
        self._has_content = self._has_thought = False
        self._blank = ""  # whitespace that counts only if content follows

    def passes(self, text: str) -> bool:
        """Whether `feed` would return this text as content and change nothing: the common case, cheaply."""
        return self._in_content and not self._held and "<" not in text

    def feed(self, text: str) -> Delta:
        self._read(text)
        return self._take_delta()

    def finish(self, text: str = "", cut_short: bool = False) -> Delta:
        """Take the last text. A call that was `cut_short` stays broken JSON, so that no client runs it."""
        self._read(text)
        self._add_text(self._held)
        self._end_thought()
        if not cut_short:
            self._end_call()
        if not (self.call_count or self._has_thought):
            self._delta.content += self._blank
        return self._take_delta()

    def _read(self, text: str) -> None:
        text, self._held = self._held + text, ""
        if "<" not in text:
            self._add_text(text)
            return
        *parts, last = self._splitter.split(text)
        for plain, marker in zip(parts[::2], parts[1::2], strict=True):
            self._add_text(plain)
            self._add_marker(marker)
        start = last.rfind("<")  # a marker begins with one, and holds no other
        if start >= 0 and any(marker.startswith(last[start:]) for marker in self._markers):
            last, self._held = last[:start], last[start:]
        self._add_text(last)

    def _add_text(self, text: str) -> None:
        if self._call is not None:
            self._call.add_text(text)
        elif self._thought is not None:
            self._delta.reasoning += self._thought.add(text)
        elif self._in_content:
            self._delta.content += text
        elif text.strip() or (text and self._verbatim):
            text, self._blank = self._blank + text, ""
            follows_thought = self._has_thought and not (self._has_content or self._verbatim)
            self._delta.content += text.lstrip("\n") if follows_thought else text
            self._in_content = self._has_content = True
        else:
            self._blank += text

    def _add_marker(self, marker: str) -> None:
        thoughts, calls = self._thoughts, self._calls
        if self._verbatim and self._in_content:
            self._add_text(marker)
        elif self._call is not None and self._call.takes(marker):
            self._call.add_marker(marker)
        elif calls and marker == calls.opener:
            self._end_thought()
            self._end_call()
            self._call, self._in_content = _Call(calls), False
        elif calls and marker in (calls.closer, calls.quote):
            self._end_call()
        elif thoughts and self._has_content and not thoughts.recurs:
            self._add_text(marker)
        elif thoughts and marker == thoughts.opener:
            self._end_call()
            self._end_thought()
            self._thought, self._in_content = _Thought(thoughts.label), False
        else:
            self._end_thought()

    def _end_thought(self) -> None:
        if self._thought is not None:
            self._delta.reasoning += self._thought.end()
            self._thought, self._has_thought = None, True

    def _end_call(self) -> None:
        if (call := self._call) is not None:
            call.end()
            self._report_call(call)
            self._call = None
            if call.name is None:  # it was no call after all
                self._add_text(call.header)

    def _report_call(self, call: "_Call") -> None:
        if call.name is None:
            return
        is_new = call.index is None
        if call.index is None:
            call.index = self.call_count
            self.call_count += 1
        arguments = call.take_arguments()
        if (is_new or arguments) and (self._most_calls is None or call.index < self._most_calls):
            self._delta.calls.append(CallDelta(call.index, call.name if is_new else None, arguments))

    def _take_delta(self) -> Delta:
        if self._call is not None:
            self._report_call(self._call)
        delta, self._delta = self._delta, Delta()
        return delta


def markers_of(thoughts: ThoughtSyntax | None, calls: CallSyntax | None) -> list[str]:
    markers = [thoughts.opener, thoughts.closer] if thoughts else []
    return markers + ([calls.opener, calls.closer, *filter(None, [calls.quote])] if calls else [])


class _Thought:
    """Drops the label, and the whitespace at either end, which the template writes again."""

    def __init__(self, label: str) -> None:
        self._label = label
        self._start: str | None = ""  # while it may still be the label
        self._blank: str | None = None  # whitespace since the last word, once there is one

    def add(self, text: str) -> str:
        if self._start is not None:
            self._start += text
            if self._label.startswith(self._start):
                return ""
            text, self._start = self._start.removeprefix(self._label), None
        text = text.lstrip() if self._blank is None else self._blank + text
        words = text.rstrip()
        if words or self._blank is not None:
            self._blank = text[len(words) :]
        return words

    def end(self) -> str:
        start = (self._start or "").strip()
        return "" if start == self._label.strip() else start


class _Call:
    """What lies between a call's markers: a header with the name, then the arguments."""

    def __init__(self, syntax: CallSyntax) -> None:
        self.index: int | None = None
        self.name: str | None = None
        self.header = ""
        self._syntax = syntax
        self._writer: ArgumentWriter | None = None

    def takes(self, marker: str) -> bool:
        return marker == self._syntax.quote or (self._writer is not None and self._writer.in_string)

    def add_marker(self, marker: str) -> None:
        if self._writer is not None:
            self._writer.add(marker)

    def add_text(self, text: str) -> None:
        if self._writer is None:
            self.header += text
            if not (header := self._syntax.header.match(self.header, 0, _LONGEST_HEADER)):
                return
            self.name, text = header[1], self.header[header.end() :]
            self._writer = ArgumentWriter(header[0][-1], self._syntax.quote)
        for character in text:
            self._writer.add(character)

    def take_arguments(self) -> str:
        return "" if self._writer is None else self._writer.take()

    def end(self) -> None:
        if self._writer is None:
            self._read_unusual_header()
        if self._writer is not None:
            self._writer.close()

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
            self.name, self._writer = name, ArgumentWriter()
            self.add_text(text[1:])
