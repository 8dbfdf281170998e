"""Changes of basis between the model's rows and the stored ones. `LayerCache` defines them.

Rows are [..., kv heads, any number, dim], in float32 or wider.
"""

from functools import cache

import torch
from torch import Tensor

from snugllm._config.cache_formats import CacheFormat, rotation_block, rotation_sign
from snugllm._ops.reference.numerics import cast


def to_stored(rows: Tensor, fmt: CacheFormat, basis: Tensor | None, *, queries: bool = False) -> Tensor:
    """Queries gain what keys lose, so that their products stay the same."""
    if basis is None:
        return rotate(rows, fmt)
    channel_scales, householder = _parts(basis, rows)
    scaled = rows * channel_scales if queries else rows / channel_scales
    return _reflect(rotate(scaled, fmt), householder)


def from_stored(rows: Tensor, fmt: CacheFormat, basis: Tensor | None) -> Tensor:
    if basis is None:
        return rotate(rows, fmt, back=True)
    channel_scales, householder = _parts(basis, rows)
    return rotate(_reflect(rows, householder), fmt, back=True).mul_(channel_scales)


def rotate(rows: Tensor, fmt: CacheFormat, *, back: bool = False) -> Tensor:
    if not fmt.rotated:
        return rows
    matrix = _rotation(rows.shape[-1], rows.device, rows.dtype)
    return rows @ (matrix.T if back else matrix)


def _parts(basis: Tensor, rows: Tensor) -> tuple[Tensor, ...]:
    return cast(basis, rows.dtype).split_with_sizes((1, 1), dim=1)


def _reflect(rows: Tensor, householder: Tensor) -> Tensor:
    return torch.addcmul(rows, (rows * householder).sum(-1, keepdim=True), householder, value=-1)


@cache
def _rotation(width: int, device: torch.device, dtype: torch.dtype) -> Tensor:
    block = rotation_block(width)
    hadamard = torch.ones(1, 1, dtype=torch.float64)
    while len(hadamard) < block:
        hadamard = torch.kron(torch.tensor([[1, 1], [1, -1]]), hadamard)
    signs = torch.tensor([[rotation_sign(dim)] for dim in range(width)])
    matrix: Tensor = signs * torch.kron(torch.eye(width // block), hadamard) / block**0.5
    return matrix.to(device, dtype)
