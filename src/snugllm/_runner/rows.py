"""Spreads a step's chunks into one row per token, on the host."""

from dataclasses import dataclass

import numpy as np
from torch import Tensor

from snugllm._ops.batch import Chunk
from snugllm._step import Ints, Step

MAX_DECODE_CHUNK = 8  # up to this many tokens, attending row by row beats a prefill tile


@dataclass(frozen=True)
class Rows:
    """The inputs of one forward pass. Rows that no chunk covers are decode rows, and come first."""

    token_ids: Ints
    slots: Ints
    positions: Ints
    chunks: tuple[Chunk, ...] = ()
    features: tuple[tuple[int, Tensor], ...] = ()  # as in ForwardPass

    def __len__(self) -> int:
        return len(self.slots)

    @property
    def decode_rows(self) -> int:
        return self.chunks[0].first_row if self.chunks else len(self)

    def take(self, rows: Ints) -> "Rows":
        """These rows alone, as decode rows."""
        return Rows(self.token_ids[rows], self.slots[rows], self.positions[rows])

    def only_chunks(self) -> "Rows":
        first = self.decode_rows
        chunks = tuple(chunk._replace(first_row=chunk.first_row - first) for chunk in self.chunks)
        return Rows(self.token_ids[first:], self.slots[first:], self.positions[first:], chunks)

    @staticmethod
    def padding(count: int, spare_slot: int) -> "Rows":
        """Decode rows that touch only the null slab."""
        return Rows(
            np.zeros(count, np.int32), np.full(count, spare_slot, np.int32), np.zeros(count, np.int32)
        )

    @staticmethod
    def of(step: Step) -> "Rows":
        total = len(step.token_ids)
        if total == len(step.slots):
            return Rows(step.token_ids, step.slots, step.starts)
        first_rows = step.counts.cumsum(dtype=np.int32) - step.counts
        positions = (step.starts - first_rows).repeat(step.counts) + np.arange(total, dtype=np.int32)
        fields = np.column_stack([step.slots, first_rows, step.starts, step.counts])
        chunks = tuple(Chunk(*chunk) for chunk in fields[step.counts > MAX_DECODE_CHUNK].tolist())
        return Rows(step.token_ids, step.slots.repeat(step.counts), positions, chunks)
