"""One kernel makes attention's inputs of raw projections: norm, rope, basis, quantization and write.

    q -> norm -> rope -+-> stored basis -> `Queries.stored_basis`   decode rows
                       +-----------------> `Queries.plain`          rows of chunks, if asked for
    k -> norm -> rope ---> stored basis -> codes -> the cache
    v -> norm -----------> stored basis -> codes -> the cache

Rope turns PAIRS pairs of dims: dim i with dim i + DISTANCE. A compact row stores only those dims of K.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from snugllm._ops.batch import InputBatch
from snugllm._ops.gpu.basis import load_basis, to_stored
from snugllm._ops.gpu.cache_rows import (
    KEYS,
    NULL_SLAB,
    cache_arguments,
    locate,
    operand_dtype,
    side_dim,
    write_side,
)
from snugllm._ops.gpu.info import GpuInfo, cdiv, next_power_of_2, padded, rounded
from snugllm._ops.gpu.launch import await_inputs, await_inputs_alone, launch
from snugllm._ops.layer_cache import AttentionLayer

# A program is one warp, which needs no barrier. With few rows latency counts, and so it takes fewer elements.
_FEW_ROWS = 512
_FEW_ELEMENTS, _MANY_ELEMENTS = 512, 1024


class Queries(NamedTuple):
    """A batch's queries, normalised and turned.

    For a compact row, the dims that rope leaves alone are multiplied by K's norm weight, so that they meet V.
    """

    # [decode rows, heads, dims], in the basis of the stored codes. For a compact row, the turned dims come
    # first, and then a whole head with zeros in their place.
    stored_basis: Tensor
    plain: Tensor  # [other rows, heads, head dim]


@triton.jit
def _load_heads(heads, live, weight, eps, NORM: tl.constexpr, DIM: tl.constexpr):
    """[heads, dims] in float32, normalised if asked, and the factor that did it."""
    dims = tl.arange(0, padded(DIM))
    mask = live[:, None] & (dims < DIM)[None, :]
    x = tl.load(heads[:, None] + dims[None, :], mask=mask, other=0.0).to(tl.float32)
    factor = tl.full(live.shape, 1.0, tl.float32)
    if NORM:
        factor = tl.rsqrt(tl.sum(x * x, 1) / DIM + eps)
        x *= factor[:, None]
    if weight is not None:
        x = _weighted(x, weight, DIM)
    return x, factor


@triton.jit
def _weighted(x, weight, DIM: tl.constexpr):
    dims = tl.arange(0, padded(DIM))
    return x * tl.load(weight + dims, mask=dims < DIM, other=0.0).to(tl.float32)[None, :]


@triton.jit
def _turned(
    heads, live, factor, weight, rope, WIDTH: tl.constexpr, UPPER: tl.constexpr, PAIRS: tl.constexpr,
    DISTANCE: tl.constexpr,
):  # fmt: skip
    """The dims that rope turns, and where they are: the pairs' first dims at 0, and their second at UPPER."""
    dims = tl.arange(0, padded(WIDTH))
    pair = tl.where(dims < UPPER, dims, dims - UPPER)
    turns = pair < PAIRS
    mask = live[:, None] & turns[None, :]
    first = tl.load(heads[:, None] + pair[None, :], mask=mask, other=0.0).to(tl.float32)
    second = tl.load(heads[:, None] + DISTANCE + pair[None, :], mask=mask, other=0.0).to(tl.float32)
    cos = tl.load(rope + pair, mask=turns, other=0.0)
    sin = tl.load(rope + PAIRS + pair, mask=turns, other=0.0)
    of_first, of_second = tl.where(dims < UPPER, cos, sin), tl.where(dims < UPPER, -sin, cos)
    if weight is not None:
        of_first *= tl.load(weight + pair, mask=turns, other=0.0).to(tl.float32)
        of_second *= tl.load(weight + DISTANCE + pair, mask=turns, other=0.0).to(tl.float32)
    return (first * of_first[None, :] + second * of_second[None, :]) * factor[:, None], turns[None, :]


@triton.jit
def _store_heads(x, heads, live, WIDTH: tl.constexpr):
    dims = tl.arange(0, x.shape[1])
    mask = live[:, None] & (dims < WIDTH)[None, :]
    tl.store(heads[:, None] + dims[None, :], rounded(x, heads.dtype.element_ty), mask=mask)


@triton.jit(
    do_not_specialize=["decode_rows", "query_rows"], do_not_specialize_on_alignment=["slots", "positions"]
)
def _prepare_heads(
    q, k, v, q_stride, kv_stride, query_norm, key_norm, rope, slots, positions, decode_rows, query_rows,
    stored_basis, plain, eps, key_bases, value_bases, codes, scales, table, table_stride, precise_codes,
    precise_scales, precise_table, precise_table_stride, ROWS: tl.constexpr, PRECISE_ROWS: tl.constexpr,
    Q_HEADS: tl.constexpr, KV_HEADS: tl.constexpr, GROUP: tl.constexpr, Q_TILE: tl.constexpr,
    KV_TILE: tl.constexpr, VALUE_NORM: tl.constexpr, PAIRS: tl.constexpr, DISTANCE: tl.constexpr,
    PDL: tl.constexpr,
):  # fmt: skip
    """A program takes some query heads of one row, or some heads' keys or values, or their copies."""
    DIM: tl.constexpr = ROWS.value_dim
    Q_TILES: tl.constexpr = (Q_HEADS + Q_TILE - 1) // Q_TILE
    KV_TILES: tl.constexpr = (KV_HEADS + KV_TILE - 1) // KV_TILE
    tl.static_assert(PAIRS <= DISTANCE and DISTANCE + PAIRS <= DIM, "rope's pairs lie within a head")
    row, tile = _row_and_tile(query_rows, Q_TILES, KV_TILES * (4 if ROWS.recent_tokens else 2))
    await_inputs_alone(PDL)
    rope += row * 2 * PAIRS
    if tile < Q_TILES:
        if q is not None:
            head = tile * Q_TILE + tl.arange(0, Q_TILE)
            live = head < Q_HEADS
            source = q + row * q_stride + head * DIM
            if row >= decode_rows:
                x, turns = _finished(source, live, query_norm, rope, eps, DIM, PAIRS, DISTANCE)
                if ROWS.key_dim < DIM:
                    x = tl.where(turns, x, _weighted(x, key_norm, DIM))
                _store_heads(x, plain + ((row - decode_rows) * Q_HEADS + head) * DIM, live, DIM)
            else:
                _move_queries(
                    source, live, query_norm, key_norm, rope, eps, key_bases, value_bases, head // GROUP,
                    stored_basis, row * Q_HEADS + head, ROWS, PAIRS, DISTANCE,
                )  # fmt: skip
    elif k is not None:
        slot, position = tl.load(slots + row), tl.load(positions + row)
        task, heads = (
            (tile - Q_TILES) // KV_TILES,
            (tile - Q_TILES) % KV_TILES * KV_TILE + tl.arange(0, KV_TILE),
        )
        real = heads < KV_HEADS
        # The table is in main memory, so ask for it first.
        at = locate(table + slot * table_stride, position, position >= 0, ROWS)
        if ROWS.recent_tokens:
            copy_at = locate(
                precise_table + slot * precise_table_stride, position, position >= 0, PRECISE_ROWS
            )
        for side in tl.static_range(2):
            if task % 2 == side:
                stored = _stored_heads(
                    (k if side == KEYS else v) + row * kv_stride + heads * DIM, key_norm, rope, eps,
                    key_bases if side == KEYS else value_bases, heads, real, side, ROWS, VALUE_NORM, PAIRS,
                    DISTANCE,
                )  # fmt: skip
                if not ROWS.recent_tokens:
                    write_side(stored, codes, scales, at, heads, real, side, ROWS)
                elif task >= 2:
                    write_side(
                        stored, precise_codes, precise_scales, copy_at, heads, real, side, PRECISE_ROWS
                    )
                elif at[0] != NULL_SLAB:  # there a padding row would overwrite the copy that it reads
                    write_side(stored, codes, scales, at, heads, real, side, ROWS)


@triton.jit
def _row_and_tile(query_rows, Q_TILES: tl.constexpr, KV_TILES: tl.constexpr):
    """The programs for the first `query_rows` rows' queries come first, and then those for all keys."""
    program = tl.program_id(0)
    later = program - query_rows * Q_TILES
    row = tl.where(later < 0, program // max(Q_TILES, 1), later // max(KV_TILES, 1))
    return row.to(tl.int64), tl.where(later < 0, program - row * Q_TILES, Q_TILES + later - row * KV_TILES)


@triton.jit
def _finished(heads, live, weight, rope, eps, DIM: tl.constexpr, PAIRS: tl.constexpr, DISTANCE: tl.constexpr):
    """Whole heads, normalised and turned, and which of their dims turn."""
    x, factor = _load_heads(heads, live, weight, eps, weight is not None, DIM)
    turned, turns = _turned(heads, live, factor, weight, rope, DIM, DISTANCE, PAIRS, DISTANCE)
    return tl.where(turns, turned, x), turns


@triton.jit
def _stored_dims(
    heads, live, weight, rope, eps, ROWS: tl.constexpr, PAIRS: tl.constexpr, DISTANCE: tl.constexpr
):
    """The finished dims of keys that the cache holds, or those of queries that meet them."""
    if ROWS.key_dim < ROWS.value_dim:
        _, factor = _load_heads(heads, live, weight, eps, weight is not None, ROWS.value_dim)
        x, _turns = _turned(heads, live, factor, weight, rope, ROWS.key_dim, PAIRS, PAIRS, DISTANCE)
    else:
        x, _turns = _finished(heads, live, weight, rope, eps, ROWS.key_dim, PAIRS, DISTANCE)
    return x


@triton.jit
def _move_queries(
    source, live, query_norm, key_norm, rope, eps, key_bases, value_bases, kv_head, stored_basis, head_row,
    ROWS: tl.constexpr, PAIRS: tl.constexpr, DISTANCE: tl.constexpr,
):  # fmt: skip
    """Finish a decode row's queries, and move them into the basis of the codes that they will meet."""
    DIM: tl.constexpr = ROWS.value_dim
    COMPACT: tl.constexpr = ROWS.key_dim < DIM
    target = stored_basis + head_row * (ROWS.key_dim + DIM * COMPACT)
    key_basis = None if key_bases is None else load_basis(key_bases, kv_head, live, ROWS.key_dim)
    query = _stored_dims(source, live, query_norm, rope, eps, ROWS, PAIRS, DISTANCE)
    if COMPACT:
        value_basis = None if value_bases is None else load_basis(value_bases, kv_head, live, DIM)
        whole, turns = _finished(source, live, query_norm, rope, eps, DIM, PAIRS, DISTANCE)
        still = to_stored(
            tl.where(turns, 0.0, _weighted(whole, key_norm, DIM)), value_basis, DIM, ROWS.rotated, True
        )
        _store_heads(still, target + ROWS.key_dim, live, DIM)
    _store_heads(to_stored(query, key_basis, ROWS.key_dim, ROWS.rotated, True), target, live, ROWS.key_dim)


@triton.jit
def _stored_heads(
    source, key_norm, rope, eps, bases, head, live, SIDE: tl.constexpr, ROWS: tl.constexpr,
    VALUE_NORM: tl.constexpr, PAIRS: tl.constexpr, DISTANCE: tl.constexpr,
):  # fmt: skip
    """One token's keys or values for some KV heads, finished and in the stored basis."""
    DIM: tl.constexpr = side_dim(SIDE, ROWS)
    basis = None if bases is None else load_basis(bases, head, live, DIM)
    if SIDE == KEYS:
        x = _stored_dims(source, live, key_norm, rope, eps, ROWS, PAIRS, DISTANCE)
    else:
        x, _ = _load_heads(source, live, None, eps, VALUE_NORM, DIM)
    return to_stored(x, basis, DIM, ROWS.rotated)


def prepare_heads(
    gpu: GpuInfo,
    layer: AttentionLayer,
    batch: InputBatch,
    rope: Tensor,
    q: Tensor | None,
    kv: tuple[Tensor, Tensor] | None,
    chunk_queries: bool = True,
) -> Queries:
    """Write `kv` to the cache and prepare the queries, maybe only of decode rows. Either may be absent."""
    spec, group = layer.spec, layer.cache.group
    rows = len(batch.positions)
    query_rows = rows if chunk_queries else batch.decode_rows
    q_heads, kv_heads = (0 if q is None else spec.q_heads), (0 if kv is None else spec.kv_heads)
    stored_dim = group.value_dim + group.key_dim * group.compact
    dtype = operand_dtype(group)
    queries = Queries(
        rope.new_empty((batch.decode_rows, q_heads, stored_dim), dtype=dtype),
        rope.new_empty((query_rows - batch.decode_rows, q_heads, spec.head_dim), dtype=dtype),
    )
    elements = _FEW_ELEMENTS if rows <= _FEW_ROWS else _MANY_ELEMENTS
    most_heads = max(1, elements // next_power_of_2(spec.head_dim))
    q_tile, kv_tile = (min(most_heads, next_power_of_2(count)) for count in (spec.q_heads, spec.kv_heads))
    k, v = kv or (None, None)
    kv_tiles = cdiv(kv_heads, kv_tile) * 2 * len(layer.cache.stores)
    launch(
        gpu, _prepare_heads, (query_rows * cdiv(q_heads, q_tile) + rows * kv_tiles,), q, k, v,
        0 if q is None else q.stride(0), 0 if k is None else k.stride(0), layer.query_norm, layer.key_norm,
        rope, batch.slots, batch.positions, batch.decode_rows, query_rows, *queries, layer.eps,
        layer.cache.key_basis, layer.cache.value_basis, **cache_arguments(layer.cache), Q_HEADS=q_heads,
        KV_HEADS=kv_heads, GROUP=spec.q_heads // spec.kv_heads, Q_TILE=q_tile, KV_TILE=kv_tile,
        VALUE_NORM=layer.value_norm, PAIRS=spec.rope.pairs, DISTANCE=spec.rope.pair_distance, num_warps=1,
    )  # fmt: skip
    return queries


@triton.jit(do_not_specialize_on_alignment=["positions"])
def _rope_table(positions, frequencies, table, amplitude, PAIRS: tl.constexpr, PDL: tl.constexpr):
    row, pairs = tl.program_id(0), tl.arange(0, padded(PAIRS))
    await_inputs(PDL)
    position = tl.load(positions + row).to(tl.float32)
    angles = position * tl.load(frequencies + pairs, mask=pairs < PAIRS, other=0.0)
    tl.store(table + row * 2 * PAIRS + pairs, tl.cos(angles) * amplitude, mask=pairs < PAIRS)
    tl.store(table + (row * 2 + 1) * PAIRS + pairs, tl.sin(angles) * amplitude, mask=pairs < PAIRS)


def rope_table(gpu: GpuInfo, positions: Tensor, frequencies: Tensor, amplitude: float) -> Tensor:
    table = torch.empty((len(positions), 2, len(frequencies)), dtype=torch.float32, device=positions.device)
    launch(gpu, _rope_table, (len(positions),), positions, frequencies, table, amplitude, len(frequencies))
    return table
