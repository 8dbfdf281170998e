"""Shapes and launches byte_matvec.cu, the product of one row by a small int8 matrix."""

import functools
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from snugllm._config.model.spec import Activation
from snugllm._ops.gpu import nvrtc
from snugllm._ops.gpu.info import GpuInfo, cdiv
from snugllm._ops.gpu.packed.problem import ACTIVATIONS
from snugllm._ops.packed import PackedMatrix

_FILES = [Path(__file__).with_name(name) for name in ("outputs.cu", "byte_matvec.cu")]
_WARP_COLUMNS = 512
_MOST_WARPS = 32
_WEIGHTS_PER_SM = 2**17  # half of its registers
_ROW_GRAIN = 32


class Shape(NamedTuple):
    pairs: int  # of rows, for each warp
    warps_down: int


def suits(gpu: GpuInfo, x: Tensor, matrix: PackedMatrix) -> bool:
    """It gains by having the whole matrix in registers while the kernel before runs, which takes PDL."""
    rows, columns = matrix.shape
    fits = columns <= _MOST_WARPS * _WARP_COLUMNS and rows * columns <= gpu.multiprocessors * _WEIGHTS_PER_SM
    is_whole = columns % 16 == 0 and rows % _ROW_GRAIN == 0
    return len(x) == 1 and gpu.capability >= 90 and matrix.is_int8_by_row and fits and is_whole


def choose_shape(columns: int) -> Shape:
    """Past 16 warps across, a block has no registers for more than four pairs."""
    across = cdiv(columns, _WARP_COLUMNS)
    return Shape(4, 4) if across <= 2 else Shape(8 if across <= 16 else 4, 1)


@functools.cache
def _kernel(
    gpu: GpuInfo, shape: Shape, inputs: int, outputs: int, bfloat: bool, activation: Activation | None
) -> nvrtc.CudaKernel:
    across = cdiv(inputs, _WARP_COLUMNS)
    threads = across * shape.warps_down * 32
    constants = {
        "INPUTS": inputs,
        "OUTPUTS": outputs,
        "BFLOAT": bfloat,
        "ACTIVATION": ACTIVATIONS.index(activation),
        "PAIRS": shape.pairs,
        "WARPS_ACROSS": across,
        "WARPS_DOWN": shape.warps_down,
        "SHARED_BYTES": threads * shape.pairs * 2,
        "BLOCKS_PER_SM": max(min(65536 // (threads * (32 + 8 * shape.pairs)), 16), 1),
    }
    source = nvrtc.source_of(_FILES, constants)
    return nvrtc.CudaKernel(gpu, source, "byte_matvec", threads, constants["SHARED_BYTES"], carveout=100)


def product(gpu: GpuInfo, x: Tensor, matrix: PackedMatrix, activation: Activation | None) -> Tensor:
    """`x @ matrix.T`. With an activation, the matrix stacks gate over up."""
    rows, columns = matrix.shape
    shape, out = choose_shape(columns), x.new_empty((1, rows // (2 if activation else 1)))
    kernel = _kernel(gpu, shape, columns, out.shape[1], x.dtype == torch.bfloat16, activation)
    kernel(rows // (2 * shape.pairs * shape.warps_down), x.contiguous(), matrix.words, matrix.row_scales, out)
    return out
