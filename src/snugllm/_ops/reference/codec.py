"""Rows to codes and back, bit for bit as `CacheFormat` describes."""

from functools import cache

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from snugllm._cache.formats import MIN_SCALE, CacheFormat, rotation_block, rotation_sign
from snugllm._ops.reference.numerics import cast, widen

_FLOAT_CODES = {
    "float32": torch.float32,
    "bfloat16": torch.bfloat16,
    "float16": torch.float16,
    "e4m3": torch.float8_e4m3fn,
    "e5m2": torch.float8_e5m2,
}
_HIGH_HALF = -0x10000  # the bits of a float32 that make a bfloat16


def encode(rows: Tensor, fmt: CacheFormat) -> tuple[Tensor, Tensor | None]:
    """Turn rows [..., width] into codes and int32 scales [...], in the types that `LayerCache` holds."""
    if fmt.rotated:
        rows = widen(rows)
        rows = rows @ _rotation(rows)
    rows = cast(rows, torch.float32)
    if fmt.code not in _FLOAT_CODES:
        return _encode_integers(rows, fmt.bits)

    code_type = _FLOAT_CODES[fmt.code]
    if code_type is torch.float32:
        return rows, None
    largest, scales = torch.finfo(code_type).max, None
    if fmt.scaled:
        scale = _divide(rows.abs().amax(-1), largest).clamp(min=MIN_SCALE)
        rows, scales = rows / scale[..., None], scale.view(torch.int32)
    codes = rows.clamp(-largest, largest).to(code_type)
    return codes.view(torch.uint8) if fmt.bits == 8 else codes, scales


def decode(codes: Tensor, scales: Tensor | None, fmt: CacheFormat, dtype: torch.dtype) -> Tensor:
    """The rows that codes stand for, with any rotation undone."""
    if scales is None:
        return cast(codes.view(_FLOAT_CODES[fmt.code]) if fmt.bits == 8 else codes, dtype)

    wide = torch.promote_types(dtype, torch.float32)
    scales = scales[..., None]
    if fmt.code in _FLOAT_CODES:
        rows = codes.view(_FLOAT_CODES[fmt.code]).to(wide).mul_(scales.view(torch.float32))
    else:
        if fmt.bits == 4:
            codes = torch.stack([codes & 15, codes >> 4], dim=-1).flatten(-2)
        step, low = (scales << 16).view(torch.float32), (scales & _HIGH_HALF).view(torch.float32)
        rows = codes.to(wide).mul_(step).add_(low)
    if fmt.rotated:
        rows = rows @ _rotation(rows).T
    return cast(rows, dtype)


def _encode_integers(rows: Tensor, bits: int) -> tuple[Tensor, Tensor]:
    top_code = 2**bits - 1
    least, most = rows.aminmax(dim=-1, keepdim=True)
    low = -_round_up_to_bfloat16(-least)
    step = _round_up_to_bfloat16(_divide(most - low, top_code).clamp(min=MIN_SCALE))
    codes = ((rows - low) / step).round_().to(torch.uint8)
    if bits == 4:
        codes = codes[..., 0::2] | codes[..., 1::2] << 4
    scales = low.view(torch.int32) | (step.view(torch.int32) >> 16) & 0xFFFF
    return codes, scales[..., 0]


def _round_up_to_bfloat16(x: Tensor) -> Tensor:
    """The least bfloat16 that is no smaller, as a float32. Cutting bits off rounds towards zero."""
    bits = x.view(torch.int32)
    return (torch.where(x > 0, bits + 0xFFFF, bits) & _HIGH_HALF).view(torch.float32)


def _divide(x: Tensor, divisor: float) -> Tensor:
    """A true division. On a GPU, torch multiplies by the reciprocal of a plain number, which rounds twice."""
    return x / x.new_full((), divisor)


def _rotation(rows: Tensor) -> Tensor:
    return torch.from_numpy(_rotation_matrix(rows.shape[-1])).to(rows.device, rows.dtype)


@cache
def _rotation_matrix(width: int) -> NDArray[np.float64]:
    block = rotation_block(width)
    hadamard = np.ones((1, 1))
    while len(hadamard) < block:
        hadamard = np.block([[hadamard, hadamard], [hadamard, -hadamard]])
    signs = np.array([[rotation_sign(dim)] for dim in range(width)])
    matrix: NDArray[np.float64] = signs * np.kron(np.eye(width // block), hadamard) / np.sqrt(block)
    return matrix
