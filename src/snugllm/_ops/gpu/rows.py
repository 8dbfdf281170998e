"""Cache rows inside kernels: finding them, and turning codes into numbers and back.

Kernels read every format as 16-bit *words*. A word holds one, two or four codes, and code j of every word
makes *plane* j. Masking a plane out of a word gives bits that already are a float16, proportional to the
code: an integer is a subnormal, and an fp8 is a float16 with a short mantissa. So nothing is converted, and
since words and planes have one shape, the tensor cores can take planes straight from registers.
"""

import functools
from dataclasses import dataclass
from typing import Any

import torch
import triton
import triton.language as tl

from snugllm._config import cache_formats as formats
from snugllm._kv_cache.layout import GroupLayout
from snugllm._ops.gpu.info import padded, rounded
from snugllm._ops.layer_cache import LayerCache

MIN_SCALE = tl.constexpr(formats.MIN_SCALE)
_INT4_COVER = tl.constexpr(formats.INT4_COVER)


@dataclass(frozen=True, eq=False)
class Rows:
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
def _rows(group: GroupLayout, slab_words: int) -> Rows:
    fmt = group.format
    planes = max(1, 16 // fmt.bits)
    head_words = group.slab_tokens * (group.key_dim + group.value_dim) // planes
    shape = (group.key_dim, group.value_dim, group.slab_tokens, slab_words, head_words)
    return Rows(*map(tl.constexpr, (fmt.code, fmt.scaled, fmt.rotated, planes, *shape)))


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
        "ROWS": _rows(cache.group, slab_words),
    }


@triton.constexpr_function
def is_integer(code):
    return code in ("uint8", "uint4")


@triton.constexpr_function
def plane_unit(code, plane):
    """A code's value, divided by the float16 that `plane_of` makes of it."""
    if code == "uint4":
        return 2.0**20 if plane % 2 else 2.0**24
    return {"uint8": 2.0**24, "e4m3": 2.0**8}.get(code, 1.0)


@triton.jit
def plane_of(words, ROWS: tl.constexpr, PLANE: tl.constexpr):
    """One plane of a tile of words, as floats in units of `plane_unit`."""
    if ROWS.planes == 1:
        return words
    else:
        bits = words.to(tl.uint16, bitcast=True)
        if ROWS.code == "uint4":
            bits = bits >> (PLANE // 2 * 8) & (0xF << PLANE % 2 * 4)
        elif ROWS.code == "uint8":
            bits = bits >> (PLANE * 8) & 0xFF
        else:
            bits = bits << (8 - PLANE * 8) & 0xFF00
            if ROWS.code == "e4m3":
                bits = bits & 0x8000 | bits >> 1 & 0x3F80
        return bits.to(tl.float16, bitcast=True)


@triton.jit
def locate(slot_table, positions, live, ROWS: tl.constexpr):
    """Each position's slab, as a 64-bit offset in words, and its place in that slab."""
    slabs = tl.load(slot_table + positions // ROWS.slab_tokens, mask=live, other=0)
    return slabs.to(tl.int64) * ROWS.slab_words, positions % ROWS.slab_tokens


@triton.jit
def word_pointers(
    side, slabs, places, head, live, DIM: tl.constexpr, ROWS: tl.constexpr, LEAST: tl.constexpr
):
    """Pointers [rows, at least LEAST words] to one side of some rows, and the mask to use with them."""
    WORDS: tl.constexpr = DIM // ROWS.planes
    words = tl.arange(0, padded(WORDS, LEAST))
    starts = slabs + (head * ROWS.head_words + places * WORDS)
    return side + starts[:, None] + words[None, :], live[:, None] & (words[None, :] < WORDS)


@triton.jit
def scale_pointers(side_scales, slabs, places, head, ROWS: tl.constexpr):
    return side_scales + (slabs >> 1) + (head * 2 * ROWS.slab_tokens + places)


@triton.jit
def load_side(
    side, side_scales, slabs, places, head, live, DIM: tl.constexpr, ROWS: tl.constexpr, LEAST: tl.constexpr
):
    """One side of some rows as (words, step, low): a value is `code * step + low`. Dead rows are zeros."""
    pointers, mask = word_pointers(side, slabs, places, head, live, DIM, ROWS, LEAST)
    words = tl.load(pointers, mask=mask, other=0)
    step = tl.full(live.shape, 1.0, tl.float32)
    low = tl.zeros(live.shape, tl.float32)
    if ROWS.scaled:
        bits = tl.load(scale_pointers(side_scales, slabs, places, head, ROWS), mask=live, other=0)
        if is_integer(ROWS.code):
            step = (bits << 16).to(tl.float32, bitcast=True)
            low = (bits & -65536).to(tl.float32, bitcast=True)
        else:
            step = bits.to(tl.float32, bitcast=True)
    return words, step, low


@triton.jit
def read_side(side, side_scales, slabs, places, head, live, DIM: tl.constexpr, ROWS: tl.constexpr):
    """One side of some rows as float32 [rows, dims], in the stored basis."""
    words, step, low = load_side(side, side_scales, slabs, places, head, live, DIM, ROWS, 1)
    planes = ()
    for plane in tl.static_range(ROWS.planes):
        unit = step * plane_unit(ROWS.code, plane)
        planes += (plane_of(words, ROWS, plane).to(tl.float32) * unit[:, None] + low[:, None],)
    if ROWS.planes == 4:
        x = tl.interleave(tl.interleave(planes[0], planes[2]), tl.interleave(planes[1], planes[3]))
    elif ROWS.planes == 2:
        x = tl.interleave(planes[0], planes[1])
    else:
        x = planes[0]
    return x


@triton.jit
def write_side(x, side, side_scales, slabs, places, head, live, DIM: tl.constexpr, ROWS: tl.constexpr):
    """Quantize and store float32 rows. Codes and scales are only ever written together, here."""
    pointers, mask = word_pointers(side, slabs, places, head, live, DIM, ROWS, 1)
    if ROWS.planes == 1:
        tl.store(pointers, rounded(x, side.dtype.element_ty), mask=mask)
    else:
        if ROWS.code == "uint4":
            codes, scales = _int4_codes(x, DIM)
        elif ROWS.code == "uint8":
            codes, scales = _int8_codes(x, DIM)
        else:
            codes, scales = _fp8_codes(x, ROWS.code, ROWS.scaled)
        codes = tl.reshape(codes, (x.shape[0], x.shape[1] // ROWS.planes, ROWS.planes))
        words = tl.sum(codes << (tl.arange(0, ROWS.planes) * (16 // ROWS.planes))[None, None, :], 2)
        tl.store(pointers, words.to(tl.int16), mask=mask)
        if ROWS.scaled:
            tl.store(scale_pointers(side_scales, slabs, places, head, ROWS), scales, mask=live)


@triton.jit
def _nearest_integer(x):
    """For 0 <= x < 2^16: adding 2^23 leaves the nearest integer in the low bits of the float."""
    return (x + 8388608.0).to(tl.int32, bitcast=True) & 0xFFFF


@triton.jit
def _extremes(x, DIM: tl.constexpr):
    real = tl.arange(0, x.shape[1])[None, :] < DIM
    return tl.min(tl.where(real, x, float("inf")), 1), tl.max(tl.where(real, x, -float("inf")), 1)


@triton.jit
def _int8_codes(x, DIM: tl.constexpr):
    least, most = _extremes(x, DIM)
    low_bits = least.to(tl.int32, bitcast=True)
    low_bits = tl.where(low_bits < 0, low_bits + 0xFFFF, low_bits) & -65536  # down to a bfloat16
    low = low_bits.to(tl.float32, bitcast=True)
    step = tl.maximum((most - low) / 255, MIN_SCALE)
    step_bits = (step.to(tl.int32, bitcast=True) + 0xFFFF) >> 16  # up to a bfloat16
    per_step = 1 / (step_bits << 16).to(tl.float32, bitcast=True)
    codes = _nearest_integer((x - low[:, None]) * per_step[:, None])
    return codes & 0xFF, low_bits | step_bits & 0xFFFF


@triton.jit
def _int4_codes(x, DIM: tl.constexpr):
    """The reference's fit, arranged so that its sums come in two rounds, with no waits within a round."""
    real = tl.arange(0, x.shape[1])[None, :] < DIM
    least, most = _extremes(x, DIM)
    mean = tl.sum(tl.where(real, x, 0.0), 1) / DIM
    unit = tl.maximum((most - least) * (_INT4_COVER / 15), MIN_SCALE)
    per_unit = (1 / unit)[:, None]
    exact = (x - (least + (most - least) * ((1 - _INT4_COVER) / 2))[:, None]) * per_unit
    codes = _nearest_integer(tl.where(real, tl.minimum(tl.maximum(exact, 0.0), 15.0), 0.0))

    centred, levels = tl.where(real, (x - mean[:, None]) * per_unit, 0.0), codes.to(tl.float32)
    mean_level = tl.sum(levels, 1) / DIM
    gain = (tl.sum(centred * centred, 1) + 1) / (tl.sum(centred * (levels - mean_level[:, None]), 1) + 1)
    step_bits = _bfloat16_bits(unit * gain)
    low = mean - mean_level * (step_bits << 16).to(tl.float32, bitcast=True)
    return codes & 0xF, _bfloat16_bits(low) << 16 | step_bits


@triton.jit
def _bfloat16_bits(x):
    return rounded(x, tl.bfloat16).to(tl.uint16, bitcast=True).to(tl.int32)


@triton.jit
def _fp8_codes(x, CODE: tl.constexpr, SCALED: tl.constexpr):
    """Round to the nearest fp8 in software, since cards before SM 8.9 cannot."""
    MANTISSA: tl.constexpr = 3 if CODE == "e4m3" else 2
    BIAS: tl.constexpr = 7 if CODE == "e4m3" else 15
    LARGEST: tl.constexpr = 448.0 if CODE == "e4m3" else 57344.0
    scale = tl.full((x.shape[0],), 1.0, tl.float32)
    if SCALED:
        scale = tl.maximum(tl.max(tl.abs(x), 1) / LARGEST, MIN_SCALE)
    size = tl.minimum(tl.abs(x) * (1 / scale)[:, None], LARGEST)
    bits = size.to(tl.int32, bitcast=True) - ((127 - BIAS) << 23)
    DROPPED: tl.constexpr = 23 - MANTISSA
    normal = (bits + (2 ** (DROPPED - 1) - 1) + (bits >> DROPPED & 1)) >> DROPPED
    subnormal = _nearest_integer(size * 2.0 ** (BIAS - 1 + MANTISSA))
    signs = x.to(tl.int32, bitcast=True) >> 24 & 0x80
    return tl.where(size < 2.0 ** (1 - BIAS), subnormal, normal) | signs, scale.to(tl.int32, bitcast=True)
