"""Reads the config of a Gemma 4 drafter, and ties its layers to its target's cache."""

import re
from dataclasses import replace
from pathlib import Path
from typing import Literal

from snugllm._config.model.reader import read_spec
from snugllm._config.model.schemes import PER_ROW, Quantization, Rule, Scheme
from snugllm._config.model.spec import LayerSpec, ModelSpec
from snugllm._errors import ConfigError

_SMALL_HIDDEN_SIZE = 256  # such a drafter's time goes to launches, and not to reading weights


def read_drafter_spec(folder: Path, target: ModelSpec) -> ModelSpec:
    """Each layer's `kv_source` is the target's last layer of its kind that writes the cache."""
    spec = read_spec(folder, as_drafter=True)
    assert spec.drafter is not None
    writers = {layer.window: i for i, layer in enumerate(target.layers) if layer.kv_source is None}
    needs = {
        "a Gemma 4 model": target.family == "gemma4",
        f"a hidden size of {spec.drafter.target_size}": spec.drafter.target_size == target.hidden_size,
        f"a vocabulary of {spec.vocab_size}": spec.vocab_size == target.vocab_size,
        "other windows, KV heads or ropes": all(
            layer.window in writers and _cache_of(layer) == _cache_of(target.layers[writers[layer.window]])
            for layer in spec.layers
        ),
    }
    if unmet := [need for need, met in needs.items() if not met]:
        raise ConfigError(
            f"The drafter in {folder} was not made for this model: it needs {unmet[0]}. Use the one with the "
            'model\'s own name and "-assistant", or the method ngram.'
        )
    layers = tuple(replace(layer, kv_source=writers[layer.window]) for layer in spec.layers)
    return replace(spec, layers=layers)


def quantized_at_load(spec: ModelSpec, storage: Literal["int8", "fp8"] | None) -> ModelSpec:
    """Its precision cannot change an answer. A dense head, which is half of its weights, is rounded too.

    By default it takes int8, since coarser formats lose more in acceptance than they gain in time.
    """
    assert spec.drafter is not None
    if storage is None and spec.hidden_size <= _SMALL_HIDDEN_SIZE:
        return spec
    modules = r"(?!.*(embed_tokens|centroids))" if spec.drafter.centroids else ""
    rule = Rule(re.compile(modules), Scheme(storage or "int8", 8, PER_ROW))
    return replace(spec, quantization=Quantization("compressed-tensors", (rule,), at_load=True))


def _cache_of(layer: LayerSpec) -> tuple[object, ...]:
    return layer.kv_heads, layer.head_dim, layer.rope
