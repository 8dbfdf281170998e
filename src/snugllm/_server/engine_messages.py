"""What the server and the engine's process tell each other, over a socket pair that only they hold.

To the engine:   Start and Grammars once, then any number of NewAdapter, Add and Abort.
From the engine: Ready once, then Progress after each step or abort. Failed may end it at any time.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, is_dataclass, replace
from functools import cache
from itertools import accumulate, pairwise
from typing import Any, get_type_hints

import msgspec

from snugllm._config.model.spec import ModelSpec
from snugllm._config.options import EngineOptions
from snugllm._engine.grammar.matcher import Vocabulary
from snugllm._engine.media_limits import MediaLimits
from snugllm._engine.messages import EngineOutput, EngineRequest, EngineStats
from snugllm._step import Adapter
from snugllm._wire import Failed, Wire, from_plain

_hints: Callable[[type], dict[str, Any]] = cache(get_type_hints)


@dataclass(frozen=True)
class Start:
    options: EngineOptions
    api_keys: Sequence[str] = field(repr=False)  # which other hosts must prove that they hold
    log_prefix: str


@dataclass(frozen=True)
class Grammars:
    vocabulary: Vocabulary | None  # None without a tokenizer


@dataclass(frozen=True)
class NewAdapter:
    """An adapter's weights cross once, before its first request. Requests bring only its digest."""

    adapter: Adapter
    kept: list[bytes]  # of those that came earlier. The engine lets go of the others


@dataclass(frozen=True)
class Add:
    """The sequences of one request. They share images, a grammar and more, which must cross only once."""

    first: EngineRequest
    changes: list[dict[str, Any]]  # of each later sequence from the one before it

    @classmethod
    def of(cls, requests: Sequence[EngineRequest]) -> "Add":
        first = requests[0]
        if first.adapter:
            first = replace(first, adapter=Adapter(first.adapter.digest))
        return cls(first, [_changes(old, new) for old, new in pairwise(requests)])

    def requests(self, adapters: Mapping[bytes, Adapter] = {}) -> list[EngineRequest]:
        """On the side that received it."""
        first = self.first
        if first.adapter:
            first = replace(first, adapter=adapters[first.adapter.digest])
        return list(accumulate(self.changes, _changed, initial=first))


@dataclass(frozen=True)
class Abort:
    request_ids: list[str]


@dataclass(frozen=True)
class Ready:
    """The engine has loaded the model and has run a real generation."""

    spec: ModelSpec
    max_model_len: int
    cache_config: dict[str, str]  # the labels of vllm:cache_config_info
    stats: EngineStats
    media: MediaLimits = field(default_factory=MediaLimits)


@dataclass(frozen=True)
class Progress:
    outputs: list[EngineOutput]
    stats: EngineStats


WIRE = Wire(Start | Grammars | NewAdapter | Add | Abort | Ready | Progress | Failed)


def _changes(old: Any, new: Any) -> dict[str, Any]:
    pairs = ((name, getattr(old, name), getattr(new, name)) for name in _hints(type(new)))
    return {
        name: _changes(was, now) if is_dataclass(was) and now is not None else now
        for name, was, now in pairs
        if was is not now
    }


def _changed(old: Any, changes: dict[str, Any]) -> Any:
    def field_from(name: str, change: Any) -> Any:
        if is_dataclass(was := getattr(old, name)) and change is not None:
            return _changed(was, change)
        return msgspec.convert(change, _hints(type(old))[name], dec_hook=from_plain)

    return replace(old, **{name: field_from(name, change) for name, change in changes.items()})
