"""What splits.cu needs from the host. Each CUDA C++ kernel of decode begins with that file."""

import torch

from snugllm._kv_cache.layout import TOKEN_GRAIN, GroupLayout
from snugllm._ops.gpu import nvrtc
from snugllm._ops.gpu.decode.kv_splits import MIN_GRAINS, KvSplits, means_dtype

_EDGE_GRAINS = 3  # what precise copies add to a run's first split and its last


def edge_grains(group: GroupLayout) -> int:
    return _EDGE_GRAINS if group.format.recent_tokens else 0


def split_constants(group: GroupLayout) -> dict[str, int]:
    return {
        "KV_HEADS": group.kv_heads,
        "WINDOW": group.window or 0,
        "GRAIN": TOKEN_GRAIN,
        "MIN_GRAINS": MIN_GRAINS.value,
        "EDGE_GRAINS": edge_grains(group),
        "HALF_MEANS": means_dtype(group) == torch.float16,
    }


def plan_arguments(plan: KvSplits) -> tuple[nvrtc.Argument, ...]:
    """The kernel's `Plan`, the number of its entries, and the rows of a run."""
    return (plan.splits, plan.by_run, *(plan.lone_run or (None, None))), len(plan.splits), plan.query_len
