"""Shapes and launches the CUDA C++ decode kernels, for SM 7.5 and later: warp.cu, and wide.cu for drafts."""

from pathlib import Path
from typing import NamedTuple

from torch import Tensor

from snugllm._config.cache_formats import SINK_TOKENS, CacheFormat
from snugllm._kv_cache.layout import TOKEN_GRAIN, GroupLayout
from snugllm._ops.gpu import nvrtc
from snugllm._ops.gpu.decode.kv_splits import KvSplits, Partials, empty_partials
from snugllm._ops.gpu.info import LOG2_E, GpuInfo, cdiv
from snugllm._ops.layer_cache import AttentionLayer, LayerCache

_SHARED_FILES = "tiles.cu", "job.cu", "products.cu"
_CODES = ("bfloat16", "float16", "e4m3", "e5m2", "uint8", "uint4")  # in the order of the kernels' enum
_RESERVED_PER_BLOCK = 1024  # shared memory that the driver takes

_WARP_DIMS = 256  # the most of a head that one warp's registers hold, beside its queries
_WARPS_PER_SM = 12  # leaves each thread 168 registers

_WIDE_TEAM = 4
_WIDE_COLUMN_TILES = 5  # what the registers hold of the widest heads
_WIDE_ROWS = 5  # a token and the usual four drafts. More take further blocks
_LEAST_WIDE_COLUMNS = 25  # three blocks of warp.cu are still the faster


class Shape(NamedTuple):
    """How a kernel's block is organised."""

    file: str
    column_tiles: int
    team: int
    warps: int
    stages: int
    shared_bytes: int
    blocks_per_sm: int


def _stage_bytes(group: GroupLayout, fmt: CacheFormat, team: int) -> int:
    return TOKEN_GRAIN * (fmt.code_bytes(group.key_dim + group.value_dim) // team + 8)


def _by_dim_bytes(group: GroupLayout, team: int) -> int:
    return 8 * (group.value_dim // team + 4) * 4


def _divides(group: GroupLayout, team: int) -> bool:
    """Whether each member's share of a row is whole copies of 16 bytes."""
    return all(group.format.code_bytes(dim) % (16 * team) == 0 for dim in (group.key_dim, group.value_dim))


def _blocks_that_fit(gpu: GpuInfo, shared_bytes: int) -> int:
    return (gpu.shared_memory + _RESERVED_PER_BLOCK) // (shared_bytes + _RESERVED_PER_BLOCK)


def warp_shape(gpu: GpuInfo, group: GroupLayout) -> Shape:
    """The widest block that fits and still pays: fewer splits mean less to merge."""
    fmt, team = group.format, cdiv(group.value_dim, _WARP_DIMS)
    stages = 2 if gpu.capability >= 80 else 1  # Turing cannot copy in the background
    precise = _stage_bytes(group, fmt.precise, team) if fmt.recent_tokens else 0
    ring = max(stages * _stage_bytes(group, fmt, team), precise, _by_dim_bytes(group, team))
    team_bytes = team * cdiv(ring + team * 512 + 64, 128) * 128  # the kernel's WarpMemory
    widest = 6 if group.value_dim == _WARP_DIMS or (team > 1 and fmt.bits == 4) else 4
    teams = next(n for n in (6, 4, 3, 2, 1) if n <= widest and _blocks_that_fit(gpu, n * team_bytes))
    blocks = min(_blocks_that_fit(gpu, teams * team_bytes), _WARPS_PER_SM // (teams * team))
    return Shape("warp.cu", 1, team, teams * team, stages, teams * team_bytes, blocks)


def wide_shape(gpu: GpuInfo, group: GroupLayout, query_group: int) -> Shape | None:
    """The deepest ring that fits, if any does. A window is too short to repay the kernel's slow start."""
    if group.window is not None:
        return None
    fmt, tiles = group.format, min(cdiv(_WIDE_ROWS * query_group, 8), _WIDE_COLUMN_TILES)
    blocks = 2 if tiles * group.value_dim <= 768 else 1  # then 128 registers a thread are enough
    traded = tiles * ((2 * _WIDE_TEAM + 1) * 512 + 64) + 128
    scratch = _WIDE_TEAM * _by_dim_bytes(group, _WIDE_TEAM) if fmt.recent_tokens else 0
    for stages in range(8, 5 if fmt.recent_tokens else 2, -1):
        ring = cdiv(stages * _stage_bytes(group, fmt, _WIDE_TEAM), 128) * 128
        shared_bytes = cdiv(_WIDE_TEAM * ring + traded + scratch, 128) * 128  # the kernel's Memory
        if (
            gpu.capability >= 80
            and _divides(group, _WIDE_TEAM)
            and _blocks_that_fit(gpu, shared_bytes) >= blocks
        ):
            return Shape("wide.cu", tiles, _WIDE_TEAM, 2 * _WIDE_TEAM, stages, shared_bytes, blocks)
    return None


class CudaDecode:
    """The kernels for one group and GPU. Each serves any `query_len`, and is compiled only if it is used."""

    @staticmethod
    def supports(gpu: GpuInfo, group: GroupLayout) -> bool:
        team = cdiv(group.value_dim, _WARP_DIMS)
        return gpu.capability >= 75 and group.format.code in _CODES and team <= 2 and _divides(group, team)

    def __init__(self, gpu: GpuInfo, cache: LayerCache, query_group: int) -> None:
        self._gpu, self._kv_heads, self._query_group = gpu, cache.group.kv_heads, query_group
        self._warp = warp_shape(gpu, cache.group)
        self._wide = wide_shape(gpu, cache.group, query_group) or self._warp
        self._kernels = {shape: _kernel(gpu, cache, query_group, shape) for shape in (self._warp, self._wide)}

    def target_splits(self, query_len: int) -> int:
        resident_blocks = self._shape(query_len).blocks_per_sm * self._gpu.multiprocessors
        return max(1, resident_blocks // self._blocks_per_split(query_len))

    def __call__(self, layer: AttentionLayer, queries: Tensor, plan: KvSplits) -> Partials:
        cache, partials = layer.cache, empty_partials(plan, layer)
        self._kernels[self._shape(plan.query_len)](
            len(plan.splits) * self._blocks_per_split(plan.query_len), queries, plan.splits, *partials,
            plan.query_len, *_rows(cache), *_rows(cache.precise or cache),
            cache.keys.stride(0) * cache.keys.element_size(), layer.spec.score_scale * LOG2_E,
        )  # fmt: skip
        return partials

    def _shape(self, query_len: int) -> Shape:
        wide = query_len > 1 and query_len * self._query_group >= _LEAST_WIDE_COLUMNS
        return self._wide if wide else self._warp

    def _blocks_per_split(self, query_len: int) -> int:
        return self._kv_heads * cdiv(query_len * self._query_group, 8 * self._shape(query_len).column_tiles)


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
        "THREADS": shape.warps * 32,
        "STAGES": shape.stages,
        "BLOCKS_PER_SM": shape.blocks_per_sm,
        "SHARED_BYTES": shape.shared_bytes,
    }
    files = [Path(__file__).with_name(name) for name in (*_SHARED_FILES, shape.file)]
    source = nvrtc.source_of(files, constants)
    return nvrtc.CudaKernel(gpu, source, "attend_splits", shape.warps * 32, shape.shared_bytes)
