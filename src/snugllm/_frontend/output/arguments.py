"""Rewrites a tool call's arguments as JSON, while the model is still writing them.

Gemma 4 writes `{city:<|"|>Lima<|"|>,days:3}`, and slips: into JSON, into Python, or by dropping a quote
or adding a bracket. Whatever comes in, what comes out is the start of a JSON object, and `close` ends it.
"""

import re
from json.encoder import encode_basestring

_NUMBER = re.compile(r"-?(?:0|[1-9][0-9]*)(?:\.[0-9]+)?(?:[eE][-+]?[0-9]+)?")
_CONSTANTS = {"true": "true", "false": "false", "null": "null"}
_CONSTANTS |= {"True": "true", "False": "false", "None": "null"}
_ESCAPE = re.compile(r'\\(?:["\\/bfnrt]|u[0-9a-fA-F]{4})')
_UNFINISHED_ESCAPE = re.compile(r"\\u[0-9a-fA-F]{0,3}")
_NEXT_KEY = re.compile(r",\s*([^\W\d][\w.-]*)\s*\Z")
_LONGEST_KEY = 128
_CLOSERS = {"{": "}", "[": "]", "(": ")"}


class ArgumentWriter:
    """Starts after the opening bracket. Takes a symbol at a time: a character, or a whole marker."""

    def __init__(self, bracket: str = "{", quote: str | None = None) -> None:
        self._quote = quote
        self._output = ["{"]
        self._closers = [_CLOSERS[bracket]]  # of the brackets that are open
        self._is_first = True  # in the innermost bracket
        self._key: str | None = None  # escaped, and waiting for its value
        self._quoted_key: list[str] = []
        self._word: list[str] = []  # a key or value without quotes
        self._word_depth = 0  # brackets opened within it
        self._word_has_comma = False
        self._delimiter: str | None = None  # of the string that is open
        self._held = ""  # of that string: an unfinished escape, or a brace that may be the call's last

    @property
    def in_string(self) -> bool:
        """False where the string seems to lack only its closing quote."""
        return self._delimiter is not None and self._held != "}"

    def take(self) -> str:
        """The JSON written since the last call."""
        text, self._output = "".join(self._output), []
        return text

    def add(self, symbol: str) -> None:
        if not self._closers:
            return
        if self._delimiter is not None:
            self._add_to_string(symbol)
        elif self._wants_key:
            self._add_to_key(symbol)
        elif self._word:
            self._add_to_word(symbol)
        else:
            self._begin_value(symbol)

    def close(self) -> None:
        if self._delimiter is not None and not self._wants_key:
            self._output.append('"')
            self._key = None
        self._delimiter = None
        while self._closers:
            self._close_bracket()

    @property
    def _wants_key(self) -> bool:
        return self._key is None and self._closers[-1] != "]"

    def _is_quote(self, symbol: str) -> bool:
        return symbol in (self._quote, '"', "'")

    def _add_to_key(self, symbol: str) -> None:
        if self._is_quote(symbol):
            if not self._word:
                self._delimiter, self._quoted_key = symbol, []
        elif symbol in (":", "="):
            self._key = "".join(self._quoted_key) or _escaped(self._take_word())
            self._word, self._quoted_key = [], []
        elif symbol == self._closers[-1]:
            self._close_bracket()
        elif symbol == ",":
            self._word, self._quoted_key = [], []
        elif symbol not in ("{", "[", "]") and (self._word or not symbol.isspace()):
            self._word.append(symbol)

    def _begin_value(self, symbol: str) -> None:
        if self._is_quote(symbol):
            self._delimiter = symbol
            self._write_lead('"')
        elif symbol in ("{", "["):
            self._write_lead(symbol)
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
        recent = "".join(self._word[-_LONGEST_KEY:]) if symbol in (":", "=") or self._is_quote(symbol) else ""
        if self._is_quote(symbol) and recent.rstrip().endswith(",") and not self._word_depth:
            self._end_word()
            self.add(symbol)
        elif symbol == self._quote:
            self._write_value(f'"{_escaped(self._take_word())}"')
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
            self._key = _escaped(key[1])
        else:
            self._word_has_comma |= symbol == ","
            self._word.append(symbol)

    def _add_to_string(self, symbol: str) -> None:
        text = self._quoted_key if self._wants_key else self._output
        held, self._held = self._held, ""
        if held.startswith("\\"):
            if _ESCAPE.fullmatch(held + symbol):
                text.append(held + symbol)
                return
            if _UNFINISHED_ESCAPE.fullmatch(held + symbol):
                self._held = held + symbol
                return
            if held + symbol == "\\'":
                text.append("'")
                return
        if held:
            text.append(_escaped(held))
        if symbol == self._delimiter:
            self._delimiter = None
            if not self._wants_key:
                self._output.append('"')
                self._key = None
        elif symbol == ("}" if self._delimiter == self._quote else "\\"):
            self._held = symbol
        else:
            text.append(_escaped(symbol))

    def _meet_closer(self, symbol: str) -> None:
        self._end_word()
        while symbol == "}" and self._closers[-1] == "]":
            self._close_bracket()
        if symbol == self._closers[-1]:
            self._close_bracket()

    def _close_bracket(self) -> None:
        self._end_word()
        self._output.append("]" if self._closers.pop() == "]" else "}")
        self._is_first, self._quoted_key = False, []

    def _end_word(self) -> None:
        word = self._take_word().removesuffix(",")
        if self._closers[-1] == "]":
            words = [part.strip() for part in word.split(",") if part.strip()]
        else:
            words = [] if self._key is None else [word or "null"]
        for value in words:
            self._write_value(_constant(value) or f'"{_escaped(value)}"')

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


def _escaped(text: str) -> str:
    return encode_basestring(text)[1:-1]
