"""The one trained chat model that is small enough to download in a test."""

import huggingface_hub
import pytest

from snugllm._config import hub
from snugllm._errors import ConfigError

_NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"


def real_model():
    """Its name on the hub. Only a hub that cannot be reached skips the test: any status is an answer."""
    try:
        hub.fetch(_NAME, what="weights")
    except ConfigError as fault:
        try:
            huggingface_hub.model_info(_NAME, timeout=10)
        except Exception as error:
            if getattr(error, "response", None) is None:
                pytest.skip(str(fault))
        raise
    return _NAME
