"""Changes of basis between the model's rows and the stored ones, on float32 tiles of [rows, dims].

`LayerCache` defines them. A `basis` is what `load_basis` gives, or None.
"""

import triton
import triton.language as tl

from snugllm._ops.gpu.info import padded


@triton.jit
def load_basis(bases, heads, live, DIM: tl.constexpr):
    """Some KV heads' channel scales and Householder vectors. Load them early: they are in main memory."""
    dims = tl.arange(0, padded(DIM))[None, :]
    pointers, mask = bases + heads[:, None] * (2 * DIM) + dims, live[:, None] & (dims < DIM)
    return tl.load(pointers, mask=mask, other=1.0), tl.load(pointers + DIM, mask=mask, other=0.0)


@triton.jit
def load_head_basis(bases, head, DIM: tl.constexpr):
    heads = head + tl.arange(0, 1)
    return load_basis(bases, heads, heads >= 0, DIM)


@triton.jit
def _reflect(x, householder):
    return x - tl.sum(x * householder, 1, keep_dims=True) * householder


@triton.jit
def to_stored(x, basis, DIM: tl.constexpr, ROTATED: tl.constexpr, QUERIES: tl.constexpr = False):
    """DIM is the rows' true width: the tile may be padded. Queries gain what keys lose."""
    if basis is not None:
        x = x * basis[0] if QUERIES else x / basis[0]
    if ROTATED:
        x = _hadamard(x * _signs(x.shape[1], DIM), DIM)
    if basis is not None:
        x = _reflect(x, basis[1])
    return x


@triton.jit
def from_stored(x, basis, DIM: tl.constexpr, ROTATED: tl.constexpr, IN_BULK: tl.constexpr = False):
    if basis is not None:
        x = _reflect(x, basis[1])
    factors = 1.0 if basis is None else basis[0]
    if ROTATED:
        x, factors = _hadamard(x, DIM, IN_BULK), factors * _signs(x.shape[1], DIM)
    return x * factors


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
def _butterfly_in_threads(x, DISTANCE: tl.constexpr):
    """The same, once each pair is moved into one thread. That takes fewer instructions, and more waits."""
    pairs = tl.reshape(x, (x.shape[0], x.shape[1] // (2 * DISTANCE), 2, DISTANCE))
    a, b = tl.split(tl.permute(pairs, (0, 1, 3, 2)))
    return tl.reshape(tl.permute(tl.join(a + b, a - b), (0, 1, 3, 2)), x.shape)


@triton.jit
def _hadamard(x, WIDTH: tl.constexpr, IN_BULK: tl.constexpr = False):
    for stage in tl.static_range(_stages(WIDTH)):
        x = _butterfly_in_threads(x, 2**stage) if IN_BULK else _butterfly(x, 2**stage)
    return x
