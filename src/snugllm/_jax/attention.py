"""Writes rows into the slabs, and attends over them a block at a time.

The pool is [slabs, words], laid out as `CacheLayout` says. A pass is made of *tiles*: runs of one request's
tokens, all padded to one width. A decode is a tile of width 1.
"""

from dataclasses import dataclass
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from snugllm._jax.codec import decode, encode, rotate
from snugllm._jax.programs import product
from snugllm._kv_cache.layout import NULL_SLAB, TOKEN_GRAIN, GroupLayout

WORD_BYTES = 4
_KEYS, _VALUES = 0, 1
_GATHERED_VALUES = 2**26  # the most that one block unpacks, over all tiles
_HIDDEN = -1e30  # finite, so that a block with nothing visible makes no NaN
_READ = lax.GatherDimensionNumbers(offset_dims=(3,), collapsed_slice_dims=(0,), start_index_map=(0, 1))
_WRITE = lax.ScatterDimensionNumbers(
    update_window_dims=(3,), inserted_window_dims=(0,), scatter_dims_to_operand_dims=(0, 1)
)


class Tiles(NamedTuple):
    """Columns [tiles, 1]. Tile i holds positions [starts[i], ends[i]) of slots[i]."""

    slots: Array
    starts: Array
    ends: Array

    def positions(self, width: int) -> Array:
        return self.starts + jnp.arange(width)


@dataclass(frozen=True)
class LayerRows:
    """Where one layer's rows lie in the pool. Rows are [tiles, kv heads, tokens, dims]."""

    group: GroupLayout
    place: Array  # among the group's layers
    table: Array  # [slots, columns]
    tiles: Tiles

    def write(self, pool: Array, keys: Array, values: Array) -> Array:
        fmt, positions = self.group.format, self.tiles.positions(keys.shape[2])
        for side, rows in (_KEYS, keys), (_VALUES, values):
            for at, words in zip(self._find(positions, side), encode(rotate(rows, fmt), fmt), strict=True):
                if words is not None:
                    pool = lax.scatter(pool, at, words, _WRITE, mode="promise_in_bounds")
        return pool

    def read(self, pool: Array, positions: Array, side: int, dtype: DTypeLike) -> Array:
        """The positions come in aligned runs of TOKEN_GRAIN, and each run is one piece of a slab."""

        def take(at: Array, width: int) -> Array:
            runs = lax.gather(pool, at, _READ, (1, TOKEN_GRAIN * width), mode="promise_in_bounds")
            return runs.reshape(*runs.shape[:2], -1, width)

        codes, scales = self._find(positions[:, ::TOKEN_GRAIN], side)
        fmt = self.group.format
        return decode(take(codes, self._words(side)), take(scales, 1) if fmt.scaled else None, fmt, dtype)

    def _words(self, side: int) -> int:
        return self.group.format.code_bytes((self.group.key_dim, self.group.value_dim)[side]) // WORD_BYTES

    def _find(self, positions: Array, side: int) -> list[Array]:
        """The slab and first word of each row's codes, and of its scales: [tiles, kv heads, tokens, 2]."""
        group, tokens = self.group, self.group.slab_tokens
        slabs = self.table[self.tiles.slots, positions // tokens]
        slabs = jnp.where(positions < self.tiles.ends, slabs, NULL_SLAB)[:, None]
        offsets = positions[:, None] % tokens
        heads = self.place * group.kv_heads + jnp.arange(group.kv_heads)[:, None]
        key, value = self._words(_KEYS), self._words(_VALUES)
        codes = (heads * (key + value) + side * key) * tokens + offsets * self._words(side)
        scales = (group.code_bytes_per_token // WORD_BYTES + 2 * heads + side) * tokens + offsets
        return [jnp.stack(jnp.broadcast_arrays(slabs, words), axis=-1) for words in (codes, scales)]


def attend(
    pool: Array, rows: LayerRows, queries: Array, value_queries: Array | None, block: int, dtype: DTypeLike
) -> Array:
    """Scaled queries [tiles, kv heads, width, heads in a group, key dims] give a mix of values for each.

    In compact rows, the values stand in for most of the keys' dims. `value_queries` meet those.
    """
    group, tiles, fmt = rows.group, rows.tiles, rows.group.format
    count, heads, width = queries.shape[:3]
    queries = rotate(queries, fmt)
    value_queries = None if value_queries is None else rotate(value_queries, fmt)
    window = group.window or 2**30
    first = jnp.maximum(tiles.starts - window + 1, 0) // TOKEN_GRAIN * TOKEN_GRAIN
    own = tiles.positions(width)[:, :, None]

    def add_block(index: Array | int, so_far: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        """One step of a running softmax."""
        peak, total, mix = so_far
        positions = first + index * block + jnp.arange(block)
        held = (positions > tiles.starts - window) & (positions < tiles.ends)
        # Other rows may hold anything, and NaN would survive a weight of 0.
        values = jnp.where(held[:, None, :, None], rows.read(pool, positions, _VALUES, dtype), 0)
        scores = product("nhwgd,nhtd->nhwgt", queries, rows.read(pool, positions, _KEYS, dtype))
        if value_queries is not None:
            scores += product("nhwgd,nhtd->nhwgt", value_queries, values)
        visible = held[:, None] & (positions[:, None] <= own) & (positions[:, None] > own - window)
        scores = jnp.where(visible[:, None, :, None], scores, _HIDDEN)
        new_peak = jnp.maximum(peak, scores.max(-1, keepdims=True))
        weights, fade = jnp.exp(scores - new_peak), jnp.exp(peak - new_peak)
        mix = mix * fade + product("nhwgt,nhtd->nhwgd", weights, values)
        return new_peak, total * fade + weights.sum(-1, keepdims=True), mix

    column = jnp.zeros((*queries.shape[:-1], 1), jnp.float32)
    nothing = column + _HIDDEN, column, jnp.zeros((*queries.shape[:-1], group.value_dim), jnp.float32)
    most = max(_GATHERED_VALUES // (count * heads * (group.key_dim + group.value_dim) * TOKEN_GRAIN), 1)
    reach = (window + width - 3) // TOKEN_GRAIN + 2  # the runs that a tile's windows may touch
    if reach <= most:  # a loop of unknown length makes a GPU wait for the host in each turn
        block = reach * TOKEN_GRAIN
        _, total, mix = add_block(0, nothing)
    else:
        block = min(block, most * TOKEN_GRAIN)
        blocks = ((tiles.ends - first).max() + block - 1) // block
        _, total, mix = lax.fori_loop(0, blocks, add_block, nothing)
    return rotate(mix / total, fmt, back=True)
