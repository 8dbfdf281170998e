"""Tells the operator which fields of requests have no effect, so that a misspelt one can be found."""

import logging
import threading
from collections.abc import Iterable
from itertools import islice

logger = logging.getLogger(__name__)

MOST_NAMED = 128
_MOST_READ = 2**13  # of one request: more than a full list of tools brings
_LONGEST_NAME = 80


class IgnoredFields:
    """Names each once. Clients choose the names, so their number and length are bounded."""

    def __init__(self) -> None:
        self._named: set[str] = set()
        self._lock = threading.Lock()

    def note(self, paths: Iterable[str]) -> None:
        with self._lock:
            found = dict.fromkeys(path[:_LONGEST_NAME] for path in islice(paths, _MOST_READ))
            new = [path for path in found if path not in self._named][: MOST_NAMED - len(self._named)]
            self._named.update(new)
            if new:
                last = " No further ones will be named." if len(self._named) == MOST_NAMED else ""
                logger.warning("Ignoring these request fields: %s.%s", ", ".join(map(ascii, new)), last)
