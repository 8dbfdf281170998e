"""Unpacks contexts into 16-bit scratch memory, laid out as the tensor cores want to find it.

    [kv head][tile][key panels | value panels][token][64 dims]

Within a token's 128 bytes, each 16-byte unit is at its index XOR the token's. That is Hopper's 128-byte
swizzle, so a panel reaches shared memory in one plain bulk copy. Rows are in the model's basis. Codes become
float16, but V is bfloat16 for a kernel that takes `bfloat_values`.

Where rope leaves a compact row's key alone, that key is V: its norm's weight has gone into the queries. For a
kernel that knows this, the key panels hold only the turned dims, side by side.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from snugllm._ops.gpu.basis import from_stored, load_head_basis
from snugllm._ops.gpu.cache_rows import KEYS, SINK_TOKENS, cache_arguments, fetch_side, side_dim
from snugllm._ops.gpu.codec import decode
from snugllm._ops.gpu.info import GpuInfo, cdiv, next_power_of_2, rounded
from snugllm._ops.gpu.launch import await_inputs_alone, launch
from snugllm._ops.gpu.prefill import passes
from snugllm._ops.layer_cache import AttentionLayer

TILE = tl.constexpr(passes.TILE)
PANEL_DIMS = tl.constexpr(64)
_WARP_ELEMENTS = 1024
# A program's warps, and its most steps. One warp rotates its rows with no barrier.
_FOR_ROTATED, _FOR_PLAIN = (1, 8), (4, 2)
_WARPS_PER_SM = 16


class ChunkQueries(NamedTuple):
    """The chunks' rows: raw projections for a kernel that `takes_raw_queries`, and else `Queries.plain`."""

    heads: Tensor
    rope: Tensor
    layer: AttentionLayer


class DevicePass(NamedTuple):
    """A `Pass` whose tables are on the device."""

    heads: range
    tiles: Tensor
    items: Tensor
    lookahead: Tensor


@triton.constexpr_function
def tile_elements(head_dim):
    return 2 * triton.cdiv(head_dim, PANEL_DIMS.value) * PANEL_DIMS.value * TILE.value


@triton.jit
def offsets_in_tile(tokens, dims):
    """Where keys lie, for a column of tokens and a row of dims in runs of 8. Values lie half a tile on."""
    units = (dims % PANEL_DIMS // 8) ^ (tokens % 8)
    offsets = dims // PANEL_DIMS * (TILE * PANEL_DIMS) + tokens * PANEL_DIMS + units * 8 + dims % 8
    return tl.max_contiguous(tl.multiple_of(offsets, [1, 8]), [1, 8])


@triton.jit
def _store_side(
    x, tile, tokens, wanted, SIDE: tl.constexpr, ROWS: tl.constexpr, PAIRS: tl.constexpr,
    DISTANCE: tl.constexpr, ONLY_TURNED: tl.constexpr,
):  # fmt: skip
    DIM: tl.constexpr = ROWS.value_dim
    SPREAD: tl.constexpr = ROWS.key_dim < DIM and not ONLY_TURNED  # a compact row becomes a whole key
    x, dims = rounded(x, tile.dtype.element_ty), tl.arange(0, x.shape[1])[None, :]
    if SIDE == KEYS:
        places = dims // PAIRS * DISTANCE + dims % PAIRS if SPREAD else dims
        tl.store(tile + offsets_in_tile(tokens[:, None], places), x, mask=wanted & (dims < ROWS.key_dim))
    else:
        keys = tile + offsets_in_tile(tokens[:, None], dims)
        tl.store(keys + tile_elements(DIM) // 2, x, mask=wanted & (dims < DIM))
        if SPREAD:
            still = (dims < DIM) & (dims >= PAIRS) & ((dims < DISTANCE) | (dims >= DISTANCE + PAIRS))
            tl.store(keys, x, mask=wanted & still)


@triton.jit
def _chosen(positions, last_old, PRECISE: tl.constexpr):
    """The positions that are read from precise copies, or the others. With None, the format has no copies."""
    if PRECISE is None:
        return tl.full(positions.shape, True, tl.int1)
    else:
        return ((positions < SINK_TOKENS) | (positions > last_old)) == PRECISE


@triton.jit
def _unpack_side(
    tile, first, start, end, last_old, steps, bases, head, codes, scales, table, SIDE: tl.constexpr,
    ROWS: tl.constexpr, PRECISE: tl.constexpr, TOKENS: tl.constexpr, PAIRS: tl.constexpr,
    DISTANCE: tl.constexpr, ONLY_TURNED: tl.constexpr,
):  # fmt: skip
    """Takes the `_chosen` positions from `start` on, into a tile that begins with position `first`."""
    AHEAD: tl.constexpr = ROWS.rotated  # a rotation is long enough to hide the next step's loads
    basis = None if bases is None else load_head_basis(bases, head, side_dim(SIDE, ROWS))
    positions = start + tl.arange(0, TOKENS)
    chosen = _chosen(positions, last_old, PRECISE)
    if AHEAD:
        rows = fetch_side(codes, scales, table, positions, head, chosen & (positions < end), SIDE, ROWS)
    for _ in range(steps):
        if not AHEAD:
            rows = fetch_side(codes, scales, table, positions, head, chosen & (positions < end), SIDE, ROWS)
        x, tokens, wanted = decode(*rows, ROWS), positions - first, chosen[:, None]
        positions += TOKENS
        chosen = _chosen(positions, last_old, PRECISE)
        if AHEAD:
            rows = fetch_side(codes, scales, table, positions, head, chosen & (positions < end), SIDE, ROWS)
        x = from_stored(x, basis, side_dim(SIDE, ROWS), ROWS.rotated, True)
        _store_side(x, tile, tokens, wanted, SIDE, ROWS, PAIRS, DISTANCE, ONLY_TURNED)


@triton.jit(do_not_specialize=["first_head", "steps"])
def _unpack(
    tiles, scratch, value_scratch, key_bases, value_bases, first_head, steps, codes, scales, table,
    table_stride, precise_codes, precise_scales, precise_table, precise_table_stride, ROWS: tl.constexpr,
    PRECISE_ROWS: tl.constexpr, TOKENS: tl.constexpr, PAIRS: tl.constexpr, DISTANCE: tl.constexpr,
    ONLY_TURNED: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """A program takes one head's keys or values, for `steps` times TOKENS tokens of a tile.

    Few programs meet both old rows and precise copies, so each kind has a loop of its own.
    """
    per_tile, head = 2 * TILE // TOKENS // steps, first_head + tl.program_id(1)
    tile, first_token = tl.program_id(0) // per_tile, tl.program_id(0) % per_tile // 2 * TOKENS * steps
    tile_in_scratch = tl.program_id(1) * (tl.num_programs(0) // per_tile) + tile
    offset = tile_in_scratch.to(tl.int64) * tile_elements(ROWS.value_dim)
    await_inputs_alone(PDL)  # so the flash kernel may read its queries meanwhile
    slot, first = tl.load(tiles + 4 * tile), tl.load(tiles + 4 * tile + 1)
    start, stop = first + first_token, first + first_token + steps * TOKENS
    end = tl.minimum(tl.load(tiles + 4 * tile + 2), stop)
    last_old = tl.load(tiles + 4 * tile + 3) - ROWS.recent_tokens
    for side in tl.static_range(2):
        if tl.program_id(0) % 2 == side:
            bases = key_bases if side == KEYS else value_bases
            target = (scratch if side == KEYS else value_scratch) + offset
            if not ROWS.recent_tokens or tl.maximum(start, SINK_TOKENS) <= tl.minimum(stop - 1, last_old):
                _unpack_side(
                    target, first, start, end, last_old, steps, bases, head, codes, scales,
                    table + slot * table_stride, side, ROWS, False if ROWS.recent_tokens else None, TOKENS,
                    PAIRS, DISTANCE, ONLY_TURNED,
                )  # fmt: skip
            if ROWS.recent_tokens and (start < SINK_TOKENS or stop - 1 > last_old):
                _unpack_side(
                    target, first, start, end, last_old, steps, bases, head, precise_codes, precise_scales,
                    precise_table + slot * precise_table_stride, side, PRECISE_ROWS, True, TOKENS, PAIRS,
                    DISTANCE, ONLY_TURNED,
                )  # fmt: skip


def unpack(
    gpu: GpuInfo, layer: AttentionLayer, work: DevicePass, scratch: Tensor, only_turned: bool,
    bfloat_values: bool,
) -> None:  # fmt: skip
    """Tokens past a context's end become zeros. All that is recent to any row of a chunk is precise."""
    spec = layer.spec
    warps, most_steps = _FOR_ROTATED if layer.cache.group.format.rotated else _FOR_PLAIN
    tokens = min(warps * _WARP_ELEMENTS // next_power_of_2(spec.head_dim), passes.TILE)
    parts = len(work.tiles) * 2 * passes.TILE // tokens
    # A basis has more bytes than the codes of one step. So it serves several, once the GPU is full.
    waves = cdiv(parts * len(work.heads) * warps, _WARPS_PER_SM * gpu.multiprocessors)
    steps = min(next_power_of_2(waves), most_steps, passes.TILE // tokens)
    value_scratch = scratch.view(torch.bfloat16) if bfloat_values else scratch
    launch(
        gpu, _unpack, (parts // steps, len(work.heads)), work.tiles, scratch, value_scratch,
        layer.cache.key_basis, layer.cache.value_basis, work.heads.start, steps,
        **cache_arguments(layer.cache), TOKENS=tokens, PAIRS=spec.rope.pairs,
        DISTANCE=spec.rope.pair_distance, ONLY_TURNED=only_turned, num_warps=warps,
    )  # fmt: skip
