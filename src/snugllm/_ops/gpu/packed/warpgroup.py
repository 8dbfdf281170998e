"""Shapes and launches warpgroup.cu, the product by many tokens for Hopper."""

import functools
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from torch import Tensor

from snugllm._ops.gpu import nvrtc
from snugllm._ops.gpu.info import GpuInfo, cdiv
from snugllm._ops.gpu.packed.inputs import quantized, shuffled
from snugllm._ops.gpu.packed.problem import Problem, tables_of
from snugllm._ops.gpu.packed.splits import MAX_SPLITS, sum_splits
from snugllm._ops.gpu.routing import Rosters, Routes
from snugllm._ops.gpu.tensor_map import NO_MAP, TensorMap
from snugllm._ops.packed import Matrix

_HERE = Path(__file__).parent
_FILES = [
    _HERE.parent / "prefill" / "hopper.cuh",
    _HERE.parent / "tensor_map.cuh",
    *(_HERE / name for name in ("wgmma.cuh", "outputs.cu", "warpgroup.cu")),
]
_MAX_STAGES = 8
_WARPGROUPS = 2  # that multiply; one more copies


@dataclass(frozen=True)
class WarpgroupShape:
    """Each of two warpgroups takes `row_tiles` of 64 rows."""

    tokens: int
    row_tiles: int
    depth: int  # a stage's inputs, in units of 16 bits
    eight_bit: bool = False

    @property
    def rows(self) -> int:
        return 64 * self.row_tiles * _WARPGROUPS


def choose_shape(problem: Problem, tokens: int, eight_bit: bool) -> WarpgroupShape:
    """Two row tiles read the inputs half as often, and one needs half the splits to fill the GPU."""
    size = next((size for size in (48, 64, 96) if tokens <= size), 128)
    unpacks_much = problem.four_bit and not problem.small
    if unpacks_much and tokens <= 40:
        size = 40
    elif problem.small and 64 < tokens <= 256:
        size = 64
    elif problem.activation and 128 < tokens <= 192:
        size = 96
    if eight_bit:
        return WarpgroupShape(size, 1, 128, eight_bit)
    if size < 128 and (problem.small or (problem.four_bit and not problem.activation)):
        return WarpgroupShape(size, 1, 256 if problem.four_bit else 128)
    if unpacks_much and not problem.activation and tokens <= 128:
        return WarpgroupShape(size, 1, 128)
    return WarpgroupShape(size, 2, 256 if problem.four_bit and size <= 64 else 128)


def choose_expert_shape(problem: Problem, pairs: int, eight_bit: bool) -> WarpgroupShape:
    load = pairs / problem.experts  # some experts get far more than this average
    size = 32 if load <= 16 else 48 if load <= 32 else 128
    if eight_bit:
        row_tiles = 1 if problem.activation else 2
        return WarpgroupShape(size, row_tiles, 128 // row_tiles, eight_bit)
    return WarpgroupShape(size, 2, 256 if problem.four_bit and size <= 64 else 128)


def _box_bytes(problem: Problem, shape: WarpgroupShape) -> int:
    """The width of the boxes in which the TMA copies the codes, or 0 if threads copy them."""
    width = 128 if shape.eight_bit else min(shape.depth // problem.lane_codes * 16, 128)
    # Half-width boxes gain nothing where the threads gather inputs anyway.
    return 0 if problem.narrow or (problem.experts and width < 128) else width


def _code_map(matrix: Matrix, problem: Problem, shape: WarpgroupShape) -> TensorMap:
    if not (box_bytes := _box_bytes(problem, shape)):
        return NO_MAP
    codes = matrix if isinstance(matrix, Tensor) else matrix.words
    return TensorMap.of(codes, shape.rows * problem.outputs // problem.rows, box_bytes, swizzled=True)


@functools.cache
def _kernel(gpu: GpuInfo, problem: Problem, shape: WarpgroupShape) -> nvrtc.CudaKernel:
    if shape.eight_bit:
        problem = replace(problem, code="plain", inputs=problem.inputs // 2)
    box_bytes = _box_bytes(problem, shape)
    alignment = max(8 * box_bytes, 128)  # of a WeightTile

    def aligned(size: int) -> int:
        return cdiv(size, alignment) * alignment

    stage_bytes = aligned(problem.tile_bytes(shape.rows, shape.depth)) + shape.tokens * shape.depth * 2
    other_bytes = aligned(256 + 8 * problem.experts + 16 * shape.tokens * _WARPGROUPS)
    stages = min((gpu.shared_memory - other_bytes) // stage_bytes, _MAX_STAGES)
    shared_bytes = stages * stage_bytes + other_bytes
    sums = shape.row_tiles * shape.tokens // 2  # registers
    constants = problem.constants() | {name.upper(): value for name, value in vars(shape).items()}
    constants |= {
        "ROWS": shape.rows,
        "QUAD_ROWS": shape.row_tiles * (1 if problem.activation else 2),
        "WARPGROUPS": _WARPGROUPS,
        "BOXED_CODES": box_bytes > 0,
        "COPIERS": 128,
        "BATCH": 2 if shape.eight_bit else 4 // shape.row_tiles,
        # With fewer, the block can start beside the small kernels before it.
        "REGISTERS": 104 if sums <= 32 else 128 if sums <= 64 else 168,
        "STAGES": stages,
        # Where unpacking sets the pace, more would only hold up the kernels before.
        "EARLY_STAGES": 2 if problem.four_bit and not problem.small else stages,
        "SHARED_BYTES": shared_bytes,
    }
    source = nvrtc.source_of([*problem.sources, *_FILES], constants)
    return nvrtc.CudaKernel(gpu, source, "warpgroup_product", 128 * (1 + _WARPGROUPS), shared_bytes)


def _inputs(gpu: GpuInfo, x: Tensor, problem: Problem, shape: WarpgroupShape) -> tuple[Tensor, Tensor | None]:
    if shape.eight_bit:
        return quantized(gpu, x, "e4m3", 2 * shape.depth)
    return shuffled(gpu, x, problem.lane_codes, shape.depth), None


def plan_splits(gpu: GpuInfo, problem: Problem, shape: WarpgroupShape, tokens: int) -> tuple[int, int]:
    """The row blocks that fill whole waves of the GPU, and the splits with which the rest fill one more."""
    blocks, tiles = cdiv(problem.rows, shape.rows), cdiv(tokens, shape.tokens)
    wave = gpu.multiprocessors
    whole = blocks * tiles // wave * wave // tiles
    room = wave // max(1, (blocks - whole) * tiles)
    splits = min(room, MAX_SPLITS, problem.inputs // (2 * shape.depth))
    return (whole, splits) if whole < blocks and splits > 1 else (blocks, 1)


def dense_product(gpu: GpuInfo, x: Tensor, matrix: Matrix, problem: Problem, eight_bit: bool) -> Tensor:
    shape = choose_shape(problem, len(x), eight_bit)
    tokens, blocks = len(x), cdiv(problem.rows, shape.rows)
    whole, splits = plan_splits(gpu, problem, shape, tokens)
    out = x.new_empty((tokens, problem.outputs))
    partial = x.new_empty((splits, tokens, (blocks - whole) * shape.rows), dtype=torch.float32)
    jobs = (whole + (blocks - whole) * splits) * cdiv(tokens, shape.tokens)
    inputs, input_scales = _inputs(gpu, x, problem, shape)
    maps = _code_map(matrix, problem, shape), TensorMap.of(inputs, shape.tokens, 128, swizzled=True)
    _kernel(gpu, problem, shape)(
        min(jobs, gpu.multiprocessors), None, input_scales, tables_of(matrix), out, partial,
        tokens, whole, splits, None, None, None, *maps,
    )  # fmt: skip
    sum_splits(gpu, partial, out, whole * shape.rows * problem.outputs // problem.rows, problem.activation)
    return out


def expert_product(
    gpu: GpuInfo,
    x: Tensor,
    matrix: Matrix,
    problem: Problem,
    routes: Routes,
    rosters: Rosters,
    eight_bit: bool,
) -> Tensor:
    """[pairs, outputs], as `grouped_product` makes it."""
    shape = choose_expert_shape(problem, routes.chosen.numel(), eight_bit)
    out = x.new_empty((routes.chosen.numel(), problem.outputs))
    _kernel(gpu, problem, shape)(
        gpu.multiprocessors, *_inputs(gpu, x, problem, shape), tables_of(matrix), out, None,
        len(routes.chosen), 0, 1, *rosters, routes.shares, _code_map(matrix, problem, shape), NO_MAP,
    )  # fmt: skip
    return out
