"""Turns the codes of a PackedMatrix into numbers, in Triton."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from snugllm._ops.gpu.info import GpuInfo, cdiv, rounded
from snugllm._ops.gpu.launch import await_inputs, launch
from snugllm._ops.packed import Matrix, PackedMatrix

_ROWS, _COLUMNS = 16, 256


def matrix_arguments(matrix: Matrix) -> dict[str, Any]:
    """The kernel arguments that describe a matrix. A plain one has no CODE."""
    if not isinstance(matrix, PackedMatrix):
        return {"words": matrix, "scales": None, "zeros": None, "row_scales": None, "CODE": None, "GROUP": 0}
    names = ("words", "scales", "zeros", "row_scales")
    return {name: getattr(matrix, name) for name in names} | {"CODE": matrix.code, "GROUP": matrix.group}


@triton.jit
def _small_float(codes, EXPONENT_BITS: tl.constexpr, MANTISSA_BITS: tl.constexpr):
    """Moved into a float16's fields, a code is its value times a power of two, subnormals included."""
    SIGN: tl.constexpr = EXPONENT_BITS + MANTISSA_BITS
    bits = codes >> SIGN << 15 | (codes & (2**SIGN - 1)) << (10 - MANTISSA_BITS)
    UNIT: tl.constexpr = 2.0 ** (16 - 2 ** (EXPONENT_BITS - 1))
    return bits.to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32) * UNIT


@triton.jit
def load_packed(
    words, scales, zeros, row_scales, expert, rows, first, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
    CODE: tl.constexpr, GROUP: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    """Float32 [rows, DEPTH] from column `first` on. Columns past the end are finite."""
    BITS: tl.constexpr = 4 if CODE == "uint4" or CODE == "e2m1" else 8
    PER_WORD: tl.constexpr = 32 // BITS
    word = (first // PER_WORD + tl.arange(0, DEPTH // PER_WORD))[None, :]
    live = word < COLUMNS // PER_WORD
    packed = tl.load(
        words + (expert * ROWS + rows[:, None]) * (COLUMNS // PER_WORD) + word, mask=live, other=0
    )
    place = tl.arange(0, PER_WORD)[None, None, :]
    shift = place // 2 * 4 + place % 2 * 16 if BITS == 4 else place * 8
    codes = packed[:, :, None] >> shift & (2**BITS - 1)
    if GROUP:
        columns = word[:, :, None] * PER_WORD
        if GROUP % PER_WORD:
            columns += place
        groups = expert * ((COLUMNS + GROUP - 1) // GROUP) + tl.minimum(columns, COLUMNS - 1) // GROUP
        cells = groups * ROWS + rows[:, None, None]
    if CODE == "e4m3":
        x = _small_float(codes, 4, 3)
    elif CODE == "e2m1":
        x = _small_float(codes, 2, 1)
    elif zeros is None:
        x = (codes - 2 ** (BITS - 1)).to(tl.float32)
    else:
        x = (codes - tl.load(zeros + cells).to(tl.int32)).to(tl.float32)
    if scales is not None:
        stored = tl.load(scales + cells)
        x *= _small_float(stored.to(tl.int32), 4, 3) if CODE == "e2m1" else stored.to(tl.float32)
    if row_scales is not None:
        x *= tl.load(row_scales + expert * ROWS + rows)[:, None, None]
    return tl.reshape(x, (rows.shape[0], DEPTH))


@triton.jit(do_not_specialize=["first_row", "count"])
def _unpack_rows(
    out, first_row, count, words, scales, zeros, row_scales, CODE: tl.constexpr, GROUP: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, HEIGHT: tl.constexpr, DEPTH: tl.constexpr,
    PDL: tl.constexpr,
):  # fmt: skip
    rows = tl.minimum(tl.program_id(1) * HEIGHT + tl.arange(0, HEIGHT), count - 1).to(tl.int64)
    first = tl.program_id(0) * DEPTH
    x = load_packed(
        words, scales, zeros, row_scales, 0, first_row + rows, first, ROWS, COLUMNS, CODE, GROUP, DEPTH
    )
    await_inputs(PDL)
    columns = first + tl.arange(0, DEPTH)[None, :]
    tl.store(
        out + rows[:, None] * COLUMNS + columns, rounded(x, out.dtype.element_ty), mask=columns < COLUMNS
    )


def unpack_rows(gpu: GpuInfo, matrix: PackedMatrix, rows: range, dtype: torch.dtype) -> Tensor:
    """Some rows as plain numbers, with their columns in the stored order."""
    height, width = matrix.shape
    out = matrix.words.new_empty((len(rows), width), dtype=dtype)
    launch(
        gpu, _unpack_rows, (cdiv(width, _COLUMNS), cdiv(len(rows), _ROWS)), out, rows.start,
        len(rows), **matrix_arguments(matrix), ROWS=height, COLUMNS=width, HEIGHT=_ROWS, DEPTH=_COLUMNS,
    )  # fmt: skip
    return out
