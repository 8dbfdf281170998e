"""Finds, reads and writes the cache's rows inside Triton kernels. A *side* is the keys or the values."""

import functools
from dataclasses import dataclass
from typing import Any

import torch
import triton
import triton.language as tl

from snugllm._kv_cache.layout import GroupLayout
from snugllm._ops.gpu.codec import decode, encode, step_and_low
from snugllm._ops.gpu.info import padded, rounded
from snugllm._ops.layer_cache import LayerCache


@dataclass(frozen=True, eq=False)
class RowLayout:
    """A group's geometry and format: a compile-time constant of every kernel that touches the cache."""

    code: tl.constexpr
    scaled: tl.constexpr
    rotated: tl.constexpr
    planes: tl.constexpr
    key_dim: tl.constexpr
    value_dim: tl.constexpr
    slab_tokens: tl.constexpr
    slab_words: tl.constexpr  # from one slab to the next
    head_words: tl.constexpr  # from one KV head's codes to the next one's


@functools.cache
def _row_layout(group: GroupLayout, slab_words: int) -> RowLayout:
    fmt = group.format
    planes = max(1, 16 // fmt.bits)
    head_words = group.slab_tokens * (group.key_dim + group.value_dim) // planes
    shape = (group.key_dim, group.value_dim, group.slab_tokens, slab_words, head_words)
    return RowLayout(*map(tl.constexpr, (fmt.code, fmt.scaled, fmt.rotated, planes, *shape)))


def operand_dtype(group: GroupLayout) -> torch.dtype:
    """The type in which queries, keys and values meet in a dot. Planes of codes are float16."""
    return {"bfloat16": torch.bfloat16, "float32": torch.float32}.get(group.format.code, torch.float16)


def cache_arguments(cache: LayerCache) -> dict[str, Any]:
    """The kernel arguments that describe one layer's cache."""
    keys, values = cache.keys, cache.values
    slab_words = keys.stride(0)
    if keys.dtype == torch.uint8:
        keys, values, slab_words = (
            triton.reinterpret(keys, tl.int16),
            triton.reinterpret(values, tl.int16),
            slab_words // 2,
        )
    return {
        "keys": keys,
        "values": values,
        "key_scales": cache.key_scales,
        "value_scales": cache.value_scales,
        "table": cache.table,
        "table_stride": cache.table.stride(0),
        "ROWS": _row_layout(cache.group, slab_words),
    }


@triton.jit
def locate(slot_table, positions, live, ROWS: tl.constexpr):
    """Each position's slab, as a 64-bit offset in words, and its place in that slab."""
    slabs = tl.load(slot_table + positions // ROWS.slab_tokens, mask=live, other=0)
    return slabs.to(tl.int64) * ROWS.slab_words, positions % ROWS.slab_tokens


@triton.jit
def _word_pointers(
    side, slabs, places, head, live, DIM: tl.constexpr, ROWS: tl.constexpr, LEAST: tl.constexpr
):
    """Pointers [rows, at least LEAST words] to one side of some rows, and the mask to use with them."""
    WORDS: tl.constexpr = DIM // ROWS.planes
    words = tl.arange(0, padded(WORDS, LEAST))
    starts = slabs + (head * ROWS.head_words + places * WORDS)
    return side + starts[:, None] + words[None, :], live[:, None] & (words[None, :] < WORDS)


@triton.jit
def _scale_pointers(side_scales, slabs, places, head, ROWS: tl.constexpr):
    """A scale is two words wide."""
    return side_scales + (slabs >> 1) + (head * 2 * ROWS.slab_tokens + places)


@triton.jit
def load_side(
    side, side_scales, slabs, places, head, live, DIM: tl.constexpr, ROWS: tl.constexpr, LEAST: tl.constexpr
):
    """One side of some rows as (words, step, low): a value is `code * step + low`. Dead rows are zeros."""
    pointers, mask = _word_pointers(side, slabs, places, head, live, DIM, ROWS, LEAST)
    words = tl.load(pointers, mask=mask, other=0)
    if ROWS.scaled:
        scales = tl.load(_scale_pointers(side_scales, slabs, places, head, ROWS), mask=live, other=0)
        step, low = step_and_low(scales, ROWS)
    else:
        step, low = tl.full(live.shape, 1.0, tl.float32), tl.zeros(live.shape, tl.float32)
    return words, step, low


@triton.jit
def read_side(side, side_scales, slabs, places, head, live, DIM: tl.constexpr, ROWS: tl.constexpr):
    """One side of some rows as float32 [rows, dims], in the stored basis."""
    words, step, low = load_side(side, side_scales, slabs, places, head, live, DIM, ROWS, 1)
    return decode(words, step, low, ROWS)


@triton.jit
def write_side(x, side, side_scales, slabs, places, head, live, DIM: tl.constexpr, ROWS: tl.constexpr):
    """Quantize and store float32 rows. Codes and scales are only ever written together, here."""
    pointers, mask = _word_pointers(side, slabs, places, head, live, DIM, ROWS, 1)
    if ROWS.planes == 1:
        tl.store(pointers, rounded(x, side.dtype.element_ty), mask=mask)
    else:
        words, scales = encode(x, DIM, ROWS)
        tl.store(pointers, words, mask=mask)
        if ROWS.scaled:
            tl.store(_scale_pointers(side_scales, slabs, places, head, ROWS), scales, mask=live)
