"""Plans prefill on the host: which contexts share the scratch memory, and the flash kernel's work items."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from snugllm._ops.batch import Chunk
from snugllm._ops.gpu.info import cdiv
from snugllm._step import Ints

TILE = 64  # tokens


class Pass(NamedTuple):
    """Some chunks' contexts lie end to end in scratch, each from a tile's border, once for each KV head.

    A chunk's queries are *packed*: query i is head `i % group` of token `i // group`, among the heads that
    share a KV head. A work item is a run of them. Tokens in its fields are counted along the scratch.
    """

    heads: range  # KV heads
    tiles: Ints  # rows of (slot, first position, end of the context, the chunk's first position)
    # Rows of (chunk's first row, first packed query, chunk's length, chunk's first token, first tile,
    # end tile, unused, unused), longest first.
    items: Ints
    lookahead: Ints  # `Chunk.lookahead` of all the batch's chunks, end to end


def plan_passes(
    chunks: Sequence[Chunk], window: int | None, kv_heads: int, group: int, item_queries: int, capacity: int
) -> Iterator[Pass]:
    """`capacity` counts one head's tiles, and covers any context. Rows count from the first chunk's."""
    lookahead = np.concatenate([chunk.lookahead() for chunk in chunks])
    together: list[Chunk] = []
    batches, used = [together], 0
    for chunk in chunks:
        size = _tile_count(chunk, window) * kv_heads
        if together and used + size > capacity:
            together, used = [], 0
            batches.append(together)
        together.append(chunk._replace(first_row=chunk.first_row - chunks[0].first_row))
        used += size
    for together in batches:
        tiles, items = _lay_out(together, window, group, item_queries)
        step = min(capacity // len(tiles), kv_heads)
        for first in range(0, kv_heads, step):
            yield Pass(range(first, min(first + step, kv_heads)), tiles, items, lookahead)


def _first_position(chunk: Chunk, window: int | None) -> int:
    return 0 if window is None else max(chunk.start - window + 1, 0)


def _tile_count(chunk: Chunk, window: int | None) -> int:
    return cdiv(chunk.start + chunk.length - _first_position(chunk, window), TILE)


def _lay_out(chunks: list[Chunk], window: int | None, group: int, item_queries: int) -> tuple[Ints, Ints]:
    tiles, items, origin = [], [], 0
    for chunk in chunks:
        first, end = _first_position(chunk, window), chunk.start + chunk.length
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
    return np.concatenate(tiles), work[np.argsort(work[:, 4] - work[:, 5], kind="stable")]


def _columns(*columns: int | np.ndarray) -> Ints:
    """The second column sets the length."""
    table = np.empty((np.size(columns[1]), len(columns)), np.int32)
    for index, column in enumerate(columns):
        table[:, index] = column
    return table
