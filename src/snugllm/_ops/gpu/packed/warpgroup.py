"""Shapes and launches warpgroup.cu, the product by many tokens for Hopper."""

import functools
from dataclasses import dataclass
from pathlib import Path

import torch
import triton
import triton.language as tl
from torch import Tensor

from snugllm._ops.gpu import nvrtc
from snugllm._ops.gpu.info import GpuInfo, cdiv
from snugllm._ops.gpu.launch import await_inputs, launch
from snugllm._ops.gpu.packed.problem import Problem, tables_of
from snugllm._ops.gpu.packed.splits import MAX_SPLITS, sum_splits
from snugllm._ops.gpu.routing import Rosters, Routes
from snugllm._ops.packed import Matrix

_HERE = Path(__file__).parent
_FILES = [
    _HERE.parent / "prefill" / "hopper.cuh",
    *(_HERE / name for name in ("wgmma.cuh", "outputs.cu", "warpgroup.cu")),
]
_SHUFFLE_WORDS = 1024
_MAX_STAGES = 8


@dataclass(frozen=True)
class WarpgroupShape:
    """Each warpgroup takes `row_tiles` of 64 rows, and starts its products `batch` x 16 columns at a time."""

    tokens: int
    warpgroups: int
    row_tiles: int
    batch: int
    depth: int = 128

    @property
    def rows(self) -> int:
        return 64 * self.row_tiles * self.warpgroups


def choose_shape(problem: Problem, tokens: float) -> WarpgroupShape:
    """For so many tokens, or pairs of an average expert."""
    size = next((size for size in (32, 48, 64) if tokens <= size), 128)
    if size <= 64 and problem.lane_codes == 32 and not problem.activation and not problem.experts:
        return WarpgroupShape(size, 2, 1, 4, 256)  # half the rows need half the splits
    return WarpgroupShape(size, 2, 2, 4 if size <= 64 else 2)


@functools.cache
def _kernel(gpu: GpuInfo, problem: Problem, shape: WarpgroupShape) -> nvrtc.CudaKernel:
    stage_bytes = problem.tile_bytes(shape.rows, shape.depth) + shape.tokens * shape.depth * 2
    other_bytes = (
        512 + 8 * problem.experts + 8 * shape.tokens * (2 * shape.warpgroups if problem.experts else 1)
    )
    stages = min((gpu.shared_memory - other_bytes) // stage_bytes, _MAX_STAGES)
    shared_bytes = stages * stage_bytes + other_bytes
    constants = problem.constants() | {name.upper(): value for name, value in vars(shape).items()}
    constants |= {"ROWS": shape.rows, "COPIERS": 128, "STAGES": stages, "SHARED_BYTES": shared_bytes}
    threads = 128 * (1 + shape.warpgroups)
    return nvrtc.CudaKernel(
        gpu,
        nvrtc.source_of([*problem.sources, *_FILES], constants),
        "warpgroup_product",
        threads,
        shared_bytes,
    )


@triton.jit(do_not_specialize=["rows"])
def _shuffle(
    x, out, rows, WORDS: tl.constexpr, PADDED: tl.constexpr, LANE_WORDS: tl.constexpr, BLOCK: tl.constexpr,
    PDL: tl.constexpr,
):  # fmt: skip
    """A word is two inputs. Each step's [4 lanes, LANE_WORDS] of them are transposed."""
    cells = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    row, word = cells // PADDED, cells % PADDED
    await_inputs(PDL)
    words = tl.load(x + row * WORDS + word, mask=(row < rows) & (word < WORDS), other=0)
    by_lane = tl.reshape(words, (BLOCK // (4 * LANE_WORDS), 4, LANE_WORDS))
    tl.store(out + cells, tl.reshape(tl.permute(by_lane, (0, 2, 1)), (BLOCK,)), mask=row < rows)


def shuffled(gpu: GpuInfo, x: Tensor, problem: Problem, shape: WarpgroupShape) -> Tensor:
    """The inputs in the order in which lanes unpack their weights, with zeros up to a whole stage."""
    words = x.view(torch.int32)
    out = words.new_empty((len(x), cdiv(problem.inputs, shape.depth) * shape.depth // 2))
    sizes = len(x), words.shape[1], out.shape[1], problem.lane_codes // 2
    launch(gpu, _shuffle, (cdiv(out.numel(), _SHUFFLE_WORDS),), words, out, *sizes, _SHUFFLE_WORDS)
    return out


def plan_splits(gpu: GpuInfo, problem: Problem, shape: WarpgroupShape, tokens: int) -> tuple[int, int]:
    """The row blocks that fill whole waves of the GPU, and the splits with which the rest fill one more."""
    blocks, tiles = cdiv(problem.rows, shape.rows), cdiv(tokens, shape.tokens)
    whole = blocks * tiles // gpu.multiprocessors * gpu.multiprocessors // tiles
    room = gpu.multiprocessors // max(1, (blocks - whole) * tiles)
    splits = min(room, MAX_SPLITS, problem.inputs // (2 * shape.depth))
    return (whole, splits) if whole < blocks and splits > 1 else (blocks, 1)


def dense_product(gpu: GpuInfo, x: Tensor, matrix: Matrix, problem: Problem) -> Tensor:
    shape = choose_shape(problem, len(x))
    tokens, blocks = len(x), cdiv(problem.rows, shape.rows)
    whole, splits = plan_splits(gpu, problem, shape, tokens)
    out = x.new_empty((tokens, problem.outputs))
    partial = x.new_empty((splits, tokens, (blocks - whole) * shape.rows), dtype=torch.float32)
    jobs = (whole + (blocks - whole) * splits) * cdiv(tokens, shape.tokens)
    _kernel(gpu, problem, shape)(
        min(jobs, gpu.multiprocessors), shuffled(gpu, x, problem, shape), tables_of(matrix), out, partial,
        tokens, whole, splits, None, None, None,
    )  # fmt: skip
    sum_splits(gpu, partial, out, whole * shape.rows * problem.outputs // problem.rows, problem.activation)
    return out


def expert_product(
    gpu: GpuInfo, x: Tensor, matrix: Matrix, problem: Problem, routes: Routes, rosters: Rosters
) -> Tensor:
    """[pairs, outputs], as `grouped_product` makes it."""
    shape = choose_shape(problem, 48 if routes.chosen.numel() <= 32 * problem.experts else 128)
    out = x.new_empty((routes.chosen.numel(), problem.outputs))
    _kernel(gpu, problem, shape)(
        gpu.multiprocessors, shuffled(gpu, x, problem, shape), tables_of(matrix), out, None,
        len(routes.chosen), 0, 1, *rosters, routes.shares,
    )  # fmt: skip
    return out
