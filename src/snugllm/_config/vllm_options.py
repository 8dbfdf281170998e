"""The options of vLLM that are not ours. `LLM` and `snugllm serve` both read this table."""

import logging
import reprlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from snugllm._config.declaration import Options, checked, declared

logger = logging.getLogger(__name__)


class VllmOption(NamedTuple):
    kind: type  # what its flag takes: bool is nothing, str one word, and list several
    harmless: tuple[Any, ...] | None  # the values that ask for nothing that we lack; None is all
    short: str | None


def _unneeded(kind: type, short: str | None = None) -> VllmOption:
    """It tunes what snugllm lacks or settles by itself, so it is accepted with a notice."""
    return VllmOption(kind, None, short)


def _lacking(kind: type, *harmless: Any, short: str | None = None) -> VllmOption:
    return VllmOption(kind, (None, False) if kind is bool else (None, *harmless), short)


VLLM_OPTIONS = {
    "api_server_count": _unneeded(str, short="-asc"),
    "async_scheduling": _unneeded(bool),
    "block_size": _unneeded(str),
    "chat_template_content_format": _unneeded(str),
    "compilation_config": _unneeded(str, short="-cc"),
    "cudagraph_capture_sizes": _unneeded(list),
    "disable_cascade_attn": _unneeded(bool),
    "disable_custom_all_reduce": _unneeded(bool),
    "disable_hybrid_kv_cache_manager": _unneeded(bool),
    "disable_log_requests": _unneeded(bool),
    "distributed_executor_backend": _unneeded(str),
    "enable_chunked_prefill": _unneeded(bool),
    "enable_flashinfer_autotune": _unneeded(bool),
    "enable_prompt_tokens_details": _unneeded(bool),
    "kernel_config": _unneeded(str),
    "kv_sharing_fast_prefill": _unneeded(bool),
    "linear_backend": _unneeded(str),
    "long_prefill_token_threshold": _unneeded(str),
    "max_cudagraph_capture_size": _unneeded(str),
    "max_log_len": _unneeded(str),
    "max_parallel_loading_workers": _unneeded(str),
    "max_seq_len_to_capture": _unneeded(str),
    "mm_processor_cache_gb": _unneeded(str),
    "model_loader_extra_config": _unneeded(str),
    "moe_backend": _unneeded(str),
    "optimization_level": _unneeded(str, short="-O"),
    "performance_mode": _unneeded(str),
    "prefix_caching_hash_algo": _unneeded(str),
    "safetensors_load_strategy": _unneeded(str),
    "skip_mm_profiling": _unneeded(bool),
    "stream_interval": _unneeded(str),
    "swap_space": _unneeded(str),
    "trust_remote_code": _unneeded(bool),
    "use_tqdm_on_load": _unneeded(bool),
    "calculate_kv_scales": _lacking(bool),
    "config_format": _lacking(str, "auto", "hf"),
    "convert": _lacking(str, "auto", "none"),
    "cpu_offload_gb": _lacking(str, 0),
    "data_parallel_size": _lacking(str, 1, short="-dp"),
    "disable_sliding_window": _lacking(bool),
    "enable_expert_parallel": _lacking(bool, short="-ep"),
    "enable_log_outputs": _lacking(bool),
    "enable_log_requests": _lacking(bool),
    "enable_lora": _lacking(bool),
    "enable_prompt_embeds": _lacking(bool),
    "enable_sleep_mode": _lacking(bool),
    "hf_overrides": _lacking(str, {}),
    "kv_transfer_config": _lacking(str),
    "logprobs_mode": _lacking(str, "raw_logprobs"),
    "lora_modules": _lacking(list),
    "model_impl": _lacking(str, "auto", "vllm"),
    "pipeline_parallel_size": _lacking(str, 1, short="-pp"),
    "runner": _lacking(str, "auto", "generate"),
    "scheduling_policy": _lacking(str, "fcfs"),
    "speculative_config": _lacking(str, short="-sc"),
    "structured_outputs_config": _lacking(
        str, {}, {"backend": "auto"}, {"backend": "guidance"}, {"backend": "xgrammar"}
    ),
    "tokenizer_mode": _lacking(str, "auto", "hf"),
    "trust_request_chat_template": _lacking(bool),
}


def read_options(
    given: Mapping[str, Any],
    *classes: type[Options],
    spell: Callable[[str], str] = str,
    faults: Sequence[str] = (),
) -> list[dict[str, Any]]:
    """Sorts what a script for vLLM gives among our classes of options, and skips or refuses the rest."""
    ours = {name: option for cls in classes for name, option in declared(cls).items()}
    theirs = {name: VLLM_OPTIONS[name] for name in given if name in VLLM_OPTIONS and name not in ours}
    faults = list(faults)
    for name, row in theirs.items():
        if row.harmless is not None and given[name] not in row.harmless:
            asked = spell(name) if given[name] is True else f"{spell(name)}={reprlib.repr(given[name])}"
            faults.append(f"{asked} is not supported: snugllm lacks that feature. Leave it out.")
    values = checked(ours, {name: given[name] for name in given if name not in theirs}, spell, faults=faults)
    if unneeded := [spell(name) for name, row in theirs.items() if row.harmless is None]:
        logger.info("These options have no effect, since snugllm does not need them: %s", ", ".join(unneeded))
    return [{name: values[name] for name in values.keys() & declared(cls)} for cls in classes]
