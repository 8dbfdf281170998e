"""Shapes and launches narrow.cu, the product by one token for GGUF's types of 2 and 3 bits."""

import functools
from dataclasses import dataclass
from pathlib import Path

from torch import Tensor

from snugllm._ops.codebooks import codebook
from snugllm._ops.gpu import nvrtc
from snugllm._ops.gpu.info import RESERVED_PER_BLOCK, GpuInfo, cdiv
from snugllm._ops.gpu.packed.problem import Problem
from snugllm._ops.gpu.packed.splits import MAX_SPLITS, split_product
from snugllm._ops.packed import PackedMatrix

_FILES = [Path(__file__).with_name(name) for name in ("bit_fields.cu", "outputs.cu", "narrow.cu")]
_STEP = 128  # columns
_CODEBOOK_BYTES = 512 * 32 * 4
_MOST_INPUTS = 2**16  # that fit in shared memory
_MOST_WARPS = 24
_REGISTERS = 80
_LAUNCH_STEPS = 10  # what starting a block or a kernel costs


@dataclass(frozen=True)
class NarrowShape:
    """A warp takes 32 rows. The warps across take turns at the steps of one split."""

    warps_down: int
    warps_across: int
    splits: int

    def row_blocks(self, problem: Problem) -> int:
        return cdiv(problem.rows, 32 * self.warps_down)

    def shared_bytes(self, problem: Problem) -> int:
        """At least the size of the kernel's Memory."""
        steps = cdiv(problem.inputs // _STEP, self.splits)
        own = _CODEBOOK_BYTES if problem.code == "iq3" else 64 * steps
        return own + 2 * _STEP * steps + 128 * self.warps_down * self.warps_across + 512


def suits(gpu: GpuInfo, problem: Problem) -> bool:
    """It was tuned on Hopper, whose memory is fastest beside its arithmetic, and needs its shared memory."""
    narrow = problem.code in ("uint2", "iq3") and problem.has_block_scales
    return gpu.hopper and narrow and problem.inputs % _STEP == 0 and problem.inputs <= _MOST_INPUTS


@functools.cache
def choose_shape(gpu: GpuInfo, problem: Problem) -> NarrowShape:
    """A multiprocessor has one block at a time, so the inputs and the codebook are made ready only once."""
    steps = problem.inputs // _STEP

    def cost(shape: NarrowShape) -> int:
        """In steps, on the busiest of the GPU's warp schedulers."""
        waves = cdiv(shape.row_blocks(problem) * shape.splits, gpu.multiprocessors)
        turns = cdiv(cdiv(steps, shape.splits), shape.warps_across)
        warps = max(cdiv(shape.warps_down * shape.warps_across, 4), 4)  # fewer would only wait for memory
        return waves * (turns * warps + _LAUNCH_STEPS) + _LAUNCH_STEPS * (shape.splits > 1)

    pace = 2 if problem.activation else 1  # so that a warp's loads are whole cache lines, of gates or of ups
    shapes = (
        NarrowShape(down, across, splits)
        for splits in range(1, 2 if problem.activation else MAX_SPLITS + 1)
        for down in range(pace, _MOST_WARPS + 1, pace)
        for across in range(1, _MOST_WARPS // down + 1)
    )
    return min((shape for shape in shapes if shape.shared_bytes(problem) <= gpu.shared_memory), key=cost)


@functools.cache
def _kernel(gpu: GpuInfo, problem: Problem, shape: NarrowShape) -> nvrtc.CudaKernel:
    threads, shared_bytes = shape.warps_down * shape.warps_across * 32, shape.shared_bytes(problem)
    constants = problem.constants() | {name.upper(): value for name, value in vars(shape).items()}
    constants |= {"IQ3": problem.code == "iq3", "SHARED_BYTES": shared_bytes, "REGISTERS": _REGISTERS}
    # Loads on their way take up L1, so the kernel must not inherit the small one that fused.cu leaves.
    carveout = cdiv(100 * (shared_bytes + RESERVED_PER_BLOCK), gpu.shared_memory + RESERVED_PER_BLOCK)
    source = nvrtc.source_of(_FILES, constants)
    return nvrtc.CudaKernel(gpu, source, "narrow_product", threads, shared_bytes, carveout)


def product(gpu: GpuInfo, x: Tensor, matrix: PackedMatrix, problem: Problem) -> Tensor:
    shape = choose_shape(gpu, problem)
    tables = matrix.words, matrix.scales, matrix.high_bits, matrix.block_scales, matrix.block_mins
    blocks = shape.row_blocks(problem) * shape.splits
    kernel = _kernel(gpu, problem, shape)

    def multiply(sums: Tensor) -> None:
        kernel(blocks, x, tables, codebook(matrix.code, x.device), sums, streamed=matrix.words)

    return split_product(gpu, x, problem.outputs, shape.splits, multiply)
