"""Ends a growing text at the first stop string."""

from collections.abc import Sequence


class StopStrings:
    """With `keep`, the text includes the string that ended it."""

    def __init__(self, strings: Sequence[str] = (), keep: bool = False) -> None:
        self.strings = strings
        self.is_armed = True  # a string that is completed while this is false does not count
        self.found: str | None = None
        self.overrun = 0  # the characters that have come from the start of `found` on
        self._keep = keep
        self._initials = {string[0] for string in strings}
        self._ending = ""  # of the text so far, which may grow into a stop string

    def add(self, text: str) -> str:
        """The further text that no later text can take back."""
        if not self.strings:
            return text
        if self.found is not None:
            self.overrun += len(text)
            return ""
        old, text = len(self._ending), self._ending + text
        matches = [
            (start + len(string), start, string)
            for string in self.strings
            if self.is_armed and (start := text.find(string, max(old - len(string) + 1, 0))) >= 0
        ]
        if matches:
            end, start, self.found = min(matches)
            self.overrun, self._ending = len(text) - start, ""
        else:
            end, start = len(text), self._start_of_ending(text)
            self._ending = text[start:]
        return text[old:end] if self._keep else text[:start]

    def flush(self) -> str:
        """What was held back, now that no stop string can grow out of it."""
        ending, self._ending = self._ending, ""
        return "" if self._keep else ending

    def _start_of_ending(self, text: str) -> int:
        for start, character in enumerate(text):
            if character in self._initials:
                ending = text[start:]
                if any(len(string) > len(ending) and string.startswith(ending) for string in self.strings):
                    return start
        return len(text)
