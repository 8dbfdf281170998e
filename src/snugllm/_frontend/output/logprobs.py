"""A sequence's logprobs. They stay arrays until they are read, since objects would slow every step."""

from collections import deque
from collections.abc import Callable
from typing import Any

from snugllm._frontend.output.events import LogprobRow
from snugllm._step import Logprobs
from snugllm.outputs import Logprob

Spelling = Callable[[int], str | None]


class LogprobRows:
    """A row for each token that has not been taken."""

    def __init__(self, spelling: Spelling) -> None:
        self.own: list[float] = []  # the logprob of each token itself
        self._spelling = spelling
        self._rows: list[LogprobRow] = []
        # The fields of each step's `Logprobs` in turn: the garbage collector need not walk arrays.
        self._unread: deque[Any] = deque()

    def __len__(self) -> int:
        return len(self.own)

    def add(self, scored: Logprobs) -> None:
        self.own += scored.values[:, 0].tolist()
        self._unread.extend((scored.token_ids, scored.values, scored.ranks))

    def drop_last(self, count: int) -> None:
        """Only at the sequence's end."""
        del self.own[len(self.own) - count :]

    def between(self, start: int, end: int) -> list[LogprobRow]:
        while self._unread:
            take = self._unread.popleft
            self._rows += rows_of(Logprobs(take(), take(), take()), self._spelling)
        return self._rows[start:end]

    def take(self) -> list[LogprobRow]:
        rows = self.between(0, len(self))
        self.own, self._rows = [], []
        return rows


def rows_of(scored: Logprobs, spelling: Spelling) -> list[LogprobRow]:
    other_ranks = range(1, scored.token_ids.shape[1])
    columns = scored.token_ids.tolist(), scored.values.tolist(), scored.ranks.tolist()
    return [
        dict(zip(ids, map(Logprob, values, (rank, *other_ranks), map(spelling, ids)), strict=True))
        for ids, values, rank in zip(*columns, strict=True)
    ]
