"""Show how many requests each cache format holds. Needs only the model's config, and no GPU."""

import argparse
import json
from dataclasses import asdict, dataclass
from typing import Any

from snugllm._cli.flags import FORMAT_FLAGS, add_engine_flags, read_engine_flags
from snugllm._cli.parsing import size
from snugllm._config import hub
from snugllm._config.cache_formats import FORMAT_CHOICES, FORMATS
from snugllm._config.format_mix import FormatMix, kind_mixes
from snugllm._config.model.reader import read_spec
from snugllm._config.model.size import weight_bytes
from snugllm._config.model.spec import ModelSpec
from snugllm._config.model.split import Share, split_model
from snugllm._config.options import EngineOptions, resolve_formats, resolve_max_model_len
from snugllm._errors import ConfigError
from snugllm._kv_cache.capacity import Capacity, capacity, format_bytes
from snugllm._kv_cache.layout import plan_layout

# For activations, CUDA graphs and the CUDA context. The engine measures these; a plan has to assume.
ALLOWANCE_BYTES = 3 * 2**30

_ENGINE_FLAGS = (
    "kv_cache_memory_bytes",
    "gpu_memory_utilization",
    "max_model_len",
    *FORMAT_FLAGS,
    "dtype",
    "quantization",
    "compact_kv_rows",
    "tensor_parallel_size",
    "revision",
    "download_dir",
)


@dataclass(frozen=True)
class GpuInfo:
    """How a GPU's memory is divided."""

    gpu_memory_bytes: int
    gpu_memory_utilization: float
    weight_bytes: int
    allowance_bytes: int = ALLOWANCE_BYTES

    @property
    def cache_bytes(self) -> int:
        return (
            int(self.gpu_memory_bytes * self.gpu_memory_utilization)
            - self.weight_bytes
            - self.allowance_bytes
        )

    def describe(self) -> str:
        return (
            f"{self.gpu_memory_utilization:.0%} of {format_bytes(self.gpu_memory_bytes)}, less "
            f"{format_bytes(self.weight_bytes)} of weights and an allowance of "
            f"{format_bytes(self.allowance_bytes)} for activations and graphs"
        )


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--gpu-memory",
        type=size,
        metavar="N",
        help="a card's size, such as 80GiB, in place of --kv-cache-memory-bytes: the cache gets what "
        f"the weights and an allowance of {format_bytes(ALLOWANCE_BYTES)} leave",
    )
    parser.add_argument("--json", action="store_true", help="print JSON in place of a table")
    add_engine_flags(parser, _ENGINE_FLAGS)


def run(flags: dict[str, Any]) -> int:
    as_json, gpu_memory = flags.pop("json", False), flags.pop("gpu_memory", None)
    one_format = any(name in flags for name in FORMAT_FLAGS)
    options = read_engine_flags(flags)
    if (gpu_memory is None) == (options.kv_cache_memory_bytes is None):
        raise ConfigError(
            "Give one budget: --kv-cache-memory-bytes 16GiB, or a card's size as --gpu-memory 80GiB."
        )
    if gpu_memory is not None and gpu_memory < 2**20:
        raise ConfigError(f"--gpu-memory {gpu_memory} is in bytes. Give it a unit, as in 80GiB.")
    if options.max_model_len == "auto":
        raise ConfigError("A plan needs a fixed length. Give --max-model-len a number, or leave it out.")

    options.note_unused_utilization("cuda")
    folder = hub.fetch(options.model, options.revision, what="config", download_dir=options.download_dir)
    spec = read_spec(folder, options.fixed_model_len, options.quantization)
    length = resolve_max_model_len(options, spec)
    dtype = _model_dtype(options, spec)
    shares = split_model(spec, options.tensor_parallel_size)
    card = None if gpu_memory is None else _divide_card(gpu_memory, options, shares, dtype)
    budget = card.cache_bytes if card else options.kv_cache_memory_bytes or 0

    plans = {}
    usual = [*map(FormatMix, FORMAT_CHOICES), *kind_mixes(spec)]
    for mix in [resolve_formats(options, spec)] if one_format else usual:
        layout = plan_layout(shares[0].spec, mix.of_layers(spec, dtype), options.compact_kv_rows)
        plan = capacity(layout, layout.slabs_in(budget), length)
        plans[plan.kv_cache_dtype] = plan
    by_size = sorted(plans.values(), key=lambda plan: -plan.bytes_per_token)

    if as_json:
        report = {"model": options.model, "max_model_len": length, "kv_cache_memory_bytes": budget}
        report["tensor_parallel_size"] = len(shares)
        report |= asdict(card) if card else {}
        report |= asdict(by_size[0]) if one_format else {}
        print(
            json.dumps(
                report | {"formats": {plan.kv_cache_dtype: asdict(plan) for plan in by_size}}, indent=2
            )
        )
    else:
        print(f"{options.model}: requests of {length:,} tokens in {format_bytes(budget)} of KV cache")
        if len(shares) > 1:
            print(f"The model is split among {len(shares)} ranks. All sizes are for each of them.")
        if card:
            print(f"That is {card.describe()}.")
        print("", *(by_size[0].describe() if one_format else _table(by_size)), sep="\n")
    return 0


def _model_dtype(options: EngineOptions, spec: ModelSpec) -> str:
    """The dtype that the engine takes on a GPU."""
    if options.dtype != "auto":
        return options.dtype
    return "bfloat16" if spec.checkpoint_dtype == "float32" else spec.checkpoint_dtype


def _divide_card(gpu_memory: int, options: EngineOptions, shares: list[Share], dtype: str) -> GpuInfo:
    """The card of the rank with the most weights, which limits every rank's cache."""
    weights = max(weight_bytes(share.whole, FORMATS[dtype].bits // 8, share.shapes) for share in shares)
    card = GpuInfo(gpu_memory, options.gpu_memory_utilization, weights)
    if card.cache_bytes <= 0:
        raise ConfigError(
            f"Nothing is left for the cache of {card.describe()}. "
            "Use a larger card, a larger --tensor-parallel-size or a smaller model."
        )
    return card


def _table(plans: list[Capacity]) -> list[str]:
    row = "{:<25} {:>15} {:>8} {:>12} {:>18}".format
    lines = [row("kv_cache_dtype", "bytes per token", "padding", "per request", "resident_requests")]
    for plan in plans:
        figures = f"{plan.bytes_per_token:,}", f"{plan.padding:.1%}", format_bytes(plan.bytes_per_request)
        lines.append(row(plan.kv_cache_dtype, *figures, f"{plan.resident_requests:,}"))
    if any(group.window for group in plans[0].groups):
        lines += [
            "",
            "Bytes per token count every layer. Sliding layers keep only their window of a request.",
        ]
    return lines
