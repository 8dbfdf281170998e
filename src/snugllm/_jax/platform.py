"""Refuses what the JAX runner cannot do, and chooses its devices and dtype: before any weight loads."""

import logging
import os
from contextlib import suppress
from pathlib import Path

import jax
import numpy as np
from jax.sharding import Mesh

from snugllm._config.cache_formats import cache_format
from snugllm._config.model.spec import ModelSpec
from snugllm._config.model.split import Share
from snugllm._config.options import EngineOptions, resolve_formats
from snugllm._errors import ConfigError
from snugllm._jax.programs import RANKS
from snugllm._runner.device import Platform, cpu_dtype
from snugllm._runner.protocol import RunnerSetup

logger = logging.getLogger(__name__)

_PASS_BYTES = 2**31  # set aside for a layer's temporaries
_SLOT_BYTES = 9  # of sampling state, for each token of the vocabulary
_LOGIT_BYTES = 48  # the copies that two steps in flight may hold


def choose_jax_platform(options: EngineOptions, spec: ModelSpec) -> Platform:
    _refuse_the_unsupported(options, spec)
    _configure(options)
    try:
        first = jax.devices(None if options.device == "auto" else options.device)[0]
    except RuntimeError as error:
        raise ConfigError(
            f"JAX cannot use the device {options.device!r}. Install its plugin (jax[tpu] or jax[cuda13]), "
            f"or set device to cpu. It says: {error}"
        ) from error
    device = {"gpu": "cuda"}.get(first.platform, first.platform)
    mesh_for(device, options.tensor_parallel_size)
    dtype = options.dtype
    if dtype == "auto":
        dtype = "float32" if device == "cpu" and cpu_dtype(spec) == "float32" else "bfloat16"
    logger.info("Running on %s in %s, through JAX %s.", first.device_kind, dtype, jax.__version__)
    return Platform(device, dtype, "XLA")


def mesh_for(device: str, ranks: int) -> Mesh:
    devices = jax.local_devices(backend=device)
    if len(devices) < ranks:
        raise ConfigError(
            f"tensor_parallel_size {ranks} needs as many {device} devices on this host, "
            f"and JAX sees {len(devices)}. Lower it."
        )
    return Mesh(np.array(devices[:ranks]), (RANKS,))


def spare_bytes(setup: RunnerSetup, mesh: Mesh, logit_rows: int) -> int:
    """What each device has left for the cache, once the weights are on it."""
    # A GPU's limit already is its share. See `_configure`.
    share = 1.0 if setup.device == "cuda" else setup.gpu_memory_utilization
    stats = [device.memory_stats() for device in mesh.devices.flat]
    if not all(stats):
        raise ConfigError("JAX does not say how much memory this device has. Set kv_cache_memory_bytes.")
    free = min(int(own["bytes_limit"] * share - own["bytes_in_use"]) for own in stats)
    sampling = setup.spec.vocab_size * (setup.max_num_seqs * _SLOT_BYTES + logit_rows * _LOGIT_BYTES)
    return free - sampling - _PASS_BYTES


def _refuse_the_unsupported(options: EngineOptions, spec: ModelSpec) -> None:
    schemes = spec.quantization.schemes if spec.quantization else []
    ranks = options.tensor_parallel_size
    shapes = [Share(spec, ranks, rank).shapes for rank in range(ranks)]
    formats = [cache_format(name, "bfloat16") for name in resolve_formats(options, spec).names]
    for what, asked in {
        f"{spec.family} models, only Gemma 4": spec.family != "gemma4",
        **{f"the {fmt.name} cache": bool(fmt.recent_tokens) for fmt in formats},
        "attention_bias": spec.qkv_bias or spec.output_bias,
        **{
            f"{s.storage} weights of {s.bits} bits, only w4a16": (s.code, s.bits) != ("uint4", 4)
            for s in schemes
            if not s.gguf_type
        },
        **{
            f"{s.gguf_type.name} weights, only Q4_0": s.gguf_type.name != "Q4_0"
            for s in schemes
            if s.gguf_type
        },
        "8-bit activations of a fixed range": spec.rounds_activations,
        "weights in activation order": any(scheme.reordered for scheme in schemes),
        "dtype float16, only bfloat16 and float32": options.dtype == "float16",
        "enforce_eager": options.enforce_eager,
        "a choice of attention_backend": options.attention_backend not in (None, "AUTO"),
        "several hosts (nnodes)": options.nnodes > 1,
        f"tensor_parallel_size {ranks}, which cuts this model unevenly": shapes.count(shapes[0]) < ranks,
    }.items():
        if asked:
            raise ConfigError(
                f"The jax runtime does not support {what}. Change that, or set runtime to torch."
            )
    if os.environ.get("VLLM_ATTENTION_BACKEND"):
        logger.warning("VLLM_ATTENTION_BACKEND has no effect on the jax runtime.")


def _configure(options: EngineOptions) -> None:
    """JAX reads most of this once, as it first looks for devices. The user's own settings stand."""
    if options.kv_cache_memory_bytes or options.device == "cpu":
        os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    if "XLA_PYTHON_CLIENT_MEM_FRACTION" not in os.environ:  # its older name
        os.environ.setdefault("XLA_CLIENT_MEM_FRACTION", str(options.gpu_memory_utilization))
    settings = jax.config.values
    if options.tensor_parallel_size > max(settings["jax_num_cpu_devices"], 1):
        with suppress(RuntimeError):  # too late, which `mesh_for` reports if it matters
            jax.config.update("jax_num_cpu_devices", options.tensor_parallel_size)
    if not settings["jax_compilation_cache_dir"]:
        caches = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
        jax.config.update("jax_compilation_cache_dir", str(caches / "snugllm" / "jax"))
    if "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS" not in os.environ:  # the programs are many and small
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
