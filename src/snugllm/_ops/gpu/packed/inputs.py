"""Makes a product's inputs ready for the kernel that takes them: shuffled, or rounded to 8 bits, or both.

warpgroup.cu wants each row padded with zeros to whole stages, and its words (of 4 bytes) in the order in
which the four lanes of a quad unpack their weights. With four words a lane:

    given      a0 a1 a2 a3  b0 b1 b2 b3  c0 c1 c2 c3  d0 d1 d2 d3
    shuffled   a0 b0 c0 d0  a1 b1 c1 d1  a2 b2 c2 d2  a3 b3 c3 d3
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from snugllm._config.model.spec import Activation
from snugllm._ops.gpu.activation import activate
from snugllm._ops.gpu.info import INTERPRETED, GpuInfo, cdiv, next_power_of_2, rounded
from snugllm._ops.gpu.launch import await_inputs, launch

_DTYPES = {"e4m3": torch.float8_e4m3fn, "uint8": torch.int8}
_SHUFFLE_WORDS = 1024


class Quantized(NamedTuple):
    codes: Tensor  # e4m3 or int8 [rows, columns]
    scales: Tensor  # float32 [rows]


@triton.jit
def _in_lane_order(x, LANE_WORDS: tl.constexpr, PER_WORD: tl.constexpr):
    by_lane = tl.reshape(x, (x.shape[0] // (4 * LANE_WORDS * PER_WORD), 4, LANE_WORDS, PER_WORD))
    return tl.reshape(tl.permute(by_lane, (0, 2, 1, 3)), x.shape)


@triton.jit(do_not_specialize=["rows"])
def _shuffle(
    x, out, rows, WORDS: tl.constexpr, PADDED: tl.constexpr, LANE_WORDS: tl.constexpr, BLOCK: tl.constexpr,
    PDL: tl.constexpr,
):  # fmt: skip
    cells = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    row, word = cells // PADDED, cells % PADDED
    await_inputs(PDL)
    words = tl.load(x + row * WORDS + word, mask=(row < rows) & (word < WORDS), other=0)
    tl.store(out + cells, _in_lane_order(words, LANE_WORDS, 1), mask=row < rows)


def shuffled(gpu: GpuInfo, x: Tensor, lane_inputs: int, stage_inputs: int) -> Tensor:
    """For 16-bit inputs, of which a lane has the weights for `lane_inputs`."""
    words = x.view(torch.int32)
    out = words.new_empty((len(x), cdiv(x.shape[1], stage_inputs) * stage_inputs // 2))
    sizes = len(x), words.shape[1], out.shape[1], lane_inputs // 2
    launch(gpu, _shuffle, (cdiv(out.numel(), _SHUFFLE_WORDS),), words, out, *sizes, _SHUFFLE_WORDS)
    return out


@triton.jit
def _nearest_code(x, dtype: tl.constexpr):
    if dtype == tl.int8:
        x = tl.floor(x + 0.5)
    elif INTERPRETED:  # its own cast does not round to the nearest
        bits = x.to(tl.int32, bitcast=True)
        x = (bits + 0x7FFFF + (bits >> 20 & 1) & -0x100000).to(tl.float32, bitcast=True)
    return x.to(dtype)


@triton.jit
def _quantize(
    x, codes, scales, WIDTH: tl.constexpr, PADDED: tl.constexpr, SHUFFLE: tl.constexpr, CHUNK: tl.constexpr,
    ACTIVATION: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """A row stays in registers, in chunks, between finding its scale and using it."""
    LARGEST: tl.constexpr = 127.0 if codes.dtype.element_ty == tl.int8 else 448.0
    row = tl.program_id(0).to(tl.int64)
    x += row * WIDTH * (1 if ACTIVATION is None else 2)
    await_inputs(PDL)
    chunks, peaks = (), tl.zeros((CHUNK,), tl.float32)
    for first in tl.static_range(0, PADDED, CHUNK):
        columns = first + tl.arange(0, CHUNK)
        chunk = tl.load(x + columns, mask=columns < WIDTH, other=0.0)
        if ACTIVATION is not None:
            up = tl.load(x + WIDTH + columns, mask=columns < WIDTH, other=0.0).to(tl.float32)
            chunk = rounded(activate(chunk.to(tl.float32), ACTIVATION) * up, x.dtype.element_ty)
        chunks += (chunk,)
        peaks = tl.maximum(peaks, tl.abs(chunk.to(tl.float32)))
    scale = tl.maximum(tl.max(peaks), 1e-20) / LARGEST
    tl.store(scales + row, scale)
    for index in tl.static_range(len(chunks)):
        chunk = _nearest_code(chunks[index].to(tl.float32) * (1 / scale), codes.dtype.element_ty)
        if SHUFFLE:
            chunk = _in_lane_order(chunk, 4, 4)
        columns = index * CHUNK + tl.arange(0, CHUNK)
        tl.store(codes + row * PADDED + columns, chunk, mask=columns < PADDED)


def quantized(
    gpu: GpuInfo, x: Tensor, code: str, stage_inputs: int = 0, activation: Activation | None = None
) -> Quantized:
    """Each row under the scale that fits its largest input. With `stage_inputs`, shuffled too.

    With an activation, x holds gates beside their up values, and the inputs are their gated products.
    """
    rows, width = len(x), x.shape[1] // (2 if activation else 1)
    padded = cdiv(width, stage_inputs) * stage_inputs if stage_inputs else width
    out = Quantized(x.new_empty((rows, padded), dtype=_DTYPES[code]), x.new_empty(rows, dtype=torch.float32))
    warps = min(max(next_power_of_2(width) // 512, 1), 16)
    shape = width, padded, stage_inputs > 0, warps * 512
    launch(gpu, _quantize, (rows,), x, *out, *shape, activation, num_warps=warps)
    return out
