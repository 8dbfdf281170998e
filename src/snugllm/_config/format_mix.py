"""Which layer gets which format. Slabs let every group of layers have its own."""

import re
from dataclasses import dataclass

from snugllm._config.cache_formats import FORMAT_CHOICES, CacheFormat, cache_format
from snugllm._config.model.spec import ModelSpec
from snugllm._errors import ConfigError

_SLIDING_NAMES = ("sliding_window", "sliding_attention")
_GLOBAL_NAMES = ("full_attention",)


@dataclass(frozen=True)
class FormatMix:
    """The options that choose formats. Each overrides those above it. "auto" is the model's dtype."""

    default: str
    sliding: str | None = None
    global_: str | None = None
    skip_layers: tuple[str, ...] = ()  # indices and kinds of layers that stay in the model's dtype

    @property
    def names(self) -> tuple[str, ...]:
        named = self.default, self.sliding, self.global_, "auto" if self.skip_layers else None
        return tuple(name for name in named if name)

    @property
    def flags(self) -> str:
        """The mix as a command line gives it."""
        values = {"": self.default, "-sliding": self.sliding, "-global": self.global_}
        values["-skip-layers"] = " ".join(self.skip_layers)
        return " ".join(f"--kv-cache-dtype{suffix} {value}" for suffix, value in values.items() if value)

    def check(self, spec: ModelSpec) -> None:
        for kind, name, present in (
            ("sliding", self.sliding, any(layer.window for layer in spec.layers)),
            ("global", self.global_, not all(layer.window for layer in spec.layers)),
        ):
            if name and not present:
                raise ConfigError(
                    f"This model has no {kind} layers. Use kv_cache_dtype in place of kv_cache_dtype_{kind}."
                )
        for entry in self.skip_layers:
            if entry.isdigit() and int(entry) >= len(spec.layers):
                raise ConfigError(
                    f"kv_cache_dtype_skip_layers names layer {entry}, "
                    f"and this model's are 0 to {len(spec.layers) - 1}."
                )

    def of_layers(self, spec: ModelSpec, model_dtype: str) -> tuple[CacheFormat, ...]:
        """To skip a KV-shared layer is to skip the layer whose cache it reads."""
        self.check(spec)
        names = [(self.sliding if layer.window else self.global_) or self.default for layer in spec.layers]
        for index, layer in enumerate(spec.layers):
            aliases = str(index), *(_SLIDING_NAMES if layer.window else _GLOBAL_NAMES)
            if any(alias in self.skip_layers for alias in aliases):
                names[index if layer.kv_source is None else layer.kv_source] = "auto"
        return tuple(cache_format(name, model_dtype) for name in names)


def single_mixes(spec: ModelSpec) -> list[FormatMix]:
    """Each format that can hold this model's heads, for all its layers."""
    grains = {name: cache_format(name, "float32").dim_grain for name in FORMAT_CHOICES}
    fitting = (name for name in grains if all(layer.head_dim % grains[name] == 0 for layer in spec.layers))
    return [FormatMix(name) for name in fitting]


def kind_mixes(spec: ModelSpec) -> list[FormatMix]:
    """The mixes worth comparing by default: none, unless the model has both kinds of layer."""
    if len({layer.window is None for layer in spec.layers}) < 2:
        return []
    int8, int4 = "int8_per_token_head", "int4_per_token_head"
    return [FormatMix(int8, global_=int4), FormatMix(int8, sliding=int4)]


def read_skip_layers(given: object) -> tuple[str, ...]:
    """From a list of indices and kinds, as numbers or text. Text may hold several, between commas."""
    if given is None:
        return ()
    entries = given if isinstance(given, list | tuple | set | range) else [given]
    words = [word for entry in entries for word in str(entry).replace(",", " ").split()]
    for word in words:
        if word not in _SLIDING_NAMES + _GLOBAL_NAMES and not re.fullmatch("[0-9]{1,6}", word):
            raise ConfigError(
                "kv_cache_dtype_skip_layers takes layer indices, sliding_window and full_attention, "
                f"not {word!r}."
            )
    return tuple(dict.fromkeys(str(int(word)) if word.isdigit() else word for word in words))
