"""Shapes and launches warp.cu, the decode kernel for SM 7.5 and later."""

from dataclasses import dataclass
from pathlib import Path

from torch import Tensor

from snugllm._kv_cache.layout import TOKEN_GRAIN, GroupLayout
from snugllm._ops.gpu import nvrtc
from snugllm._ops.gpu.decode.kv_splits import KvSplits, Partials
from snugllm._ops.gpu.info import LOG2_E, GpuInfo, cdiv
from snugllm._ops.layer_cache import AttentionLayer

_FILES = "tiles.cu", "warp.cu"
_CODES = ("bfloat16", "float16", "e4m3", "e5m2", "uint8", "uint4")  # in the order of the kernel's enum
_WARP_DIMS = 256  # the most of a head that one warp's registers hold
_WARPS_PER_SM = 12  # leaves each thread 168 registers
_RESERVED_PER_BLOCK = 1024  # shared memory that the driver takes


@dataclass(frozen=True)
class WarpShape:
    """How a block is organised."""

    teams: int
    stages: int


def _team(group: GroupLayout) -> int:
    return cdiv(group.value_dim, _WARP_DIMS)


def _shared_bytes(group: GroupLayout, query_group: int, shape: WarpShape) -> int:
    """The size of the kernel's WarpMemory, times the warps of a block."""
    team = _team(group)
    row_bytes = group.format.code_bytes(group.key_dim + group.value_dim) // team
    ring = shape.stages * TOKEN_GRAIN * (row_bytes + 8)
    means = min(query_group, 8) * (group.value_dim // team + 4) * 4
    return shape.teams * team * cdiv(max(ring, means) + team * 512 + 64, 128) * 128


def _blocks_per_sm(gpu: GpuInfo, group: GroupLayout, query_group: int, shape: WarpShape) -> int:
    per_block = _shared_bytes(group, query_group, shape) + _RESERVED_PER_BLOCK
    return min(
        (gpu.shared_memory + _RESERVED_PER_BLOCK) // per_block, _WARPS_PER_SM // (shape.teams * _team(group))
    )


def choose_shape(gpu: GpuInfo, group: GroupLayout, query_group: int) -> WarpShape:
    """The widest block that fits and still pays: fewer splits mean less to merge."""
    widest = 6 if group.value_dim == _WARP_DIMS or (_team(group) > 1 and group.format.bits == 4) else 4
    stages = 2 if gpu.capability >= 80 else 1  # Turing cannot copy in the background
    shapes = [WarpShape(teams, stages) for teams in (6, 4, 3, 2, 1) if teams <= widest]
    return next(shape for shape in shapes if _blocks_per_sm(gpu, group, query_group, shape))


class CudaDecode:
    """The CUDA kernel, compiled for one group and GPU."""

    @staticmethod
    def supports(gpu: GpuInfo, group: GroupLayout) -> bool:
        team = _team(group)
        whole_copies = all(
            group.format.code_bytes(dim) % (16 * team) == 0 for dim in (group.key_dim, group.value_dim)
        )
        return gpu.capability >= 75 and group.format.code in _CODES and team <= 2 and whole_copies

    def __init__(self, gpu: GpuInfo, group: GroupLayout, query_group: int) -> None:
        shape = choose_shape(gpu, group, query_group)
        shared_bytes = _shared_bytes(group, query_group, shape)
        blocks_per_sm = _blocks_per_sm(gpu, group, query_group, shape)
        constants = {
            "CODE_INDEX": _CODES.index(group.format.code),
            "SCALED": int(group.format.scaled),
            "KEY_DIM": group.key_dim,
            "VALUE_DIM": group.value_dim,
            "SLAB_TOKENS": group.slab_tokens,
            "KV_HEADS": group.kv_heads,
            "GROUP": query_group,
            "TEAM": _team(group),
            "TEAMS": shape.teams,
            "STAGES": shape.stages,
            "BLOCKS_PER_SM": blocks_per_sm,
            "SHARED_BYTES": shared_bytes,
        }
        source = nvrtc.source_of([Path(__file__).with_name(name) for name in _FILES], constants)
        self._kernel = nvrtc.CudaKernel(
            gpu, source, "attend_splits", shape.teams * _team(group) * 32, shared_bytes
        )
        self._blocks_per_split = group.kv_heads * cdiv(query_group, 8)
        self.target_splits = max(1, blocks_per_sm * gpu.multiprocessors // self._blocks_per_split)

    def __call__(self, layer: AttentionLayer, queries: Tensor, plan: KvSplits, partials: Partials) -> None:
        cache = layer.cache
        self._kernel(
            len(plan.splits) * self._blocks_per_split, queries, plan.splits, *partials, cache.keys,
            cache.key_scales, cache.table, cache.table.stride(0),
            cache.keys.stride(0) * cache.keys.element_size(), layer.spec.score_scale * LOG2_E,
        )  # fmt: skip
