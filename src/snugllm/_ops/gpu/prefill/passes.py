"""Plans prefill on the host: which contexts share the scratch memory, and the flash kernel's work items."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from snugllm._ops.batch import Chunk
from snugllm._ops.gpu.info import cdiv, next_power_of_2
from snugllm._step import Ints

TILE = 64  # tokens
_MOST_ITEM_QUERIES = 128
_NEIGHBOURS = 4  # items


class Pass(NamedTuple):
    """Some chunks' contexts lie end to end in scratch, each from a tile's border, once for each KV head.

    A chunk's queries are *packed*: query i is head `i % group` of token `i // group`, among the heads that
    share a KV head. A work item is a run of them. Tokens in its fields are counted along the scratch.

    A context that overflows the scratch goes through it in pieces, for one KV head after another. At a
    piece's end an item *suspends*: it leaves its softmax in the *carry*, and *resumes* that in the next pass.
    A kernel that reads the cache in place counts tokens in the same way, as if the scratch had no end.
    """

    heads: range  # KV heads
    tiles: Ints  # rows of (slot, first position, end of the context, the chunk's first position)
    # Rows of (chunk's first row, first packed query, chunk's length, chunk's first token, first tile,
    # end tile, resumes, suspends).
    items: Ints
    lookahead: Ints  # `Chunk.lookahead` of all the batch's chunks, end to end


def plan_passes(
    chunks: Sequence[Chunk], window: int | None, kv_heads: int, group: int, item_queries: int, capacity: int,
    grain: int,
) -> Iterator[Pass]:  # fmt: skip
    """`capacity` counts one head's tiles, which begin on multiples of `grain`. Row 0 is the first chunk's."""
    lookahead = np.concatenate([chunk.lookahead() for chunk in chunks])
    together: list[Chunk] = []
    batches, used = [together], 0
    for chunk in chunks:
        size = cdiv(chunk.start + chunk.length - _first_position(chunk, window, grain), TILE) * kv_heads
        if together and used + size > capacity:
            together, used = [], 0
            batches.append(together)
        together.append(chunk._replace(first_row=chunk.first_row - chunks[0].first_row))
        used += size
    for together in batches:
        tiles, items = _lay_out(together, window, group, item_queries, grain)
        pieces = [_piece(tiles, items, first, capacity) for first in range(0, len(tiles), capacity)]
        step = max(capacity // len(tiles), 1)
        for first in range(0, kv_heads, step):
            for piece in pieces:
                yield Pass(range(first, min(first + step, kv_heads)), *piece, lookahead)


def carry_elements(queries: int, head_dim: int) -> int:
    """Floats enough for any kernel: each query's sums, and beside them its peaks and totals."""
    return cdiv(queries, _MOST_ITEM_QUERIES) * _MOST_ITEM_QUERIES * (next_power_of_2(max(head_dim, 64)) + 16)


def _first_position(chunk: Chunk, window: int | None, grain: int) -> int:
    return 0 if window is None else max(chunk.start - window + 1, 0) // grain * grain


def _lay_out(
    chunks: list[Chunk], window: int | None, group: int, item_queries: int, grain: int
) -> tuple[Ints, Ints]:
    tiles, items, origin = [], [], 0
    for chunk in chunks:
        first, end = _first_position(chunk, window, grain), chunk.start + chunk.length
        tiles.append(_columns(chunk.slot, np.arange(first, end, TILE), end, chunk.start))
        queries = np.arange(0, chunk.length * group, item_queries)
        offset = origin + chunk.start - first
        earliest = origin if window is None else np.maximum(offset + queries // group - window + 1, origin)
        last = np.minimum((queries + item_queries - 1) // group, chunk.length - 1)
        latest = offset + last + (0 if window is None else chunk.lookahead()[last])
        reach = earliest // TILE, latest // TILE + 1
        items.append(_columns(chunk.first_row, queries, chunk.length, offset, *reach, 0, 0))
        origin += len(tiles[-1]) * TILE
    work = np.concatenate(items)
    # The longest go first. But a few of one chunk stay together, so that they find its tiles in the L2 cache.
    lengths, band = work[:, 5] - work[:, 4], max(_NEIGHBOURS * item_queries // (group * TILE), 1)
    return np.concatenate(tiles), work[np.lexsort((-lengths, work[:, 0], -lengths // band))]


def _piece(tiles: Ints, items: Ints, first: int, count: int) -> tuple[Ints, Ints]:
    """Some of the tiles, and what the items do with them."""
    items = items[(items[:, 4] < first + count) & (items[:, 5] > first)]
    items[:, 3] -= first * TILE
    reach = items[:, 4:6] - first
    items[:, 4:6] = reach.clip(0, count)
    items[:, 6:8] = items[:, 4:6] != reach
    return tiles[first : first + count], items


def _columns(*columns: int | np.ndarray) -> Ints:
    """The second column sets the length."""
    table = np.empty((np.size(columns[1]), len(columns)), np.int32)
    for index, column in enumerate(columns):
        table[:, index] = column
    return table
