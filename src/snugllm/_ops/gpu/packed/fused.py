"""Shapes and launches fused.cu, the product by a few tokens for SM 7.5 and later."""

import functools
from dataclasses import dataclass, replace
from pathlib import Path

from torch import Tensor

from snugllm._ops.gpu import nvrtc
from snugllm._ops.gpu.info import GpuInfo, cdiv
from snugllm._ops.gpu.packed.problem import Problem, tables_of
from snugllm._ops.gpu.packed.splits import MAX_SPLITS, split_product
from snugllm._ops.gpu.routing import Rosters, Routes
from snugllm._ops.packed import Matrix

_FILES = [Path(__file__).with_name(name) for name in ("outputs.cu", "fused.cu")]


@dataclass(frozen=True)
class FusedShape:
    """A warp takes `row_tiles` of 16 rows, and `steps` of 64 bytes a stage."""

    tokens: int
    row_tiles: int
    warps_down: int
    warps_across: int
    steps: int
    stages: int

    @property
    def rows(self) -> int:
        return 16 * self.row_tiles * self.warps_down

    def depth(self, problem: Problem) -> int:
        return self.warps_across * self.steps * problem.step

    def row_blocks(self, problem: Problem) -> int:
        return cdiv(problem.rows, self.rows)

    def shared_bytes(self, problem: Problem) -> int:
        """The size of the kernel's Memory."""
        depth = self.depth(problem)
        ring = self.stages * (problem.tile_bytes(self.rows, depth) + self.tokens * depth * 2)
        return max(ring, self.warps_across * self.tokens * (self.rows + 4) * 4) + 384


MOST_UNLISTED_ROWS = 8  # up to here an expert's rows fit one tile, and the kernel finds them without rosters

# By the most tokens that they take. More tokens need more rows in a block, to pay for their inputs.
_FOUR_BIT = (
    FusedShape(1, 2, 1, 4, 1, 5),
    FusedShape(8, 2, 2, 4, 1, 4),
    FusedShape(16, 4, 2, 2, 1, 4),
    FusedShape(32, 4, 2, 2, 1, 3),
    FusedShape(64, 2, 4, 1, 1, 3),
)
_WIDER = (
    FusedShape(1, 2, 1, 4, 1, 6),
    FusedShape(8, 2, 1, 4, 1, 4),
    FusedShape(16, 2, 2, 2, 2, 4),
    *_FOUR_BIT[3:],
)
_SHORT_ROWS = FusedShape(8, 2, 2, 2, 1, 4)  # for rows that two of the stages above would use up
_DRAFTER_HEAD = FusedShape(1, 2, 4, 1, 2, 3)  # for very many such rows
_SMALL_FOUR_BIT = FusedShape(16, 2, 1, 4, 1, 4)
_MIDDLING_BYTES = 2**25


@functools.cache
def choose_shape(gpu: GpuInfo, problem: Problem, tokens: int) -> tuple[FusedShape, int]:
    """A shape for a dense product, and the splits of each row that fill the GPU with it."""
    if unsplit := _unsplit_shape(gpu, problem, tokens):
        return _fitted(gpu, problem, unsplit), 1
    shapes = _FOUR_BIT if problem.four_bit else _WIDER
    shape = next((shape for shape in shapes if tokens <= shape.tokens), shapes[-1])
    if problem.small and problem.four_bit and tokens <= 32:
        shape = _SMALL_FOUR_BIT
    elif tokens <= 8 and problem.inputs <= 2 * _FOUR_BIT[0].depth(problem):
        is_head = tokens == 1 and problem.four_bit and problem.matrix_bytes > _MIDDLING_BYTES
        shape = _DRAFTER_HEAD if is_head else _SHORT_ROWS
    shape = _fitted(gpu, problem, shape)
    room = min(gpu.shared_memory // shape.shared_bytes(problem), 4) * gpu.multiprocessors
    splits = min(room // shape.row_blocks(problem), problem.inputs // (2 * shape.depth(problem)), MAX_SPLITS)
    return shape, 1 if problem.activation else max(splits, 1)


def _unsplit_shape(gpu: GpuInfo, problem: Problem, tokens: int) -> FusedShape | None:
    """Where adding splits up would cost more than they save, a block has few rows and many warps across."""
    size = 1 if tokens == 1 else 8 if tokens <= 8 else 16
    if tokens > (8 if problem.four_bit else 16) or problem.matrix_bytes >= _MIDDLING_BYTES:
        return None
    row_tiles = cdiv(problem.rows, 16 * gpu.multiprocessors)  # with one block on each multiprocessor
    tall = problem.activation or row_tiles > 3
    if not problem.small and tokens > 1:
        return FusedShape(size, row_tiles, 1, 8, 1, 4) if problem.four_bit and not tall else None
    if tall:
        return FusedShape(size, 2, 1, 8, 2 if problem.code == "plain" else 1, 3 if problem.four_bit else 4)
    if problem.four_bit:
        return FusedShape(1, 1, 1, 8, 2, 3) if tokens == 1 else FusedShape(size, 1, 1, 8, 1, 4)
    return FusedShape(size, 1, 1, 16 if tokens == row_tiles == 1 else 8, 2, 4 if tokens <= 8 else 3)


@functools.cache
def choose_expert_shape(gpu: GpuInfo, problem: Problem, rows: int, pairs: int) -> FusedShape:
    load = pairs / problem.experts
    if problem.activation and rows <= (1 if problem.four_bit else MOST_UNLISTED_ROWS):
        shape = _WIDER[1]  # more and deeper blocks, for the few experts that there are
    elif rows <= MOST_UNLISTED_ROWS or load <= 4:
        shape = _SHORT_ROWS
    else:
        shape = replace(_SHORT_ROWS, tokens=16) if load <= 16 else _FOUR_BIT[-1]
    return _fitted(gpu, problem, shape)


def _fitted(gpu: GpuInfo, problem: Problem, shape: FusedShape) -> FusedShape:
    # The shapes were tuned without high bits. A stage fewer costs less than a block fewer on each SM.
    blocks = min(gpu.shared_memory // shape.shared_bytes(replace(problem, high_width=0)), 4)
    while shape.stages > 2 and shape.shared_bytes(problem) * blocks > gpu.shared_memory:
        shape = replace(shape, stages=shape.stages - 1)
    while shape.shared_bytes(problem) > gpu.shared_memory:
        if shape.stages > 2:
            shape = replace(shape, stages=shape.stages - 1)
        else:
            shape = replace(shape, warps_across=shape.warps_across // 2)
    return shape


@functools.cache
def _kernel(gpu: GpuInfo, problem: Problem, shape: FusedShape) -> nvrtc.CudaKernel:
    threads, shared_bytes = shape.warps_down * shape.warps_across * 32, shape.shared_bytes(problem)
    registers = 64 + shape.row_tiles * (16 + shape.tokens // 2) + shape.tokens // 2
    blocks = max(1, min(gpu.shared_memory // shared_bytes, 65536 // (threads * registers)))
    constants = problem.constants() | {name.upper(): value for name, value in vars(shape).items()}
    constants |= {
        "ROWS": shape.rows,
        "DEPTH": shape.depth(problem),
        "COPIERS": threads,
        "QUAD_ROWS": 1,
        "BOXED_CODES": False,
        "SHARED_BYTES": shared_bytes,
        "REGISTERS": min(65536 // (blocks * threads) // 8 * 8, 255),
    }
    return nvrtc.CudaKernel(
        gpu, nvrtc.source_of([*problem.sources, *_FILES], constants), "fused_product", threads, shared_bytes
    )


def dense_product(gpu: GpuInfo, x: Tensor, matrix: Matrix, problem: Problem) -> Tensor:
    shape, splits = choose_shape(gpu, problem, len(x))
    blocks = shape.row_blocks(problem) * splits * cdiv(len(x), shape.tokens)
    kernel, tables = _kernel(gpu, problem, shape), tables_of(matrix)
    streamed = tables[0] if len(x) <= shape.tokens else None

    def multiply(sums: Tensor) -> None:
        kernel(blocks, x, tables, sums, len(x), splits, None, None, None, streamed=streamed)

    return split_product(gpu, x, problem.outputs, splits, multiply)


def expert_product(
    gpu: GpuInfo, x: Tensor, matrix: Matrix, problem: Problem, routes: Routes, rosters: Rosters | None
) -> Tensor:
    """[pairs, outputs], as `grouped_product` makes it."""
    rows, pairs = len(routes.chosen), routes.chosen.numel()
    shape = choose_expert_shape(gpu, problem, rows, pairs)
    out = x.new_empty((pairs, problem.outputs))
    tiles = routes.most_tiles(problem.experts, shape.tokens) if rosters else pairs
    lists = rosters or (routes.chosen, None)
    kernel = _kernel(gpu, problem, shape)
    kernel(shape.row_blocks(problem) * tiles, x, tables_of(matrix), out, rows, 1, *lists, routes.shares)
    return out
