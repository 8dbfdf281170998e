"""The randomized Hadamard rotation of `CacheFormat.rotated`, on float32 tiles of [rows, dims]."""

import triton
import triton.language as tl


@triton.constexpr_function
def _stages(width):
    return (width & -width).bit_length() - 1


@triton.jit
def _signs(DIMS: tl.constexpr, WIDTH: tl.constexpr):
    """`formats.rotation_sign` of each dim, times the factor that keeps lengths unchanged."""
    mixed = (tl.arange(0, DIMS) + 1).to(tl.uint32) * 0x1E3779B1
    mixed = (mixed ^ mixed >> 15) * 0x2C1B3C6D
    SIZE: tl.constexpr = 2.0 ** (-0.5 * _stages(WIDTH))
    return tl.where(mixed >> 31 != 0, -SIZE, SIZE)[None, :]


@triton.jit
def _butterfly(x, DISTANCE: tl.constexpr):
    """Replace each pair (a, b) that lies DISTANCE apart with (a + b, a - b)."""
    pairs = tl.reshape(x, (x.shape[0], x.shape[1] // (2 * DISTANCE), 2, DISTANCE))
    sums = tl.sum(pairs, 2, keep_dims=True)
    twice_second = tl.arange(0, 2).to(tl.float32)[None, None, :, None] * 2
    return tl.reshape(sums - twice_second * pairs, x.shape)


@triton.jit
def _hadamard(x, WIDTH: tl.constexpr):
    for stage in tl.static_range(_stages(WIDTH)):
        x = _butterfly(x, 2**stage)
    return x


@triton.jit
def rotate(x, WIDTH: tl.constexpr):
    """WIDTH is the row's true width: the tile may be padded beyond it."""
    return _hadamard(x * _signs(x.shape[1], WIDTH), WIDTH)


@triton.jit
def unrotate(x, WIDTH: tl.constexpr):
    return _hadamard(x, WIDTH) * _signs(x.shape[1], WIDTH)
