"""Attention over the slabs. What depends only on the batch is planned once, and serves every layer."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple, Protocol

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from snugllm._ops.batch import Chunk, InputBatch
from snugllm._ops.layer_cache import AttentionLayer, LayerCache
from snugllm._ops.reference.basis import from_stored, to_stored
from snugllm._ops.reference.cache_rows import (
    Context,
    Locations,
    gather_rows,
    gather_stored,
    stored_dims,
    turned_dims,
)

_GATHERED_VALUES = 2**20  # decode rows go in bundles whose keys and values stay in the CPU's cache
_SCORES = 2**24  # the most scores that one tile of a chunk's queries may have
_TILE_ROWS = 256  # short tiles skip most of what causality and the window hide


class Bundle(Protocol):
    """Decode rows that are attended together."""

    @property
    def rows(self) -> Tensor | slice: ...

    def attend(self, cache: LayerCache, queries: Tensor, scale: float) -> Tensor:
        """In the stored basis, from [rows, kv heads, queries, dims]. A compact row's key is K and then V."""


class _GatheredBundle(NamedTuple):
    """Rows with contexts of similar length, padded to the longest."""

    rows: Tensor | slice
    context: Context
    visible: Tensor | None  # [rows, 1, 1, tokens]; None where nothing is padded

    def attend(self, cache: LayerCache, queries: Tensor, scale: float) -> Tensor:
        keys, values = gather_stored(cache, self.context, queries.dtype)
        if cache.group.compact:
            keys = torch.cat([keys, values], dim=-1)
        return scaled_dot_product_attention(queries, keys, values, self.visible, scale=scale)


class GroupPlan:
    """Where a batch writes and reads in the slabs of one group."""

    def __init__(self, cache: LayerCache, batch: InputBatch, bundles: Iterable[Bundle]) -> None:
        self.locations = [Locations.of(store, batch.slots, batch.positions) for store in cache.stores]
        self._bundles = list(bundles)
        self._chunks = [(chunk, _chunk_context(cache, chunk)) for chunk in batch.chunks]

    def attend(self, layer: AttentionLayer, queries: Tensor) -> Tensor:
        """Attend from finished queries, [rows, heads, head dim]."""
        if len(self._bundles) == 1 and not self._chunks:
            return _attend_bundle(layer, self._bundles[0], queries)
        output = torch.empty_like(queries)
        for bundle in self._bundles:
            output[bundle.rows] = _attend_bundle(layer, bundle, queries[bundle.rows])
        for chunk, context in self._chunks:
            rows = slice(chunk.first_row, chunk.first_row + chunk.length)
            _attend_chunk(layer, chunk, context, queries[rows], output[rows])
        return output


def _first_visible(position: int, window: int | None) -> int:
    return 0 if window is None else max(position - window + 1, 0)


def gathered_bundles(cache: LayerCache, batch: InputBatch) -> Iterator[Bundle]:
    group = cache.group
    ends = batch.positions[: batch.decode_rows].tolist()
    lengths = [end + 1 - _first_visible(end, group.window) for end in ends]
    waiting = sorted(range(len(lengths)), key=lengths.__getitem__, reverse=True)
    while waiting:
        longest = lengths[waiting[0]]
        count = max(_GATHERED_VALUES // (longest * group.kv_heads * 2 * group.value_dim), 1)
        members, waiting = sorted(waiting[:count]), waiting[count:]
        rows: Tensor | slice = slice(members[0], members[-1] + 1)
        if members[-1] - members[0] >= len(members):
            rows = torch.tensor(members, device=batch.slots.device)

        # Padding repeats position 0, as a row that was never written could leak NaN through the mask.
        # A context is only shorter than another while it still starts there.
        positions = batch.positions[rows, None] + torch.arange(1 - longest, 1, device=batch.slots.device)
        context = Context.of(cache, batch.slots[rows, None], positions.clamp(min=0), positions[:, -1:])
        padded = any(lengths[row] < longest for row in members)
        yield _GatheredBundle(rows, context, (positions >= 0)[:, None, None] if padded else None)


def _chunk_context(cache: LayerCache, chunk: Chunk) -> Context:
    first = _first_visible(chunk.start, cache.group.window)
    positions = torch.arange(first, chunk.start + chunk.length, device=cache.table.device)
    return Context.of(cache, chunk.slot, positions[None], chunk.start)


def _attend_bundle(layer: AttentionLayer, bundle: Bundle, queries: Tensor) -> Tensor:
    """Works in the stored basis, since there are far fewer queries to move than rows."""
    cache, fmt = layer.cache, layer.cache.group.format
    # The heads that share a KV head pose as a run of queries, so its rows are read once.
    grouped = queries.view(len(queries), layer.spec.kv_heads, -1, layer.spec.head_dim)
    moved = to_stored(stored_dims(layer, grouped), fmt, cache.key_basis, queries=True)
    if cache.group.compact:  # the dims that rope leaves alone meet V
        still = grouped.clone() if layer.key_norm is None else grouped * layer.key_norm
        for dims in turned_dims(layer):
            still[..., dims] = 0
        moved = torch.cat([moved, to_stored(still, fmt, cache.value_basis, queries=True)], dim=-1)
    output = bundle.attend(cache, moved, layer.spec.score_scale)
    return from_stored(output, fmt, cache.value_basis).reshape(queries.shape)


def _attend_chunk(
    layer: AttentionLayer, chunk: Chunk, context: Context, queries: Tensor, output: Tensor
) -> None:
    keys, values = gather_rows(layer, context, queries.dtype)
    window, device = layer.cache.group.window, queries.device
    origin = _first_visible(chunk.start, window)
    tile_rows = min(max(_SCORES // (layer.spec.q_heads * keys.shape[2]), 1), _TILE_ROWS)
    own = torch.arange(chunk.start, chunk.start + chunk.length)
    last_seen = own if window is None else own + torch.from_numpy(chunk.lookahead())
    for row in range(0, chunk.length, tile_rows):
        last = last_seen[row : row + tile_rows, None]
        start, end = chunk.start + row, int(last[-1]) + 1
        first = _first_visible(start, window)
        visible = (torch.arange(first, end) <= last).to(device)
        if window is not None:
            visible.triu_(start - first - window + 1)
        reach = slice(first - origin, end - origin)
        output[row : row + tile_rows] = scaled_dot_product_attention(
            queries[None, row : row + tile_rows].transpose(1, 2),
            keys[:, :, reach],
            values[:, :, reach],
            visible,
            scale=layer.spec.score_scale,
            enable_gqa=True,
        )[0].transpose(0, 1)
