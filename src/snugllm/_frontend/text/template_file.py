"""Reads the `chat_template` option."""

import logging
from pathlib import Path

from snugllm._errors import ConfigError
from snugllm._frontend.text.jinja import compile_template

logger = logging.getLogger(__name__)

# Launch lines name this file without mounting it, since vLLM's image holds it.
_VLLMS_GEMMA4_TEMPLATE = "tool_chat_template_gemma4.jinja"


def read_template(given: str | None) -> str | None:
    """Jinja source, from a file or as it is given. None is the model's own template."""
    if given is None:
        return None
    try:
        source = given if "{{" in given or "{%" in given else Path(given).expanduser().read_text("utf-8-sig")
    except (OSError, ValueError, RuntimeError) as error:
        if isinstance(error, FileNotFoundError) and Path(given).name == _VLLMS_GEMMA4_TEMPLATE:
            logger.info("There is no %s here, so the model's own template serves. It has tools too.", given)
            return None
        raise ConfigError(f"Cannot read --chat-template: {error}. Give a Jinja file, or its text.") from None
    compile_template(source)
    return source
