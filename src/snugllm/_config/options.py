"""The engine's options, under vLLM's names and with its defaults."""

import logging
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from snugllm._config.cache_formats import FORMAT_CHOICES
from snugllm._config.format_mix import FormatMix, read_skip_layers
from snugllm._config.model.quantization import QUANTIZATION_CHOICES
from snugllm._config.model.spec import ModelSpec
from snugllm._errors import ConfigError

logger = logging.getLogger(__name__)

DTYPE_CHOICES = ("auto", "half", "float16", "bfloat16", "float", "float32")
LOAD_FORMAT_CHOICES = ("auto", "safetensors", "runai_streamer", "dummy")
DEVICE_CHOICES = ("auto", "cpu", "cuda")
RUNTIME_CHOICES = ("auto", "torch", "jax")

_DTYPE_ALIASES = {"half": "float16", "float": "float32"}
_DEFAULT_SEQS = {"cuda": 256, "tpu": 256, "cpu": 64}
_DEFAULT_BATCHED_TOKENS = {"cuda": 8192, "tpu": 8192, "cpu": 1024}


@dataclass(frozen=True)
class EngineOptions:
    """Checks itself when made, and settles on one spelling: `dtype="half"` reads back as "float16"."""

    model: str
    tokenizer: str | None = None
    dtype: str = "auto"
    quantization: str | None = None  # checked against the checkpoint; "fp8" quantizes a plain one
    kv_cache_dtype: str = "auto"
    kv_cache_dtype_sliding: str | None = None  # these two replace `kv_cache_dtype` in one kind of layer
    kv_cache_dtype_global: str | None = None
    kv_cache_dtype_skip_layers: Sequence[int | str] = ()  # indices and kinds of layers that stay unquantized
    max_model_len: int | Literal["auto"] | None = None  # "auto" or -1 is the longest that the cache holds
    max_num_seqs: int | None = None  # the default depends on the device
    max_num_batched_tokens: int | None = None  # likewise
    gpu_memory_utilization: float = 0.92
    kv_cache_memory_bytes: int | None = None
    enable_prefix_caching: bool = True
    enforce_eager: bool = False
    attention_config: Mapping[str, Any] | None = None
    attention_backend: str | None = None  # also filled in from `attention_config`
    load_format: str = "auto"
    skip_tokenizer_init: bool = False
    seed: int = 0
    revision: str | None = None
    download_dir: str | None = None
    disable_log_stats: bool = False
    generation_config: str = "auto"  # "auto" is the model's own file, "vllm" is none, and else a folder
    max_logprobs: int = 20  # -1 is the whole vocabulary
    device: str = "auto"
    runtime: str = "auto"  # "auto" is jax on a TPU host, and else torch
    compact_kv_rows: bool = True
    # The values that are not switches are checked where they are read, in _media.
    language_model_only: bool = False
    limit_mm_per_prompt: Mapping[str, Any] | None = None
    mm_processor_kwargs: Mapping[str, Any] | None = None
    disable_chunked_mm_input: bool = False
    allowed_media_domains: Sequence[str] | None = None
    allowed_local_media_path: str | None = None
    tensor_parallel_size: int = 1  # ranks, over all hosts
    nnodes: int = 1
    node_rank: int = 0
    master_addr: str | None = None
    master_port: int = 29501

    def __post_init__(self) -> None:
        self._settle_spellings()
        for name in ("model", "generation_config"):
            _check_text(name, getattr(self, name))
        for name in ("tokenizer", "revision", "download_dir"):
            if getattr(self, name) is not None:
                _check_text(name, getattr(self, name))
        for name in ("max_num_seqs", "max_num_batched_tokens", "kv_cache_memory_bytes"):
            if getattr(self, name) is not None:
                _check_integer(name, getattr(self, name), least=1)
        for name in (
            "enable_prefix_caching",
            "enforce_eager",
            "skip_tokenizer_init",
            "disable_log_stats",
            "compact_kv_rows",
            "language_model_only",
            "disable_chunked_mm_input",
        ):
            if not isinstance(getattr(self, name), bool):
                raise ConfigError(f"{name} must be True or False, not {getattr(self, name)!r}.")
        _check_choice("dtype", self.dtype, DTYPE_CHOICES)
        _check_choice("kv_cache_dtype", self.kv_cache_dtype, FORMAT_CHOICES)
        for name in ("kv_cache_dtype_sliding", "kv_cache_dtype_global"):
            if getattr(self, name) is not None:
                _check_choice(name, getattr(self, name), FORMAT_CHOICES)
        if self.quantization is not None:
            _check_choice("quantization", self.quantization, tuple(QUANTIZATION_CHOICES))
        _check_choice("load_format", self.load_format, LOAD_FORMAT_CHOICES)
        _check_choice("device", self.device, DEVICE_CHOICES)
        _check_choice("runtime", self.runtime, RUNTIME_CHOICES)
        _check_integer("max_logprobs", self.max_logprobs, least=-1)
        if self.max_model_len not in (None, "auto"):
            _check_integer("max_model_len", self.max_model_len, least=2, alternative=', or "auto"')
        if not _is_integer(self.seed) or not 0 <= self.seed < 2**63:
            raise ConfigError(f"seed must be an integer from 0 to 2**63 - 1, not {self.seed!r}.")
        share = self.gpu_memory_utilization
        if not (_is_integer(share) or isinstance(share, float)) or not 0 < share <= 1:
            raise ConfigError(f"gpu_memory_utilization must be above 0 and at most 1, not {share!r}.")
        self._check_hosts()

    @property
    def fixed_model_len(self) -> int | None:
        """The `max_model_len` that was asked for, or None where it is left to the engine."""
        return self.max_model_len if isinstance(self.max_model_len, int) else None

    def note_unused_utilization(self, device: str) -> None:
        sized = self.kv_cache_memory_bytes is not None
        if (sized or device == "cpu") and self.gpu_memory_utilization != EngineOptions.gpu_memory_utilization:
            reason = "kv_cache_memory_bytes is set" if sized else "the device is a CPU"
            logger.info("gpu_memory_utilization does not size the cache, since %s.", reason)

    def batch_limits(self, device: str) -> tuple[int, int]:
        """The most requests and the most tokens in one step, on "cpu", "cuda" or "tpu"."""
        seqs = self.max_num_seqs or _DEFAULT_SEQS[device]
        tokens = self.max_num_batched_tokens or max(_DEFAULT_BATCHED_TOKENS[device], seqs)
        return min(seqs, tokens), tokens

    def _check_hosts(self) -> None:
        for name, least in ("tensor_parallel_size", 1), ("nnodes", 1), ("node_rank", 0), ("master_port", 1):
            _check_integer(name, getattr(self, name), least)
        if self.master_port >= 2**16:
            raise ConfigError(f"master_port must be at most 65535, not {self.master_port}.")
        if self.node_rank >= self.nnodes:
            raise ConfigError(
                f"node_rank must be below nnodes, which is {self.nnodes}, not {self.node_rank}."
            )
        if self.tensor_parallel_size % self.nnodes:
            raise ConfigError(
                f"tensor_parallel_size counts the ranks of all hosts, so it must be a multiple of nnodes, "
                f"which is {self.nnodes}, not {self.tensor_parallel_size}."
            )
        if self.master_addr is not None:
            _check_text("master_addr", self.master_addr)
        elif self.nnodes > 1:
            raise ConfigError("Several hosts need master_addr: an address of the one with node_rank 0.")

    def _settle_spellings(self) -> None:
        def settle(name: str, value: object) -> None:
            object.__setattr__(self, name, value)

        for name in ("model", "tokenizer", "download_dir", "generation_config"):
            if isinstance(getattr(self, name), os.PathLike):
                settle(name, os.fspath(getattr(self, name)))
        for name, default in (("enable_prefix_caching", True), ("seed", 0)):
            if getattr(self, name) is None:
                settle(name, default)
        dtype = str(self.dtype).removeprefix("torch.")  # scripts also pass torch.bfloat16 itself
        settle("dtype", _DTYPE_ALIASES.get(dtype, dtype))
        if isinstance(self.quantization, str):
            name = self.quantization.lower().replace("compressed_", "compressed-")
            settle("quantization", None if name == "none" else name)
        if self.max_model_len == -1:
            settle("max_model_len", "auto")
        settle("kv_cache_dtype_skip_layers", read_skip_layers(self.kv_cache_dtype_skip_layers))
        settle("attention_backend", _backend(self.attention_config, self.attention_backend))


def resolve_max_model_len(options: EngineOptions, spec: ModelSpec) -> int:
    """The length asked for, or else the model's own, which the engine may then lower to fit the cache."""
    length = options.fixed_model_len or spec.max_positions
    if length > spec.max_positions:
        raise ConfigError(
            f"max_model_len {length} is more than the {spec.max_positions} positions this model has. "
            f"Use {spec.max_positions} or less."
        )
    return length


def resolve_formats(options: EngineOptions, spec: ModelSpec) -> FormatMix:
    """As in vLLM, "auto" is fp8 for a checkpoint that was calibrated for it."""
    calibrated = spec.quantization is not None and spec.quantization.fp8_cache
    mix = FormatMix(
        "fp8" if calibrated and options.kv_cache_dtype == "auto" else options.kv_cache_dtype,
        options.kv_cache_dtype_sliding,
        options.kv_cache_dtype_global,
        tuple(map(str, options.kv_cache_dtype_skip_layers)),
    )
    mix.check(spec)
    return mix


def _backend(config: object, backend: object) -> str | None:
    """The backend that either of its two options names."""
    if config is None:
        config = {}
    if not isinstance(config, Mapping):
        raise ConfigError(f'attention_config must be like {{"backend": "TRITON_ATTN"}}, not {config!r}.')
    for key in config:
        if key != "backend":
            raise ConfigError(f'attention_config has no setting {key!r}. Only "backend" is supported.')
    names = {
        _check_text("attention_backend", name).upper()
        for name in (config.get("backend"), backend)
        if name is not None
    }
    if len(names) > 1:
        raise ConfigError("attention_backend and attention_config name different backends. Give only one.")
    return names.pop() if names else None


def _is_integer(value: object) -> bool:
    return isinstance(value, int) and not isinstance(value, bool)


def _check_integer(name: str, value: Any, least: int, alternative: str = "") -> None:
    if not _is_integer(value) or value < least:
        raise ConfigError(f"{name} must be an integer of at least {least}{alternative}, not {value!r}.")


def _check_text(name: str, value: object) -> str:
    if not isinstance(value, str) or not value:
        raise ConfigError(f"{name} must be a non-empty string, not {value!r}.")
    return value


def _check_choice(name: str, value: object, choices: tuple[str, ...]) -> None:
    if value not in choices:
        raise ConfigError(f"Unknown {name} {value!r}. Use one of: {', '.join(choices)}.")
