"""What a PackedMatrix means, in plain PyTorch."""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from snugllm._ops.packed import Matrix, PackedMatrix


def pack_codes(codes: Tensor, bits: int) -> Tensor:
    """uint8 [..., columns] to int32 [..., columns * bits / 32]."""
    if bits == 4:
        # Code 4a + 2b + c is nibble b of byte 2c + a.
        low, high = torch.unflatten(codes, -1, (-1, 2, 2, 2)).unbind(-2)
        codes = (low | high << 4).transpose(-1, -2).flatten(-3)
    return codes.contiguous().view(torch.int32)


def unpack_codes(words: Tensor, bits: int) -> Tensor:
    """The inverse of `pack_codes`."""
    octets = words.view(torch.uint8)
    if bits == 8:
        return octets
    octets = torch.unflatten(octets, -1, (-1, 2, 2)).transpose(-1, -2)
    return torch.stack([octets & 15, octets >> 4], dim=-2).flatten(-4)


def dequantize(matrix: Matrix, dtype: torch.dtype) -> Tensor:
    """The weights, worked out in float32 and rounded once. A plain matrix is only cast."""
    if not isinstance(matrix, PackedMatrix):
        return matrix.to(dtype)
    codes = unpack_codes(matrix.words, matrix.bits)

    def by_column(by_group: Tensor) -> Tensor:
        return by_group[..., None].expand(*by_group.shape, matrix.group).flatten(-2)[..., : codes.shape[-1]]

    if matrix.code == "e2m1":
        # With its sign at the top and the rest in the middle, a code is e4m3 for a 64th of its value.
        values = _from_e4m3((codes & 8) << 4 | (codes & 7) << 2).mul_(64)
    elif matrix.code == "e4m3":
        values = _from_e4m3(codes)
    else:
        values = codes.float().sub_(
            2 ** (matrix.bits - 1) if matrix.zeros is None else by_column(matrix.zeros)
        )
    if (scales := matrix.scales) is not None:
        values *= by_column(_from_e4m3(scales) if matrix.code == "e2m1" else scales.float())
    if matrix.row_scales is not None:
        values *= matrix.row_scales[..., None]
    if matrix.column_order is not None:
        places = matrix.column_order.long().unsqueeze(-2).expand_as(values)
        values = torch.empty_like(values).scatter_(-1, places, values)
    return values.to(dtype)


def map_rows(matrix: Matrix, select: Callable[[Tensor], Tensor]) -> Matrix:
    """Make the same selection from every tensor that has an entry for each row."""
    if not isinstance(matrix, PackedMatrix):
        return select(matrix)
    scales, zeros, row_scales = (
        None if part is None else select(part) for part in (matrix.scales, matrix.zeros, matrix.row_scales)
    )
    return replace(matrix, words=select(matrix.words), scales=scales, zeros=zeros, row_scales=row_scales)


def expert_of(stack: Matrix, expert: int) -> Matrix:
    """One matrix of a stack, as views."""
    matrix = map_rows(stack, lambda tensor: tensor[expert])
    if isinstance(matrix, PackedMatrix) and matrix.column_order is not None:
        return replace(matrix, column_order=matrix.column_order[expert])
    return matrix


def _from_e4m3(codes: Tensor) -> Tensor:
    return codes.view(torch.float8_e4m3fn).float()
