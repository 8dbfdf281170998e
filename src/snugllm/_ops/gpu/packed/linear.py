"""Multiplies by a quantized matrix in whichever way suits the GPU and the number of rows."""

import torch
from torch import Tensor

from snugllm._config.model.spec import Activation
from snugllm._ops.gpu.activation import gated_product
from snugllm._ops.gpu.info import GpuInfo, cdiv
from snugllm._ops.gpu.packed import byte_matvec, eight_bit, fused, narrow, scaled_sums, warpgroup
from snugllm._ops.gpu.packed.inputs import quantized
from snugllm._ops.gpu.packed.problem import Problem
from snugllm._ops.gpu.packed.unpack import unpack_rows
from snugllm._ops.packed import PackedMatrix

MAX_FUSED_ROWS = 128


def packed_linear(
    gpu: GpuInfo, cuda: bool, x: Tensor, matrix: PackedMatrix, activation: Activation | None
) -> Tensor:
    """`x @ matrix.T`. With an activation, the matrix stacks gate over up."""
    x = x.contiguous() if matrix.column_order is None else x.index_select(1, matrix.column_order)
    if cuda and byte_matvec.suits(gpu, x, matrix):
        return byte_matvec.product(gpu, x, matrix, activation)
    problem, rounds = Problem.of(matrix, x.dtype, activation), eight_bit.suits(gpu, matrix)
    if rounds and len(x) > MAX_FUSED_ROWS:
        if not eight_bit.library_suits(gpu, x, matrix):
            return eight_bit.product(gpu, x, matrix, activation)
        return _activated(gpu, eight_bit.library_product(quantized(gpu, x, matrix.code), matrix), activation)
    if cuda and problem.runs_on(gpu):
        if len(x) == 1 and narrow.suits(gpu, problem):
            return narrow.product(gpu, x, matrix, problem)
        if len(x) <= scaled_sums.MOST_TOKENS and (shape := scaled_sums.choose_shape(gpu, problem)):
            return scaled_sums.product(gpu, x, matrix, problem, shape)
        if gpu.hopper and _suits_warpgroups(problem, len(x)):
            return warpgroup.dense_product(gpu, x, matrix, problem, rounds and matrix.code == "e4m3")
        if len(x) <= MAX_FUSED_ROWS:
            return fused.dense_product(gpu, x, matrix, problem)
    return _activated(gpu, _unpacked_product(gpu, x, matrix), activation)


def packed_mlp(
    gpu: GpuInfo, cuda: bool, x: Tensor, gate_up: PackedMatrix, activation: Activation, down: PackedMatrix
) -> Tensor:
    """The library's product leaves the activation to a kernel of ours, which can round to 8 bits as well."""
    if len(x) > MAX_FUSED_ROWS and all(
        eight_bit.suits(gpu, matrix) and eight_bit.library_suits(gpu, x, matrix) for matrix in (gate_up, down)
    ):
        hidden = quantized(gpu, packed_linear(gpu, cuda, x, gate_up, None), down.code, activation=activation)
        return eight_bit.library_product(hidden, down)
    return packed_linear(gpu, cuda, packed_linear(gpu, cuda, x, gate_up, activation), down, None)


def _suits_warpgroups(problem: Problem, rows: int) -> bool:
    """With enough rows, cuBLAS makes up for the unpacking: later, where it also leaves an activation to do.

    It never does for a tall matrix of 4-bit integers, which are the cheapest to unpack in registers.
    """
    if rows <= (32 if problem.small else 16):
        return False
    cheap = problem.code == "uint4" and not (problem.high_width or problem.has_mins or problem.has_zeros)
    if cheap and not problem.small and problem.rows >= 3 * problem.inputs:
        return True
    return rows <= (2048 if problem.activation else 1024)


def _unpacked_product(gpu: GpuInfo, x: Tensor, matrix: PackedMatrix) -> Tensor:
    height, width = matrix.shape
    out = x.new_empty((len(x), height))
    pieces = cdiv(2 * height * width, gpu.scratch_bytes)
    step = cdiv(height, 16 * pieces) * 16
    for first in range(0, height, step):
        rows = range(first, min(first + step, height))
        torch.mm(x, unpack_rows(gpu, matrix, rows, x.dtype).T, out=out[:, rows.start : rows.stop])
    return out


def _activated(gpu: GpuInfo, y: Tensor, activation: Activation | None) -> Tensor:
    if activation is None:
        return y
    gate, up = y.chunk(2, dim=1)
    return gated_product(gpu, gate, up, activation)
