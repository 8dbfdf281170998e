"""Reads a model's small files. A GGUF file stands for a folder, whose files come from its header."""

import json
from pathlib import Path
from typing import Any

import msgspec

from snugllm._config.gguf.config import generation_config, model_config
from snugllm._config.gguf.model import read_model
from snugllm._config.gguf.tokenizer import tokenizer_config, tokenizer_json
from snugllm._config.model.fields import Fields
from snugllm._errors import ConfigError

_FROM_GGUF = {
    "config.json": model_config,
    "generation_config.json": generation_config,
    "tokenizer.json": tokenizer_json,
    "tokenizer_config.json": tokenizer_config,
}


def read_config(model: Path) -> Fields:
    path = model / "config.json"
    return Fields(read_json(path), model) if model.is_file() else Fields.read(path)


def read_json(path: Path) -> dict[str, Any]:
    """An optional JSON file's settings."""
    content = read_bytes(path)
    try:
        settings = {} if content is None else json.loads(content)
    except ValueError as error:
        raise ConfigError(f"Cannot read {path}: {error}. Download it again.") from None
    if not isinstance(settings, dict):
        raise ConfigError(f"{path} does not hold a JSON object. Download it again.")
    return settings


def read_bytes(path: Path) -> bytes | None:
    """None where the model has no such file."""
    try:
        if path.parent.is_file() and path.name in _FROM_GGUF:
            return msgspec.json.encode(_FROM_GGUF[path.name](read_model(path.parent)))
        return path.read_bytes() if path.is_file() else None
    except OSError as error:
        raise ConfigError(f"Cannot read {path}: {error}. Download it again.") from None
