"""The tensors in which each library stores a quantized matrix, and the PackedMatrix that they amount to."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from snugllm._config.model.schemes import BITSANDBYTES, PER_TENSOR, Scheme
from snugllm._errors import ConfigError
from snugllm._ops.packed import PackedMatrix
from snugllm._ops.reference.packed import pack_codes, unpack_codes

Shape = tuple[int, ...]

FLOATS = ("BF16", "F16", "F32", "F64")


class Part(NamedTuple):
    """What one tensor may look like. Libraries differ on dims of 1, so those do not count."""

    dtypes: tuple[str, ...]
    shapes: tuple[Shape, ...]  # with none, any will do
    required: bool = True
    used: bool = True

    def has_shape(self, shape: Shape) -> bool:
        return not self.shapes or _squeezed(shape) in map(_squeezed, self.shapes)


def unused(dtypes: tuple[str, ...], *shapes: Shape) -> Part:
    return Part(dtypes, shapes, required=False, used=False)


def stored_parts(scheme: Scheme, shape: Shape) -> dict[str, Part]:
    """The tensors of a matrix, or of a stack of experts, by their last name."""
    if scheme.storage in BITSANDBYTES:
        return _bitsandbytes_parts(scheme, shape)
    stack, (rows, columns) = shape[:-2], shape[-2:]
    grid_rows, groups = scheme.grid(rows, columns)
    row_words, column_words = (-(-count * scheme.bits // 32) for count in (rows, columns))
    # A stack has one value for all, one for each expert, or one for each expert's gate and up.
    whole = ((), stack, (*stack, 2)) if stack else ((),)
    grid = whole if scheme.block == PER_TENSOR else ((*stack, grid_rows, groups),)

    def part(dtype: str, *dims: int) -> Part:
        return Part((dtype,), ((*stack, *dims),))

    def zeros(*shapes: Shape) -> Part:
        return Part(("I32", "I8", "F8_E4M3"), shapes, not scheme.symmetric, not scheme.symmetric)

    order = part("I32", columns)._replace(required=scheme.reordered)
    if scheme.storage in ("awq", "gptq", "gptq_v2"):
        awq = scheme.storage == "awq"
        return {
            "qweight": part("I32", columns, row_words) if awq else part("I32", column_words, rows),
            "scales": Part(FLOATS, ((*stack, groups, rows),)),
            "qzeros": zeros((*stack, groups, row_words))._replace(dtypes=("I32",)),
            "g_idx": order,
        }

    scales = Part(("F8_E4M3",) if scheme.code == "e2m1" else FLOATS, grid)
    own = {
        "packed-int": {"weight_packed": part("I32", rows, column_words)},
        "int8": {"weight": part("I8", rows, columns)},
        "gemma": {"weight": part("I8" if scheme.bits == 8 else "U8", rows, columns * scheme.bits // 8)},
        "fp8": {"weight": part("F8_E4M3", rows, columns)},
        "nvfp4": {
            "weight_packed": part("U8", rows, columns // 2),
            "weight_global_scale": Part(FLOATS, whole),
        },
        "modelopt-nvfp4": {"weight": part("U8", rows, columns // 2), "weight_scale_2": Part(FLOATS, whole)},
    }[scheme.storage]
    own |= {
        "weight_scale": scales,
        "weight_zero_point": zeros((*stack, row_words, groups), *grid),
        "weight_g_idx": order,
        "weight_shape": unused(("I64", "I32"), (len(shape),), (*stack, 2)),
        "input_scale": unused(FLOATS, *whole),
        "input_global_scale": unused(FLOATS, *whole),
        "input_zero_point": unused(("I8", "F8_E4M3"), *whole),
    }
    if scheme.rounds_activations:
        step = Part(FLOATS, ((),), required=False)
        own |= {"input_scale": step, "output_scale": step, "output_zero_point": unused(("I8",), ())}
    return own


def _bitsandbytes_parts(scheme: Scheme, shape: Shape) -> dict[str, Part]:
    """bitsandbytes.py turns these into the parts that the other libraries store."""
    if scheme.bits == 8:
        order = Part(("U8",), ((),), required=False)
        return {"weight": Part(("I8",), (shape,)), "SCB": Part(FLOATS, (shape[:-1],)), "weight_format": order}
    lengths = tuple((math.prod(shape) // 2 // size,) for size in (1, 2, 4))
    return {
        "weight": Part(("U8", "I8", *FLOATS), lengths),
        "absmax": Part(("U8", *FLOATS), ()),
        "quant_map": unused(FLOATS, (16,)),
        "nested_absmax": Part(FLOATS, (), required=False),
        "nested_quant_map": Part(FLOATS, ((256,),), required=False),
        f"{scheme.storage}_state": Part(("U8",), ()),
    }


def normalize(
    module: str, scheme: Scheme, shape: Shape, parts: Mapping[str, Tensor], dtype: torch.dtype
) -> PackedMatrix:
    """Turn the used `stored_parts` of a module into the one layout, on the device that they are on."""
    if scheme.storage in ("awq", "gptq", "gptq_v2"):
        words, scales, zeros = _from_columns(scheme, shape, parts)
    else:
        words, scales, zeros = _from_rows(scheme, shape, parts)

    matrix = PackedMatrix(scheme.code, words.contiguous(), scheme.group(shape[-1]))
    matrix = replace(matrix, eight_bit_inputs=scheme.eight_bit_inputs)
    if scheme.bits > matrix.bits:  # such codes have a byte each so far
        matrix = with_codes(matrix, words.view(torch.uint8), scheme.bits)
    if scheme.code == "e2m1":
        factor = (
            parts["weight_scale_2"] if "weight_scale_2" in parts else 1 / parts["weight_global_scale"].float()
        )
        row_scales = _by_row(factor.float(), shape, 0, 1)[..., 0]
        matrix = replace(matrix, scales=scales, row_scales=row_scales.contiguous())
    elif matrix.group:
        matrix = replace(matrix, scales=scales.to(dtype), zeros=zeros)
    else:
        matrix = replace(matrix, row_scales=scales[..., 0].float().contiguous())

    column_groups = parts.get("g_idx", parts.get("weight_g_idx"))
    if column_groups is None or not scheme.block[1]:
        return matrix
    return _grouped(module, matrix, column_groups.view(*shape[:-2], -1))


def with_codes(matrix: PackedMatrix, codes: Tensor, bits: int) -> PackedMatrix:
    """The matrix with these codes. What does not fit in its words goes to the high bits."""
    high = pack_codes(codes >> matrix.bits, bits - matrix.bits) if bits > matrix.bits else None
    return replace(matrix, words=pack_codes(codes & 2**matrix.bits - 1, matrix.bits), high_bits=high)


def _from_rows(
    scheme: Scheme, shape: Shape, parts: Mapping[str, Tensor]
) -> tuple[Tensor, Tensor, Tensor | None]:
    """The words, scales and zeros of compressed-tensors and ModelOpt."""
    codes = parts["weight_packed" if "weight_packed" in parts else "weight"].view(*shape[:-1], -1)
    words = (_unsigned(codes) if codes.dtype is torch.int8 else codes).view(torch.int32)
    groups = scheme.grid(*shape[-2:])[1]
    scales = parts["weight_scale"].view(torch.uint8) if scheme.code == "e2m1" else parts["weight_scale"]
    zeros = parts.get("weight_zero_point")
    if zeros is not None and zeros.dtype is torch.int32:  # packed down the rows
        columnwise = zeros.view(*shape[:-2], -1, groups).mT
        zeros = _from_stream(columnwise, scheme.bits)[..., : shape[-2]].mT
    elif zeros is not None:
        zeros = _by_row((zeros.int() + 2 ** (scheme.bits - 1)).byte(), shape, scheme.block[0], groups)
    return _interleaved(words, scheme.bits), _by_row(scales, shape, scheme.block[0], groups), zeros


def _from_columns(
    scheme: Scheme, shape: Shape, parts: Mapping[str, Tensor]
) -> tuple[Tensor, Tensor, Tensor | None]:
    """The words, scales and zeros of AWQ and GPTQ, which store the transpose."""
    stack, rows, bits = shape[:-2], shape[-2], scheme.bits
    scales = parts["scales"].view(*stack, -1, rows).mT
    zeros = parts["qzeros"].view(*stack, scales.shape[-1], -1) if "qzeros" in parts else None
    if scheme.storage == "awq":  # its words have our order of codes, but run down the rows
        words = pack_codes(unpack_codes(parts["qweight"], bits)[..., :rows].mT, bits)
        zeros = None if zeros is None else unpack_codes(zeros, bits)
    else:
        words = _interleaved(parts["qweight"].view(*stack, -1, rows).mT, bits)
        if zeros is not None:  # GPTQ's first format stores every zero less one
            less_one = scheme.storage == "gptq"
            if 32 % bits == 0:  # it subtracts before it packs, so a zero of 0 borrows from its neighbour
                zeros = _from_stream(zeros + (2**32 - 1) // (2**bits - 1) * less_one, bits)
            else:
                zeros = _from_stream(zeros, bits) + less_one & 2**bits - 1
    return words, scales, None if zeros is None else zeros[..., :rows].mT


def _from_stream(words: Tensor, bits: int) -> Tensor:
    """A byte for each code of a stream of bits, low bits first. `bits` bytes hold eight codes."""
    octets = words.flatten().view(torch.uint8).view(*words.shape[:-1], -1)
    octets = functional.pad(octets, (0, -octets.shape[-1] % bits)).view(*words.shape[:-1], -1, bits)
    codes = []
    for at, shift in (divmod(index * bits, 8) for index in range(8)):
        code = octets[..., at] >> shift
        codes.append((code | octets[..., at + 1] << 8 - shift if shift + bits > 8 else code) & 2**bits - 1)
    return torch.stack(codes, dim=-1).flatten(-2)


def _interleaved(words: Tensor, bits: int) -> Tensor:
    """From codes in order, low bits first, to PackedMatrix's order: even ones in a word's low half.

    Codes that do not divide a word get a byte each.
    """
    if bits not in (4, 8):
        return pack_codes(_from_stream(words, bits), 2 if bits == 2 else 8)
    words = words.flatten().view(words.shape)  # unlike `contiguous`, this also resets a stride of a dim of 1
    if bits == 4:
        for distance, mask in (4, 0x00F000F0), (8, 0x0000FF00):
            difference = (words >> distance).bitwise_xor_(words).bitwise_and_(mask)
            words = (difference << distance).bitwise_xor_(difference).bitwise_xor_(words)
    return words


def _unsigned(codes: Tensor) -> Tensor:
    return codes.view(torch.uint8) ^ 0x80


def _by_row(values: Tensor, shape: Shape, block_rows: int, groups: int) -> Tensor:
    """[..., rows, groups], from values that several rows may share."""
    stack, rows = shape[:-2], shape[-2]
    if values.numel() == 1:
        return values.view(()).expand(*stack, rows, 1)
    values = values.view(*stack, -1, groups)
    return values.repeat_interleave(block_rows or rows // values.shape[-2], dim=-2)[..., :rows, :]


def _grouped(module: str, matrix: PackedMatrix, column_groups: Tensor) -> PackedMatrix:
    """Bring the columns of each group together."""
    runs = torch.arange(matrix.shape[-1], device=column_groups.device) // matrix.group
    if (column_groups == runs).all() or (column_groups == -1).all():  # -1 is compressed-tensors' "unset"
        return matrix
    in_order, order = column_groups.sort(stable=True)
    if (in_order != runs).any():
        raise ConfigError(
            f"The g_idx of {module} does not put its columns in groups of {matrix.group}. "
            "Use the original weights that go with its config.json."
        )
    codes = unpack_codes(matrix.words, matrix.bits)
    if matrix.high_bits is not None:
        codes = codes | unpack_codes(matrix.high_bits, matrix.high_width) << matrix.bits
    codes = codes.gather(-1, order.unsqueeze(-2).expand_as(codes))
    return replace(with_codes(matrix, codes, matrix.bits + matrix.high_width), column_order=order.int())


def _squeezed(shape: Shape) -> Shape:
    return tuple(size for size in shape if size != 1)
