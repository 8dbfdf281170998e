"""What a PackedMatrix means, in plain PyTorch."""

import torch
from torch import Tensor

from snugllm._ops.packed import Matrix, PackedMatrix, WeightCode

_E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)  # the fourth bit is the sign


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


def code_values(code: WeightCode, device: torch.device) -> Tensor:
    """The number that each code stands for, as float32."""
    if code == "e2m1":
        return torch.tensor([*_E2M1, *(-value for value in _E2M1)], device=device)
    codes = torch.arange(16 if code == "uint4" else 256, device=device).to(torch.uint8)
    return codes.view(torch.float8_e4m3fn).float() if code == "e4m3" else codes.float()


def dequantize(matrix: Matrix, dtype: torch.dtype) -> Tensor:
    """The weights, worked out in float32 and rounded once. A plain matrix is only cast."""
    if not isinstance(matrix, PackedMatrix):
        return matrix.to(dtype)
    codes = unpack_codes(matrix.words, matrix.bits)

    def by_column(by_group: Tensor) -> Tensor:
        return by_group.repeat_interleave(matrix.group, dim=-1)[..., : codes.shape[-1]]

    if matrix.code == "e2m1":
        values = code_values("e2m1", codes.device)[codes.int()]
    elif matrix.code == "e4m3":
        values = codes.view(torch.float8_e4m3fn).float()
    else:
        values = codes.float().sub_(
            2 ** (matrix.bits - 1) if matrix.zeros is None else by_column(matrix.zeros)
        )
    if (scales := matrix.scales) is not None:
        values *= by_column((scales.view(torch.float8_e4m3fn) if matrix.code == "e2m1" else scales).float())
    if matrix.row_scales is not None:
        values *= matrix.row_scales[..., None]
    if matrix.column_order is not None:
        places = matrix.column_order.long().unsqueeze(-2).expand_as(values)
        values = torch.empty_like(values).scatter_(-1, places, values)
    return values.to(dtype)


def expert_of(stack: Matrix, expert: int) -> Matrix:
    """One matrix of a stack, as views."""
    if not isinstance(stack, PackedMatrix):
        return stack[expert]
    parts = stack.scales, stack.zeros, stack.row_scales, stack.column_order
    return PackedMatrix(
        stack.code,
        stack.words[expert],
        stack.group,
        *(None if part is None else part[expert] for part in parts),
    )
