"""Settles how much memory the cache gets and how long a request it holds, and tells the user."""

import logging
from dataclasses import replace

from snugllm._config.cache_formats import FORMATS
from snugllm._config.host import total_host_bytes
from snugllm._config.options import EngineOptions
from snugllm._engine.fitting import Fitter, describe_offload
from snugllm._engine.host_tier_size import fit_host_tier
from snugllm._errors import ConfigError
from snugllm._kv_cache.capacity import budget_for, format_bytes, longest_request
from snugllm._kv_cache.layout import CacheLayout, plan_layout
from snugllm._runner.budget import GpuMemory
from snugllm._runner.protocol import RunnerSetup

logger = logging.getLogger(__name__)

CPU_POOL_BYTES = 2**30
_CPU_LEAST_LENGTH = 4096  # the default pool grows until it holds a request this long
_SHORTEST_REQUEST = 2
_SMALLER_FORMATS = "int8_per_token_head", "int4_recent_int8"
_WORTHWHILE_GAIN = 1.5


def fit_length(options: EngineOptions, layout: CacheLayout, slabs: int, length: int) -> int:
    """Prove that the pool holds one request of `length`. Lower the length only where it was left to us."""
    longest = longest_request(layout, slabs, length)
    if longest == length:
        return length
    needed = budget_for(layout, length)
    shortfall = (
        f"One request of {length} tokens needs {needed} bytes of KV cache ({format_bytes(needed)}), "
        f"and there are {format_bytes(slabs * layout.slab_bytes)}."
    )
    remedy = "raise kv_cache_memory_bytes"
    if options.kv_cache_memory_bytes is None:
        remedy = "set kv_cache_memory_bytes, raise gpu_memory_utilization on a GPU"
    remedy += " or use a smaller kv_cache_dtype"
    if longest < _SHORTEST_REQUEST:
        raise ConfigError(f"{shortfall} No request fits: {remedy}.")
    defaults = options.max_model_len is None and options.kv_cache_memory_bytes is None
    if not defaults and options.max_model_len != "auto":
        raise ConfigError(f"{shortfall} Lower max_model_len to {longest}, {remedy}.")
    logger.warning("%s So max_model_len is %d. For more, %s.", shortfall, longest, remedy)
    return longest


def fit_to_gpu(options: EngineOptions, wanted: RunnerSetup, gpu: GpuMemory) -> RunnerSetup:
    if not gpu.unified:
        wanted = replace(wanted, host_slabs=fit_host_tier(options, wanted, gpu.host_available))
    elif options.kv_offloading_size:
        logger.info(
            "kv_offloading_size has no effect, since this GPU's cache is in the host's memory already."
        )
    gpu = replace(gpu, host_available=gpu.host_available - wanted.host_slabs * wanted.layout.slab_bytes)
    if (wanted.kv_cache_memory_bytes or 0) > gpu.total:  # the pool refuses that, but `check` sizes its own
        fitted = Fitter(replace(wanted, kv_cache_memory_bytes=None), options, gpu).fit()
        return replace(wanted, offload=fitted.offload, scratch_bytes=fitted.scratch_bytes)
    setup = Fitter(wanted, options, gpu).fit()
    budget, layout = setup.budget, setup.layout
    assert budget is not None
    if gpu.unified:
        logger.info("This GPU shares the host's memory, so no weights are offloaded.")
    if setup.kv_cache_memory_bytes is None and gpu.free < gpu.total * options.gpu_memory_utilization - 1:
        logger.warning(
            "Only %s of the GPU is free, less than gpu_memory_utilization asks for.", format_bytes(gpu.free)
        )
    logger.info("Of %s on the GPU: %s.", format_bytes(budget.usable), budget.describe())
    if budget.in_host:
        logger.info("In %s of pinned host memory: %s.", format_bytes(budget.in_host), describe_offload(setup))
    if setup.offload.dense_layers:
        logger.warning("Every step reads those layers from the host, which is slow. A smaller model is not.")
    _suggest_format(options, wanted, gpu, setup)
    if setup.max_model_len < wanted.max_model_len:
        fit_length(options, layout, layout.slabs_per_request(setup.max_model_len) + 1, wanted.max_model_len)
    # Hosts must agree on the setup. The engine lowers the length again, once all have measured.
    return replace(setup, max_model_len=wanted.max_model_len) if setup.placement.hosts > 1 else setup


def _suggest_format(options: EngineOptions, wanted: RunnerSetup, gpu: GpuMemory, chosen: RunnerSetup) -> None:
    """A smaller cache changes the answers a little, so it is only ever suggested."""
    if chosen.max_model_len == wanted.max_model_len and not chosen.offload.dense_layers:
        return
    widest = max(group.format.bits for group in wanted.layout.main_groups)
    for name in (name for name in _SMALLER_FORMATS if FORMATS[name].bits < widest):
        layout = plan_layout(wanted.spec, FORMATS[name], options.compact_kv_rows)
        other = Fitter(replace(wanted, layout=layout), options, gpu).fit()
        if other.max_model_len >= _WORTHWHILE_GAIN * chosen.max_model_len:
            gain = f"hold {other.max_model_len:,} tokens in place of {chosen.max_model_len:,}"
        elif other.offload.dense_layers * _WORTHWHILE_GAIN < chosen.offload.dense_layers:
            gain = f"offload {other.offload.dense_layers} layers in place of {chosen.offload.dense_layers}"
        else:
            continue
        logger.info("With --kv-cache-dtype %s, the engine would %s.", name, gain)
        return


def fit_to_cpu(options: EngineOptions, setup: RunnerSetup) -> RunnerSetup:
    if options.cpu_offload_gb:
        logger.info("cpu_offload_gb has no effect, since the device is a CPU.")
    if not options.kv_offloading_size:
        return setup
    available = max(total_host_bytes() // setup.placement.local_ranks - (setup.kv_cache_memory_bytes or 0), 0)
    setup = replace(setup, host_slabs=fit_host_tier(options, setup, available))
    logger.info("On a CPU, kv_offloading_size gains no more than a larger kv_cache_memory_bytes would.")
    return setup


def default_cpu_budget(options: EngineOptions, layout: CacheLayout, length: int, chunk: int) -> int:
    length = options.fixed_model_len or min(length, _CPU_LEAST_LENGTH)
    budget = max(CPU_POOL_BYTES, (layout.slabs_per_request(length, chunk) + 1) * layout.slab_bytes)
    logger.info(
        "The KV cache takes %s on a CPU by default. Raise it with kv_cache_memory_bytes "
        "(--kv-cache-memory-bytes).",
        format_bytes(budget),
    )
    return budget
