"""Shapes and launches the CUDA C++ decode kernels, for SM 7.5 and later: warp.cu, and wide.cu for drafts."""

from pathlib import Path
from typing import NamedTuple

from torch import Tensor

from snugllm._config.cache_formats import SINK_TOKENS, CacheFormat
from snugllm._kv_cache.layout import TOKEN_GRAIN, GroupLayout
from snugllm._ops.gpu import nvrtc
from snugllm._ops.gpu.decode.cuda_splits import edge_grains, plan_arguments, split_constants
from snugllm._ops.gpu.decode.kv_splits import Demand, KvSplits, Partials, empty_partials, means_dtype
from snugllm._ops.gpu.info import LOG2_E, RESERVED_PER_BLOCK, GpuInfo, cdiv
from snugllm._ops.layer_cache import AttentionLayer, LayerCache

_COMMON_FILES = "splits.cu", "tiles.cu", "job.cu", "products.cu"
_FLOAT_FILES = *_COMMON_FILES, "float_queries.cu", "warp.cu"
_INTEGER_FILES = *_COMMON_FILES, "integer_queries.cu", "warp.cu"
_WIDE_FILES = "../prefill/hopper.cuh", "../packed/wgmma.cuh", *_COMMON_FILES, "wide.cu"
_CODES = ("bfloat16", "float16", "e4m3", "e5m2", "uint8", "uint4", "uint3")  # as in the kernels' enum

_WARP_DIMS = 256  # the most of a head that one warp's registers hold for 8 columns, beside their queries
_WARPS_PER_SM = 12  # leaves each thread 168 registers

_WIDE_COLUMNS = 40  # a token and the usual four drafts, for 8 heads. More take further blocks
_MOST_WIDE_STAGES = 6


class Shape(NamedTuple):
    """How a kernel's block is organised."""

    files: tuple[str, ...]
    column_tiles: int
    team: int
    warp_dims: int  # of the sums that one warp holds
    warps: int
    stages: int
    shared_bytes: int
    blocks_per_sm: int


def _tile_row_bytes(fmt: CacheFormat, dims: int) -> int:
    """In shared memory, a 3-bit code has a nibble."""
    return dims * max(fmt.bits, 4) // 8


def _stage_bytes(group: GroupLayout, team: int) -> int:
    return TOKEN_GRAIN * (_tile_row_bytes(group.format, group.key_dim + group.value_dim) // team + 8)


def _divides(group: GroupLayout, team: int) -> bool:
    """Whether each member's share of a row is whole units of 16 bytes."""
    return all(
        _tile_row_bytes(group.format, dim) % (16 * team) == 0 for dim in (group.key_dim, group.value_dim)
    )


def _blocks_that_fit(gpu: GpuInfo, shared_bytes: int) -> int:
    return (gpu.shared_memory + RESERVED_PER_BLOCK) // (shared_bytes + RESERVED_PER_BLOCK)


def _team(group: GroupLayout, column_tiles: int) -> int | None:
    """How many warps must divide a head, if they can."""
    team = cdiv(group.value_dim * column_tiles, _WARP_DIMS)
    return team if team <= 2 and _divides(group, team) else None


def _fitted(gpu: GpuInfo, group: GroupLayout, widest: Shape) -> Shape:
    """Adds the warps' memory to a shape of warp.cu, with as many of its teams and blocks as fit."""
    means = 8 * widest.column_tiles * (widest.warp_dims * means_dtype(group).itemsize + 16)
    ring = max(widest.stages * _stage_bytes(group, widest.team), means)
    warp_bytes = cdiv(ring + widest.column_tiles * (widest.team * 512 + 32), 128) * 128  # its WarpMemory
    sizes = {n * widest.team: n * widest.team * warp_bytes + widest.shared_bytes for n in (8, 6, 4, 3, 2, 1)}
    warps = next(n for n, size in sizes.items() if n <= widest.warps and _blocks_that_fit(gpu, size))
    blocks = min(_blocks_that_fit(gpu, sizes[warps]), widest.blocks_per_sm * widest.warps // warps)
    return widest._replace(warps=warps, shared_bytes=sizes[warps], blocks_per_sm=blocks)


def warp_shape(gpu: GpuInfo, group: GroupLayout, column_tiles: int) -> Shape | None:
    """The widest block that fits and still pays: fewer splits mean less to merge."""
    if (team := _team(group, column_tiles)) is None:
        return None
    stages = 2 if gpu.capability >= 80 else 1  # Turing cannot copy in the background
    nibbles, whole_steps = group.format.bits <= 4, group.key_dim % 64 == group.value_dim % 64 == 0
    if gpu.capability >= 80 and group.compact and nibbles and whole_steps and column_tiles == 1:
        # Registers hold no queries, so with 255 of them a warp sums a whole head.
        query_bytes = 16 * (group.key_dim + group.value_dim) + 128
        return _fitted(gpu, group, Shape(_INTEGER_FILES, 1, 1, group.value_dim, 8, stages, query_bytes, 1))
    if team == 1:
        warps = 6 if group.value_dim == _WARP_DIMS and not nibbles else 4
    else:
        warps = 12 if nibbles or column_tiles > 1 else 8
    dims, blocks = group.value_dim // team, _WARPS_PER_SM // warps
    return _fitted(gpu, group, Shape(_FLOAT_FILES, column_tiles, team, dims, warps, stages, 128, blocks))


def wide_shape(gpu: GpuInfo, group: GroupLayout) -> Shape | None:
    """The deepest ring that fits, if any does. A window is too short to repay the kernel's slow start."""
    if not gpu.hopper or group.window is not None or group.key_dim % 64 or group.value_dim % 256:
        return None
    round_bytes = 4 * _stage_bytes(group, 1)
    panels = (group.key_dim + group.value_dim * group.compact) // 64 + 2
    other_bytes = panels * _WIDE_COLUMNS * 128 + 5120
    stages = min((gpu.shared_memory - other_bytes) // round_bytes, _MOST_WIDE_STAGES)
    shared_bytes = cdiv(stages * round_bytes + other_bytes, 1024) * 1024  # the kernel's Memory
    shape = Shape(_WIDE_FILES, _WIDE_COLUMNS // 8, 1, group.value_dim // 4, 16, stages, shared_bytes, 1)
    return shape if stages >= 2 else None


class CudaDecode:
    """The kernels for one group and GPU. Each serves any `query_len`, and is compiled only if it is used."""

    @staticmethod
    def supports(gpu: GpuInfo, group: GroupLayout) -> bool:
        return gpu.capability >= 75 and group.format.code in _CODES and _team(group, 1) is not None

    def __init__(self, gpu: GpuInfo, cache: LayerCache, query_group: int) -> None:
        self._gpu, self._group, self._query_group = gpu, cache.group, query_group
        narrow = warp_shape(gpu, cache.group, 1)
        assert narrow is not None
        self._narrow = narrow
        self._double = warp_shape(gpu, cache.group, 2) or narrow
        self._wide = wide_shape(gpu, cache.group) or narrow
        shapes = {self._narrow, self._double, self._wide}
        self._kernels = {shape: _kernel(gpu, cache, query_group, shape) for shape in shapes}

    def demand(self, runs: int, query_len: int) -> Demand:
        shape = self._shape(runs, query_len)
        splits = shape.blocks_per_sm * self._gpu.multiprocessors // self._blocks_per_split(shape, query_len)
        return Demand(max(splits, 1), edge_grains(self._group), cuts_lone_run=True)

    def __call__(self, layer: AttentionLayer, queries: Tensor, plan: KvSplits) -> Partials:
        cache, partials = layer.cache, empty_partials(plan, layer)
        shape = self._shape(len(plan.by_run), plan.query_len)
        self._kernels[shape](
            len(plan.splits) * self._blocks_per_split(shape, plan.query_len), queries, *plan_arguments(plan),
            *partials, *_rows(cache), *_rows(cache.precise or cache),
            cache.keys.stride(0) * cache.keys.element_size(), layer.spec.score_scale * LOG2_E,
        )  # fmt: skip
        return partials

    def _shape(self, runs: int, query_len: int) -> Shape:
        """A lone KV head is too little work to repay wide.cu's slow start, in contexts of up to 32k."""
        columns = query_len * self._query_group
        if query_len == 1 or columns <= 8:
            return self._narrow
        if columns <= 16:
            return self._double
        return self._wide if runs * self._group.kv_heads > 1 else self._narrow

    def _blocks_per_split(self, shape: Shape, query_len: int) -> int:
        return self._group.kv_heads * cdiv(query_len * self._query_group, 8 * shape.column_tiles)


def _rows(cache: LayerCache) -> tuple[nvrtc.Argument, ...]:
    return cache.keys, cache.key_scales, cache.table, cache.table.stride(0)


def _kernel(gpu: GpuInfo, cache: LayerCache, query_group: int, shape: Shape) -> nvrtc.CudaKernel:
    group = cache.group
    constants = split_constants(group) | {
        "CODE_INDEX": _CODES.index(group.format.code),
        "SCALED": group.format.scaled,
        "RECENT": group.format.recent_tokens,
        "SINK_TOKENS": SINK_TOKENS,
        "KEY_DIM": group.key_dim,
        "VALUE_DIM": group.value_dim,
        "SLAB_TOKENS": group.slab_tokens,
        "PRECISE_SLAB_TOKENS": (cache.precise or cache).group.slab_tokens,
        "GROUP": query_group,
        "COLUMN_TILES": shape.column_tiles,
        "TEAM": shape.team,
        "WARP_DIMS": shape.warp_dims,
        "THREADS": shape.warps * 32,
        "STAGES": shape.stages,
        "BLOCKS_PER_SM": shape.blocks_per_sm,
        "SHARED_BYTES": shape.shared_bytes,
    }
    files = [Path(__file__).parent / name for name in shape.files]
    source = nvrtc.source_of(files, constants)
    return nvrtc.CudaKernel(gpu, source, "attend_splits", shape.warps * 32, shape.shared_bytes)
