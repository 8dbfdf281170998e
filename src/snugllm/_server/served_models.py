"""What a request may name as its `model`: the base model, under any of its names, or an adapter."""

import json
import logging
from collections.abc import Sequence
from typing import NamedTuple

from snugllm._config.environment import UPDATING_VARIABLE, is_on
from snugllm._config.options import EngineOptions
from snugllm._errors import ConfigError, UnknownModelError
from snugllm._frontend.adapters.peft import AdapterReader
from snugllm._server import limits
from snugllm._server.options import ServerOptions
from snugllm._step import Adapter

logger = logging.getLogger(__name__)


class ServedAdapter(NamedTuple):
    path: str
    adapter: Adapter
    parent: str


class ServedModels:
    """Only one thread at a time may change it. `adapters` is replaced whole, so any thread may read it."""

    def __init__(self, options: EngineOptions, server: ServerOptions) -> None:
        self.root = options.model
        self.base_names: Sequence[str] = server.served_model_name or (options.model,)
        self.adapters: dict[str, ServedAdapter] = {}
        self.may_change = options.enable_lora and is_on(UPDATING_VARIABLE)
        if options.enable_lora:
            self._reader = AdapterReader(options)
        for name, path, parent in map(_module, server.lora_modules):
            self.load(name, path, parent=parent)

    def find(self, model: str | None) -> tuple[str, Adapter | None]:
        """The name under which the model answers, and its adapter."""
        if not model or model in self.base_names:
            return self.base_names[0], None
        if served := self.adapters.get(model):
            return model, served.adapter
        remedy = f"Use `{self.base_names[0]}`" + ", or an adapter in /v1/models" * bool(self.adapters)
        raise UnknownModelError(f"The model `{model[:200]}` does not exist. {remedy}.", "model")

    def load(self, name: str, path: str, replace: bool = False, parent: object = None) -> None:
        """Takes seconds. If it raises ConfigError, nothing has changed."""
        if not (name.strip() and path and (name + path).isprintable()):
            raise ConfigError("An adapter needs a name and a path, both of printable text.")
        if name in self.base_names:
            raise ConfigError(f"The name {name!r} is the base model's. Give the adapter another.")
        if name in self.adapters and not replace:
            raise ConfigError(f"The adapter {name!r} has already been loaded. Give each its own name.")
        if name not in self.adapters and len(self.adapters) >= limits.MAX_ADAPTERS:
            raise ConfigError(f"A server holds {limits.MAX_ADAPTERS} adapters at most. Unload one.")
        base = str(parent) if parent in self.base_names else self.base_names[0]
        self.adapters = self.adapters | {name: ServedAdapter(path, self._reader.read(name, path), base)}
        logger.info("Serving the adapter %r from %r.", name, path)

    def unload(self, name: str) -> None:
        """Requests that have begun keep the adapter until they end."""
        if name not in self.adapters:
            raise UnknownModelError(f"There is no adapter {name!r}. /v1/models lists them.", "lora_name")
        self.adapters = {other: served for other, served in self.adapters.items() if other != name}
        logger.info("No longer serving the adapter %r.", name)


def _module(entry: str) -> tuple[str, str, object]:
    """The name, the path and any base model's name of one of --lora-modules."""
    name, _, path = entry.partition("=")
    fields = {"name": name, "path": path}
    if entry.lstrip().startswith("{"):
        try:
            fields = json.loads(entry)
        except ValueError:
            fields = {}
    if not all(isinstance(fields.get(key), str) and fields[key] for key in ("name", "path")):
        raise ConfigError(
            f'--lora-modules takes NAME=PATH, or {{"name": NAME, "path": PATH}}, not {entry!r:.200}.'
        )
    return fields["name"], fields["path"], fields.get("base_model_name")
