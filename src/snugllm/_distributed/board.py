"""Where ranks post their addresses for each other.

torch's own store listens on a port where anyone may write, and so come between two ranks. This has no port:
an entry goes up to the engine and down to every rank, on the channels that already join them.
"""

from collections.abc import Callable, Sequence
from threading import Condition

from snugllm._distributed.rank_messages import Publish, Published


class Board:
    """One rank's copy."""

    def __init__(self, send: Callable[[Publish], None]) -> None:
        self._send = send
        self._entries: dict[str, bytes] = {}
        self._changed = Condition()

    def publish(self, key: str, value: bytes) -> None:
        self._send(Publish(key, value))

    def take(self, entry: Published) -> None:
        with self._changed:
            self._entries[entry.key] = entry.value
            self._changed.notify_all()

    def has(self, keys: Sequence[str]) -> bool:
        return all(key in self._entries for key in keys)

    def read(self, keys: Sequence[str], seconds: float) -> list[bytes]:
        with self._changed:
            if not self._changed.wait_for(lambda: self.has(keys), seconds):
                raise TimeoutError(f"The other ranks did not answer in {seconds:g} seconds.")
            return [self._entries[key] for key in keys]
