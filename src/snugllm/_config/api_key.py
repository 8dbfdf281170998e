"""The API key in vLLM's variable, which guards a server and the hosts of one model alike."""

import os

from snugllm._errors import ConfigError


def key_from_environment() -> str | None:
    """A key from a file often ends in a newline, which no header can carry."""
    if (key := os.environ.get("VLLM_API_KEY")) is None:
        return None
    if not key.strip():
        raise ConfigError("VLLM_API_KEY is blank. Give it a key, or unset it to serve without one.")
    return key.strip()
