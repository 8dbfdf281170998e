"""Unpacks contexts into 16-bit scratch memory, laid out as the tensor cores want to find it.

    [kv head][tile][key panels | value panels][token][64 dims]

Within a token's 128 bytes, each 16-byte unit is at its index XOR the token's. That is Hopper's 128-byte
swizzle, so a panel reaches shared memory in one plain bulk copy. Rows are in the model's basis.

Where rope leaves a compact row's key alone, that key is V: its norm's weight has gone into the queries. For a
kernel that knows this, the key panels hold only the turned dims, side by side.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from snugllm._ops.gpu.basis import from_stored, load_head_basis
from snugllm._ops.gpu.cache_rows import SINK_TOKENS, cache_arguments, read_rows
from snugllm._ops.gpu.info import GpuInfo, next_power_of_2, padded, rounded
from snugllm._ops.gpu.launch import await_inputs_alone, launch
from snugllm._ops.gpu.prefill import passes
from snugllm._ops.layer_cache import AttentionLayer

TILE = tl.constexpr(passes.TILE)
PANEL_DIMS = tl.constexpr(64)
_WARP_ELEMENTS = 1024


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


@triton.jit(do_not_specialize=["first_head"])
def _unpack(
    tiles, scratch, key_bases, value_bases, first_head, codes, scales, table, table_stride,
    precise_codes, precise_scales, precise_table, precise_table_stride, ROWS: tl.constexpr,
    PRECISE_ROWS: tl.constexpr, TOKENS: tl.constexpr, PAIRS: tl.constexpr, DISTANCE: tl.constexpr,
    ONLY_TURNED: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    DIM: tl.constexpr = ROWS.value_dim
    PER_TILE: tl.constexpr = TILE // TOKENS
    tile, head = tl.program_id(0) // PER_TILE, first_head + tl.program_id(1)
    tokens = tl.program_id(0) % PER_TILE * TOKENS + tl.arange(0, TOKENS)
    scratch += (tl.program_id(1) * (tl.num_programs(0) // PER_TILE) + tile).to(tl.int64) * tile_elements(DIM)
    key_basis = None if key_bases is None else load_head_basis(key_bases, head, ROWS.key_dim)
    value_basis = None if value_bases is None else load_head_basis(value_bases, head, DIM)
    await_inputs_alone(PDL)  # so the flash kernel may read its queries meanwhile
    slot, positions = tl.load(tiles + 4 * tile), tl.load(tiles + 4 * tile + 1) + tokens
    live = positions < tl.load(tiles + 4 * tile + 2)
    if ROWS.recent_tokens:  # dead rows are zeros, so the two reads add up
        precise = (positions < SINK_TOKENS) | (positions > tl.load(tiles + 4 * tile + 3) - ROWS.recent_tokens)
        copies = precise_table + slot * precise_table_stride
        copy = read_rows(precise_codes, precise_scales, copies, positions, head, live & precise, PRECISE_ROWS)
        live &= ~precise
    key, value = read_rows(codes, scales, table + slot * table_stride, positions, head, live, ROWS)
    if ROWS.recent_tokens:
        key, value = key + copy[0], value + copy[1]
    key = from_stored(key, key_basis, ROWS.key_dim, ROWS.rotated, True)
    value = from_stored(value, value_basis, DIM, ROWS.rotated, True)

    dims = tl.arange(0, padded(DIM))[None, :]
    dtype: tl.constexpr = scratch.dtype.element_ty
    target = scratch + offsets_in_tile(tokens[:, None], dims)
    tl.store(target + tile_elements(DIM) // 2, rounded(value, dtype), mask=dims < DIM)
    stored = tl.arange(0, padded(ROWS.key_dim))[None, :]
    key_dims = stored
    if ROWS.key_dim < DIM and not ONLY_TURNED:
        still = (dims < DIM) & (dims >= PAIRS) & ((dims < DISTANCE) | (dims >= DISTANCE + PAIRS))
        tl.store(target, rounded(value, dtype), mask=still)
        key_dims = stored // PAIRS * DISTANCE + stored % PAIRS
    tl.store(
        scratch + offsets_in_tile(tokens[:, None], key_dims), rounded(key, dtype), mask=stored < ROWS.key_dim
    )


def unpack(gpu: GpuInfo, layer: AttentionLayer, work: DevicePass, scratch: Tensor, only_turned: bool) -> None:
    """Tokens past a context's end become zeros. All that is recent to any row of a chunk is precise."""
    spec = layer.spec
    rotated = layer.cache.group.format.rotated
    warps = 1 if rotated else 4  # one warp turns its rows with no barrier
    registers = 128 if rotated and layer.cache.precise is None else None  # so more warps are resident
    tokens = min(warps * _WARP_ELEMENTS // next_power_of_2(spec.head_dim), passes.TILE)
    launch(
        gpu, _unpack, (len(work.tiles) * passes.TILE // tokens, len(work.heads)), work.tiles, scratch,
        layer.cache.key_basis, layer.cache.value_basis, work.heads.start,
        **cache_arguments(layer.cache), TOKENS=tokens, PAIRS=spec.rope.pairs,
        DISTANCE=spec.rope.pair_distance, ONLY_TURNED=only_turned, num_warps=warps, maxnreg=registers,
    )  # fmt: skip
