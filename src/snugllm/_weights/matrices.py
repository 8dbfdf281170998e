"""Rearranging matrices at load, whether they are packed or plain."""

import logging
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, cast

import torch
from torch import Tensor

from snugllm._ops.packed import Matrix, PackedMatrix, WeightCode
from snugllm._ops.reference.packed import dequantize, map_rows, pack_codes, unpack_codes

logger = logging.getLogger(__name__)

_E4M3_MAX = 448.0
_BLOCK_WEIGHTS = 2**24  # bounds the float32 temporaries


def can_join(first: Matrix, second: Matrix) -> bool:
    """Whether one product can serve both."""
    if not _same_layout(first, second):
        return False
    orders = [m.column_order for m in (first, second) if isinstance(m, PackedMatrix)]
    given = [order for order in orders if order is not None]
    return not given or (len(given) == 2 and torch.equal(*given))


def join(matrices: Sequence[Matrix]) -> Matrix:
    """The rows of matrices that `can_join`, in one."""
    return matrices[0] if len(matrices) == 1 else _merged(matrices, torch.cat)


def stack_experts(name: str, experts: Sequence[Sequence[Matrix]], dtype: torch.dtype) -> Matrix:
    """Join each expert's matrices, and stack the experts. A stack has one layout, so a mix is unpacked."""
    if not all(_same_layout(experts[0][0], own[0]) and can_join(own[0], own[-1]) for own in experts):
        logger.warning("The parts of %s are not quantized alike, so they are held unpacked.", name)
        return torch.stack([torch.cat([dequantize(part, dtype) for part in own]) for own in experts])
    joined = [join(own) for own in experts]
    stack = _merged(joined, torch.stack)
    orders = [matrix.column_order for matrix in joined if isinstance(matrix, PackedMatrix)]
    if isinstance(stack, Tensor) or all(order is None for order in orders):
        return stack
    natural = torch.arange(stack.shape[-1], dtype=torch.int32, device=stack.words.device)
    return replace(stack, column_order=torch.stack([natural if o is None else o for o in orders]))


def split_order(matrix: Matrix) -> tuple[Matrix, Tensor | None]:
    """The matrix as it is stored, and the order in which it then wants its inputs."""
    if isinstance(matrix, Tensor) or matrix.column_order is None:
        return matrix, None
    return replace(matrix, column_order=None), matrix.column_order


def reorder_rows(matrix: Matrix, order: Tensor) -> Matrix:
    """Make a matrix give its outputs in this order. Gate and up, if it holds both, are each reordered."""
    return map_rows(matrix, lambda tensor: reordered(tensor, order))


def reordered(tensor: Tensor, order: Tensor) -> Tensor:
    """`reorder_rows` for one tensor [..., rows, *], given an order [..., width]."""
    rows, width = tensor.shape[order.ndim - 1], order.shape[-1]
    places = torch.cat([order.long() + start for start in range(0, rows, width)], dim=-1)
    if tensor.ndim > order.ndim:
        places = places[..., None].expand_as(tensor)
    return tensor.gather(order.ndim - 1, places)


def scale_rows(matrix: Matrix, count: int, factor: float) -> None:
    """Multiply the first `count` rows by a power of two, in place."""
    if isinstance(matrix, Tensor):
        matrix[..., :count, :] *= factor
    elif matrix.row_scales is not None:
        matrix.row_scales[..., :count] *= factor
    else:
        floats = (matrix.block_scales, matrix.block_mins) if matrix.block else (matrix.scales, matrix.mins)
        for table in floats:
            if table is not None:
                table[..., :count, :] *= factor


def copy_in_runs(destination: Tensor, source: Tensor) -> None:
    """A change of dtype on the way to a GPU takes a temporary in the host, which this bounds."""
    rows = max(_BLOCK_WEIGHTS // destination[0].numel(), 1)
    for target, run in zip(torch.split(destination, rows), torch.split(source, rows), strict=True):
        target.copy_(run)


def built_in_runs(shape: tuple[int, ...], build: Callable[[slice], PackedMatrix]) -> PackedMatrix:
    """A matrix from runs of its rows, or a stack from runs of its experts, which bounds the temporaries."""
    step = max(_BLOCK_WEIGHTS // math.prod(shape[1:]), 1)
    matrix = build(slice(0, min(step, shape[0])))
    if step >= shape[0]:
        return matrix
    whole = cast(PackedMatrix, map_rows(matrix, lambda part: part.new_empty(shape[0], *part.shape[1:])))
    for start in range(0, shape[0], step):
        run = slice(start, min(start + step, shape[0]))
        for name, part in (build(run) if start else matrix).row_tensors.items():
            getattr(whole, name)[run] = part
    return whole


def quantize_rows(weight: Tensor, code: WeightCode) -> PackedMatrix:
    """Round to e4m3 or uint8, with each row scaled to its range."""
    floats = code == "e4m3"
    codes = torch.empty_like(weight, dtype=torch.float8_e4m3fn if floats else torch.uint8)
    scales, most = weight.new_empty(weight.shape[:-1], dtype=torch.float32), _E4M3_MAX if floats else 127
    step = max(_BLOCK_WEIGHTS // weight.shape[-1], 1)
    for start in range(0, scales.numel(), step):
        rows = slice(start, start + step)
        block = weight.flatten(0, -2)[rows].float()
        scale = (block.abs().amax(-1) / most).clamp_(min=torch.finfo(torch.float32).tiny)
        block = (block / scale[:, None]).clamp_(-most, most)
        codes.flatten(0, -2)[rows] = block if floats else block.round_().add_(128)
        scales.view(-1)[rows] = scale
    return PackedMatrix(code, codes.view(torch.int32), row_scales=scales)


def split_nibbles(matrix: PackedMatrix) -> tuple[PackedMatrix, Tensor]:
    """An int8 matrix with row scales, as one of its codes' high bits, and `Ops.refined_argmax`'s low bits."""
    assert matrix.row_scales is not None
    steps, (rows, columns) = matrix.row_scales * 16, matrix.shape
    low_bits = matrix.words.new_empty((rows, columns // 2), dtype=torch.uint8)

    def high_bits(run: slice) -> PackedMatrix:
        codes = unpack_codes(matrix.words[run], 8)
        first, second = codes.chunk(2, dim=1)
        low_bits[run] = first & 15 | second << 4
        return PackedMatrix("uint4", pack_codes(codes >> 4, 4), row_scales=steps[run])

    return built_in_runs(matrix.shape, high_bits), low_bits


def _same_layout(first: Matrix, second: Matrix) -> bool:
    if isinstance(first, Tensor) or isinstance(second, Tensor):
        return isinstance(first, Tensor) and isinstance(second, Tensor)
    layouts = {(m.code, m.group, m.high_width, m.eight_bit_inputs, *m.row_tensors) for m in (first, second)}
    return len(layouts) == 1


def _merged(matrices: Sequence[Matrix], merge: Callable[[list[Tensor]], Tensor]) -> Matrix:
    """Merge what the rows of alike matrices hold. The first one's column order stays."""
    first = matrices[0]
    if isinstance(first, Tensor):
        return merge(cast(list[Tensor], list(matrices)))
    merged: dict[str, Any] = {
        name: merge([getattr(matrix, name) for matrix in matrices]) for name in first.row_tensors
    }
    return replace(first, **merged)
