"""A string in a tool call's arguments, which may turn out to have lost its closing quote."""

import re
from collections import Counter
from json.encoder import encode_basestring

_ESCAPE = re.compile(r'\\(?:["\\/bfnrt]|u[0-9a-fA-F]{4})')
_UNFINISHED_ESCAPE = re.compile(r"\\u[0-9a-fA-F]{0,3}")

# What lies between a lost quote and the next one holds no string, so it is short.
_LONGEST_TAIL = 128
_PLAIN_QUOTES = frozenset("\"'`")
_TAIL_STARTS = _PLAIN_QUOTES | frozenset(",}])")
_KEY = r"""["']?[\w$@-][\w.:$@-]*["']?\s*[:=]\s*"""
_SCALAR = r"(?:-?\d[\d.eE+-]*|true|false|null)"
_OTHER_QUOTE = re.compile(rf"""["'`](?=[\s}}\])]*(?:,\s*(?:{_KEY}|[\[{{]|\Z)|\Z))""")


class QuotedString:
    """Takes a symbol at a time, and gives it out as JSON once it is certain to belong to the string."""

    def __init__(self, quote: str, has_escapes: bool) -> None:
        self.quote = quote
        self.is_empty = True
        self._has_escapes = has_escapes
        self._escape = ""  # unfinished
        self._certain: list[str] = []
        self._tail: list[str] = []  # symbols and whole escapes, from where the string may have ended
        self._quotes_before_tail: Counter[str] = Counter()

    @property
    def ends_in_brace(self) -> bool:
        return "".join(self._tail).rstrip().endswith("}")

    def escapes(self, symbol: str) -> bool:
        """Whether the symbol was taken as part of an escape."""
        if not self._escape:
            return False
        escape, self._escape = self._escape + symbol, ""
        if _UNFINISHED_ESCAPE.fullmatch(escape):
            self._escape = escape
        elif _ESCAPE.fullmatch(escape) or escape == "\\'":
            self._append(escape)
        else:
            for character in escape.removesuffix(symbol):
                self._append(character)
            return False
        return True

    def add(self, symbol: str) -> None:
        self.is_empty = False
        if symbol == "\\" and self._has_escapes:
            self._escape = symbol
        else:
            self._append(symbol)

    def take(self) -> str:
        text, self._certain = "".join(self._certain), []
        return text

    def take_all(self) -> str:
        self._release(len(self._tail))
        return self.take()

    def cut_at_lost_end(self, closers: str, before_value: bool) -> str | None:
        """Ends the string where its closing quote should have been, and returns what came after that.

        `closers` would close the open brackets. The tail leads up to a value, or else to the call's end.
        """
        tail = "".join(symbol if len(symbol) == 1 else "_" for symbol in self._tail)
        if not tail or (before_value and tail.rstrip()[-1] not in ",:=[{"):
            return None
        for quote in _OTHER_QUOTE.finditer(tail):
            if (self._quotes_before_tail[quote[0]] + tail.count(quote[0], 0, quote.start())) % 2 == 0:
                return self._cut(quote.start(), quote.end())
        closing = "".join(rf"(?:{re.escape(closer)}\s*)?" for closer in closers)
        ending = rf",\s*(?:{_KEY})?[\[{{\s]*(?:{_KEY})?" if before_value else ""
        rest = re.search(rf"(?:,\s*{_KEY}{_SCALAR})*{closing}{ending}\Z", tail)
        return self._cut(rest.start(), rest.start()) if rest and rest[0] else None

    def _cut(self, end: int, resume: int) -> str:
        rest, self._tail = "".join(self._tail[resume:]), self._tail[:end]
        return rest

    def _append(self, symbol: str) -> None:
        tail = self._tail
        tail.append(symbol)
        if len(tail) > _LONGEST_TAIL or tail[0] not in _TAIL_STARTS:
            self._release(next((i for i in range(1, len(tail)) if tail[i] in _TAIL_STARTS), len(tail)))

    def _release(self, count: int) -> None:
        for symbol in self._tail[:count]:
            if symbol in _PLAIN_QUOTES:
                self._quotes_before_tail[symbol] += 1
            is_escape = len(symbol) > 1 and symbol[0] == "\\"
            self._certain.append(symbol.replace("\\'", "'") if is_escape else escaped(symbol))
        del self._tail[:count]


def escaped(text: str) -> str:
    return encode_basestring(text)[1:-1]
