"""The engine's options as flags."""

import argparse
from collections.abc import Iterable
from dataclasses import fields
from typing import Any

from snugllm._cli.parsing import flag, json_object, json_or_pairs, length, size
from snugllm._config.cache_formats import FORMAT_CHOICES
from snugllm._config.keywords import engine_options
from snugllm._config.options import DEVICE_CHOICES, DTYPE_CHOICES, LOAD_FORMAT_CHOICES, EngineOptions
from snugllm._errors import ConfigError

_SWITCH: dict[str, Any] = {"action": argparse.BooleanOptionalAction}
_SIZE: dict[str, Any] = {"type": size, "metavar": "N"}
_COUNT: dict[str, Any] = {"type": int, "metavar": "N"}
_NAME: dict[str, Any] = {"metavar": "NAME"}

# Option: (help, how argparse reads it)
FLAGS: dict[str, tuple[str, dict[str, Any]]] = {
    "kv_cache_dtype": (f"the cache's format: {', '.join(FORMAT_CHOICES)}", {"metavar": "FORMAT"}),
    "kv_cache_dtype_sliding": ("another format for the layers with a sliding window", {"metavar": "FORMAT"}),
    "kv_cache_dtype_global": ("another format for the layers with none", {"metavar": "FORMAT"}),
    "kv_cache_dtype_skip_layers": (
        "the layers whose cache is not quantized: indices, sliding_window or full_attention",
        {"nargs": "+", "metavar": "LAYER"},
    ),
    "kv_cache_memory_bytes": ("the cache's size, such as 512M or 15.18GiB", _SIZE),
    "gpu_memory_utilization": (
        "the share of the GPU's memory to use; the cache gets what the model leaves of it",
        {"type": float, "metavar": "SHARE"},
    ),
    "max_model_len": (
        "the most tokens in a prompt and its answer, such as 32K; auto is as many as the cache holds",
        {"type": length, "metavar": "N"},
    ),
    "max_num_seqs": ("the most sequences in one step", _SIZE),
    "max_num_batched_tokens": ("the most tokens in one step; longer prompts run in chunks", _SIZE),
    "enable_prefix_caching": ("reuse the cache of prompts that begin alike", _SWITCH),
    "compact_kv_rows": ("where keys and values share a projection, store only what differs", _SWITCH),
    "dtype": (f"of weights and activations: {', '.join(DTYPE_CHOICES)}", {}),
    "quantization": (
        "fp8 quantizes a 16-bit checkpoint at load; a quantized one needs no flag, and is checked against it",
        {"metavar": "METHOD"},
    ),
    "device": (", ".join(DEVICE_CHOICES), {}),
    "runtime": ("torch or jax; auto is jax on a TPU host, and else torch", _NAME),
    "attention_backend": ("TRITON_ATTN or TORCH_SDPA; by default, the best that the device runs", _NAME),
    "attention_config": ('the same, as {"backend": NAME}', {"type": json_object, "metavar": "JSON"}),
    "enforce_eager": ("run without CUDA graphs", _SWITCH),
    "load_format": (f"{', '.join(LOAD_FORMAT_CHOICES)}; dummy makes random weights", {"metavar": "FORMAT"}),
    "revision": ("a branch, tag or commit of the model on the hub", {}),
    "download_dir": ("where downloads go, in place of the Hugging Face cache", {"metavar": "FOLDER"}),
    "tokenizer": ("the folder or hub name of another tokenizer than the model's", _NAME),
    "skip_tokenizer_init": (
        "load no tokenizer: prompts must be token ids, and answers have no text",
        _SWITCH,
    ),
    "generation_config": (
        "where sampling defaults come from: auto (the model), vllm (neutral values) or a folder",
        {"metavar": "SOURCE"},
    ),
    "max_logprobs": (
        "the most alternatives per token that a request may ask for",
        {"type": int, "metavar": "N"},
    ),
    "seed": ("for dummy weights, and for requests that bring no seed", {"type": int}),
    "disable_log_stats": ("log no throughput figures", _SWITCH),
    "language_model_only": ("take no images or audio, and leave their towers' memory to the cache", _SWITCH),
    "limit_mm_per_prompt": (
        'the most of each in a prompt, like {"image": 4, "audio": 0} (default: 64); 0 leaves its tower out',
        {"type": json_or_pairs, "metavar": "JSON"},
    ),
    "mm_processor_kwargs": (
        'the most tokens for an image, like {"max_soft_tokens": 560}',
        {"type": json_object, "metavar": "JSON"},
    ),
    "disable_chunked_mm_input": (
        "run every image and sound in one step, even where it could be cut",
        _SWITCH,
    ),
    "allowed_media_domains": (
        "the hosts that images and audio may be fetched from (default: none)",
        {"nargs": "+", "metavar": "HOST"},
    ),
    "allowed_local_media_path": (
        "the folder that file:// URLs may name (default: none)",
        {"metavar": "FOLDER"},
    ),
    "tensor_parallel_size": ("the GPUs that the model is split among, over all hosts", _COUNT),
    "nnodes": ("the hosts that those GPUs are in", _COUNT),
    "node_rank": ("which of them this is; host 0 takes the requests", _COUNT),
    "master_addr": ("host 0's address, on a network that you trust", {"metavar": "ADDRESS"}),
    "master_port": ("where host 0 waits for the others", {"type": int, "metavar": "PORT"}),
}
_SHORT = {"quantization": "-q", "tensor_parallel_size": "-tp", "nnodes": "-n", "node_rank": "-r"}
FORMAT_FLAGS = tuple(name for name in FLAGS if name.startswith("kv_cache_dtype"))
_DEFAULTS = {field.name: field.default for field in fields(EngineOptions)}


def add_engine_flags(parser: argparse.ArgumentParser, names: Iterable[str]) -> None:
    parser.add_argument(
        "model", nargs="?", metavar="MODEL", help="a folder, or a name on the Hugging Face hub"
    )
    parser.add_argument("--model", dest="model_flag", help=argparse.SUPPRESS)
    group = parser.add_argument_group("engine")
    for name in names:
        text, reading = FLAGS[name]
        default = "" if _DEFAULTS[name] in (None, False, ()) else f" (default: {_DEFAULTS[name]})"
        short = [_SHORT[name]] if name in _SHORT else []
        group.add_argument(flag(name), *short, help=text + default, **reading)


def read_engine_flags(flags: dict[str, Any]) -> EngineOptions:
    """`flags` must hold nothing else by now."""
    models = {flags.pop(name) for name in ("model", "model_flag") if name in flags}
    if len(models) != 1:
        raise ConfigError("Name one model: a folder, or a name on the Hugging Face hub.")
    return engine_options(models.pop(), flags, flag)
