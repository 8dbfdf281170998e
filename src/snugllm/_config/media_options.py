"""The settings inside the two mapping-valued options for media."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from snugllm._config.declaration import Options, option
from snugllm._errors import ConfigError, RequestError

SOFT_TOKEN_CHOICES = (70, 140, 280, 560, 1120)  # the image sizes that Gemma 4 was trained on


def _count(limit: Any) -> Any:
    """vLLM also takes {"count": 4, "width": 512}, whose other keys only guide its memory profiling."""
    return limit.get("count") if isinstance(limit, Mapping) else limit


@dataclass(frozen=True)
class MediaCounts(Options):
    image: int = option(64, "the most images in a prompt", least=0, settle=_count)
    audio: int = option(64, "the most sounds in a prompt", least=0, settle=_count)
    video: int = option(0, "a request with a video is refused, whatever this is", least=0, settle=_count)


@dataclass(frozen=True)
class ImageSettings(Options):
    max_soft_tokens: int | None = option(None, "the most tokens for an image", choices=SOFT_TOKEN_CHOICES)


def requested_soft_tokens(settings: object) -> int | None:
    """From a request's own `mm_processor_kwargs`."""
    try:
        return ImageSettings.from_mapping("mm_processor_kwargs", settings or {}).max_soft_tokens
    except ConfigError as error:
        raise RequestError(str(error)) from None
