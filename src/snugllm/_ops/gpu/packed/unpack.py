"""Turns the codes of a PackedMatrix into numbers, in Triton."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from snugllm._ops.codebooks import codebook
from snugllm._ops.gpu.info import GpuInfo, cdiv, rounded
from snugllm._ops.gpu.launch import await_inputs, launch
from snugllm._ops.packed import ROW_TENSORS, Matrix, PackedMatrix

_ROWS, _COLUMNS = 16, 256


def matrix_arguments(matrix: Matrix) -> dict[str, Any]:
    """The kernel arguments that describe a matrix. A plain one has no FORMAT."""
    if not isinstance(matrix, PackedMatrix):
        return {"tables": matrix, "FORMAT": None}
    tables = *(getattr(matrix, name) for name in ROW_TENSORS), codebook(matrix.code, matrix.words.device)
    sizes = matrix.bits, matrix.high_width, matrix.midpoint, matrix.group, matrix.block
    return {"tables": tables, "FORMAT": (matrix.code, *sizes)}


@triton.jit
def _small_float(codes, EXPONENT_BITS: tl.constexpr, MANTISSA_BITS: tl.constexpr):
    """Moved into a float16's fields, a code is its value times a power of two, subnormals included."""
    SIGN: tl.constexpr = EXPONENT_BITS + MANTISSA_BITS
    bits = codes >> SIGN << 15 | (codes & (2**SIGN - 1)) << (10 - MANTISSA_BITS)
    UNIT: tl.constexpr = 2.0 ** (16 - 2 ** (EXPONENT_BITS - 1))
    return bits.to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32) * UNIT


@triton.jit
def _entries(table, expert, rows, columns, ROWS: tl.constexpr, COLUMNS: tl.constexpr, RUN: tl.constexpr):
    """From a table that has an entry for each row and each RUN columns."""
    runs = expert * ((COLUMNS + RUN - 1) // RUN) + tl.minimum(columns, COLUMNS - 1) // RUN
    return tl.load(table + runs * ROWS + rows[:, None, None])


@triton.jit
def _field(words, place, BITS: tl.constexpr):
    """Code number `place` of each word."""
    shift = place * 8 if BITS == 8 else place // 2 % 4 * 4 + place % 2 * 16 + place // 8 * BITS
    return words >> shift & (2**BITS - 1)


@triton.jit
def load_packed(
    tables, expert, rows, first, ROWS: tl.constexpr, COLUMNS: tl.constexpr, FORMAT: tl.constexpr,
    DEPTH: tl.constexpr,
):  # fmt: skip
    """Float32 [rows, DEPTH] from column `first` on. Columns past the end are finite."""
    words, scales, zeros, mins, high_bits, block_scales, block_mins, row_scales, book = tables
    CODE: tl.constexpr = FORMAT[0]
    BITS: tl.constexpr = FORMAT[1]
    HIGH_BITS: tl.constexpr = FORMAT[2]
    MIDPOINT: tl.constexpr = FORMAT[3]
    GROUP: tl.constexpr = FORMAT[4]
    BLOCK: tl.constexpr = FORMAT[5]
    PER_WORD: tl.constexpr = 32 // BITS

    # All is [rows, words, the codes of a word].
    word = (first // PER_WORD + tl.arange(0, DEPTH // PER_WORD))[None, :, None]
    place = tl.arange(0, PER_WORD)[None, None, :]
    if BITS == 2:
        packed = _entries(words, expert, rows, word * PER_WORD, ROWS, COLUMNS, PER_WORD)
    else:
        row_start = (expert * ROWS + rows[:, None, None]) * (COLUMNS // PER_WORD)
        packed = tl.load(words + row_start + word, mask=word < COLUMNS // PER_WORD, other=0)
    codes = _field(packed, place // 4, 8) if CODE == "iq3" else _field(packed, place, BITS)
    columns = word * PER_WORD
    if GROUP % PER_WORD:
        columns += place
    if scales is not None:
        scale = _entries(scales, expert, rows, columns, ROWS, COLUMNS, GROUP)
    if high_bits is not None:
        high_words = _entries(high_bits, expert, rows, columns, ROWS, COLUMNS, 32 // HIGH_BITS)
        high = _field(high_words, (columns + place) % (32 // HIGH_BITS), HIGH_BITS)

    if CODE == "e4m3":
        x = _small_float(codes, 4, 3)
    elif CODE == "e2m1":
        x = _small_float(codes, 2, 1)
        scale = _small_float(scale.to(tl.int32), 4, 3)
    elif CODE == "iq3":
        ninth_bit = scale.to(tl.int32) >> (8 + (columns + place) % 32 // 4) & 1
        x = (tl.load(book + (ninth_bit * 256 + codes) * 4 + place % 4) * (1 - 2 * high)).to(tl.float32)
        scale = scale & 0xFF
    elif book is not None:
        x = tl.load(book + codes).to(tl.float32)
    else:
        if high_bits is not None:
            codes |= high << BITS
        if zeros is not None:
            codes -= _entries(zeros, expert, rows, columns, ROWS, COLUMNS, GROUP).to(tl.int32)
        else:
            codes -= MIDPOINT
        x = codes.to(tl.float32)

    if mins is not None:
        least = _entries(mins, expert, rows, columns, ROWS, COLUMNS, GROUP).to(tl.float32)
    elif block_mins is not None:
        least, scale = (scale >> 4).to(tl.float32), scale & 15
    if block_scales is not None:
        x *= _entries(block_scales, expert, rows, columns, ROWS, COLUMNS, BLOCK).to(tl.float32) * scale.to(
            tl.float32
        )
    elif scales is not None:
        x *= scale.to(tl.float32)
    if block_mins is not None:
        x -= least * _entries(block_mins, expert, rows, columns, ROWS, COLUMNS, BLOCK).to(tl.float32)
    elif mins is not None:
        x -= least
    if row_scales is not None:
        x *= tl.load(row_scales + expert * ROWS + rows)[:, None, None]
    return tl.reshape(x, (rows.shape[0], DEPTH))


@triton.jit(do_not_specialize=["first_row", "count"], do_not_specialize_on_alignment=["indices"])
def _unpack_rows(
    out, indices, first_row, count, tables, FORMAT: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
    HEIGHT: tl.constexpr, DEPTH: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    rows = tl.minimum(tl.program_id(1) * HEIGHT + tl.arange(0, HEIGHT), count - 1).to(tl.int64)
    first = tl.program_id(0) * DEPTH
    if indices is None:
        x = load_packed(tables, 0, first_row + rows, first, ROWS, COLUMNS, FORMAT, DEPTH)
        await_inputs(PDL)
    else:
        await_inputs(PDL)
        x = load_packed(tables, 0, tl.load(indices + rows).to(tl.int64), first, ROWS, COLUMNS, FORMAT, DEPTH)
    columns = first + tl.arange(0, DEPTH)[None, :]
    tl.store(
        out + rows[:, None] * COLUMNS + columns, rounded(x, out.dtype.element_ty), mask=columns < COLUMNS
    )


def unpack_rows(gpu: GpuInfo, matrix: PackedMatrix, rows: range | Tensor, dtype: torch.dtype) -> Tensor:
    """Some rows as plain numbers, with their columns in the stored order."""
    height, width = matrix.shape
    indices, first = (None, rows.start) if isinstance(rows, range) else (rows.contiguous(), 0)
    out = matrix.words.new_empty((len(rows), width), dtype=dtype)
    launch(
        gpu, _unpack_rows, (cdiv(width, _COLUMNS), cdiv(len(rows), _ROWS)), out, indices, first,
        len(rows), **matrix_arguments(matrix), ROWS=height, COLUMNS=width, HEIGHT=_ROWS, DEPTH=_COLUMNS,
    )  # fmt: skip
    return out
