"""Rewrites a tool call's arguments as JSON, while the model is still writing them.

Gemma 4 writes `{city:<|"|>Lima<|"|>,days:3}`, and slips: into JSON, into Python, by mixing or dropping
quotes, or by adding a bracket. Whatever comes in, what comes out is the start of a JSON object, and `close`
ends it. Arguments that are sound come out unchanged.
"""

import json
import re
from collections.abc import Collection

from snugllm._frontend.output.quoted_string import QuotedString, escaped
from snugllm._frontend.output.schema_cursor import SchemaCursor
from snugllm._frontend.text.json_schema import Schema

_NUMBER = re.compile(r"-?(?:0|[1-9][0-9]*)(?:\.[0-9]+)?(?:[eE][-+]?[0-9]+)?")
_CONSTANTS = {"true": "true", "false": "false", "null": "null"}
_CONSTANTS |= {"True": "true", "False": "false", "None": "null"}
_NEXT_KEY = re.compile(r",\s*(-*[^\W\d][\w.-]*)\s*\Z")
_REST_OF_KEY = re.compile(r"[^\s,]*:")
_TYPE_NAMES: dict[type, tuple[str, ...]] = {int: ("integer", "number"), float: ("number",), str: ()}
_TYPE_NAMES |= {bool: ("boolean",), type(None): ("null",), list: ("array",), dict: ("object",)}
_LONGEST_KEY = 128
_CLOSERS = {"{": "}", "[": "]", "(": ")"}
_AFTER_A_VALUE = (",", *_CLOSERS.values())
_MOST_LOST_BRACKETS = 8


class ArgumentWriter:
    """Starts after the opening bracket. Takes a symbol at a time: a character, or a whole marker.

    `quote` is the marker that encloses strings. The tool's `schema` settles what is in doubt: where a key
    ends, and whether `3` is a number or a string.
    """

    def __init__(self, bracket: str, quote: str | None, schema: Schema) -> None:
        self._quote = quote
        self._schema = SchemaCursor(schema)
        self._declared_keys = set(map(escaped, self._schema.keys))
        self._output = ["{"]
        self._closers = [_CLOSERS[bracket]]  # of the brackets that are open
        self._is_first = True  # in the innermost bracket
        self._key: str | None = None  # escaped, and waiting for its value
        self._separator = ":"  # that followed it
        self._quoted_key = ""
        self._word: list[str] = []  # a key or value without quotes
        self._word_depth = 0  # brackets opened within it
        self._word_has_comma = False
        self._string: QuotedString | None = None
        self._streams_string = False  # which is a value, and may be a string
        self._closing: list[str] = []  # a quote in that string, and the whitespace since

    @property
    def in_string(self) -> bool:
        """False where the string seems to lack only its closing quote."""
        if self._string is None or self._closing:
            return False
        return self._quote is None or not self._string.ends_in_brace

    @property
    def is_closed(self) -> bool:
        return not self._closers

    def take(self) -> str:
        """The JSON written since the last call."""
        if self._string is not None and self._streams_string:
            self._output.append(self._string.take())
        text, self._output = "".join(self._output), []
        return text

    def add(self, symbol: str) -> None:
        if not self._closers:
            return
        if self._string is not None:
            self._add_to_string(self._string, symbol)
        elif self._wants_key:
            self._add_to_key(symbol)
        elif self._word:
            self._add_to_word(symbol)
        else:
            self._begin_value(symbol)

    def close(self) -> None:
        while (string := self._string) is not None:
            rest = None if self._closing else string.cut_at_lost_end(self._open_brackets(), False)
            self._end_string(string)
            self._replay(rest or "")
        while self._closers:
            self._close_bracket()

    def break_off(self) -> None:
        """Gives out what has been written, and completes nothing."""
        if self._string is not None and self._streams_string:
            self._output.append(self._string.take_all())

    @property
    def _wants_key(self) -> bool:
        return self._key is None and self._closers[-1] != "]"

    def _is_quote(self, symbol: str) -> bool:
        return symbol in (self._quote, '"', "'")

    def _add_to_key(self, symbol: str) -> None:
        if self._is_quote(symbol) and not (symbol == "'" and self._word):
            if not self._word:
                self._string = QuotedString(symbol, has_escapes=symbol != self._quote)
        elif symbol in (":", "="):
            self._key, self._separator = self._quoted_key or escaped(self._take_word()), symbol
            self._word, self._quoted_key = [], ""
        elif symbol == self._closers[-1]:
            self._close_bracket()
        elif symbol == ",":
            self._word, self._quoted_key = [], ""
        elif symbol != "{" and (self._word or not (symbol.isspace() or symbol in ("[", "]"))):
            self._word.append(symbol)

    def _begin_value(self, symbol: str) -> None:
        if self._is_quote(symbol):
            self._string = QuotedString(symbol, has_escapes=symbol != self._quote)
            types = self._schema.types(self._key)
            if not types or "string" in types:
                self._streams_string = True
                self._write_lead('"')
        elif symbol in ("{", "["):
            self._write_lead(symbol)
            self._schema.enter(self._key)
            self._key, self._is_first = None, True
            self._closers.append(_CLOSERS[symbol])
        elif symbol == ",":
            self._end_word()
        elif symbol in ("}", "]", self._closers[-1]):
            self._meet_closer(symbol)
        elif not symbol.isspace():
            self._word.append(symbol)

    def _add_to_word(self, symbol: str) -> None:
        """A comma may lie within text that has lost its opening quote, so only a number ends at one."""
        is_telling = symbol in (":", "=", "{", "[") or self._is_quote(symbol)
        recent = "".join(self._word[-_LONGEST_KEY:]) if is_telling else ""
        if is_telling and len(self._word) < _LONGEST_KEY and self._extend_key(recent, symbol):
            return
        if self._is_quote(symbol) and recent.rstrip().endswith(",") and not self._word_depth:
            self._end_word()
            self.add(symbol)
        elif symbol == self._quote:
            self._write_value(f'"{escaped(self._take_word())}"')
        elif self._word_depth or symbol in _CLOSERS:
            self._word_depth += (symbol in _CLOSERS) - (symbol in _CLOSERS.values())
            self._word.append(symbol)
        elif symbol in ("}", "]", self._closers[-1]):
            self._meet_closer(symbol)
        elif symbol == "," and not self._word_has_comma and _constant("".join(self._word).strip()):
            self._end_word()
        elif symbol in (":", "=") and self._key is not None and (key := _NEXT_KEY.search(recent)):
            del self._word[-len(key[0]) :]
            self._end_word()
            self._key, self._separator = escaped(key[1]), symbol
        else:
            self._word_has_comma |= symbol == ","
            self._word.append(symbol)

    def _extend_key(self, word: str, symbol: str) -> bool:
        """In `og:url:...`, what seemed to begin the value was the rest of the key."""
        if self._key is None:
            return False
        key, begins_value = self._key + self._separator + escaped(word), symbol not in (":", "=")
        if begins_value and (self._key in self._declared_keys or not _REST_OF_KEY.fullmatch(word)):
            return False
        if not begins_value and key not in self._declared_keys:
            return False
        self._take_word()
        self._key = key[:-1] if begins_value else key
        if begins_value:
            self._begin_value(symbol)
        return True

    def _add_to_string(self, string: QuotedString, symbol: str) -> None:
        if self._closing and symbol.isspace():
            self._closing.append(symbol)
        elif self._closing:
            self._judge_quote(string, symbol)
        elif string.escapes(symbol):
            return
        elif symbol not in (string.quote, self._quote):
            string.add(symbol)
        elif self._wants_key:
            self._end_string(string)
        else:
            self._closing = [symbol]

    def _judge_quote(self, string: QuotedString, follower: str) -> None:
        """What follows a quote tells whether it has closed the string."""
        (quote, *blank), self._closing = self._closing, []
        is_marker, replayed = quote == self._quote, [*blank, follower]
        if follower in _AFTER_A_VALUE:
            self._end_string(string)
        elif is_marker and string.is_empty:  # the string was opened twice
            self._string = QuotedString(quote, has_escapes=False)
        elif is_marker and (rest := string.cut_at_lost_end(self._open_brackets()[:-1], True)):
            self._end_string(string)  # and the marker opens the next one
            replayed = [*rest, quote, *replayed]
        elif self._is_quote(follower) and not blank and self._quote in (quote, follower):  # closed twice
            self._end_string(string)
            replayed = []
        elif is_marker or "\n" in blank or (blank and self._is_quote(follower)):  # a comma is missing
            self._end_string(string)
        else:  # it only lacked its backslash
            string.add(quote)
        self._replay(replayed)

    def _end_string(self, string: QuotedString) -> None:
        if self._wants_key:
            self._quoted_key = string.take_all()
        elif self._streams_string:
            self._output.append(f'{string.take_all()}"')
            self._key = None
        else:
            self._write_value(_unquoted(f'"{string.take_all()}"', self._schema.types(self._key)))
        self._string, self._closing, self._streams_string = None, [], False

    def _replay(self, symbols: Collection[str]) -> None:
        for symbol in symbols:
            self.add(symbol)

    def _open_brackets(self) -> str:
        """What would close them."""
        return "".join(reversed(self._closers[-_MOST_LOST_BRACKETS:]))

    def _meet_closer(self, symbol: str) -> None:
        self._end_word()
        while symbol == "}" and self._closers[-1] == "]":
            self._close_bracket()
        if symbol == self._closers[-1]:
            self._close_bracket()

    def _close_bracket(self) -> None:
        self._end_word()
        self._output.append("]" if self._closers.pop() == "]" else "}")
        self._schema.leave()
        self._is_first, self._quoted_key = False, ""

    def _end_word(self) -> None:
        word = self._take_word().removesuffix(",")
        if self._closers[-1] == "]":
            words = [part.strip() for part in word.split(",") if part.strip()]
        else:
            words = [] if self._key is None else [word or "null"]
        for value in words:
            constant, types = _constant(value), self._schema.types(self._key)
            is_text = constant != "null" and types - {"null"} == {"string"}
            self._write_value(f'"{escaped(value)}"' if is_text or constant is None else constant)

    def _take_word(self) -> str:
        word = "".join(self._word).strip()
        self._word, self._word_depth, self._word_has_comma = [], 0, False
        return word

    def _write_value(self, value: str) -> None:
        self._write_lead(value)
        self._key = None

    def _write_lead(self, start: str) -> None:
        """The start of a value, after its comma and key."""
        comma, key = "" if self._is_first else ", ", "" if self._key is None else f'"{self._key}": '
        self._output.append(comma + key + start)
        self._is_first = False


def _constant(word: str) -> str | None:
    return word if _NUMBER.fullmatch(word) else _CONSTANTS.get(word)


def _unquoted(string: str, types: set[str]) -> str:
    """The JSON within a JSON string, if it has one of these types. Else the string."""
    try:
        text = json.loads(string).strip()
        value = json.loads(_CONSTANTS.get(text, text))
        unquoted = json.dumps(value, allow_nan=False)
    except (ValueError, RecursionError):
        return string
    return unquoted if types.intersection(_TYPE_NAMES[type(value)]) else string
