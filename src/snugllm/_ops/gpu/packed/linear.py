"""Multiplies by a quantized matrix in whichever way suits the number of rows."""

import torch
from torch import Tensor

from snugllm._config.model.spec import Activation
from snugllm._ops.gpu.activation import gated_product
from snugllm._ops.gpu.info import GpuInfo, cdiv
from snugllm._ops.gpu.packed import fused, warpgroup
from snugllm._ops.gpu.packed.problem import Problem
from snugllm._ops.gpu.packed.unpack import unpack_rows
from snugllm._ops.packed import PackedMatrix

MAX_FUSED_ROWS = 128
WARPGROUP_ROWS = range(33, 1025)


def packed_linear(
    gpu: GpuInfo, cuda: bool, x: Tensor, matrix: PackedMatrix, activation: Activation | None
) -> Tensor:
    """`x @ matrix.T`. With an activation, the matrix stacks gate over up."""
    if matrix.column_order is not None:
        x = x.index_select(1, matrix.column_order)
    problem = Problem.of(matrix, x.dtype, activation)
    if cuda and problem.runs_on(gpu):
        if gpu.hopper and len(x) in WARPGROUP_ROWS:
            return warpgroup.dense_product(gpu, x.contiguous(), matrix, problem)
        if len(x) <= MAX_FUSED_ROWS:
            return fused.dense_product(gpu, x.contiguous(), matrix, problem)

    height, width = matrix.shape
    out = x.new_empty((len(x), height))
    pieces = cdiv(2 * height * width, gpu.scratch_bytes)
    step = cdiv(height, 16 * pieces) * 16
    for first in range(0, height, step):
        rows = range(first, min(first + step, height))
        torch.mm(x, unpack_rows(gpu, matrix, rows, x.dtype).T, out=out[:, rows.start : rows.stop])
    if activation is None:
        return out
    gate, up = out.chunk(2, dim=1)
    return gated_product(gpu, gate, up, activation)
