"""Finds, reads and writes the cache's rows inside Triton kernels. A *side* is the keys or the values."""

import functools
from dataclasses import dataclass
from typing import Any

import torch
import triton
import triton.language as tl

from snugllm._config import cache_formats
from snugllm._kv_cache import layout
from snugllm._kv_cache.layout import GroupLayout
from snugllm._ops.gpu.codec import encode, fold, step_and_low, unfold
from snugllm._ops.gpu.info import padded, rounded
from snugllm._ops.layer_cache import LayerCache

KEYS, VALUES = tl.constexpr(0), tl.constexpr(1)
NULL_SLAB = tl.constexpr(layout.NULL_SLAB)
SINK_TOKENS = tl.constexpr(cache_formats.SINK_TOKENS)


@dataclass(frozen=True, eq=False)
class RowLayout:
    """A group's geometry and format: a compile-time constant of every kernel that touches the cache."""

    code: tl.constexpr
    scaled: tl.constexpr
    rotated: tl.constexpr
    recent_tokens: tl.constexpr
    bits: tl.constexpr
    planes: tl.constexpr
    key_dim: tl.constexpr
    value_dim: tl.constexpr
    slab_tokens: tl.constexpr
    slab_words: tl.constexpr  # from one slab to the next
    head_words: tl.constexpr  # from one KV head's codes to the next one's


@functools.cache
def _row_layout(group: GroupLayout, slab_words: int) -> RowLayout:
    fmt = group.format
    planes = min(16 // fmt.bits, 4)
    head_words = group.slab_tokens * fmt.code_bytes(group.key_dim + group.value_dim) // 2
    shape = (group.key_dim, group.value_dim, group.slab_tokens, slab_words, head_words)
    return RowLayout(
        *map(tl.constexpr, (fmt.code, fmt.scaled, fmt.rotated, fmt.recent_tokens, fmt.bits, planes, *shape))
    )


def operand_dtype(group: GroupLayout) -> torch.dtype:
    """The type in which queries, keys and values meet in a dot. Planes of codes are float16."""
    return {"bfloat16": torch.bfloat16, "float32": torch.float32}.get(group.format.code, torch.float16)


def cache_arguments(cache: LayerCache) -> dict[str, Any]:
    """The kernel arguments that describe one layer's cache, and then its precise copies, if it has any."""
    main = _arguments(cache)
    precise = dict.fromkeys(main) if cache.precise is None else _arguments(cache.precise)
    return main | {f"{'PRECISE' if name.isupper() else 'precise'}_{name}": precise[name] for name in main}


def _arguments(cache: LayerCache) -> dict[str, Any]:
    codes, slab_words = cache.keys, cache.keys.stride(0)
    if codes.dtype == torch.uint8:
        codes, slab_words = triton.reinterpret(codes, tl.int16), slab_words // 2
    return {
        "codes": codes,
        "scales": cache.key_scales,
        "table": cache.table,
        "table_stride": cache.table.stride(0),
        "ROWS": _row_layout(cache.group, slab_words),
    }


@triton.constexpr_function
def side_dim(side, rows):
    return rows.value_dim if side == VALUES else rows.key_dim


@triton.jit
def locate(slot_table, positions, live, ROWS: tl.constexpr):
    """Each position's slab, as a 64-bit offset in words, and its place in that slab."""
    slabs = tl.load(slot_table + positions // ROWS.slab_tokens, mask=live, other=0)
    return slabs.to(tl.int64) * ROWS.slab_words, positions % ROWS.slab_tokens


@triton.jit
def _code_pointers(codes, at, head, live, SIDE: tl.constexpr, ROWS: tl.constexpr, LEAST: tl.constexpr):
    """Pointers [rows, at least LEAST words] to one side of located rows, and the mask to use with them.

    With 3 bits they point at the first of each three pieces: see `fold`.
    """
    DIM: tl.constexpr = side_dim(SIDE, ROWS)
    WORDS: tl.constexpr = DIM // ROWS.planes
    slabs, places = at
    within_head = places * (DIM * ROWS.bits // 16) + SIDE * ROWS.slab_tokens * ROWS.key_dim * ROWS.bits // 16
    rows = codes + (slabs + (head * ROWS.head_words + within_head))
    if ROWS.bits == 3:
        groups = tl.arange(0, padded(WORDS, LEAST) // 8)[None, :]
        return rows.to(tl.pointer_type(tl.int32))[:, None] + groups * 3, live[:, None] & (groups < WORDS // 8)
    else:
        words = tl.arange(0, padded(WORDS, LEAST))[None, :]
        return rows[:, None] + words, live[:, None] & (words < WORDS)


@triton.jit
def _scale_pointers(scales, at, head, SIDE: tl.constexpr, ROWS: tl.constexpr):
    """A scale is two words wide."""
    slabs, places = at
    return scales + (slabs >> 1) + ((head * 2 + SIDE) * ROWS.slab_tokens + places)


@triton.jit
def load_side(codes, scales, at, head, live, SIDE: tl.constexpr, ROWS: tl.constexpr, LEAST: tl.constexpr):
    """One side of some rows as (words, step, low): a value is `code * step + low`. Dead rows are zeros."""
    pointers, mask = _code_pointers(codes, at, head, live, SIDE, ROWS, LEAST)
    words = tl.load(pointers, mask=mask, other=0)
    if ROWS.bits == 3:
        words = unfold(
            words, tl.load(pointers + 1, mask=mask, other=0), tl.load(pointers + 2, mask=mask, other=0)
        )
    if ROWS.scaled:
        step, low = step_and_low(
            tl.load(_scale_pointers(scales, at, head, SIDE, ROWS), mask=live, other=0), ROWS
        )
    else:
        step, low = tl.full(live.shape, 1.0, tl.float32), tl.zeros(live.shape, tl.float32)
    return words, step, low


@triton.jit
def fetch_side(codes, scales, slot_table, positions, head, live, SIDE: tl.constexpr, ROWS: tl.constexpr):
    """`load_side`, by position."""
    return load_side(codes, scales, locate(slot_table, positions, live, ROWS), head, live, SIDE, ROWS, 1)


@triton.jit
def write_side(x, codes, scales, at, heads, live, SIDE: tl.constexpr, ROWS: tl.constexpr):
    """Quantize and store one token's float32 [heads, dims]. Codes and scales are only ever written here."""
    DIM: tl.constexpr = side_dim(SIDE, ROWS)
    pointers, mask = _code_pointers(codes, at, heads, live, SIDE, ROWS, 1)
    if ROWS.planes == 1:
        tl.store(pointers, rounded(x, codes.dtype.element_ty), mask=mask)
    else:
        words, scale_bits = encode(x, DIM, ROWS)
        pieces = fold(words) if ROWS.bits == 3 else (words,)
        for piece in tl.static_range(len(pieces)):
            tl.store(pointers + piece, pieces[piece], mask=mask)
        if ROWS.scaled:
            tl.store(_scale_pointers(scales, at, heads, SIDE, ROWS), scale_bits, mask=live)
