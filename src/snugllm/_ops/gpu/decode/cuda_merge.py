"""Shapes and launches merge.cu."""

from pathlib import Path

import torch
from torch import Tensor

from snugllm._kv_cache.layout import GroupLayout
from snugllm._ops.gpu import nvrtc
from snugllm._ops.gpu.decode.kv_splits import KvSplits, Partials, means_dtype
from snugllm._ops.gpu.info import GpuInfo, cdiv
from snugllm._ops.layer_cache import LayerCache

_BATCH = 9  # the splits that a team reads at once
# The most splits for each run, on average, and then a block's teams.
_SHAPES = ((_BATCH, 1), (2 * _BATCH, 2), (float("inf"), 4))


class CudaMerge:
    """The kernels for one group and GPU. Each is compiled only if it is used."""

    def __init__(self, gpu: GpuInfo, group: GroupLayout, query_group: int, dtype: torch.dtype) -> None:
        self._kernels = [(most, _kernel(gpu, group, query_group, dtype, teams)) for most, teams in _SHAPES]

    def __call__(self, plan: KvSplits, partials: Partials, cache: LayerCache, out: Tensor) -> None:
        """Write each decode row's attention to `out`, in the model's own basis."""
        runs, (count, query_len, heads) = len(plan.by_run), partials.log_sums.shape
        kernel = next(kernel for most, kernel in self._kernels if count <= most * runs)
        kernel(runs * query_len * heads, *partials, plan.by_run, query_len, cache.value_basis, out)


def _kernel(
    gpu: GpuInfo, group: GroupLayout, query_group: int, dtype: torch.dtype, teams: int
) -> nvrtc.CudaKernel:
    team_threads = 32 * cdiv(group.value_dim, 128)
    shared_bytes = team_threads * (32 * teams + 17)  # the kernel's Memory
    constants = {
        "HEADS": group.kv_heads * query_group,
        "GROUP": query_group,
        "DIM": group.value_dim,
        "ROTATED": group.format.rotated,
        "HALF_MEANS": means_dtype(group) == torch.float16,
        "BFLOAT": dtype == torch.bfloat16,
        "TEAMS": teams,
        "BATCH": _BATCH,
        "SHARED_BYTES": shared_bytes,
    }
    source = nvrtc.source_of([Path(__file__).with_name(name) for name in ("means.cu", "merge.cu")], constants)
    return nvrtc.CudaKernel(gpu, source, "merge_splits", teams * team_threads, shared_bytes)
