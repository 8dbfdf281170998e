"""The engine's options, under vLLM's names and with its defaults."""

import logging
import os
from collections.abc import Mapping, Sequence
from dataclasses import MISSING, dataclass
from typing import Any, Literal

from snugllm._config.cache_formats import ACCEPTED_FORMATS
from snugllm._config.declaration import Options, option
from snugllm._config.format_mix import FormatMix, read_skip_layers
from snugllm._config.lora import LoraLimits
from snugllm._config.media_options import ImageSettings, MediaCounts
from snugllm._config.model.quantization import QUANTIZATION_CHOICES
from snugllm._config.model.spec import ModelSpec
from snugllm._config.speculation import SpeculativeConfig
from snugllm._errors import ConfigError

logger = logging.getLogger(__name__)


def _dtype_name(dtype: object) -> str:
    name = str(dtype).removeprefix("torch.")  # scripts also pass torch.bfloat16 itself
    return {"half": "float16", "float": "float32"}.get(name, name)


def _method_name(method: object) -> str | None:
    name = str(method).lower().replace("compressed_", "compressed-")
    return None if name == "none" else name


def _upper(name: Any) -> Any:
    return name.upper() if isinstance(name, str) else name


@dataclass(frozen=True)
class AttentionConfig(Options):
    backend: str | None = option(None, "the same as attention_backend", settle=_upper)


def _rank_is_among_hosts(node_rank: int, nnodes: int) -> str | None:
    if node_rank >= nnodes:
        return f"node_rank must be below nnodes, which is {nnodes}, not {node_rank}."
    return None


def _hosts_share_ranks(tensor_parallel_size: int, nnodes: int) -> str | None:
    if tensor_parallel_size % nnodes:
        return (
            "tensor_parallel_size counts the ranks of all hosts, so it must be a multiple of nnodes, "
            f"which is {nnodes}, not {tensor_parallel_size}."
        )
    return None


def _hosts_can_meet(master_addr: str | None, nnodes: int) -> str | None:
    if master_addr is None and nnodes > 1:
        return "Several hosts need master_addr: an address of the one with node_rank 0."
    return None


def _tier_has_prefixes(kv_offloading_size: float | None, enable_prefix_caching: bool) -> str | None:
    if kv_offloading_size and not enable_prefix_caching:
        return "kv_offloading_size needs enable_prefix_caching. Turn that on, or leave the size out."
    return None


def _one_backend(attention_backend: str | None, attention_config: AttentionConfig) -> str | None:
    if len({attention_backend, attention_config.backend} - {None}) > 1:
        return "attention_backend and attention_config name different backends. Give only one."
    return None


@dataclass(frozen=True)
class EngineOptions(Options):
    RULES = (_rank_is_among_hosts, _hosts_share_ranks, _hosts_can_meet, _tier_has_prefixes, _one_backend)

    model: str = option(
        MISSING, "a folder, a GGUF file, or a name on the Hugging Face hub; NAME:TAG picks a GGUF file"
    )

    # The cache
    kv_cache_dtype: str = option(
        "auto",
        "the cache's format; auto is the model's dtype, or fp8 where the checkpoint declares it",
        choices=ACCEPTED_FORMATS,
    )
    kv_cache_dtype_sliding: str | None = option(
        None, "another format for the layers with a sliding window", choices=ACCEPTED_FORMATS
    )
    kv_cache_dtype_global: str | None = option(
        None, "another format for the layers with no window", choices=ACCEPTED_FORMATS
    )
    kv_cache_dtype_skip_layers: Sequence[str] = option(
        (),
        "the layers whose cache is not quantized: indices, sliding_window or full_attention",
        settle=read_skip_layers,
        metavar="LAYER",
    )
    kv_cache_memory_bytes: int | None = option(None, "the cache's size, such as 512M or 15.18GiB", least=1)
    gpu_memory_utilization: float = option(
        0.92, "the share of the GPU to use; the cache gets what the model leaves of it", least=1e-6, most=1
    )
    enable_prefix_caching: bool = option(True, "reuse the cache of prompts that begin alike")
    kv_offloading_size: float | None = option(
        None, "the GiB of host memory, over all ranks, that keep evicted prefixes until they are hit", least=0
    )
    compact_kv_rows: bool = option(True, "where keys and values share a projection, store only what differs")

    # Scheduling
    max_model_len: int | Literal["auto"] | None = option(
        None,
        "the most tokens in a prompt and its answer: by default the model's, or the most that fit (auto)",
        least=2,
        words=("auto",),
        settle=lambda length: "auto" if length == -1 else length,
    )
    max_num_seqs: int | None = option(
        None,
        "the most sequences in one step: by default 32 to 256 on a GPU, as memory allows, and 64 on a CPU",
        least=1,
    )
    max_num_batched_tokens: int | None = option(
        None,
        "the most tokens in one step: by default 1,024 to 8,192 as a GPU has room, and 1,024 on a CPU",
        least=1,
    )
    long_prefill_token_threshold: int = option(
        0,
        "the most tokens that each prompt adds to a step while others decode; "
        "with 0, an eighth of a step while a stream is running",
        least=0,
    )

    speculative_config: SpeculativeConfig | None = option(
        None, 'speculative decoding, like {"model": DRAFTER} or {"method": "ngram"}', short="-sc"
    )

    # The weights
    dtype: str = option(
        "auto",
        "of weights and activations; auto is 16 bits on a GPU, and float32 on a CPU with the memory for it",
        choices=("auto", "bfloat16", "float16", "float32"),
        settle=_dtype_name,
    )
    quantization: str | None = option(
        None,
        "fp8, int8_per_channel_weight_only and bitsandbytes quantize at load; a quantized model needs none",
        choices=QUANTIZATION_CHOICES,
        settle=_method_name,
        short="-q",
    )
    load_format: str = option(
        "auto",
        "how the weights are read; dummy makes random ones, and bitsandbytes implies that quantization",
        choices=("auto", "safetensors", "gguf", "bitsandbytes", "runai_streamer", "dummy"),
    )
    cpu_offload_gb: float | None = option(
        None,
        "the GiB of weights that each GPU leaves to host memory: by default, what does not fit; 0 is none",
        least=0,
    )
    revision: str | None = option(None, "a branch, tag or commit of the model on the hub")
    download_dir: str | None = option(
        None, "where downloads go, in place of the Hugging Face cache", metavar="FOLDER"
    )
    hf_token: str | None = option(
        None,
        "a token for the hub, which becomes this process's HF_TOKEN",
        settle=lambda token: None if str(token).lower() in ("true", "false") else token,  # the stored one
        alone=True,
        secret=True,
    )

    # Adapters
    enable_lora: bool = option(False, "keep room on the device for LoRA adapters, which requests may name")
    max_loras: int = option(
        1, "the most adapters in one step; requests for others wait for their turn", least=1, most=256
    )
    max_lora_rank: int = option(16, "the largest rank that an adapter may have", least=1, most=512)

    # The device
    device: str = option("auto", "where the model runs", choices=("auto", "cpu", "cuda"))
    runtime: str = option(
        "auto", "auto is jax on a TPU host, and else torch", choices=("auto", "torch", "jax")
    )
    attention_backend: str | None = option(
        None,
        "TRITON_ATTN or TORCH_SDPA, by default the best that runs; vLLM's others get ours, with a warning",
        settle=_upper,
    )
    attention_config: AttentionConfig = option(
        AttentionConfig(), 'the same, as {"backend": NAME}', short="-ac"
    )
    enforce_eager: bool = option(False, "run without CUDA graphs")

    # Text and sampling
    tokenizer: str | None = option(None, "the folder or hub name of another tokenizer.json than the model's")
    tokenizer_revision: str | None = option(None, "the tokenizer's branch, tag or commit on the hub")
    skip_tokenizer_init: bool = option(
        False, "load no tokenizer: prompts must be token ids, and answers have no text"
    )
    allow_control_tokens: bool = option(
        False,
        "read markers such as <turn|> in a chat's text as control tokens; any text can then forge a turn",
    )
    generation_config: str = option(
        "auto",
        "where sampling defaults come from: auto (the model), vllm (neutral values) or a folder",
        metavar="SOURCE",
    )
    max_logprobs: int = option(
        20, "the most alternatives per token that a request may ask for; -1 is no limit", least=-1
    )
    seed: int = option(
        0,
        "for dummy weights and requests with no seed; -1 draws one and logs it, as a server does by default",
        least=-1,
        most=2**63 - 1,
    )
    disable_log_stats: bool = option(False, "log no throughput figures")

    # Images and audio
    language_model_only: bool = option(
        False, "take no images or audio, and leave their towers' memory to the cache"
    )
    limit_mm_per_prompt: MediaCounts = option(
        MediaCounts(),
        'the most of each in a prompt, like {"image": 4, "audio": 0}, by default 64; 0 leaves its tower out',
    )
    mm_processor_kwargs: ImageSettings = option(
        ImageSettings(), 'the most tokens for an image, like {"max_soft_tokens": 560}'
    )
    disable_chunked_mm_input: bool = option(
        False, "run every image and sound in one step, even where it could be cut"
    )
    allowed_media_domains: Sequence[str] = option(
        (), "the only hosts that images and audio may be fetched from", metavar="HOST"
    )
    allowed_local_media_path: str | None = option(
        None, "the only folder that file:// URLs may name", settle=lambda path: path or None, metavar="FOLDER"
    )

    # Several GPUs
    tensor_parallel_size: int = option(
        1, "the GPUs that the model is split among, over all hosts", least=1, short="-tp"
    )
    nnodes: int = option(1, "the hosts that those GPUs are in", least=1, short="-n")
    node_rank: int = option(0, "which of them this is; host 0 takes the requests", least=0, short="-r")
    master_addr: str | None = option(None, "host 0's address, on a network that you trust", metavar="ADDRESS")
    master_port: int = option(29501, "where host 0 waits for the others", least=1, most=65535)

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "attention_backend", self.attention_backend or self.attention_config.backend)
        if self.load_format == "bitsandbytes" and self.quantization is None:
            object.__setattr__(self, "quantization", "bitsandbytes")

    @property
    def fixed_model_len(self) -> int | None:
        """The `max_model_len` that was asked for, or None where it is left to the engine."""
        return self.max_model_len if isinstance(self.max_model_len, int) else None

    @property
    def tokenizer_source(self) -> tuple[str, str | None]:
        """The tokenizer's folder or hub name, and its revision."""
        source = self.tokenizer or self.model
        return source, self.tokenizer_revision or (self.revision if source == self.model else None)

    def export_token(self) -> None:
        """The hub's client reads it from there, in this process and in those that it starts."""
        if self.hf_token is not None:
            os.environ["HF_TOKEN"] = self.hf_token

    def note_unused_utilization(self, device: str) -> None:
        sized = self.kv_cache_memory_bytes is not None
        if (sized or device == "cpu") and self.gpu_memory_utilization != EngineOptions.gpu_memory_utilization:
            reason = "kv_cache_memory_bytes is set" if sized else "the device is a CPU"
            logger.info("gpu_memory_utilization does not size the cache, since %s.", reason)


@dataclass(frozen=True)
class PromptOptions(Options):
    """Those that the server and `LLM` share, and the engine never sees."""

    chat_template: str | None = option(
        None, "a Jinja file, or its text, in place of the model's template", metavar="FILE"
    )
    override_generation_config: Mapping[str, Any] = option(
        {}, "sampling defaults: temperature, top_p, top_k, min_p, max_new_tokens, and the three penalties"
    )


def resolve_max_model_len(options: EngineOptions, spec: ModelSpec) -> int:
    """The length asked for, or else the model's own, which the engine may then lower to fit the cache."""
    length = options.fixed_model_len or spec.max_positions
    if length > spec.max_positions:
        raise ConfigError(
            f"max_model_len {length} is more than the {spec.max_positions} positions this model has. "
            f"Use {spec.max_positions} or less."
        )
    return length


def resolve_lora(options: EngineOptions, spec: ModelSpec) -> LoraLimits | None:
    limits = LoraLimits(options.max_loras, options.max_lora_rank)
    if not options.enable_lora:
        if limits != LoraLimits(EngineOptions.max_loras, EngineOptions.max_lora_rank):
            logger.info("max_loras and max_lora_rank have no effect without enable_lora.")
        return None
    if spec.rounds_activations:
        raise ConfigError(
            "A mobile checkpoint takes no adapters, since its activations have fixed ranges. "
            "Leave enable_lora out, or use another checkpoint."
        )
    return limits


def resolve_formats(options: EngineOptions, spec: ModelSpec) -> FormatMix:
    """As in vLLM, "auto" is fp8 for a checkpoint that was calibrated for it."""
    calibrated = spec.quantization is not None and spec.quantization.fp8_cache
    mix = FormatMix(
        "fp8" if calibrated and options.kv_cache_dtype == "auto" else options.kv_cache_dtype,
        options.kv_cache_dtype_sliding,
        options.kv_cache_dtype_global,
        tuple(options.kv_cache_dtype_skip_layers),
    )
    mix.check(spec)
    return mix
