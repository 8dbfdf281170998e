"""Turns options into a RunnerSetup. Whatever can be refused without weights is refused here."""

import logging
import os
from dataclasses import replace
from glob import glob
from importlib.util import find_spec
from pathlib import Path

from snugllm._config import hub
from snugllm._config.cache_formats import STAND_INS
from snugllm._config.media import MISSING_LIBRARIES, MediaSpec, read_media_spec
from snugllm._config.model.reader import read_spec
from snugllm._config.model.spec import ModelSpec
from snugllm._config.model.split import split_model
from snugllm._config.options import EngineOptions, resolve_formats, resolve_lora, resolve_max_model_len
from snugllm._config.speculation import Speculation, fetch_drafter, plan_speculation
from snugllm._engine.cache_size import default_cpu_budget, fit_length, fit_to_cpu, fit_to_gpu
from snugllm._engine.fitting import LARGEST_STEP, step_limits
from snugllm._errors import ConfigError
from snugllm._kv_cache.layout import CacheLayout, plan_layout
from snugllm._runner.protocol import Backend, Placement, RunnerSetup

logger = logging.getLogger(__name__)

_CPU_STEP = 64, 1024  # requests and tokens
_TPU_FILES = ("/dev/accel[0-9]*", "/dev/vfio/[0-9]*")
_SPINS_BEFORE_SLEEP = 5000  # about 0.1 ms, which spans the gap between two of a layer's products


def plan_setup(options: EngineOptions) -> RunnerSetup:
    """Decide everything, and only then fetch the weights."""
    if options.load_format == "runai_streamer" and find_spec("runai_model_streamer") is None:
        raise ConfigError("load_format 'runai_streamer' needs its library. Run: pip install 'snugllm[runai]'")
    folder = hub.fetch(options.model, options.revision, what="config", download_dir=options.download_dir)
    _check_load_format(options.load_format, folder)
    spec = read_spec(folder, options.fixed_model_len, options.quantization)
    own_spec = split_model(spec, options.tensor_parallel_size)[0].spec
    length = resolve_max_model_len(options, spec)
    on_jax = uses_jax(options)
    if on_jax:
        _check_jax_options(options)
    media, lora = _served_media(options, folder, on_jax), resolve_lora(options, spec)
    formats = resolve_formats(options, spec)
    if formats.default != options.kv_cache_dtype:
        logger.info("This checkpoint asks for an fp8 cache. Set kv_cache_dtype to use another format.")

    _shorten_thread_spinning()
    # This imports torch, which the checks above need not wait for.
    from snugllm._runner.device import check_gpu_count, choose_platform, gpu_memory

    if on_jax:
        from snugllm._jax.platform import choose_jax_platform

        platform = choose_jax_platform(options, spec)
    else:
        asked = options.device, options.dtype, options.attention_backend
        platform = choose_platform(*asked, spec, *formats.names)
    device, dtype, backend = platform.device, platform.dtype, platform.backend
    placement = _placement(options, device)
    if device == "cuda" and not on_jax:
        check_gpu_count(placement)
    speculation = _plan_speculation(options, spec, platform.backend)
    layout = plan_layout(own_spec, formats.of_layers(spec, dtype), options.compact_kv_rows)
    _note_stand_ins(formats.names, layout)
    seqs, tokens = step_limits(options, media, *(_CPU_STEP if device == "cpu" else LARGEST_STEP))
    _warn_of_short_steps(media, tokens)
    options.note_unused_utilization(device)
    budget = options.kv_cache_memory_bytes
    if budget is None and device == "cpu":
        budget = default_cpu_budget(options, layout, length, tokens)
    if budget is not None:
        length = fit_length(options, layout, layout.slabs_in(budget), length)

    setup = RunnerSetup(
        spec=own_spec,
        layout=layout,
        weights=None,
        device=device,
        dtype=dtype,
        backend=backend,
        max_model_len=length,
        max_num_seqs=seqs,
        max_num_batched_tokens=tokens,
        kv_cache_memory_bytes=budget,
        gpu_memory_utilization=options.gpu_memory_utilization,
        enforce_eager=options.enforce_eager or placement.share_gpu,  # a graph cannot hold gloo's collectives
        seed=max(options.seed, 0),  # a drawn seed is only the frontend's, so dummy weights never change
        media=media,
        placement=placement,
        speculation=speculation,
        lora=lora,
        whole_spec=spec if placement.ranks > 1 else None,
    )
    if device == "cuda" and not on_jax:
        setup = fit_to_gpu(options, setup, gpu_memory(placement.local_ranks))
    elif device == "cpu":
        setup = fit_to_cpu(options, setup)
    elif options.cpu_offload_gb:
        raise ConfigError(
            "The jax runtime offloads no weights. Leave out cpu_offload_gb, or set runtime to torch."
        )
    return setup if options.load_format == "dummy" else _with_weights(options, setup)


def _with_weights(options: EngineOptions, setup: RunnerSetup) -> RunnerSetup:
    media, streamed = setup.media, options.load_format == "runai_streamer"
    weights = hub.fetch(options.model, options.revision, what="weights", download_dir=options.download_dir)
    if (drafting := options.speculative_config) and drafting.drafter:
        setup = replace(setup, drafter_weights=fetch_drafter(drafting, "weights", options.download_dir))
    if media.modalities:
        from snugllm._models.towers import without_absent_towers

        media = without_absent_towers(media, weights)
    return replace(setup, weights=weights, streamed=streamed, media=media)


def uses_jax(options: EngineOptions) -> bool:
    """Imports nothing, since JAX takes hold of a TPU as soon as it looks for one."""
    chosen = options.runtime == "jax"
    if options.runtime == options.device == "auto":
        chosen = any(map(glob, _TPU_FILES)) and find_spec("libtpu") is not None
    if chosen and find_spec("jax") is None:
        raise ConfigError(
            "The jax runtime needs JAX. Run: pip install 'snugllm[jax]', or set runtime to torch."
        )
    return chosen


def _check_jax_options(options: EngineOptions) -> None:
    for name in "kv_offloading_size", "enable_lora", "speculative_config":
        if getattr(options, name):
            raise ConfigError(f"The jax runtime has no {name}. Leave it out, or set runtime to torch.")


def _served_media(options: EngineOptions, folder: Path, on_jax: bool) -> MediaSpec:
    media = read_media_spec(folder, options)
    if on_jax:
        for kind in (*media.modalities, *media.refusals):
            media = media.without(kind, "The jax runtime serves text only. Set runtime to torch.")
    if MISSING_LIBRARIES in media.refusals.values():
        logger.warning("Serving text only. %s", MISSING_LIBRARIES)
    return media


def _warn_of_short_steps(media: MediaSpec, tokens: int) -> None:
    if "image" in media.whole_kinds and tokens < media.soft_tokens:
        logger.warning(
            "An image runs in one step, so most will be refused. Raise max_num_batched_tokens to %d or more.",
            media.soft_tokens,
        )


def _plan_speculation(options: EngineOptions, spec: ModelSpec, backend: Backend) -> Speculation | None:
    if options.speculative_config is None:
        return None
    speculation = plan_speculation(
        options.speculative_config, spec, backend == "TRITON_ATTN", options.download_dir
    )
    if speculation.drafter:
        split_model(speculation.drafter, options.tensor_parallel_size)
    return speculation


def _check_load_format(load_format: str, model: Path) -> None:
    found = "gguf" if model.is_file() else "safetensors"
    if load_format not in ("auto", "dummy") and (load_format == "gguf") != (found == "gguf"):
        raise ConfigError(f"load_format is {load_format!r}, but {model} is in {found}. Leave the option out.")


def _note_stand_ins(names: tuple[str, ...], layout: CacheLayout) -> None:
    for name in sorted(STAND_INS.keys() & names):
        logger.warning(
            "snugllm has no %s cache, and starts on its own %s. The cache takes %s bytes a token.",
            name,
            STAND_INS[name],
            f"{sum(group.bytes_per_token for group in layout.main_groups):,}",
        )


def _placement(options: EngineOptions, device: str) -> Placement:
    ranks = options.tensor_parallel_size
    share_gpu = ranks > 1 and device == "cuda" and os.environ.get("SNUGLLM_SHARE_GPU") == "1"
    if share_gpu and options.kv_cache_memory_bytes is None:
        raise ConfigError(
            "Ranks that share a GPU cannot measure what is left of it. Set kv_cache_memory_bytes."
        )
    if ranks > 1:
        logger.info("The model is split among %d ranks. The KV cache's figures are for each of them.", ranks)
    if options.master_addr and options.nnodes > 1:
        return Placement(
            ranks, options.nnodes, options.node_rank, options.master_addr, options.master_port, share_gpu
        )
    if options.master_addr:
        logger.info("master_addr has no effect, since there is one host.")
    return Placement(ranks, share_gpu=share_gpu)


def _shorten_thread_spinning() -> None:
    """torch's idle threads spin for milliseconds, which starves its busy ones wherever cores are shared.

    OpenMP reads this when torch is first imported.
    """
    if "OMP_WAIT_POLICY" not in os.environ:
        os.environ.setdefault("GOMP_SPINCOUNT", str(_SPINS_BEFORE_SLEEP))
