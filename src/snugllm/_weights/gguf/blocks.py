"""Takes each of GGUF's block types apart into the tables of a PackedMatrix. No value changes.

A block interleaves its codes, their high bits and its scales to suit a CPU's vector instructions. Here they
are sorted into columns, and kept apart so that a kernel can copy each in long runs.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from snugllm._config.gguf.tensor_types import TensorType
from snugllm._ops.packed import CODE_BITS, PackedMatrix, WeightCode
from snugllm._ops.reference.packed import pack_codes


class Blocks(NamedTuple):
    """Each tensor is [..., blocks, its entries in a block]. The names are PackedMatrix's."""

    code: WeightCode
    codes: Tensor
    scales: Tensor
    high_bits: Tensor | None = None
    mins: Tensor | None = None
    block_scales: Tensor | None = None
    block_mins: Tensor | None = None


def repack(stored: Tensor, kind: TensorType) -> PackedMatrix:
    """The matrix whose rows are these bytes."""
    blocks = _READERS[kind.name](torch.unflatten(stored, -1, (-1, kind.stored_bytes)))
    parts = blocks._asdict().items()
    tables: dict[str, Any] = {name: part.flatten(-2) for name, part in parts if isinstance(part, Tensor)}
    codes, bits = tables.pop("codes"), CODE_BITS[blocks.code]
    words = pack_codes(codes, 8 if blocks.code == "iq3" else bits)
    if "high_bits" in tables:
        tables["high_bits"] = pack_codes(tables["high_bits"], kind.bits - bits)
    return PackedMatrix(blocks.code, words, kind.weights // blocks.scales.shape[-1], **tables)


def _fields(octets: Tensor, bits: int, run: int) -> Tensor:
    """Of each `run` bytes, the lowest field of every byte, then the next field of every byte, and so on."""
    runs = torch.unflatten(octets, -1, (-1, run))
    return torch.cat([runs >> shift & 2**bits - 1 for shift in range(0, 8, bits)], dim=-1).flatten(-2)


def _as(octets: Tensor, dtype: torch.dtype) -> Tensor:
    return octets.reshape(math.prod(octets.shape)).clone().view(dtype).view(*octets.shape[:-1], -1)


def _half(octets: Tensor) -> Tensor:
    return _as(octets, torch.float16)


def _q4_0(block: Tensor) -> Blocks:
    scale, codes = block.split_with_sizes((2, 16), -1)
    return Blocks("uint4", _fields(codes, 4, 16), _half(scale))


def _q4_1(block: Tensor) -> Blocks:
    scale, offset, codes = block.split_with_sizes((2, 2, 16), -1)
    return Blocks("uint4", _fields(codes, 4, 16), _half(scale), mins=-_half(offset))


def _q5_0(block: Tensor) -> Blocks:
    scale, high, codes = block.split_with_sizes((2, 4, 16), -1)
    return Blocks("uint4", _fields(codes, 4, 16), _half(scale), _fields(high, 1, 1))


def _q5_1(block: Tensor) -> Blocks:
    scale, offset, high, codes = block.split_with_sizes((2, 2, 4, 16), -1)
    return Blocks("uint4", _fields(codes, 4, 16), _half(scale), _fields(high, 1, 1), -_half(offset))


def _q8_0(block: Tensor) -> Blocks:
    scale, codes = block.split_with_sizes((2, 32), -1)
    return Blocks("uint8", codes ^ 0x80, _half(scale))


def _q2_k(block: Tensor) -> Blocks:
    scales, codes, scale, least = block.split_with_sizes((16, 64, 2, 2), -1)
    return Blocks("uint2", _fields(codes, 2, 32), scales, block_scales=_half(scale), block_mins=_half(least))


def _q3_k(block: Tensor) -> Blocks:
    high, codes, low_scales, high_scales, scale = block.split_with_sizes((32, 64, 8, 4, 2), -1)
    scales = _less_32(_fields(low_scales, 4, 8), _fields(high_scales, 2, 4))
    return Blocks("uint2", _fields(codes, 2, 32), scales, _fields(high, 1, 32), block_scales=_half(scale))


def _q4_k(block: Tensor) -> Blocks:
    """Its eight scales and eight mins have 6 bits. The last four of each borrow the others' top bits."""
    scale, least, first_scales, first_mins, last, codes = block.split_with_sizes((2, 2, 4, 4, 4, 128), -1)
    scales = torch.cat([first_scales & 63, last & 15 | first_scales >> 6 << 4], dim=-1).view(torch.int8)
    mins = torch.cat([first_mins & 63, last >> 4 | first_mins >> 6 << 4], dim=-1).view(torch.int8)
    return Blocks("uint4", _fields(codes, 4, 32), scales, None, mins, _half(scale), _half(least))


def _q5_k(block: Tensor) -> Blocks:
    scales, high, codes = block.split_with_sizes((16, 32, 128), -1)
    return _q4_k(torch.cat([scales, codes], dim=-1))._replace(high_bits=_fields(high, 1, 32))


def _q6_k(block: Tensor) -> Blocks:
    codes, high, scales, scale = block.split_with_sizes((128, 64, 16, 2), -1)
    signed = scales.view(torch.int8)
    return Blocks("uint4", _fields(codes, 4, 64), signed, _fields(high, 2, 32), block_scales=_half(scale))


def _iq3_s(block: Tensor) -> Blocks:
    scale, points, ninth_bits, signs, scales = block.split_with_sizes((2, 64, 8, 32, 4), -1)
    both = _as(torch.stack([2 * _fields(scales, 4, 1) + 1, ninth_bits], dim=-1).flatten(-2), torch.int16)
    return Blocks("iq3", points, both, _fields(signs, 1, 1), block_scales=_half(scale))


def _iq4_nl(block: Tensor) -> Blocks:
    return _q4_0(block)._replace(code="iq4")


def _iq4_xs(block: Tensor) -> Blocks:
    scale, high_scales, low_scales, codes = block.split_with_sizes((2, 2, 4, 128), -1)
    scales = _less_32(_fields(low_scales, 4, 1), _fields(high_scales, 2, 1))
    return Blocks("iq4", _fields(codes, 4, 16), scales, block_scales=_half(scale))


def _less_32(low: Tensor, high: Tensor) -> Tensor:
    return (low | high << 4).view(torch.int8) - 32


_READERS: dict[str, Callable[[Tensor], Blocks]] = {
    **{"Q4_0": _q4_0, "Q4_1": _q4_1, "Q5_0": _q5_0, "Q5_1": _q5_1, "Q8_0": _q8_0},
    **{"Q2_K": _q2_k, "Q3_K": _q3_k, "Q4_K": _q4_k, "Q5_K": _q5_k, "Q6_K": _q6_k},
    **{"IQ3_S": _iq3_s, "IQ4_NL": _iq4_nl, "IQ4_XS": _iq4_xs},
}
