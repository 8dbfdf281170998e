"""What a PackedMatrix means, in plain PyTorch."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from snugllm._ops.codebooks import codebook
from snugllm._ops.packed import Matrix, PackedMatrix


def pack_codes(codes: Tensor, bits: int) -> Tensor:
    """uint8 [..., columns] to int32 [..., columns * bits / 32]."""
    if bits < 8:
        # A word's even codes fill its first two bytes, and its odd codes the other two.
        runs = torch.unflatten(codes, -1, (-1, 4 // bits, 2, 2, 2))
        first, *others = (field for nibble in runs.unbind(-2) for field in nibble.unbind(-3))
        for place, field in enumerate(others, 1):
            first = first | field << bits * place
        codes = first.transpose(-1, -2).flatten(-3)
    return codes.contiguous().view(torch.int32)


def unpack_codes(words: Tensor, bits: int) -> Tensor:
    """The inverse of `pack_codes`."""
    octets = words.flatten().view(torch.uint8).view(*words.shape, 2, 2)
    if bits == 8:
        return octets.flatten(-3)
    octets = octets.transpose(-1, -2)
    shifts = (run + nibble for run in range(0, 4, bits) for nibble in (0, 4))
    fields = torch.stack([octets >> shift & 2**bits - 1 for shift in shifts], dim=-2)
    return torch.unflatten(fields, -2, (-1, 2)).transpose(-3, -4).flatten(-5)


def dequantize(matrix: Matrix, dtype: torch.dtype) -> Tensor:
    """The weights, worked out in float32 and rounded once. A plain matrix is only cast."""
    if not isinstance(matrix, PackedMatrix):
        return matrix.to(dtype)
    values = _code_values(matrix)
    scales, mins = group_factors(matrix)
    if scales is not None:
        values *= _by_column(matrix, scales)
    if mins is not None:
        values -= _by_column(matrix, mins)
    if matrix.row_scales is not None:
        values *= matrix.row_scales[..., None]
    if matrix.column_order is not None:
        places = matrix.column_order.long().unsqueeze(-2).expand_as(values)
        values = torch.empty_like(values).scatter_(-1, places, values)
    return values.to(dtype)


def group_factors(matrix: PackedMatrix) -> tuple[Tensor | None, Tensor | None]:
    """Each group's scale and min, in float32."""
    scales, mins = matrix.scales, matrix.mins
    if scales is None:
        return None, None
    if matrix.code == "e2m1":
        scales = _from_e4m3(scales)
    elif matrix.code == "iq3":
        scales = scales & 0xFF
    elif mins is None and matrix.block_mins is not None:
        scales, mins = scales & 15, scales >> 4

    def times(by_group: Tensor, by_block: Tensor | None) -> Tensor:
        if by_block is None:
            return by_group.float()
        return by_group.float() * by_block.repeat_interleave(matrix.block // matrix.group, dim=-1)

    return times(scales, matrix.block_scales), None if mins is None else times(mins, matrix.block_mins)


def _code_values(matrix: PackedMatrix) -> Tensor:
    """What the codes stand for before any scale, in float32."""
    codes = unpack_codes(matrix.words, 8 if matrix.code == "iq3" else matrix.bits)
    high = None if matrix.high_bits is None else unpack_codes(matrix.high_bits, matrix.high_width)
    if matrix.code == "e2m1":
        # With its sign at the top and the rest in the middle, a code is e4m3 for a 64th of its value.
        return _from_e4m3((codes & 8) << 4 | (codes & 7) << 2).mul_(64)
    if matrix.code == "e4m3":
        return _from_e4m3(codes)
    if (book := codebook(matrix.code, codes.device)) is None:
        zeros = matrix.midpoint if matrix.zeros is None else _by_column(matrix, matrix.zeros)
        return (codes if high is None else codes | high << matrix.bits).float().sub_(zeros)
    if book.ndim == 1:
        return book[codes.int()].float()
    assert matrix.scales is not None and high is not None
    ninth_bits = matrix.scales[..., None] >> torch.arange(8, 16, device=codes.device) & 1
    return book[codes + 256 * ninth_bits.flatten(-2)].flatten(-2) * (1 - 2 * high.float())


def _by_column(matrix: PackedMatrix, by_group: Tensor) -> Tensor:
    return by_group[..., None].expand(*by_group.shape, matrix.group).flatten(-2)[..., : matrix.shape[-1]]


def rounded_inputs(x: Tensor, code: str) -> Tensor:
    """What a product with 8-bit inputs sees of x, in float32. Each row's largest input sets its scale."""
    scales = x.float().abs().amax(-1, keepdim=True).clamp_(min=1e-20) / (448 if code == "e4m3" else 127)
    scaled = x.float() * (1 / scales)
    return scales * (scaled.to(torch.float8_e4m3fn).float() if code == "e4m3" else scaled.round())


def map_rows(matrix: Matrix, select: Callable[[Tensor], Tensor]) -> Matrix:
    """Make the same selection from every tensor that has an entry for each row."""
    if not isinstance(matrix, PackedMatrix):
        return select(matrix)
    selected: dict[str, Any] = {name: select(tensor) for name, tensor in matrix.row_tensors.items()}
    return replace(matrix, **selected)


def take_rows(matrix: Matrix, indices: Tensor, dtype: torch.dtype) -> Tensor:
    return dequantize(map_rows(matrix, lambda tensor: tensor.index_select(0, indices)), dtype)


def expert_of(stack: Matrix, expert: int) -> Matrix:
    """One matrix of a stack, as views."""
    matrix = map_rows(stack, lambda tensor: tensor[expert])
    if isinstance(matrix, PackedMatrix) and matrix.column_order is not None:
        return replace(matrix, column_order=matrix.column_order[expert])
    return matrix


def _from_e4m3(codes: Tensor) -> Tensor:
    return codes.view(torch.float8_e4m3fn).float()
