"""The options of vLLM that are not ours. `LLM` and `snugllm serve` both read these tables."""

from typing import Any

# They tune what snugllm lacks or settles by itself, so they are accepted with a notice.
UNNEEDED_SWITCHES = (
    "async_scheduling",
    "disable_cascade_attn",
    "disable_custom_all_reduce",
    "disable_hybrid_kv_cache_manager",
    "disable_log_requests",
    "disable_uvicorn_access_log",
    "enable_chunked_prefill",
    "enable_flashinfer_autotune",
    "enable_prompt_tokens_details",
    "kv_sharing_fast_prefill",
    "skip_mm_profiling",
    "trust_remote_code",
    "use_tqdm_on_load",
)
UNNEEDED_VALUES = (
    "api_server_count",
    "block_size",
    "chat_template_content_format",
    "compilation_config",
    "cudagraph_capture_sizes",
    "disable_access_log_for_endpoints",
    "distributed_executor_backend",
    "kernel_config",
    "linear_backend",
    "long_prefill_token_threshold",
    "max_cudagraph_capture_size",
    "max_log_len",
    "max_parallel_loading_workers",
    "max_seq_len_to_capture",
    "mm_processor_cache_gb",
    "model_loader_extra_config",
    "moe_backend",
    "optimization_level",
    "performance_mode",
    "prefix_caching_hash_algo",
    "safetensors_load_strategy",
    "stream_interval",
    "swap_space",
    "uvicorn_log_level",
)

# They ask for a feature that snugllm lacks, and are refused unless they have one of these values.
LACKING: dict[str, tuple[Any, ...]] = {
    "calculate_kv_scales": (False,),
    "config_format": ("auto", "hf"),
    "convert": ("auto", "none"),
    "cpu_offload_gb": (0,),
    "data_parallel_size": (1,),
    "disable_sliding_window": (False,),
    "enable_expert_parallel": (False,),
    "enable_log_outputs": (False,),
    "enable_log_requests": (False,),
    "enable_lora": (False,),
    "enable_prompt_embeds": (False,),
    "enable_sleep_mode": (False,),
    "hf_overrides": ({},),
    "kv_transfer_config": (),
    "logprobs_mode": ("raw_logprobs",),
    "lora_modules": (),
    "model_impl": ("auto", "vllm"),
    "pipeline_parallel_size": (1,),
    "runner": ("auto", "generate"),
    "scheduling_policy": ("fcfs",),
    "speculative_config": (),
    "structured_outputs_config": ({}, {"backend": "auto"}, {"backend": "guidance"}, {"backend": "xgrammar"}),
    "tokenizer_mode": ("auto", "hf"),
    "trust_request_chat_template": (False,),
}

SHORT_FLAGS = {
    "api_server_count": "-asc",
    "compilation_config": "-cc",
    "data_parallel_size": "-dp",
    "enable_expert_parallel": "-ep",
    "optimization_level": "-O",
    "pipeline_parallel_size": "-pp",
    "speculative_config": "-sc",
}
