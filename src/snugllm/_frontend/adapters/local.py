"""The adapters that an engine in the caller's process has been asked for."""

import reprlib
import threading
from dataclasses import replace

from snugllm._config.options import EngineOptions
from snugllm._errors import ConfigError, RequestError
from snugllm._frontend.adapters.peft import AdapterReader
from snugllm._step import Adapter
from snugllm.lora.request import LoRARequest

_LEAST_KEPT = 8


class LocalAdapters:
    """Keeps the last few in memory, since a training loop asks for a new one at each of its steps."""

    def __init__(self, options: EngineOptions) -> None:
        self._reader = AdapterReader(options) if options.enable_lora else None
        self._most = max(options.max_loras, _LEAST_KEPT)
        self._kept: dict[LoRARequest, Adapter] = {}  # the least recently used first
        self._lock = threading.Lock()

    def find(self, request: object) -> Adapter | None:
        if request is None:
            return None
        if not isinstance(request, LoRARequest):
            raise RequestError(f"lora_request must be a LoRARequest, not {reprlib.repr(request)}.")
        if self._reader is None:
            raise RequestError("This engine has no room for adapters. Make it with enable_lora=True.")
        with self._lock:
            try:
                kept = None if request.load_inplace else self._kept.get(request)
                adapter = kept or self._reader.read(request.lora_name, request.lora_path)
            except ConfigError as error:
                raise RequestError(str(error)) from None
            self._kept.pop(request, None)
            self._kept[replace(request)] = adapter
            if len(self._kept) > self._most:
                del self._kept[next(iter(self._kept))]
        return adapter

    def for_each(self, given: object, count: int) -> list[Adapter | None]:
        """From one request for all prompts, or a list with one for each."""
        requests = given if isinstance(given, list | tuple) else [given] * count
        if len(requests) != count:
            raise RequestError(
                f"Got {len(requests)} LoRARequests for {count} prompts. Give one, or one for each."
            )
        keys = [request if isinstance(request, LoRARequest) else id(request) for request in requests]
        found = {key: self.find(request) for key, request in dict(zip(keys, requests, strict=True)).items()}
        return [found[key] for key in keys]
