"""Show what fits on a GPU, and how many requests each cache format holds. Needs only the model's config."""

import argparse
import json
import sys
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from snugllm._cli.flags import FORMAT_FLAGS, add_engine_flags, read_engine_flags
from snugllm._cli.parsing import size
from snugllm._config import hub
from snugllm._config.format_mix import FormatMix, kind_mixes, single_mixes
from snugllm._config.media import read_media_spec
from snugllm._config.model.reader import read_spec
from snugllm._config.model.spec import ModelSpec
from snugllm._config.model.split import split_model
from snugllm._config.options import EngineOptions, resolve_formats, resolve_lora, resolve_max_model_len
from snugllm._config.speculation import plan_speculation
from snugllm._engine.fitting import LARGEST_STEP, Fitter, describe_offload, step_limits
from snugllm._engine.host_tier_size import host_slabs
from snugllm._errors import ConfigError
from snugllm._kv_cache.capacity import Capacity, capacity, describe_host_tier, format_bytes, longest_request
from snugllm._kv_cache.layout import CacheLayout, plan_layout
from snugllm._runner.budget import GpuMemory
from snugllm._runner.protocol import Placement, RunnerSetup

_ENGINE_FLAGS = (
    "kv_cache_memory_bytes",
    "kv_offloading_size",
    "gpu_memory_utilization",
    "max_model_len",
    "max_num_seqs",
    "max_num_batched_tokens",
    *FORMAT_FLAGS,
    "dtype",
    "quantization",
    "cpu_offload_gb",
    "speculative_config",
    "enable_lora",
    "max_loras",
    "max_lora_rank",
    "compact_kv_rows",
    "enforce_eager",
    "language_model_only",
    "limit_mm_per_prompt",
    "tensor_parallel_size",
    "revision",
    "download_dir",
)


@dataclass(frozen=True)
class Plan:
    """For one cache format."""

    setup: RunnerSetup
    cache_bytes: int
    longest_context: int
    capacity: Capacity


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--gpu-memory",
        type=size,
        metavar="N",
        help="a card's size, such as 12GiB, to fit the model to, in place of --kv-cache-memory-bytes",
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
    for flag, budget in (
        ("--gpu-memory", gpu_memory),
        ("--kv-cache-memory-bytes", options.kv_cache_memory_bytes),
    ):
        if budget is not None and budget < 2**20:
            raise ConfigError(f"{flag} {budget} is in bytes. Give it a unit, as in 16GiB.")

    options.note_unused_utilization("cuda")
    with TemporaryDirectory() as outline_dir:
        wanted = _wanted_setup(options, Path(outline_dir))
    spec = wanted.whole_spec or wanted.spec
    chosen = _plan(wanted, options, gpu_memory)
    mixes = [] if one_format else [*single_mixes(spec), *kind_mixes(spec)]
    layouts = {_layout(options, spec, wanted.spec, mix) for mix in mixes} - {wanted.layout}
    plans = [chosen, *(_plan(replace(wanted, layout=layout), options, gpu_memory) for layout in layouts)]
    plans.sort(key=lambda plan: (-plan.capacity.bytes_per_token, plan.capacity.kv_cache_dtype))

    if as_json:
        report = _report(options, chosen, gpu_memory) | (asdict(chosen.capacity) if one_format else {})
        formats = {
            p.capacity.kv_cache_dtype: asdict(p.capacity) | {"longest_context": p.longest_context}
            for p in plans
        }
        print(json.dumps(report | {"formats": formats}, indent=2))
    else:
        print(
            *_summary(options, chosen),
            "",
            *(chosen.capacity.describe() if one_format else _table(plans)),
            sep="\n",
        )
    return 0


def _wanted_setup(options: EngineOptions, outline_dir: Path) -> RunnerSetup:
    """What an engine on a GPU would start from."""
    folder = hub.fetch(
        options.model,
        options.revision,
        what="config",
        download_dir=options.download_dir,
        outline_dir=outline_dir,
    )
    spec = read_spec(folder, options.fixed_model_len, options.quantization)
    own_spec, dtype = split_model(spec, options.tensor_parallel_size)[0].spec, _model_dtype(options, spec)
    media, drafting = read_media_spec(folder, options), options.speculative_config
    speculation = None
    if drafting:
        speculation = plan_speculation(drafting, spec, True, options.download_dir, outline_dir / "drafter")
    seqs, tokens = step_limits(options, media, *LARGEST_STEP)
    return RunnerSetup(
        spec=own_spec,
        layout=_layout(options, spec, own_spec, resolve_formats(options, spec)),
        weights=None,
        device="cuda",
        dtype=dtype,
        backend="TORCH_SDPA" if dtype == "float32" else "TRITON_ATTN",
        max_model_len=resolve_max_model_len(options, spec),
        max_num_seqs=seqs,
        max_num_batched_tokens=tokens,
        kv_cache_memory_bytes=options.kv_cache_memory_bytes,
        enforce_eager=options.enforce_eager,
        media=media,
        placement=Placement(options.tensor_parallel_size),
        whole_spec=spec,
        lora=resolve_lora(options, spec),
        speculation=speculation,
    )


def _layout(options: EngineOptions, spec: ModelSpec, own_spec: ModelSpec, mix: FormatMix) -> CacheLayout:
    return plan_layout(own_spec, mix.of_layers(spec, _model_dtype(options, spec)), options.compact_kv_rows)


def _plan(wanted: RunnerSetup, options: EngineOptions, gpu_memory: int | None) -> Plan:
    setup, layout = wanted, wanted.layout
    if gpu_memory is not None:
        setup = Fitter(wanted, options, GpuMemory(gpu_memory, gpu_memory, host_available=sys.maxsize)).fit()
    cache_bytes = setup.budget.cache if setup.budget else options.kv_cache_memory_bytes or 0
    slabs = layout.slabs_in(cache_bytes)
    longest = longest_request(layout, slabs, setup.max_model_len)
    return Plan(setup, cache_bytes, longest, capacity(layout, slabs, wanted.max_model_len))


def _report(options: EngineOptions, plan: Plan, gpu_memory: int | None) -> dict[str, Any]:
    setup = plan.setup
    report: dict[str, Any] = {
        "model": options.model,
        "max_model_len": plan.capacity.max_model_len,
        "longest_context": plan.longest_context,
        "kv_cache_memory_bytes": plan.cache_bytes,
        "tensor_parallel_size": options.tensor_parallel_size,
    }
    if slabs := host_slabs(options, setup.layout):
        requests = slabs // setup.layout.slabs_per_request(plan.capacity.max_model_len)
        report["host_tier"] = {"bytes": slabs * setup.layout.slab_bytes, "slabs": slabs, "requests": requests}
    if budget := setup.budget:
        report |= {
            "gpu_memory_bytes": gpu_memory,
            "gpu_memory_utilization": options.gpu_memory_utilization,
            "weight_bytes": budget.all_weights,
            "allowance_bytes": budget.fixed_cost,
            "max_num_seqs": setup.max_num_seqs,
            "max_num_batched_tokens": setup.max_num_batched_tokens,
            "budget_bytes": asdict(budget),
            "offload": asdict(setup.offload),
        }
    return report


def _summary(options: EngineOptions, plan: Plan) -> list[str]:
    setup, length = plan.setup, plan.capacity.max_model_len
    lines = [
        f"{options.model}: requests of {length:,} tokens in {format_bytes(plan.cache_bytes)} of KV cache"
    ]
    if options.tensor_parallel_size > 1:
        lines.append(
            f"The model is split among {options.tensor_parallel_size} ranks. All sizes are for each of them."
        )
    if budget := setup.budget:
        lines.append(f"The rest of {format_bytes(budget.usable)} on the GPU: {budget.describe()}.")
        if budget.in_host:
            lines.append(
                f"In {format_bytes(budget.in_host)} of pinned host memory: {describe_offload(setup)}."
            )
        lines.append(
            f"A step has up to {setup.max_num_batched_tokens:,} tokens of {setup.max_num_seqs} requests."
        )
    if slabs := host_slabs(options, setup.layout):
        lines.append(f"{describe_host_tier(setup.layout, slabs, length)}.")
    return [
        *lines,
        f"The longest context is {plan.longest_context:,} tokens in {plan.capacity.kv_cache_dtype}.",
    ]


def _model_dtype(options: EngineOptions, spec: ModelSpec) -> str:
    """The dtype that the engine takes on a GPU."""
    if options.dtype != "auto":
        return options.dtype
    return "bfloat16" if spec.checkpoint_dtype == "float32" else spec.checkpoint_dtype


def _table(plans: list[Plan]) -> list[str]:
    row = "{:<25} {:>15} {:>8} {:>12} {:>16} {:>18}".format
    lines = [
        row(
            "kv_cache_dtype",
            "bytes per token",
            "padding",
            "per request",
            "longest context",
            "resident_requests",
        )
    ]
    for plan in plans:
        room = plan.capacity
        costs = f"{room.bytes_per_token:,}", f"{room.padding:.1%}", format_bytes(room.bytes_per_request)
        lines.append(
            row(room.kv_cache_dtype, *costs, f"{plan.longest_context:,}", f"{room.resident_requests:,}")
        )
    if any(group.window for group in plans[0].capacity.groups):
        lines += [
            "",
            "Bytes per token count every layer. Sliding layers keep only their window of a request.",
        ]
    return lines
