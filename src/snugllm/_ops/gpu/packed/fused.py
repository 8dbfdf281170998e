"""Shapes and launches fused.cu, the product by quantized weights for SM 7.5 and later."""

import functools
from dataclasses import dataclass, replace
from pathlib import Path

import torch
import triton
import triton.language as tl
from torch import Tensor

from snugllm._config.model.spec import Activation
from snugllm._ops.gpu import nvrtc
from snugllm._ops.gpu.info import GpuInfo, cdiv, rounded
from snugllm._ops.gpu.launch import await_inputs, launch
from snugllm._ops.gpu.routing import Rosters, Routes
from snugllm._ops.packed import PackedMatrix

_CODES = ("uint4", "e2m1", "uint8", "e4m3")  # these two are in the order of the kernel's enums
_ACTIVATIONS = (None, "gelu_tanh", "silu")
_ONE_GROUP = 2**20
_SUM_BLOCK = 1024


@dataclass(frozen=True)
class FusedShape:
    """A warp takes `row_tiles` of 16 rows, and `steps` of 64 bytes a stage. `splits` blocks share a row."""

    tokens: int
    row_tiles: int
    warps_down: int
    warps_across: int
    steps: int
    stages: int
    splits: int = 1

    @property
    def rows(self) -> int:
        return 16 * self.row_tiles * self.warps_down


@dataclass(frozen=True)
class Problem:
    """All that the kernel is compiled for, but its shape."""

    code: str
    inputs: int
    outputs: int
    group: int
    scales: bool
    zeros: bool
    row_scales: bool
    bfloat: bool
    activation: Activation | None
    experts: int = 0
    pairs_per_input: int = 1

    @staticmethod
    def of(matrix: PackedMatrix, dtype: torch.dtype, activation: Activation | None) -> "Problem":
        *experts, rows, columns = matrix.shape
        group = matrix.group if 0 < matrix.group < columns else _ONE_GROUP
        present = (part is not None for part in (matrix.scales, matrix.zeros, matrix.row_scales))
        scales, zeros, row_scales = present
        outputs, bfloat = rows // (2 if activation else 1), dtype == torch.bfloat16
        from_gguf = matrix.block or matrix.high_width or matrix.mins is not None
        other_scales = matrix.scales is not None and matrix.scales.dtype not in (dtype, torch.uint8)
        code = "other" if from_gguf or other_scales else matrix.code
        return Problem(code, columns, outputs, group, scales, zeros, row_scales, bfloat, activation, *experts)

    @property
    def lane_codes(self) -> int:
        return 32 if self.code in _CODES[:2] else 16

    def row_blocks(self, shape: FusedShape) -> int:
        return cdiv(self.outputs * (2 if self.activation else 1), shape.rows)

    def depth(self, shape: FusedShape) -> int:
        return shape.warps_across * shape.steps * 4 * self.lane_codes

    def shared_bytes(self, shape: FusedShape) -> int:
        """The size of the kernel's Memory."""
        depth = self.depth(shape)
        groups = cdiv(depth, self.group)
        tables = (groups if self.scales else 1) * (1 if self.code == "e2m1" else 2) + (
            groups if self.zeros else 1
        )
        stage = (
            shape.rows * depth // self.lane_codes * 16 + shape.tokens * depth * 2 + tables * shape.rows + 128
        )
        return max(shape.stages * stage, shape.warps_across * shape.tokens * (shape.rows + 4) * 4) + 384


def supports(gpu: GpuInfo, problem: Problem) -> bool:
    whole_copies = problem.inputs % 32 == 0 and problem.outputs % 16 == 0
    return (
        problem.code in _CODES
        and gpu.capability >= 75
        and whole_copies
        and problem.group >= 16
        and problem.group.bit_count() == 1
    )


_SHAPES = (
    FusedShape(1, 2, 2, 4, 1, 4),
    FusedShape(8, 2, 1, 4, 1, 4),
    FusedShape(16, 4, 2, 2, 1, 3),
    FusedShape(32, 2, 4, 1, 1, 4),
    FusedShape(64, 2, 4, 1, 1, 3),
)
_GATED_VECTOR = FusedShape(1, 2, 1, 4, 2, 3)
_SMALL_VECTOR = FusedShape(1, 1, 1, 8, 2, 3)  # a kernel to sum splits would cost more than it saves
_SMALL_WEIGHTS = 2**26
# Bytes take little arithmetic, so all that counts is how many of them are on their way from memory.
_TALL_BYTE_VECTOR, _WIDE_BYTE_VECTOR = FusedShape(1, 2, 1, 4, 1, 6), FusedShape(1, 1, 1, 8, 2, 4)


@functools.cache
def choose_shape(gpu: GpuInfo, problem: Problem, tokens: int) -> FusedShape:
    """More tokens need more rows in a block to pay for their inputs, and then splits to fill the GPU."""
    shape = next((shape for shape in _SHAPES if tokens <= shape.tokens), _SHAPES[-1])
    if tokens == 1 and problem.lane_codes == 16:
        tall = problem.activation or problem.row_blocks(_TALL_BYTE_VECTOR) >= 3 * gpu.multiprocessors
        shape = _TALL_BYTE_VECTOR if tall else _WIDE_BYTE_VECTOR
    elif tokens == 1 and problem.activation:
        shape = _GATED_VECTOR
    elif tokens == 1 and problem.inputs * problem.outputs < _SMALL_WEIGHTS:
        shape = _SMALL_VECTOR
    elif not problem.activation and not problem.experts:
        wanted = 2 * gpu.multiprocessors // problem.row_blocks(shape)
        shape = replace(shape, splits=max(1, min(wanted, problem.inputs // (2 * problem.depth(shape)))))
    while problem.shared_bytes(shape) > gpu.shared_memory:
        shape = replace(shape, stages=shape.stages - 1)
    return shape


@functools.cache
def _kernel(gpu: GpuInfo, problem: Problem, shape: FusedShape) -> nvrtc.CudaKernel:
    threads, shared_bytes = shape.warps_down * shape.warps_across * 32, problem.shared_bytes(shape)
    registers = 64 + shape.row_tiles * (16 + shape.tokens // 2) + shape.tokens // 2
    constants = {
        "CODE_INDEX": _CODES.index(problem.code),
        "ACTIVATION": _ACTIVATIONS.index(problem.activation),
        "HAS_SCALES": problem.scales,
        "HAS_ZEROS": problem.zeros,
        "HAS_ROW_SCALES": problem.row_scales,
        "SHARED_BYTES": shared_bytes,
        "BLOCKS_PER_SM": max(1, min(gpu.shared_memory // shared_bytes, 65536 // (threads * registers))),
    }
    for name in "inputs", "outputs", "group", "bfloat", "experts", "pairs_per_input":
        constants[name.upper()] = getattr(problem, name)
    constants |= {name.upper(): value for name, value in vars(shape).items()}
    source = nvrtc.source_of([Path(__file__).with_name("fused.cu")], constants)
    return nvrtc.CudaKernel(gpu, source, "fused_product", threads, shared_bytes)


@triton.jit(do_not_specialize=["runs"])
def _sum_splits(splits, out, runs, SPLITS: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr):
    cells, count = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK), runs * 16
    await_inputs(PDL)
    total = tl.zeros((BLOCK,), tl.float32)
    for split in tl.static_range(SPLITS):
        total += tl.load(splits + split * count + cells, mask=cells < count, other=0.0)
    tl.store(out + cells, rounded(total, out.dtype.element_ty), mask=cells < count)


def dense_product(gpu: GpuInfo, x: Tensor, matrix: PackedMatrix, problem: Problem) -> Tensor:
    shape = choose_shape(gpu, problem, len(x))
    out = x.new_empty((len(x), problem.outputs))
    splits = out if shape.splits == 1 else x.new_empty((shape.splits, *out.shape), dtype=torch.float32)
    blocks = problem.row_blocks(shape) * shape.splits * cdiv(len(x), shape.tokens)
    _kernel(gpu, problem, shape)(blocks, x, *_tensors(matrix), splits, len(x), None, None, None)
    if shape.splits > 1:
        grid = (cdiv(out.numel(), _SUM_BLOCK),)
        launch(gpu, _sum_splits, grid, splits, out, out.numel() // 16, shape.splits, _SUM_BLOCK)
    return out


def expert_product(
    gpu: GpuInfo, x: Tensor, matrix: PackedMatrix, problem: Problem, routes: Routes, rosters: Rosters
) -> Tensor:
    """[pairs, outputs], as `grouped_product` makes it."""
    rows, pairs = len(routes.chosen), routes.chosen.numel()
    problem = replace(problem, pairs_per_input=pairs // len(x))
    load = pairs / problem.experts
    shape = choose_shape(gpu, problem, 8 if load <= 4 else 16 if load <= 16 else 64)
    out = x.new_empty((pairs, problem.outputs))
    blocks = problem.row_blocks(shape) * routes.most_tiles(problem.experts, shape.tokens)
    _kernel(gpu, problem, shape)(blocks, x, *_tensors(matrix), out, rows, *rosters, routes.shares)
    return out


def _tensors(matrix: PackedMatrix) -> tuple[Tensor | None, ...]:
    return matrix.words, matrix.scales, matrix.zeros, matrix.row_scales
