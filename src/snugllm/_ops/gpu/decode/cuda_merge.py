"""Shapes and launches merge.cu."""

import functools
from pathlib import Path

import torch
from torch import Tensor

from snugllm._kv_cache.layout import GroupLayout
from snugllm._ops.gpu import nvrtc
from snugllm._ops.gpu.decode.cuda_splits import plan_arguments, split_constants
from snugllm._ops.gpu.decode.kv_splits import KvSplits, Partials
from snugllm._ops.gpu.info import RESERVED_PER_BLOCK, GpuInfo, cdiv
from snugllm._ops.layer_cache import LayerCache

_BATCH = 9  # the splits that a team reads at once
_TEAMS = 1, 2, 4


class CudaMerge:
    """The kernels for one group and GPU. Each is compiled only if it is used."""

    def __init__(self, gpu: GpuInfo, group: GroupLayout, query_group: int, dtype: torch.dtype) -> None:
        self._gpu = gpu
        self._kernel = functools.cache(functools.partial(_kernel, gpu, group, query_group, dtype))

    def __call__(self, plan: KvSplits, partials: Partials, cache: LayerCache, out: Tensor) -> None:
        """Write each decode row's attention to `out`, in the model's own basis."""
        runs, (count, query_len, heads) = len(plan.by_run), partials.log_sums.shape
        blocks = runs * query_len * heads
        teams = next((teams for teams in _TEAMS if count <= teams * _BATCH * runs), _TEAMS[-1])
        # Blocks start up wherever attention ends first, and wide ones would slow each other there.
        spread = self._gpu.has_pdl and teams == _TEAMS[-1] and blocks <= self._gpu.multiprocessors
        self._kernel(teams, spread)(blocks, *plan_arguments(plan), *partials, cache.value_basis, out)


def _kernel(
    gpu: GpuInfo, group: GroupLayout, query_group: int, dtype: torch.dtype, teams: int, spread: bool
) -> nvrtc.CudaKernel:
    """With `spread`, a block reserves too much shared memory for two to share a multiprocessor."""
    team_threads = 32 * cdiv(group.value_dim, 128)
    shared_bytes = team_threads * (32 * teams + 17)  # the kernel's Memory
    constants = split_constants(group) | {
        "HEADS": group.kv_heads * query_group,
        "GROUP": query_group,
        "DIM": group.value_dim,
        "ROTATED": group.format.rotated,
        "BFLOAT": dtype == torch.bfloat16,
        "TEAMS": teams,
        "BATCH": _BATCH,
        "SHARED_BYTES": shared_bytes,
    }
    source = nvrtc.source_of(
        [Path(__file__).parent / name for name in ("../rotation.cu", "splits.cu", "merge.cu")], constants
    )
    reserved = gpu.shared_memory // 2 + RESERVED_PER_BLOCK if spread else shared_bytes
    return nvrtc.CudaKernel(gpu, source, "merge_splits", teams * team_threads, reserved)
