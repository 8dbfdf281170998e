"""Sorts the options of a script written for vLLM into those we take and those we refuse."""

import difflib
import logging
from collections.abc import Mapping
from dataclasses import fields
from typing import Any

from snugllm._config import EngineOptions
from snugllm._errors import ConfigError

logger = logging.getLogger(__name__)

OPTION_NAMES = tuple(field.name for field in fields(EngineOptions))

# vLLM's options that have one possible value here. Scripts often spell that value out.
_FIXED = {
    "tensor_parallel_size": 1,
    "pipeline_parallel_size": 1,
    "data_parallel_size": 1,
    "enable_chunked_prefill": True,
    "enable_lora": False,
    "cpu_offload_gb": 0,
    "quantization": None,
    "speculative_config": None,
    "tokenizer_mode": "auto",
}


def engine_options(model: str, given: Mapping[str, Any]) -> EngineOptions:
    for name, value in given.items():
        if name == "trust_remote_code":
            if value:
                logger.info("trust_remote_code is not needed: snugllm never runs a model's own code.")
        elif name in _FIXED:
            if value not in (None, _FIXED[name]):
                raise ConfigError(f"{name}={value!r} is not supported. Leave the option out.")
        elif name not in OPTION_NAMES:
            similar = difflib.get_close_matches(name, OPTION_NAMES, n=1, cutoff=0.8)
            remedy = (
                f"Did you mean {similar[0]}?" if similar else "`snugllm serve --help` lists those that are."
            )
            raise ConfigError(f"The option {name} is not supported. {remedy}")
    return EngineOptions(model, **{name: value for name, value in given.items() if name in OPTION_NAMES})
