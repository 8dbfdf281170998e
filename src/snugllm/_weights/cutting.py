"""Takes a rank's part of stored tensors. They are mapped into memory, so the rest is never read."""

import math
from collections.abc import Mapping
from dataclasses import replace
from fractions import Fraction
from typing import Any

import torch
from torch import Tensor

from snugllm._config.model.schemes import Scheme
from snugllm._config.model.split import Cut
from snugllm._errors import ConfigError
from snugllm._ops.packed import PackedMatrix
from snugllm._weights.storage import Shape

Unit = int | Fraction  # a word holds ten and two thirds codes of 3 bits


def cut_plain(tensor: Tensor, cut: Cut) -> Tensor:
    """A matrix, a stack of them or a bias."""
    if tensor.ndim > 1:
        return _take(tensor, -1 if cut.side == "columns" else -2, cut)
    if cut.side == "rows":
        return _take(tensor, 0, cut)
    # The ranks' products are summed, so only the first adds the bias.
    return tensor if cut.runs[0].start == 0 else torch.zeros_like(tensor)


def cut_quantized(
    module: str, scheme: Scheme, shape: Shape, parts: Mapping[str, Tensor], cut: Cut
) -> tuple[Scheme, dict[str, Tensor]]:
    """The `stored_parts` of a module, as they would be had the rank's part been stored by itself."""
    stack, (rows, columns) = shape[:-2], shape[-2:]
    (block_rows, group), groups = scheme.block, scheme.grid(rows, columns)[1]
    by_columns, per_word = cut.side == "columns", Fraction(32, scheme.bits)
    if by_columns and cut.runs[0].start % (group or 1):
        raise ConfigError(
            f"A rank's part of {module} is not whole groups of {group}. Use a smaller tensor_parallel_size."
        )

    def own(tensor: Tensor, row_unit: Unit, column_unit: Unit, transposed: bool = False) -> Tensor:
        """Each element stands for this many of the matrix's rows and columns. 0 is all of them."""
        unit = column_unit if by_columns else row_unit
        if not unit:
            return tensor
        if any(run.start % unit for run in cut.runs):
            raise ConfigError(
                f"A rank's part of {module} is not whole words. Use a smaller tensor_parallel_size."
            )
        grid = -(-rows // row_unit), -(-columns // (column_unit or columns))
        tensor = tensor.view(*stack, *(grid[::-1] if transposed else grid))
        return _take(tensor, -1 if by_columns != transposed else -2, cut, unit).contiguous()

    def part(name: str, tensor: Tensor) -> Tensor:
        if name.endswith("g_idx"):
            if not by_columns:
                return tensor
            indices = _take(tensor.view(*stack, columns), -1, cut)
            return indices.where(indices < 0, indices - cut.runs[0].start // (group or columns))
        if name == "qweight":
            return (
                own(tensor, per_word, 1, True) if scheme.storage == "awq" else own(tensor, 1, per_word, True)
            )
        if name in ("scales", "qzeros"):
            return own(tensor, per_word if name == "qzeros" else 1, group, True)
        if name in ("weight", "weight_packed"):
            return own(tensor, 1, 8 * tensor.element_size() // scheme.bits)
        if name not in ("weight_scale", "weight_zero_point") or not block_rows:
            return tensor  # one value for a whole matrix
        if tensor.dtype is torch.int32:
            return own(tensor, per_word, group)
        if block_rows > 1:  # a border may lie inside a block, so each row gets its own scales
            tensor = tensor.view(*stack, -1, groups).repeat_interleave(block_rows, -2)[..., :rows, :]
        return own(tensor, 1, group)

    scheme_of_parts = replace(scheme, block=(min(block_rows, 1), group))
    return scheme_of_parts, {name: part(name, tensor) for name, tensor in parts.items()}


def cut_columns(matrix: PackedMatrix, run: range) -> PackedMatrix:
    """Whole groups of a matrix without row scales. A block that is cut becomes several shorter ones."""

    def own(table: Tensor) -> Tensor:
        columns = matrix.shape[-1] // table.shape[-1]
        unit = math.gcd(columns, run.start, run.stop)
        return table.repeat_interleave(columns // unit, -1)[..., run.start // unit : run.stop // unit].clone()

    tables: dict[str, Any] = {name: own(table) for name, table in matrix.row_tensors.items()}
    return replace(matrix, **tables)


def _take(tensor: Tensor, dim: int, cut: Cut, unit: Unit = 1) -> Tensor:
    parts = [tensor.narrow(dim, run.start // unit, -(-len(run) // unit)) for run in cut.runs]
    return parts[0] if len(parts) == 1 else torch.cat(parts, dim)
