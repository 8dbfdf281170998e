"""The options of an `AsyncLLM`."""

from dataclasses import MISSING
from os import PathLike
from types import SimpleNamespace
from typing import Any

from snugllm._config.declaration import declared
from snugllm._config.options import EngineOptions

__all__ = ["AsyncEngineArgs"]


class AsyncEngineArgs(SimpleNamespace):
    """The arguments of `LLM`, as attributes. They are checked when an engine is made of them."""

    def __init__(self, model: str | PathLike[str] | None = None, **options: Any) -> None:
        super().__init__(model=model, **options)

    def __getattr__(self, name: str) -> Any:
        option = declared(EngineOptions).get(name)
        if option is None or option.default is MISSING:
            raise AttributeError(name)
        return option.default
