"""Reads a LoRA adapter as PEFT saves it. Either all of it will apply, or it is refused by name."""

import hashlib
import math
import os
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
from numpy.typing import NDArray

from snugllm._config import hub
from snugllm._config.lora import adaptable
from snugllm._config.media import read_media_spec
from snugllm._config.model.fields import Fields
from snugllm._config.model.reader import read_spec
from snugllm._config.model.shards import refuse_lfs_pointer
from snugllm._config.model.tensors import Shapes, needed_tensors, spare_tensors
from snugllm._config.options import EngineOptions
from snugllm._errors import ConfigError
from snugllm._step import Adapter, MediaKind, Update

CONFIG_FILE, WEIGHTS_FILE = "adapter_config.json", "adapter_model.safetensors"
MAX_FILE_BYTES = 2**33

_DTYPES = {"BF16": "<i2", "F16": "<f2", "F32": "<f4"}
_BFLOAT_EXPONENT = 0x7F80
_FACTOR = re.compile(r"(?:base_model\.model\.)?(.+)\.lora_([AB])(?:\.default)?\.weight")
_TEXT_MODEL = re.compile(r"^(model\.language_model\.|language_model\.model\.|(?=layers\.))")
_TOWERS: dict[MediaKind, tuple[str, ...]] = {
    "image": ("model.vision_tower.", "model.embed_vision."),
    "audio": ("model.audio_tower.", "model.embed_audio."),
}
# Each of these makes an adapter more than a sum of `b @ a` over the base model.
_VARIANTS = (
    "use_dora", "lora_bias", "modules_to_save", "trainable_token_indices", "alora_invocation_tokens",
    "layer_replication", "use_qalora", "use_bdlora", "arrow_config", "kasa_config",
)  # fmt: skip
_CHANGES_THE_BASE = ("pissa", "olora", "corda", "astra", "loftq", "lora_ga")  # values of init_lora_weights
_MERGE = "Merge the adapter into the model, with PEFT's merge_and_unload."


class MissingAdapterError(ConfigError):
    """There is no adapter at the path."""


class AdapterReader:
    def __init__(self, options: EngineOptions) -> None:
        folder = hub.fetch(options.model, options.revision, what="config", download_dir=options.download_dir)
        self._options, self._spec, self._media = options, read_spec(folder), read_media_spec(folder, options)
        self._shapes = adaptable(needed_tensors(self._spec))
        # These never run: the keys and values of KV-shared layers, and towers that are off.
        off = _TOWERS if options.language_model_only else self._media.refusals
        self._idle = *adaptable(spare_tensors(self._spec)), *(name for kind in off for name in _TOWERS[kind])

    def read(self, name: str, path: str) -> Adapter:
        """`path` is a folder, or a name on the hub."""
        try:
            folder = _fetch(path, self._options.download_dir)
            config = Fields.read(folder / CONFIG_FILE)
            _check_config(config)
            updates = self._updates(config, _read_factors(folder / WEIGHTS_FILE))
        except ConfigError as error:
            raise type(error)(f"Cannot use the adapter {name!r:.80}. {error}") from None
        digest = hashlib.sha256(ascii(name).encode())
        for module, update in sorted(updates.items()):
            digest.update(f"{module} {update.scale} {update.a.dtype} {update.b.dtype}".encode())
            digest.update(update.a.data)
            digest.update(update.b.data)
        return Adapter(digest.digest(), updates)

    def _updates(
        self, config: Fields, factors: Mapping[str, Mapping[str, NDArray[Any]]]
    ) -> dict[str, Update]:
        modules = {theirs: _TEXT_MODEL.sub("model.", theirs) for theirs in factors}
        if len(set(modules.values())) < len(modules):
            raise ConfigError("It has a module under two names. Save it again.")
        # Training on text leaves a tower's B at zero, which changes nothing.
        live = {
            theirs: module
            for theirs, module in modules.items()
            if module in self._shapes or (factors[theirs]["B"].any() and not module.startswith(self._idle))
        }
        shapes = (
            self._shapes if self._shapes.keys() >= set(live.values()) else self._shapes | self._tower_shapes()
        )
        updates = {}
        for theirs, module in live.items():
            if module not in shapes:
                raise _no_such_layer(theirs)
            a, b = factors[theirs]["A"], factors[theirs]["B"]
            self._check_shapes(theirs, shapes[module], a.shape, b.shape)
            updates[module] = Update(a, b, _scale(config, theirs, rank=len(a)))
        if not updates:
            raise ConfigError("It adapts none of this model's linear layers. Use it with its own base model.")
        return updates

    def _tower_shapes(self) -> Shapes:
        if not self._media.modalities:
            return {}
        from snugllm._models.towers import build_modules, linear_layers

        layers = linear_layers(build_modules(self._media, self._spec.hidden_size))
        return {name: tuple(layer.weight.shape) for name, layer in layers.items()}

    def _check_shapes(
        self, module: str, weight: tuple[int, ...], a: tuple[int, ...], b: tuple[int, ...]
    ) -> None:
        if len(a) != 2 or a[1] != weight[1] or b != (weight[0], a[0]):
            raise ConfigError(
                f"Its {module} is {list(b)} by {list(a)}, where this model's is {list(weight)}. "
                "Use it with its own base model."
            )
        if a[0] > (most := self._options.max_lora_rank):
            raise ConfigError(f"Its {module} has rank {a[0]}, but max_lora_rank is {most}. Raise that.")


def _no_such_layer(module: str) -> ConfigError:
    if re.search(r"\.(experts|altup)\b|lm_head|conv", module):
        return ConfigError(f"It changes {module!r:.200}, which takes no adapters. {_MERGE}")
    return ConfigError(f"This model has no {module!r:.200}. Use the adapter with its own base model.")


def _fetch(path: str, download_dir: str | None) -> Path:
    def choose(files: Collection[str], _: Callable[[str], Path] | None = None) -> tuple[str, ...]:
        if CONFIG_FILE not in files:
            raise MissingAdapterError(f"{path!r:.200} has no {CONFIG_FILE}. Give the folder that PEFT saved.")
        if WEIGHTS_FILE not in files:
            raise ConfigError(f"{path!r:.200} has no {WEIGHTS_FILE}. Save it again with safe_serialization.")
        return CONFIG_FILE, WEIGHTS_FILE

    if os.path.isdir(folder := Path(os.path.expanduser(path))):
        choose([name for name in (CONFIG_FILE, WEIGHTS_FILE) if os.path.isfile(folder / name)])
        return folder
    if not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", path) or os.path.exists(folder.parent):
        raise MissingAdapterError(f"There is no folder {path!r:.200}. Give one, or a hub name (owner/name).")
    return hub.fetch_files(path, None, choose, download_dir)


def _check_config(config: Fields) -> None:
    config.choice("peft_type", ("LORA",), "LORA")
    refused = [name for name in _VARIANTS if config.values.get(name)]
    refused += ["bias"] * (config.text("bias", "none") != "none")
    if refused:
        raise ConfigError(f"It has {' and '.join(refused)} set, which is not supported. {_MERGE}")
    if (start := str(config.values.get("init_lora_weights")).lower()).startswith(_CHANGES_THE_BASE):
        raise ConfigError(
            f"Its init_lora_weights, {start!r:.40}, changes the base model's weights too. "
            "Save it with PEFT's path_initial_model_for_weight_conversion, or merge it into the model."
        )


def _read_factors(file: Path) -> dict[str, dict[str, NDArray[Any]]]:
    """By module, its "A" and its "B"."""
    factors: defaultdict[str, dict[str, NDArray[Any]]] = defaultdict(dict)
    for name, tensor in sorted(_read_tensors(file), key=lambda pair: pair[0]):
        if not (found := _FACTOR.fullmatch(name)):
            raise ConfigError(f"It has the tensor {name!r:.200}, which is no linear layer's LoRA. {_MERGE}")
        if tensor["dtype"] not in _DTYPES:
            raise ConfigError(
                f"Its {name!r:.200} is {tensor['dtype']}. Save it in one of {', '.join(_DTYPES)}."
            )
        values = np.frombuffer(tensor["data"], _DTYPES[tensor["dtype"]]).reshape(tensor["shape"])
        finite = ~values & _BFLOAT_EXPONENT if tensor["dtype"] == "BF16" else np.isfinite(values)
        if not (values.size and finite.all()):
            raise ConfigError(f"Its {name!r:.200} is empty, NaN or infinite. Use an earlier checkpoint.")
        factors[found[1]][found[2]] = values
    if lone := [module for module, pair in factors.items() if len(pair) < 2]:
        raise ConfigError(f"Its {lone[0]!r:.200} lacks lora_A or lora_B. Save it again.")
    return factors


def _read_tensors(file: Path) -> list[tuple[str, dict[str, Any]]]:
    """A copy, and no map of the file, which a trainer may write again."""
    refuse_lfs_pointer(file)
    try:
        if file.stat().st_size > MAX_FILE_BYTES:
            raise ConfigError(f"{file} is over {MAX_FILE_BYTES // 2**30} GiB. {_MERGE}")
        return list(safetensors.deserialize(file.read_bytes()))  # type: ignore[no-untyped-call]
    except OSError as error:
        raise ConfigError(f"Cannot read {file}: {error.strerror}. Give this user access.") from error
    except safetensors.SafetensorError as error:
        raise ConfigError(f"{file} is truncated or damaged ({error}). Save it again.") from error


def _scale(config: Fields, module: str, rank: int) -> float:
    """The first key of a pattern that matches the end of the module's name outranks the plain setting."""

    def setting(name: str, pattern_name: str) -> float:
        pattern = config.section(pattern_name)
        try:
            key = next((key for key in pattern.values if re.match(rf"(.*\.)?({key})$", module)), None)
        except re.error as error:
            raise config.invalid(pattern_name, f"keyed by regular expressions ({error.msg})") from error
        return config.number(name, 8) if key is None else pattern.number(key)

    if (declared := setting("r", "rank_pattern")) != rank:
        raise ConfigError(
            f"Its {module} has rank {rank}, but {CONFIG_FILE} says {declared:g}. Save it again."
        )
    return setting("lora_alpha", "alpha_pattern") / (math.sqrt(rank) if config.flag("use_rslora") else rank)
