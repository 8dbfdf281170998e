"""Turns a growing sequence of tokens into text, and watches it for stop strings."""

import codecs
from collections.abc import Iterable, Mapping, Sequence

_Utf8Decoder = codecs.getincrementaldecoder("utf-8")


class Detokenizer:
    """The text is the same however the tokens are split among calls, and only ever holds whole characters."""

    def __init__(
        self, token_bytes: Mapping[int, bytes], stops: Sequence[str] = (), keep_stop: bool = False
    ) -> None:
        self.text = ""
        self._token_bytes = token_bytes
        self._stops = stops
        self._keep_stop = keep_stop
        self._stop_initials = {stop[0] for stop in stops}
        self._settled_length = 0
        self._utf8 = _Utf8Decoder("replace")

    def extend(self, token_ids: Iterable[int]) -> None:
        self.text += self._utf8.decode(b"".join(map(self._token_bytes.__getitem__, token_ids)))

    def extend_until_stop(self, token_id: int) -> str | None:
        """Add a token. If that completes a stop string, end the text there and return the string."""
        old_length = len(self.text)
        self.extend((token_id,))
        matches = [
            (start + len(stop), start, stop)
            for stop in self._stops
            if (start := self.text.find(stop, max(old_length - len(stop) + 1, 0))) >= 0
        ]
        if not matches:
            return None
        end, start, stop = min(matches)
        self.text = self.text[: end if self._keep_stop else start]
        return stop

    @property
    def settled_text(self) -> str:
        """The text that no later token can take back: all but an ending that may grow into a stop string."""
        if self._keep_stop:
            return self.text
        text, start = self.text, self._settled_length
        while start < len(text) and not (text[start] in self._stop_initials and self._may_stop(text[start:])):
            start += 1
        self._settled_length = start
        return text[:start]

    def _may_stop(self, ending: str) -> bool:
        return any(len(stop) > len(ending) and stop.startswith(ending) for stop in self._stops)
