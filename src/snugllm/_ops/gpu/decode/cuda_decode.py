"""Shapes and launches the CUDA C++ decode kernels, for SM 7.5 and later: warp.cu, and wide.cu for drafts."""

from pathlib import Path
from typing import NamedTuple

from torch import Tensor

from snugllm._config.cache_formats import SINK_TOKENS, CacheFormat
from snugllm._kv_cache.layout import TOKEN_GRAIN, GroupLayout
from snugllm._ops.gpu import nvrtc
from snugllm._ops.gpu.decode.kv_splits import Demand, KvSplits, Partials, empty_partials
from snugllm._ops.gpu.info import LOG2_E, GpuInfo, cdiv
from snugllm._ops.layer_cache import AttentionLayer, LayerCache

_WARP_FILES = "tiles.cu", "job.cu", "products.cu", "warp.cu"
_WIDE_FILES = "../prefill/hopper.cuh", "../packed/wgmma.cuh", "tiles.cu", "job.cu", "products.cu", "wide.cu"
_CODES = ("bfloat16", "float16", "e4m3", "e5m2", "uint8", "uint4", "uint3")  # as in the kernels' enum
_RESERVED_PER_BLOCK = 1024  # shared memory that the driver takes

_WARP_DIMS = 256  # the most of a head that one warp's registers hold, beside its queries
_WARPS_PER_SM = 12  # leaves each thread 168 registers

_WIDE_COLUMNS = 40  # a token and the usual four drafts, for 8 heads. More take further blocks
_LEAST_WIDE_COLUMNS = 17  # two blocks of warp.cu are still the faster

# What a split's precise copies cost each kernel, in tiles of other tokens.
_EDGE_TILES = {_WARP_FILES: 6, _WIDE_FILES: 20}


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


def _stage_bytes(group: GroupLayout, fmt: CacheFormat, team: int) -> int:
    return TOKEN_GRAIN * (_tile_row_bytes(fmt, group.key_dim + group.value_dim) // team + 8)


def _divides(group: GroupLayout, team: int) -> bool:
    """Whether each member's share of a row is whole units of 16 bytes."""
    return all(
        _tile_row_bytes(group.format, dim) % (16 * team) == 0 for dim in (group.key_dim, group.value_dim)
    )


def _blocks_that_fit(gpu: GpuInfo, shared_bytes: int) -> int:
    return (gpu.shared_memory + _RESERVED_PER_BLOCK) // (shared_bytes + _RESERVED_PER_BLOCK)


def warp_shape(gpu: GpuInfo, group: GroupLayout) -> Shape:
    """The widest block that fits and still pays: fewer splits mean less to merge."""
    fmt, team = group.format, cdiv(group.value_dim, _WARP_DIMS)
    stages = 2 if gpu.capability >= 80 else 1  # Turing cannot copy in the background
    precise = _stage_bytes(group, fmt.precise, team) if fmt.recent_tokens else 0
    means = 8 * (group.value_dim // team + 4) * 4
    ring = max(stages * _stage_bytes(group, fmt, team), precise, means)
    team_bytes = team * cdiv(ring + team * 512 + 64, 128) * 128  # the kernel's WarpMemory
    widest = 6 if group.value_dim == _WARP_DIMS or (team > 1 and fmt.bits <= 4) else 4
    teams = next(n for n in (6, 4, 3, 2, 1) if n <= widest and _blocks_that_fit(gpu, n * team_bytes))
    blocks = min(_blocks_that_fit(gpu, teams * team_bytes), _WARPS_PER_SM // (teams * team))
    return Shape(
        _WARP_FILES, 1, team, group.value_dim // team, teams * team, stages, teams * team_bytes, blocks
    )


def wide_shape(gpu: GpuInfo, group: GroupLayout) -> Shape | None:
    """The deepest ring that fits, if any does. A window is too short to repay the kernel's slow start."""
    if not gpu.hopper or group.window is not None or group.key_dim % 64 or group.value_dim % 256:
        return None
    fmt = group.format
    round_bytes = 4 * _stage_bytes(group, fmt.precise if fmt.recent_tokens else fmt, 1)
    panels = (group.key_dim + group.value_dim * group.compact) // 64 + 2
    other_bytes = panels * _WIDE_COLUMNS * 128 + 3072
    stages = min((gpu.shared_memory - other_bytes - 1024) // round_bytes, 4)
    shared_bytes = cdiv(stages * round_bytes + other_bytes, 1024) * 1024  # the kernel's Memory
    shape = Shape(_WIDE_FILES, _WIDE_COLUMNS // 8, 1, group.value_dim // 4, 12, stages, shared_bytes, 1)
    return shape if stages >= 2 else None


class CudaDecode:
    """The kernels for one group and GPU. Each serves any `query_len`, and is compiled only if it is used."""

    @staticmethod
    def supports(gpu: GpuInfo, group: GroupLayout) -> bool:
        team = cdiv(group.value_dim, _WARP_DIMS)
        return gpu.capability >= 75 and group.format.code in _CODES and team <= 2 and _divides(group, team)

    def __init__(self, gpu: GpuInfo, cache: LayerCache, query_group: int) -> None:
        self._gpu, self._group, self._query_group = gpu, cache.group, query_group
        self._warp = warp_shape(gpu, cache.group)
        self._wide = wide_shape(gpu, cache.group) or self._warp
        self._kernels = {shape: _kernel(gpu, cache, query_group, shape) for shape in (self._warp, self._wide)}

    def demand(self, runs: int, query_len: int) -> Demand:
        shape = self._shape(runs, query_len)
        splits = shape.blocks_per_sm * self._gpu.multiprocessors // self._blocks_per_split(shape, query_len)
        return Demand(max(splits, 1), _EDGE_TILES[shape.files] if self._group.format.recent_tokens else 0)

    def __call__(self, layer: AttentionLayer, queries: Tensor, plan: KvSplits) -> Partials:
        cache, partials = layer.cache, empty_partials(plan, layer)
        shape = self._shape(len(plan.by_run), plan.query_len)
        self._kernels[shape](
            len(plan.splits) * self._blocks_per_split(shape, plan.query_len), queries, plan.splits, *partials,
            plan.query_len, *_rows(cache), *_rows(cache.precise or cache),
            cache.keys.stride(0) * cache.keys.element_size(), layer.spec.score_scale * LOG2_E,
        )  # fmt: skip
        return partials

    def _shape(self, runs: int, query_len: int) -> Shape:
        """A lone KV head is too little work to repay wide.cu's slow start, in contexts of up to 32k."""
        many_columns = query_len > 1 and query_len * self._query_group >= _LEAST_WIDE_COLUMNS
        return self._wide if many_columns and runs * self._group.kv_heads > 1 else self._warp

    def _blocks_per_split(self, shape: Shape, query_len: int) -> int:
        return self._group.kv_heads * cdiv(query_len * self._query_group, 8 * shape.column_tiles)


def _rows(cache: LayerCache) -> tuple[nvrtc.Argument, ...]:
    return cache.keys, cache.key_scales, cache.table, cache.table.stride(0)


def _kernel(gpu: GpuInfo, cache: LayerCache, query_group: int, shape: Shape) -> nvrtc.CudaKernel:
    group = cache.group
    constants = {
        "CODE_INDEX": _CODES.index(group.format.code),
        "SCALED": group.format.scaled,
        "RECENT": group.format.recent_tokens,
        "SINK_TOKENS": SINK_TOKENS,
        "KEY_DIM": group.key_dim,
        "VALUE_DIM": group.value_dim,
        "WINDOW": group.window or 0,
        "SLAB_TOKENS": group.slab_tokens,
        "PRECISE_SLAB_TOKENS": (cache.precise or cache).group.slab_tokens,
        "KV_HEADS": group.kv_heads,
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
