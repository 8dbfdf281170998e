"""Sorts a model's output into its thought, its text and its tool calls, as it arrives.

There is one parser for streams and for whole replies, and the result is the same however the output is split.
"""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from functools import cached_property

from snugllm._frontend.output.calls import CallReader
from snugllm._frontend.output.events import Arguments, CallStart, Event, Text, Thought
from snugllm._frontend.output.stop_strings import StopStrings
from snugllm._frontend.text.json_schema import Schema
from snugllm._frontend.text.markup import CallSyntax, ThoughtSyntax


@dataclass(frozen=True)
class ReplyFormat:
    """What a reply may hold. By default, it is all text."""

    thoughts: ThoughtSyntax | None = None
    calls: CallSyntax | None = None
    tools: Mapping[str, Schema] = field(default_factory=dict)  # the schema of each one's arguments
    in_thought: bool = False  # the prompt has opened one
    verbatim: bool = False  # a grammar shapes the text, so no marker is looked for in it
    most_calls: int | None = None  # later ones are dropped

    @property
    def markers(self) -> list[str]:
        thoughts, calls = self.thoughts, self.calls
        markers = [thoughts.opener, thoughts.closer] if thoughts else []
        return markers + ([calls.opener, calls.closer, *filter(None, [calls.quote])] if calls else [])

    @cached_property
    def first_leads(self) -> tuple[str, ...]:
        """How a thought or a call without its opener may begin, where no text has come before it."""
        leads = [self.thoughts.label] if self.thoughts and self.thoughts.label else []
        if self.calls:
            leads += [self.calls.lead, *(f"{name}{{" for name in self.tools if self.calls.quote)]
        return tuple(leads)


class ReplyParser:
    """A marker that has a token counts only as that token, through `add_marker`: a model that quotes one
    from a file or a web page spells it out, and that is text. Other markers are `spelled` in the text.

    Stop strings are looked for in the text alone, never in a thought or a call.
    """

    def __init__(self, form: ReplyFormat, spelled: Collection[str] = (), stops: StopStrings | None = None):
        self.call_count = 0
        self._form, self._spelled, self._stops = form, spelled, stops or StopStrings()
        self._splitter = re.compile(f"({'|'.join(map(re.escape, spelled)) or '(?!)'})")
        self._verbatim = form.verbatim or not form.markers
        self._events: list[Event] = []
        self._marker_start = ""  # of one that is spelled

        self._thought = _Thought(form.thoughts.label) if form.thoughts and form.in_thought else None
        self._call: CallReader | None = None
        self._in_text = False  # since the last thought or call
        self._has_text = self._has_thought = False
        self._blank = ""  # whitespace that counts only if text follows

        # A model may leave an opener out. What looks like that is held until a marker settles it.
        self._lead_start = ""  # too short to tell
        self._suspect: _Suspect | None = None
        self._label = form.thoughts.label if form.thoughts else ""
        self._call_lead = form.calls.lead if form.calls else ""

    def add_text(self, text: str) -> None:
        text, self._marker_start = self._marker_start + text, ""
        if self._spelled and "<" in text:
            *parts, text = self._splitter.split(text)
            for plain, marker in zip(parts[::2], parts[1::2], strict=True):
                self._add_plain(plain)
                self.add_marker(marker)
            start = text.rfind("<")  # a marker begins with one, and holds no other
            if start >= 0 and any(marker.startswith(text[start:]) for marker in self._spelled):
                text, self._marker_start = text[:start], text[start:]
        self._add_plain(text)

    def add_marker(self, marker: str) -> None:
        self._add_marker_start()
        if self._quotes_within_thought(marker):
            return
        self._settle_suspect(marker)
        if self._stops.found is not None or (self._verbatim and self._in_text):
            self._add_plain(marker)
        elif self._call is not None and self._call.takes(marker):
            self._call.add_marker(marker)
        else:
            self._switch_at(marker)
            if marker in self._stops.strings and self._stops.is_armed and self._stops.found is None:
                self._emit(Text(self._stops.flush()))
                self._stops.add(marker)  # whoever names a marker means the marker

    def finish(self, cut_short: bool = False) -> None:
        self._add_marker_start()
        self._settle_suspect(None)
        self._end_thought()
        self._end_call(cut_short)
        if not (self.call_count or self._has_thought):
            self._emit(Text(self._stops.add(self._blank)))
        self._emit(Text(self._stops.flush()))

    def take_events(self) -> list[Event]:
        """Those since the last call. None is empty, and no two neighbours could be one."""
        if self._call is not None:
            self._report(self._call)
        events, self._events = self._events, []
        return events

    def _add_marker_start(self) -> None:
        start, self._marker_start = self._marker_start, ""
        self._add_plain(start)

    def _add_plain(self, text: str) -> None:
        if self._call is not None:
            self._call.add_text(text)
        elif self._verbatim:
            self._write(text)
        else:
            while text:
                text = self._look_for_lead(text) if self._suspect is None else self._follow_suspect(text)

    def _write(self, text: str) -> None:
        if self._thought is not None:
            self._emit(Thought(self._thought.add(text)))
            return
        if not self._in_text:
            if not (text if self._verbatim else text.strip()):
                self._blank += text
                return
            text, self._blank = self._blank + text, ""
            if self._has_thought and not (self._has_text or self._verbatim):
                text = text.lstrip("\n")
            self._in_text = self._has_text = True
        self._emit(Text(self._stops.add(text)))

    def _look_for_lead(self, text: str) -> str:
        """Writes the text up to what may be a thought or a call without its opener, and returns the rest."""
        text, self._lead_start = self._lead_start + text, ""
        words, lead, first_leads = text.lstrip(), self._call_lead, self._form.first_leads
        is_first = not self._in_text and self._thought is None
        if is_first and any(words.startswith(x) or x.startswith(words) for x in first_leads):
            start, is_whole = len(text) - len(words), words.startswith(first_leads)
        elif lead and lead in text:
            start, is_whole = text.index(lead), True
        else:
            start, is_whole = len(text) - _overlap(text, lead), False
        self._write(text[:start])
        if not is_whole:
            self._lead_start = text[start:]
            return ""
        calls, is_thought = self._form.calls, bool(self._label) and text.startswith(self._label, start)
        self._suspect = _Suspect(None if is_thought or not calls else CallReader(calls, self._form.tools))
        return text[start:]

    def _follow_suspect(self, text: str) -> str:
        """Returns the text from where it proves to be no call."""
        assert self._suspect is not None
        rest = self._suspect.add(text)
        if rest:
            self._write(self._suspect.text)
            self._suspect = None
        return rest

    def _quotes_within_thought(self, marker: str) -> bool:
        """A thought may draft a call, quotes and all. There only the closer makes it one."""
        call = self._suspect and self._suspect.call
        if self._thought is None or not call or not self._form.calls or marker != self._form.calls.quote:
            return False
        call.add_marker(marker)
        return True

    def _settle_suspect(self, marker: str | None) -> None:
        """Only a marker makes it a thought or a call, so prose that merely looks like one stays text."""
        thoughts, calls = self._form.thoughts, self._form.calls
        suspect, start, self._suspect, self._lead_start = self._suspect, self._lead_start, None, ""
        ends_thought = thoughts and marker in (thoughts.opener, thoughts.closer, calls and calls.opener)
        ends_thought = ends_thought and marker is not None
        if suspect is None:
            if not (ends_thought and not self._in_text and start == self._label.strip()):
                self._write(start)
        elif suspect.call is None and ends_thought:
            self._thought = _Thought(self._label)
            self._add_plain(suspect.text)
        elif suspect.call and calls and marker and marker in (calls.quote, calls.closer):
            self._end_thought()
            self._call, self._in_text = suspect.call, False
        else:
            self._write(suspect.text)

    def _switch_at(self, marker: str) -> None:
        thoughts, calls = self._form.thoughts, self._form.calls
        if calls and marker == calls.opener:
            self._end_thought()
            self._end_call()
            self._call, self._in_text = CallReader(calls, self._form.tools), False
        elif calls and marker in (calls.closer, calls.quote):
            self._end_call()
        elif thoughts and self._has_text and not thoughts.recurs:
            self._add_plain(marker)
        elif thoughts and marker == thoughts.opener:
            self._end_call()
            self._end_thought()
            self._thought, self._in_text = _Thought(thoughts.label), False
        else:
            self._end_thought()

    def _end_thought(self) -> None:
        if self._thought is not None:
            self._emit(Thought(self._thought.end()))
            self._thought, self._has_thought = None, True

    def _end_call(self, cut_short: bool = False) -> None:
        call, self._call = self._call, None
        if call is not None:
            call.end(cut_short)
            self._report(call)
            if call.name is None and not cut_short:  # it was no call after all
                self._write(call.header)

    def _report(self, call: CallReader) -> None:
        if call.name is None or self._stops.found is not None:
            return
        is_new, most = call.index is None, self._form.most_calls
        if call.index is None:
            call.index = self.call_count
            self.call_count += 1
        arguments = call.take_arguments()
        if most is None or call.index < most:
            if is_new:
                self._emit(CallStart(call.index, call.name))
            self._emit(Arguments(call.index, arguments))

    def _emit(self, event: Thought | Text | CallStart | Arguments) -> None:
        if not isinstance(event, CallStart) and not event.text:
            return
        if not isinstance(event, Text):
            if self._stops.found is not None:
                return
            self._emit(Text(self._stops.flush()))
        last = self._events[-1] if self._events else None
        if isinstance(last, Thought | Text | Arguments) and isinstance(event, type(last)):
            last.text += event.text
        else:
            self._events.append(event)


def _overlap(text: str, lead: str) -> int:
    """The length of the text's ending that begins the lead."""
    if text[-1] not in lead:
        return 0
    return next((length for length in range(len(lead) - 1, 0, -1) if text.endswith(lead[:length])), 0)


class _Suspect:
    """Text that began like a call, or else like a thought, but with no opener."""

    def __init__(self, call: CallReader | None) -> None:
        self.call = call
        self._pieces: list[str] = []

    @property
    def text(self) -> str:
        return "".join(self._pieces)

    def add(self, text: str) -> str:
        """Returns the part of the text that it cannot take."""
        taken = len(text)
        if self.call is not None:
            for position, character in enumerate(text):
                if (self._pieces or position) and not self.call.may_go_on_with(character):
                    taken = position
                    break
                self.call.add_text(character)
        self._pieces.append(text[:taken])
        return text[taken:]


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
