"""Keeps finished responses in memory, so that a client may continue from one by its id."""

import re
import threading
from collections import OrderedDict
from typing import NamedTuple

from snugllm._config.environment import STORE_VARIABLE
from snugllm._errors import NotFoundError, TooLargeError
from snugllm._server.bounded_json import parse
from snugllm._server.json_text import Json
from snugllm._server.limits import MAX_BODY_BYTES

MOST_BYTES = 2**28

_ITEM_ID = re.compile(r"[a-z]+_([0-9a-f]{32})_[0-9]+")


def item_id(prefix: str, response_id: str, index: int) -> str:
    """It names its response, so that the store needs no index of items."""
    return f"{prefix}_{response_id.removeprefix('resp_')}_{index}"


class Stored(NamedTuple):
    """JSON texts, whose size is the memory that they take."""

    earlier_items: str  # all the conversation before it, so that it outlives the responses that it continues
    response: str

    @property
    def size(self) -> int:
        return len(self.earlier_items) + len(self.response)


class ResponseStore:
    """Past its size, it forgets the responses that were used least recently."""

    def __init__(self, is_on: bool, most_bytes: int = MOST_BYTES) -> None:
        self.is_on = is_on
        self._room = most_bytes
        self._stored: OrderedDict[str, Stored] = OrderedDict()
        self._lock = threading.Lock()

    def add(self, response_id: str, stored: Stored) -> None:
        with self._lock:
            self._stored[response_id] = stored
            self._room -= stored.size
            while self._room < 0:
                self._room += self._stored.popitem(last=False)[1].size

    def get(self, response_id: str, field: str | None = None) -> Stored:
        with self._lock:
            if response_id not in self._stored:
                raise self._missing(response_id, field)
            self._stored.move_to_end(response_id)
            return self._stored[response_id]

    def delete(self, response_id: str) -> None:
        with self._lock:
            if response_id not in self._stored:
                raise self._missing(response_id, None)
            self._room += self._stored.pop(response_id).size

    def conversation(self, response_id: str) -> list[Json]:
        """All items up to and including a response's output."""
        stored = self.get(response_id, "previous_response_id")
        return [*parse(stored.earlier_items.encode()), *parse(stored.response.encode())["output"]]

    def items(self, item_ids: list[str]) -> dict[str, Json]:
        """The output items with these ids."""
        found: dict[str, Json] = {}
        read = 0
        for wanted in item_ids:
            if wanted not in found and (match := _ITEM_ID.fullmatch(wanted)):
                response = self.get(f"resp_{match[1]}", "input").response
                if (read := read + len(response)) > MAX_BODY_BYTES:
                    raise TooLargeError(
                        f"input may refer to {MAX_BODY_BYTES} bytes of stored responses at most. "
                        "Use previous_response_id.",
                        "input",
                    )
                found |= {item["id"]: item for item in parse(response.encode())["output"]}
            if wanted not in found:
                raise self._missing(wanted, "input")
        return found

    def _missing(self, wanted: str, field: str | None) -> NotFoundError:
        why = "It was never stored, or newer responses have taken its place"
        if not self.is_on:
            why = f"The server stores responses only when started with {STORE_VARIABLE}=1"
        return NotFoundError(
            f"{wanted[:80]!r} is not found. {why}. Send the whole conversation as input.", field
        )
