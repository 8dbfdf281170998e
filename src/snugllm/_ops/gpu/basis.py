"""Changes of basis between the model's rows and the stored ones, on float32 tiles of [rows, dims].

`LayerCache` defines them. A `basis` is what `load_basis` gives, or None.
"""

import triton
import triton.language as tl

from snugllm._ops.gpu.info import padded
from snugllm._ops.gpu.rotation import rotate, unrotate


@triton.jit
def load_basis(bases, heads, live, DIM: tl.constexpr):
    """The spread and the mirror of some KV heads. Load them early: they come from main memory."""
    dims = tl.arange(0, padded(DIM))[None, :]
    pointers, mask = bases + heads[:, None] * (2 * DIM) + dims, live[:, None] & (dims < DIM)
    return tl.load(pointers, mask=mask, other=1.0), tl.load(pointers + DIM, mask=mask, other=0.0)


@triton.jit
def load_head_basis(bases, head, DIM: tl.constexpr):
    heads = head + tl.arange(0, 1)
    return load_basis(bases, heads, heads >= 0, DIM)


@triton.jit
def _reflect(x, mirror):
    return x - tl.sum(x * mirror, 1, keep_dims=True) * mirror


@triton.jit
def to_stored(x, basis, DIM: tl.constexpr, ROTATED: tl.constexpr, QUERIES: tl.constexpr = False):
    if basis is not None:
        x = x * basis[0] if QUERIES else x / basis[0]
    if ROTATED:
        x = rotate(x, DIM)
    if basis is not None:
        x = _reflect(x, basis[1])
    return x


@triton.jit
def from_stored(x, basis, DIM: tl.constexpr, ROTATED: tl.constexpr):
    if basis is not None:
        x = _reflect(x, basis[1])
    if ROTATED:
        x = unrotate(x, DIM)
    if basis is not None:
        x *= basis[0]
    return x
