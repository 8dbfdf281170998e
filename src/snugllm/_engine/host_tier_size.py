"""Sizes the host tier, and refuses one that cannot be had."""

from snugllm._config.host import available_host_bytes
from snugllm._config.options import EngineOptions
from snugllm._errors import ConfigError
from snugllm._kv_cache.capacity import format_bytes
from snugllm._kv_cache.layout import CacheLayout
from snugllm._runner.protocol import RunnerSetup

_MOST_GIB = 2**16


def host_slabs(options: EngineOptions, layout: CacheLayout) -> int:
    """For each rank. As in vLLM, the option is the sum over all of them."""
    size, ranks = options.kv_offloading_size or 0, options.tensor_parallel_size
    if size > _MOST_GIB:
        raise ConfigError(f"kv_offloading_size is in GiB, and no host has {size:,.0f}. Give one such as 16.")
    slabs, least = layout.slabs_in(int(size * 2**30) // ranks), layout.slabs_per_request(1)
    if size and slabs < least:
        raise ConfigError(
            f"kv_offloading_size is {size:g} GiB, and the shortest prefix takes "
            f"{format_bytes(least * layout.slab_bytes * ranks)}. Raise it, or leave it out."
        )
    return slabs


def fit_host_tier(options: EngineOptions, setup: RunnerSetup, available: int) -> int:
    """The slabs of each rank, which can have `available` bytes of its host."""
    slabs = host_slabs(options, setup.layout)
    if slabs * setup.layout.slab_bytes > available:
        raise ConfigError(
            f"kv_offloading_size is {options.kv_offloading_size:g} GiB, and "
            f"{format_bytes(available * setup.placement.ranks)} of host memory can be spared. "
            "Lower it, or close other programs."
        )
    return slabs


def check_replicas(options: EngineOptions, replicas: int) -> None:
    """They start together, so each alone would find the memory free."""
    if (size := options.kv_offloading_size) and size * replicas * 2**30 > (
        available := available_host_bytes()
    ):
        raise ConfigError(
            f"Each of {replicas} replicas takes a kv_offloading_size of {size:g} GiB, and "
            f"{format_bytes(available)} of host memory can be spared. Lower it, or close other programs."
        )
