"""Chooses the device, the dtype and the attention backend: once, before any weight loads."""

import logging
import os
from dataclasses import dataclass
from importlib.util import find_spec

import torch

from snugllm._config.cache_formats import cache_format
from snugllm._config.host import available_host_bytes, total_host_bytes
from snugllm._config.model.size import parameter_count, weight_bytes
from snugllm._config.model.spec import ModelSpec
from snugllm._errors import ConfigError
from snugllm._runner.accounting import CONTEXT_BYTES
from snugllm._runner.budget import GpuMemory
from snugllm._runner.protocol import Backend, Placement, RunnerSetup

logger = logging.getLogger(__name__)

_OUR_BACKENDS = ("TRITON_ATTN", "TORCH_SDPA")
# Launch scripts written for vLLM force these. All of them compute the same attention.
_VLLM_BACKENDS = frozenset({
    "FLASH_ATTN", "FLASH_ATTN_VLLM_V1", "FLASH_ATTN_DIFFKV", "FLASH_ATTN_MLA", "FLASHINFER",
    "FLASHINFER_VLLM_V1", "FLASHINFER_MLA", "FLASHMLA", "FLEX_ATTENTION", "XFORMERS", "TREE_ATTN",
    "TRITON_ATTN_VLLM_V1", "TRITON_MLA", "CUTLASS_MLA", "CPU_ATTN", "ROCM_ATTN", "ROCM_FLASH",
    "ROCM_AITER_FA", "ROCM_AITER_UNIFIED_ATTN",
})  # fmt: skip
_BFLOAT16_CAPABILITY = (8, 0)
_CPU_BYTES_PER_PARAMETER = 6  # float32, and the packed 16-bit copy that the CPU's matmul reads
_CPU_MEMORY_SHARE = 0.75


@dataclass(frozen=True)
class Platform:
    """Where and how the model runs."""

    device: str  # "cpu" or "cuda"
    dtype: str
    backend: Backend


def choose_platform(
    device: str, dtype: str, backend: str | None, spec: ModelSpec, *kv_cache_dtypes: str
) -> Platform:
    """Settle each option that is "auto" or None, and refuse what cannot run."""
    requested = _requested_backend(backend)
    device = _choose_device(device)
    if dtype == "auto":
        dtype = _gpu_dtype(spec) if device == "cuda" else cpu_dtype(spec)
    formats = dict.fromkeys(cache_format(name, dtype).name for name in kv_cache_dtypes)
    if device == "cuda" and "bfloat16" in (dtype, *formats) and not _gpu_has_bfloat16():
        option = "dtype" if dtype == "bfloat16" else "kv_cache_dtype"
        raise ConfigError(f"bfloat16 needs a GPU of compute capability 8.0 or more. Set {option} to float16.")

    chosen, reason = _choose_backend(requested, device, dtype)
    if requested in _VLLM_BACKENDS:
        logger.warning("snugllm has no %s attention backend, and starts on its own %s.", requested, chosen)
    place = torch.cuda.get_device_name() if device == "cuda" else "the CPU"
    cache = " and ".join(formats)
    logger.info("Running on %s in %s, cache in %s. Attention is %s: %s.", place, dtype, cache, chosen, reason)
    return Platform(device, dtype, chosen)


def check_gpu_count(placement: Placement) -> None:
    gpus = torch.cuda.device_count()
    if placement.local_ranks > gpus and not placement.share_gpu:
        raise ConfigError(
            f"tensor_parallel_size {placement.ranks} needs {placement.local_ranks} GPUs on this host, and "
            f"torch sees {gpus}. Lower it, check CUDA_VISIBLE_DEVICES, or span more hosts with nnodes."
        )


def _requested_backend(option: str | None) -> str | None:
    name = (option or os.environ.get("VLLM_ATTENTION_BACKEND") or "AUTO").strip().upper()
    if name == "AUTO":
        return None
    if name not in _OUR_BACKENDS and name not in _VLLM_BACKENDS:
        source = "" if option else " in VLLM_ATTENTION_BACKEND"
        raise ConfigError(
            f"Unknown attention backend {name!r}{source}. "
            f"Use {' or '.join(_OUR_BACKENDS)}, or leave it unset."
        )
    return name


def _choose_device(device: str) -> str:
    if device == "auto":
        return "cuda" if torch.cuda.is_available() else "cpu"
    if device == "cuda" and not torch.cuda.is_available():
        raise ConfigError(
            f"The device is cuda, but torch {torch.__version__} sees no GPU. "
            "Check the driver and that torch is a CUDA build, or set device to cpu."
        )
    return device


def _gpu_has_bfloat16() -> bool:
    return torch.cuda.get_device_capability() >= _BFLOAT16_CAPABILITY


def _gpu_dtype(spec: ModelSpec) -> str:
    return "bfloat16" if spec.checkpoint_dtype != "float16" and _gpu_has_bfloat16() else "float16"


def cpu_dtype(spec: ModelSpec) -> str:
    """Most CPUs have no 16-bit arithmetic, so float32 is both the fastest and the most exact, if it fits."""
    if parameter_count(spec) * _CPU_BYTES_PER_PARAMETER <= total_host_bytes() * _CPU_MEMORY_SHARE:
        return "float32"
    # torch's 4-bit kernel is fast only in bfloat16.
    return "float16" if spec.checkpoint_dtype == "float16" and not spec.quantization else "bfloat16"


def spare_host_bytes(setup: RunnerSetup) -> float:
    """What a CPU's ops may spend on faster copies of quantized weights."""
    weights = weight_bytes(setup.spec, getattr(torch, setup.dtype).itemsize)
    memory = total_host_bytes() * _CPU_MEMORY_SHARE / setup.placement.local_ranks
    return memory - weights - (setup.kv_cache_memory_bytes or 0)


def gpu_memory(local_ranks: int) -> GpuMemory:
    """The current GPU's. It stands for all of this host's."""
    free, total = free_gpu_bytes(), torch.cuda.mem_get_info()[1]
    return GpuMemory(
        total, min(free + CONTEXT_BYTES, total), available_host_bytes() // local_ranks, _is_unified()
    )


def free_gpu_bytes() -> int:
    """In unified memory, CUDA's figure leaves out the page cache, which Linux gives back."""
    torch.cuda.synchronize()
    torch.cuda.empty_cache()
    return available_host_bytes() if _is_unified() else torch.cuda.mem_get_info()[0]


def _is_unified() -> bool:
    return bool(torch.cuda.get_device_properties(torch.cuda.current_device()).is_integrated)


def _choose_backend(requested: str | None, device: str, dtype: str) -> tuple[Backend, str]:
    if requested == "TORCH_SDPA":
        return "TORCH_SDPA", "it was asked for"
    if device == "cpu":
        obstacle = "the Triton kernels need a GPU"
    elif dtype == "float32":
        obstacle = "the Triton kernels need a 16-bit dtype"
    elif find_spec("triton") is None:
        obstacle = "the triton package is not installed"
    else:
        asked = requested == "TRITON_ATTN"
        return "TRITON_ATTN", "it was asked for" if asked else "its kernels read every cache format directly"
    if requested == "TRITON_ATTN":
        raise ConfigError(f"TRITON_ATTN cannot run: {obstacle}. Use TORCH_SDPA, or leave the backend unset.")
    return "TORCH_SDPA", obstacle
