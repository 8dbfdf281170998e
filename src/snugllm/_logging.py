"""Shows snugllm's log on stderr, unless the application handles logging itself."""

import logging
import os
import sys

from snugllm._errors import ConfigError

_LOGGER = logging.getLogger("snugllm")


class _FallbackHandler(logging.Handler):
    """Stands aside as soon as any other handler would get the record, so that no line shows twice."""

    def emit(self, record: logging.LogRecord) -> None:
        if len(_LOGGER.handlers) > 1 or (_LOGGER.propagate and logging.getLogger().handlers):
            return
        try:
            print(self.format(record), file=sys.stderr, flush=True)
        except (OSError, ValueError):
            self.handleError(record)


def set_up_logging(prefix: str = "") -> None:
    """Log at INFO, or at $SNUGLLM_LOG_LEVEL. Handlers and levels that the application has set are kept."""
    if level := os.environ.get("SNUGLLM_LOG_LEVEL", "").upper():
        if level not in logging.getLevelNamesMapping():
            raise ConfigError(f"SNUGLLM_LOG_LEVEL is {level!r}. Use DEBUG, INFO, WARNING or ERROR.")
        _LOGGER.setLevel(level)
    if _LOGGER.hasHandlers():
        return
    handler = _FallbackHandler()
    handler.setFormatter(
        logging.Formatter(f"%(asctime)s %(levelname)-7s {prefix}%(message)s", "%m-%d %H:%M:%S")
    )
    _LOGGER.addHandler(handler)
    if _LOGGER.level == logging.NOTSET:
        _LOGGER.setLevel(logging.INFO)
