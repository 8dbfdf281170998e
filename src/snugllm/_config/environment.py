"""vLLM's environment variables."""

import logging
import os

from snugllm._errors import ConfigError

logger = logging.getLogger(__name__)

STORE_VARIABLE = "VLLM_ENABLE_RESPONSES_API_STORE"
UPDATING_VARIABLE = "VLLM_ALLOW_RUNTIME_LORA_UPDATING"
_READ = {"VLLM_API_KEY", "VLLM_ATTENTION_BACKEND", STORE_VARIABLE, UPDATING_VARIABLE}


def is_on(variable: str) -> bool:
    return os.environ.get(variable, "").strip().lower() in ("1", "true")


def note_unread_variables() -> None:
    """Without their values, since one may be a misspelt key."""
    if unread := sorted(name for name in os.environ.keys() - _READ if name.startswith("VLLM_")):
        logger.info("These variables have no effect: %s.", ", ".join(unread))


def key_from_environment() -> str | None:
    """A key from a file often ends in a newline, which no header can carry."""
    if (key := os.environ.get("VLLM_API_KEY")) is None:
        return None
    if not key.strip():
        raise ConfigError("VLLM_API_KEY is blank. Give it a key, or unset it to serve without one.")
    return key.strip()
