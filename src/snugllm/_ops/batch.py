"""The one batch object, which goes from the runner through the model to the kernels."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

import numpy as np
from torch import Tensor

from snugllm._ops.layer_cache import AttentionLayer, LayerCache
from snugllm._step import Ints

_T = TypeVar("_T")

# Is shown a layer's index, the layer, and the raw queries, keys and values that it is about to attend with.
Observer = Callable[[int, AttentionLayer, Tensor, tuple[Tensor, Tensor] | None], None]


class Chunk(NamedTuple):
    """Consecutive rows of a batch that are consecutive positions of one slot."""

    slot: int
    first_row: int
    start: int  # the first row's position
    length: int
    # Runs of positions [start, end) within the chunk, such as an image's. In a layer with a window, a row in
    # one also sees the rest of it.
    blocks: tuple[tuple[int, int], ...] = ()

    def lookahead(self) -> Ints:
        """How many later rows each row sees, in a layer with a window."""
        ahead = np.zeros(self.length, np.int32)
        for start, end in self.blocks:
            ahead[start - self.start : end - self.start] = np.arange(end - start)[::-1]
        return ahead


@dataclass(frozen=True, eq=False)
class InputBatch:
    """The rows of one forward pass, one for each token. A row attends to its slot's cache, up to itself.

    Decode rows come first, and `chunks` cover the rest. Only the device knows a decode row's position, so
    one CUDA graph serves any contexts. Rows that only pad a graph belong to a spare slot, whose table
    points at the null slab.
    """

    token_ids: Tensor  # int32 [rows]
    slots: Tensor  # int32 [rows]
    positions: Tensor  # int32 [rows]
    caches: tuple[LayerCache, ...] = ()  # by layer; a KV-shared layer gets its source's
    chunks: tuple[Chunk, ...] = ()
    # Decode rows come in runs of this many consecutive positions of one slot: a token, and then its drafts.
    query_len: int = 1
    # The few rows that need logits, maybe none. Once the last layer has written its cache, only they go on.
    logit_rows: Tensor | None = None
    # Of images and sounds: a first row, and what replaces the embeddings from there on.
    features: tuple[tuple[int, Tensor], ...] = ()
    adapters: Tensor | None = None  # int32 [rows], where LoRA is on: the place of each row's, or NO_ADAPTER
    observer: Observer | None = None
    _shared: dict[Hashable, Any] = field(default_factory=dict, init=False, repr=False)

    @property
    def decode_rows(self) -> int:
        return self.chunks[0].first_row if self.chunks else len(self.slots)

    def select(self, rows: Tensor) -> "InputBatch":
        """These rows alone, as decode rows."""
        adapters = None if self.adapters is None else self.adapters[rows]
        columns = self.token_ids[rows], self.slots[rows], self.positions[rows]
        return InputBatch(*columns, self.caches, adapters=adapters)

    def once(self, key: Hashable, make: Callable[[], _T]) -> _T:
        """What the first layer works out for this batch, such as a rope table, and later ones reuse."""
        if key not in self._shared:
            self._shared[key] = make()
        shared: _T = self._shared[key]
        return shared
