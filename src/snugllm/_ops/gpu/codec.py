"""Rows to codes and back, as `CacheFormat` describes, on tiles of [rows, dims].

Kernels read every format as 16-bit *words*. A word holds one, two or four codes, and code j of every word
makes *plane* j:

    bits      15 .. 12 | 11 .. 8 | 7 .. 4  | 3 .. 0
    4 bits    plane 3  | plane 2 | plane 1 | plane 0      word w holds dims 4w to 4w + 3
    8 bits          plane 1      |      plane 0           word w holds dims 2w and 2w + 1

Masking a plane out of a word gives bits that already are a float16, proportional to the code: an integer
is a subnormal, and an fp8 is a float16 with a short mantissa. So nothing is converted, and since words and
planes have one shape, the tensor cores can take planes straight from registers.

Codes of 3 bits are *unfolded* into words of 4-bit codes as they are loaded.
"""

import triton
import triton.language as tl

from snugllm._config import cache_formats as formats
from snugllm._ops.gpu.info import rounded

MIN_SCALE = tl.constexpr(formats.MIN_SCALE)
_HIGH_HALF = tl.constexpr(-0x10000)  # the bits of a float32 that make a bfloat16


@triton.constexpr_function
def is_integer(code):
    return code.startswith("uint")


@triton.constexpr_function
def _cover(bits):
    return formats.COVERS[bits]


@triton.constexpr_function
def plane_unit(code, plane):
    """A code's value, divided by the float16 that `plane_of` makes of it."""
    if code in ("uint4", "uint3"):
        return 2.0**20 if plane % 2 else 2.0**24
    return {"uint8": 2.0**24, "e4m3": 2.0**8}.get(code, 1.0)


@triton.jit
def plane_of(words, ROWS: tl.constexpr, PLANE: tl.constexpr):
    """One plane of a tile of words, as floats in units of `plane_unit`."""
    if ROWS.planes == 1:
        return words
    else:
        bits = words.to(tl.uint16, bitcast=True)
        if ROWS.planes == 4:
            bits = bits >> (PLANE // 2 * 8) & (0xF << PLANE % 2 * 4)
        elif ROWS.code == "uint8":
            bits = bits >> (PLANE * 8) & 0xFF
        else:
            bits = bits << (8 - PLANE * 8) & 0xFF00
            if ROWS.code == "e4m3":
                bits = bits & 0x8000 | bits >> 1 & 0x3F80
        return bits.to(tl.float16, bitcast=True)


@triton.jit
def step_and_low(scales, ROWS: tl.constexpr):
    """What the four bytes beside each row say: a value is `code * step + low`."""
    if is_integer(ROWS.code):
        return (scales << 16).to(tl.float32, bitcast=True), (scales & _HIGH_HALF).to(tl.float32, bitcast=True)
    else:
        return scales.to(tl.float32, bitcast=True), tl.zeros(scales.shape, tl.float32)


@triton.jit
def decode(words, step, low, ROWS: tl.constexpr):
    """The rows that words stand for, in float32."""
    planes = ()
    for plane in tl.static_range(ROWS.planes):
        unit = step * plane_unit(ROWS.code, plane)
        planes += (plane_of(words, ROWS, plane).to(tl.float32) * unit[:, None] + low[:, None],)
    return in_dim_order(planes)


@triton.jit
def in_dim_order(planes):
    """One, two or four planes of [rows, words], as [rows, dims]."""
    if len(planes) == 4:
        return tl.interleave(tl.interleave(planes[0], planes[2]), tl.interleave(planes[1], planes[3]))
    elif len(planes) == 2:
        return tl.interleave(planes[0], planes[1])
    else:
        return planes[0]


@triton.jit
def encode(x, DIM: tl.constexpr, ROWS: tl.constexpr):
    """Float32 rows as words and int32 scales, in a format of 8 bits or fewer."""
    if ROWS.planes == 4:
        codes, scales = _nibble_codes(x, DIM, ROWS.bits)
    elif ROWS.code == "uint8":
        codes, scales = _int8_codes(x, DIM)
    else:
        codes, scales = _fp8_codes(x, ROWS.code, ROWS.scaled)
    by_word = tl.reshape(codes, (x.shape[0], x.shape[1] // ROWS.planes, ROWS.planes))
    shifts = tl.arange(0, ROWS.planes) * (16 // ROWS.planes)
    return tl.sum(by_word << shifts[None, None, :], 2).to(tl.int16), scales


@triton.jit
def _alternate(x):
    """The even columns, and the odd."""
    return tl.split(tl.reshape(x, (x.shape[0], x.shape[1] // 2, 2)))


@triton.jit
def fold(words):
    """Words of 3-bit codes as the three int32 pieces [rows, groups] that hold each 32 dims."""
    low, high = _alternate(words.to(tl.int32))
    even, odd = _alternate(low | high << 16)
    a, c = _alternate(even)
    b, last = _alternate(odd)
    return a | (last & 0x11111111) << 3, b | (last & 0x22222222) << 2, c | (last & 0x44444444) << 1


@triton.jit
def unfold(a, b, c):
    last = a >> 3 & 0x11111111 | b >> 2 & 0x22222222 | c >> 1 & 0x44444444
    pieces = in_dim_order((a & 0x77777777, b & 0x77777777, c & 0x77777777, last))
    return tl.interleave(pieces.to(tl.int16), (pieces >> 16).to(tl.int16))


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
    low_bits = tl.where(low_bits < 0, low_bits + 0xFFFF, low_bits) & _HIGH_HALF  # down to a bfloat16
    low = low_bits.to(tl.float32, bitcast=True)
    step = tl.maximum((most - low) / 255, MIN_SCALE)
    step_bits = (step.to(tl.int32, bitcast=True) + 0xFFFF) >> 16  # up to a bfloat16
    per_step = 1 / (step_bits << 16).to(tl.float32, bitcast=True)
    codes = _nearest_integer((x - low[:, None]) * per_step[:, None])
    return codes & 0xFF, low_bits | step_bits & 0xFFFF


@triton.jit
def _nibble_codes(x, DIM: tl.constexpr, BITS: tl.constexpr):
    """The reference's fit, arranged so that its sums come in two rounds, with no waits within a round."""
    COVER: tl.constexpr = _cover(BITS)
    TOP: tl.constexpr = 2.0**BITS - 1
    real = tl.arange(0, x.shape[1])[None, :] < DIM
    least, most = _extremes(x, DIM)
    mean = tl.sum(tl.where(real, x, 0.0), 1) / DIM
    unit = tl.maximum((most - least) * (COVER / TOP), MIN_SCALE)
    per_unit = (1 / unit)[:, None]
    exact = (x - (least + (most - least) * ((1 - COVER) / 2))[:, None]) * per_unit
    codes = _nearest_integer(tl.where(real, tl.minimum(tl.maximum(exact, 0.0), TOP), 0.0))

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
