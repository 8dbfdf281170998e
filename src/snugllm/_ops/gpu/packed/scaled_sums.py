"""Shapes and launches scaled_sums.cu, Hopper's product of a few tokens by a large 4-bit matrix."""

import functools
from dataclasses import dataclass
from pathlib import Path

from torch import Tensor

from snugllm._ops.gpu import nvrtc
from snugllm._ops.gpu.info import GpuInfo, cdiv
from snugllm._ops.gpu.packed.problem import Problem
from snugllm._ops.gpu.packed.splits import MAX_SPLITS, split_product
from snugllm._ops.gpu.tensor_map import MOST_BOX_SIDE, TensorMap
from snugllm._ops.packed import PackedMatrix

_HERE = Path(__file__).parent
_FILES = [
    _HERE.parent / "prefill" / "hopper.cuh",
    _HERE.parent / "tensor_map.cuh",
    *(_HERE / name for name in ("wgmma.cuh", "outputs.cu", "scaled_sums.cu")),
]
MOST_TOKENS = 8
_GROUP, _DEPTH = 32, 256
_SMALL_BYTES = 2**23  # up to here fused.cu is as quick
_WARPS = 8  # that multiply; two more copy
_MOST_ROW_TILES = 11  # whose sums fit a warp's registers
_BYTES_IN_FLIGHT = 60_000  # of a multiprocessor: its share of the memory's rate, over a latency and a half


@dataclass(frozen=True)
class Shape:
    """A warp takes `row_tiles` of 16 rows, and `splits` blocks share the rows' columns."""

    row_tiles: int
    warps_down: int
    splits: int

    @property
    def rows(self) -> int:
        return 16 * self.row_tiles * self.warps_down

    def outputs(self, problem: Problem) -> int:
        """A block's, which are also the rows of each box that it copies."""
        return self.rows * problem.outputs // problem.rows


def _suits(gpu: GpuInfo, problem: Problem) -> bool:
    """Only symmetric codes in groups of 32 do, as W4A16's and Q4_0's are."""
    symmetric = Problem(
        problem.inputs, problem.outputs, True, problem.activation,
        code="uint4", group=_GROUP, has_scales=True, bfloat_scales=problem.bfloat_scales,
    )  # fmt: skip
    large = problem.matrix_bytes > _SMALL_BYTES
    return gpu.hopper and problem == symmetric and problem.inputs % _DEPTH == 0 and large


@functools.cache
def choose_shape(gpu: GpuInfo, problem: Problem) -> Shape | None:
    """The quickest that covers the matrix with one block on each multiprocessor, if there is any."""
    if not _suits(gpu, problem):
        return None
    stages, costs = problem.inputs // _DEPTH, {}
    for splits in range(1, 1 + (1 if problem.activation else min(MAX_SPLITS, stages, gpu.multiprocessors))):
        tiles = cdiv(problem.rows, 16 * (gpu.multiprocessors // splits))
        down = cdiv(tiles, _MOST_ROW_TILES)
        shape = Shape(cdiv(tiles, down), down, splits)
        if down <= 2 and shape.outputs(problem) <= MOST_BOX_SIDE:
            # In tiles of a stage. A warp's inputs cost as much as one more, and each split 6.
            costs[shape] = (shape.row_tiles + 1) * down * cdiv(stages, splits) + 6 * splits
    return min(costs, key=costs.__getitem__, default=None)


@functools.cache
def _kernel(gpu: GpuInfo, problem: Problem, shape: Shape) -> nvrtc.CudaKernel:
    teams, pieces = _WARPS // 4 // shape.warps_down, 2 if problem.activation else 1
    weight_bytes = shape.rows * (_DEPTH // 2 + _DEPTH // _GROUP * 2)
    stage_bytes = cdiv(weight_bytes + MOST_TOKENS * _DEPTH * 2, 1024) * 1024
    stages = (gpu.shared_memory - 1024) // stage_bytes // teams * teams
    constants = problem.constants() | {name.upper(): value for name, value in vars(shape).items()}
    constants |= {
        "TOKENS": MOST_TOKENS,
        "DEPTH": _DEPTH,
        "TEAMS": teams,
        "STAGES": stages,
        "IN_FLIGHT": min(max(2, round(_BYTES_IN_FLIGHT * pieces / weight_bytes)), stages * pieces),
        "REGISTERS": 128 if shape.row_tiles <= 8 else 168,
        "SHARED_BYTES": stages * stage_bytes + 1024,
    }
    source = nvrtc.source_of(_FILES, constants)
    return nvrtc.CudaKernel(gpu, source, "scaled_sums_product", 32 * (_WARPS + 2), constants["SHARED_BYTES"])


def product(gpu: GpuInfo, x: Tensor, matrix: PackedMatrix, problem: Problem, shape: Shape) -> Tensor:
    assert matrix.scales is not None
    outputs = shape.outputs(problem)
    codes = TensorMap.of(matrix.words, outputs, _DEPTH // 2, swizzled=True)
    scales = TensorMap.of(matrix.scales.T, _DEPTH // _GROUP, 2 * outputs, swizzled=False)
    blocks = cdiv(problem.outputs, outputs) * shape.splits

    def multiply(sums: Tensor) -> None:
        _kernel(gpu, problem, shape)(blocks, codes, scales, x, sums, len(x))

    return split_product(gpu, x, problem.outputs, shape.splits, multiply)
