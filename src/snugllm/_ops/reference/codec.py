"""Rows to codes and back, bit for bit as `CacheFormat` describes."""

import torch
from torch import Tensor

from snugllm._config.cache_formats import COVERS, MIN_SCALE, CacheFormat
from snugllm._ops.reference.numerics import cast

FLOAT_CODES = {
    "float32": torch.float32,
    "bfloat16": torch.bfloat16,
    "float16": torch.float16,
    "e4m3": torch.float8_e4m3fn,
    "e5m2": torch.float8_e5m2,
}
_HIGH_HALF = -0x10000  # the bits of a float32 that make a bfloat16


def encode(rows: Tensor, fmt: CacheFormat) -> tuple[Tensor, Tensor | None]:
    """Turn rows [..., width] into codes and int32 scales [...], in the types that `LayerCache` holds."""
    rows = cast(rows, torch.float32)
    if fmt.code not in FLOAT_CODES:
        return _encode_int8(rows) if fmt.bits == 8 else _encode_nibbles(rows, fmt.bits)

    code_type = FLOAT_CODES[fmt.code]
    if code_type is torch.float32:
        return rows, None
    largest, scales = torch.finfo(code_type).max, None
    if fmt.scaled:
        scale = _divide(rows.abs().amax(-1), largest).clamp(min=MIN_SCALE)
        rows, scales = rows / scale[..., None], scale.view(torch.int32)
    codes = rows.clamp(-largest, largest).to(code_type)
    return codes.view(torch.uint8) if fmt.bits == 8 else codes, scales


def decode(codes: Tensor, scales: Tensor | None, fmt: CacheFormat, dtype: torch.dtype) -> Tensor:
    """The rows that codes stand for, in the stored basis."""
    if scales is None:
        return cast(codes.view(FLOAT_CODES[fmt.code]) if fmt.bits == 8 else codes, dtype)

    wide = torch.promote_types(dtype, torch.float32)
    scales = scales[..., None]
    if fmt.code in FLOAT_CODES:
        rows = codes.view(FLOAT_CODES[fmt.code]).to(wide).mul_(scales.view(torch.float32))
    else:
        if fmt.bits == 3:
            codes = _unfold(codes)
        if fmt.bits <= 4:
            codes = torch.stack([codes & 15, codes >> 4], dim=-1).flatten(-2)
        step, low = (scales << 16).view(torch.float32), (scales & _HIGH_HALF).view(torch.float32)
        rows = codes.to(wide).mul_(step).add_(low)
    return cast(rows, dtype)


def _encode_int8(rows: Tensor) -> tuple[Tensor, Tensor]:
    least, most = rows.aminmax(dim=-1, keepdim=True)
    low = -_round_up_to_bfloat16(-least)
    step = _round_up_to_bfloat16(_divide(most - low, 255).clamp(min=MIN_SCALE))
    return ((rows - low) / step).round_().to(torch.uint8), _scale_bits(step, low)


def _encode_nibbles(rows: Tensor, bits: int) -> tuple[Tensor, Tensor]:
    cover, top = COVERS[bits], 2**bits - 1
    least, most = rows.aminmax(dim=-1, keepdim=True)
    extent = most - least
    unit = (extent * (cover / top)).clamp_(min=MIN_SCALE)
    exact = (rows - least.add_(extent, alpha=(1 - cover) / 2)).div_(unit)
    codes = exact.round().clamp_(0, top)

    # Least squares would shrink every row a little, and with it every score. The ones serve a constant row.
    exact -= exact.mean(-1, keepdim=True)
    gain = (exact * exact).sum(-1, keepdim=True).add_(1) / (exact * codes).sum(-1, keepdim=True).add_(1)
    step = unit.mul_(gain).bfloat16()
    low = torch.addcmul(rows, codes, step, value=-1).mean(-1, keepdim=True)
    nibbles = torch.add(codes[..., 0::2], codes[..., 1::2], alpha=16).to(torch.uint8)
    return _fold(nibbles) if bits == 3 else nibbles, _scale_bits(step, low)


def _fold(nibbles: Tensor) -> Tensor:
    """Move every fourth piece into the spare bits of the three before it."""
    *pieces, last = torch.unflatten(nibbles, -1, (-1, 4, 4)).unbind(-2)
    return torch.stack([piece | (last >> k & 0x11) << 3 for k, piece in enumerate(pieces)], -2).flatten(-3)


def _unfold(codes: Tensor) -> Tensor:
    a, b, c = torch.unflatten(codes, -1, (-1, 3, 4)).unbind(-2)
    last = a >> 3 & 0x11 | b >> 2 & 0x22 | c >> 1 & 0x44
    return torch.stack([a & 0x77, b & 0x77, c & 0x77, last], -2).flatten(-3)


def _scale_bits(step: Tensor, low: Tensor) -> Tensor:
    return torch.cat([step, low], dim=-1).bfloat16().view(torch.int32)[..., 0]


def _round_up_to_bfloat16(x: Tensor) -> Tensor:
    """The least bfloat16 that is no smaller, as a float32. Cutting bits off rounds towards zero."""
    bits = x.view(torch.int32)
    return (torch.where(x > 0, bits + 0xFFFF, bits) & _HIGH_HALF).view(torch.float32)


def _divide(x: Tensor, divisor: float) -> Tensor:
    """A true division. On a GPU, torch multiplies by the reciprocal of a plain number, which rounds twice."""
    return x / x.new_full((), divisor)
