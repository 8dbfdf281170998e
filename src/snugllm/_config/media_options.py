"""Checks the options that concern media, whatever the model."""

import reprlib
from collections.abc import Mapping

from snugllm._errors import ConfigError
from snugllm._step import MediaKind

SOFT_TOKEN_CHOICES = (70, 140, 280, 560, 1120)  # the image sizes that Gemma 4 was trained on
_DEFAULT_COUNT = 64


def counts_per_prompt(limits: object) -> dict[MediaKind, int]:
    """Reads `limit_mm_per_prompt`. Scripts for vLLM also list video, which no request can bring here."""
    limits = {} if limits is None else limits
    if not isinstance(limits, Mapping) or not limits.keys() <= {"image", "audio", "video"}:
        raise ConfigError(
            f'limit_mm_per_prompt must be like {{"image": 4, "audio": 0}}, not {reprlib.repr(limits)}.'
        )
    counts = {
        kind: limit.get("count", _DEFAULT_COUNT) if isinstance(limit, Mapping) else limit
        for kind, limit in limits.items()
    }
    for kind, count in counts.items():
        if type(count) is not int or count < 0:
            raise ConfigError(
                f"limit_mm_per_prompt must give {kind} a count of 0 or more, not {reprlib.repr(count)}."
            )
    return {"image": counts.get("image", _DEFAULT_COUNT), "audio": counts.get("audio", _DEFAULT_COUNT)}


def soft_tokens(settings: object, default: int, error: type[ValueError]) -> int:
    """Reads `mm_processor_kwargs`, the engine's or a request's: the most tokens that an image becomes."""
    settings = {} if settings is None else settings
    if not isinstance(settings, Mapping) or not settings.keys() <= {"max_soft_tokens"}:
        raise error(
            f'mm_processor_kwargs has one setting, as in {{"max_soft_tokens": 560}}. '
            f"Give that in place of {reprlib.repr(settings)}."
        )
    count = settings.get("max_soft_tokens", default)
    if type(count) is not int or count not in SOFT_TOKEN_CHOICES:
        choices = ", ".join(map(str, SOFT_TOKEN_CHOICES))
        raise error(f"max_soft_tokens must be one of {choices}, not {reprlib.repr(count)}.")
    return count
