"""Turns a growing sequence of tokens into text."""

import codecs
from collections.abc import Iterable, Mapping

_Utf8Decoder = codecs.getincrementaldecoder("utf-8")


class Detokenizer:
    """The text is the same however the tokens are split among calls, and only ever holds whole characters."""

    def __init__(self, token_bytes: Mapping[int, bytes]) -> None:
        self._token_bytes = token_bytes
        self._utf8 = _Utf8Decoder("replace")

    def add(self, token_ids: Iterable[int]) -> str:
        """The text that these tokens add."""
        return self._utf8.decode(b"".join(map(self._token_bytes.__getitem__, token_ids)))
