"""A sequence's logprobs. They stay arrays until they are read, since objects would slow every step."""

from array import array
from collections.abc import Callable

import numpy as np

from snugllm._frontend.output.events import LogprobRow
from snugllm._step import Logprobs
from snugllm.outputs import Logprob

Spelling = Callable[[int], str | None]


class LogprobRows:
    """A row for each token that has not been taken."""

    def __init__(self, spelling: Spelling) -> None:
        self._spelling = spelling
        self._ids, self._values, self._ranks = array("i"), array("f"), array("i")  # the rows end to end
        self._width = 1
        self._rows: list[LogprobRow] = []  # those that have been read

    def __len__(self) -> int:
        return len(self._ranks)

    def add(self, scored: Logprobs) -> None:
        self._width = scored.values.shape[1]
        self._ids.frombytes(np.asarray(scored.token_ids, np.int32).tobytes())
        self._values.frombytes(np.asarray(scored.values, np.float32).tobytes())
        self._ranks.fromlist(scored.ranks.tolist())

    def total_from(self, start: int) -> float:
        """Of the tokens' own logprobs."""
        return sum(self._values[start * self._width :: self._width])

    def drop_last(self, count: int) -> None:
        kept = len(self) - count
        del self._ids[kept * self._width :], self._values[kept * self._width :]
        del self._ranks[kept:], self._rows[kept:]

    def between(self, start: int, end: int) -> list[LogprobRow]:
        read, width = len(self._rows), self._width
        ids, values = (
            np.array(cells[read * width :]).reshape(-1, width) for cells in (self._ids, self._values)
        )
        self._rows += rows_of(Logprobs(ids, values, np.array(self._ranks[read:])), self._spelling)
        return self._rows[start:end]

    def take(self) -> list[LogprobRow]:
        rows = self.between(0, len(self))
        self.drop_last(len(self))
        return rows


def rows_of(scored: Logprobs, spelling: Spelling) -> list[LogprobRow]:
    other_ranks = range(1, scored.token_ids.shape[1])
    columns = scored.token_ids.tolist(), scored.values.tolist(), scored.ranks.tolist()
    return [
        dict(zip(ids, map(Logprob, values, (rank, *other_ranks), map(spelling, ids)), strict=True))
        for ids, values, rank in zip(*columns, strict=True)
    ]
