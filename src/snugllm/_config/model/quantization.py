"""Reads each quantization library's config, and checks the `quantization` option against it."""

import fnmatch
import re
from collections.abc import Callable, Iterable
from pathlib import Path

from snugllm._config.gguf.tensor_types import QUANTIZED
from snugllm._config.model.fields import Fields
from snugllm._config.model.schemes import (
    NVFP4_GROUP,
    PER_ROW,
    PER_TENSOR,
    Method,
    Quantization,
    Rule,
    Scheme,
    Storage,
)
from snugllm._errors import ConfigError

MODELOPT_FILE = "hf_quant_config.json"

# vLLM's names for the option, many of which also choose a kernel there.
QUANTIZATION_CHOICES: dict[str, tuple[Method, ...]] = {
    "fp8": ("fp8",),
    "compressed-tensors": ("compressed-tensors",),
    **dict.fromkeys(("modelopt", "modelopt_fp4", "modelopt_mixed"), ("modelopt",)),
    **dict.fromkeys(("awq", "awq_marlin", "auto_awq"), ("awq",)),
    **dict.fromkeys(("gptq", "gptq_marlin", "auto_gptq"), ("gptq",)),
    "gguf": ("gguf",),
    "moe_wna16": ("awq", "gptq"),
}

_GGUF_GROUP = 32  # a matrix can be cut between any two of these
_EMBEDDINGS = r".*\.embed_tokens"
_LINEARS = rf"(?!{_EMBEDDINGS})"
_LINEARS_BUT_THE_HEAD = rf"{_LINEARS}(?!lm_head)"
_CLASSES = {"Linear": _LINEARS, "Embedding": _EMBEDDINGS}
_FP8_AT_LOAD = Quantization(
    "fp8",
    (Rule(re.compile(rf"{_LINEARS_BUT_THE_HEAD}(?!.*\.(router|altup)\.)"), Scheme("fp8", 8, PER_ROW)),),
    at_load=True,
)
_MODELOPT_NVFP4 = Scheme("modelopt-nvfp4", 4, (1, NVFP4_GROUP))
_MODELOPT_SCHEMES = {
    "FP8": Scheme("fp8", 8, PER_TENSOR),
    "FP8_PER_CHANNEL_PER_TOKEN": Scheme("fp8", 8, PER_ROW),
    "NVFP4": _MODELOPT_NVFP4,
    "W4A16_NVFP4": _MODELOPT_NVFP4,
}


def read_quantization(folder: Path, configs: Iterable[Fields], option: str | None) -> Quantization | None:
    """What the first of `configs` to say so declares, or else what the option asks for."""
    found = _read_declared(folder, configs)
    if option is None:
        return found
    if found is None:
        if option == "fp8":
            return _FP8_AT_LOAD
        raise ConfigError(
            f"quantization is {option!r}, but this checkpoint is not quantized. "
            "Leave the option out, or use fp8, which quantizes at load."
        )
    all_fp8 = {scheme.code for scheme in found.schemes} == {"e4m3"}
    if found.method not in QUANTIZATION_CHOICES[option] and not (option == "fp8" and all_fp8):
        raise ConfigError(
            f"quantization is {option!r}, but this checkpoint is in {found.method}. "
            "Leave the option out: the scheme is read from the checkpoint."
        )
    return found


def _read_declared(folder: Path, configs: Iterable[Fields]) -> Quantization | None:
    config = next((c.section("quantization_config") for c in configs if "quantization_config" in c), None)
    if config is None:
        return _modelopt(Fields.read(folder / MODELOPT_FILE)) if (folder / MODELOPT_FILE).exists() else None
    method = config.text("quant_method", "modelopt" if "quant_algo" in config else None).lower()
    if method.startswith("modelopt"):
        return _modelopt(config)
    readers = {
        "compressed-tensors": _compressed_tensors,
        "awq": _awq,
        "gptq": _gptq,
        "fp8": _fp8,
        "gguf": _gguf,
    }
    if method not in readers:
        raise _unsupported(f"the method {method!r}")
    return readers[method](config)


def _compressed_tensors(config: Fields) -> Quantization:
    if config.section("transform_config").values.get("config_groups"):
        raise _unsupported("compressed-tensors transforms (SpinQuant, QuIP)")
    if (sparsity := config.section("sparsity_config").text("format", "dense")) != "dense":
        raise _unsupported(f"the sparse format {sparsity!r}")

    def pattern(target: str) -> str:
        if target.startswith("re:"):
            return target.removeprefix("re:")
        return _CLASSES.get(target, re.escape(target) + "$")

    by_name = [_rule(config, "ignore", pattern, None)]
    by_class: list[Rule] = []
    groups = config.section("config_groups")
    for group in map(groups.section, groups.values):
        if "weights" in group:
            form = group.text("format", config.text("format", "dense"))
            rule = _rule(group, "targets", pattern, _compressed_scheme(group.section("weights"), form))
            (by_class if _CLASSES.keys() & group.texts("targets") else by_name).append(rule)
    return Quantization("compressed-tensors", (*by_name, *by_class), fp8_cache=_declares_fp8_cache(config))


def _compressed_scheme(weights: Fields, form: str) -> Scheme:
    kind, bits = weights.text("type", "int"), weights.count("num_bits", 8)
    group = _group_size(weights, -1)
    strategy = weights.text(
        "strategy", "group" if group else "channel" if "group_size" in weights else "tensor"
    )
    blocks = {"tensor": PER_TENSOR, "channel": PER_ROW, "group": (1, group), "tensor_group": (1, group)}
    block = _block(weights, "block_structure") if strategy == "block" else blocks.get(strategy)
    symmetric = weights.flag("symmetric", True)

    storage: Storage | None = None
    if kind == "int" and bits in (4, 8):
        if form in ("int-quantized", "naive-quantized"):
            storage, bits = "int8", 8  # narrower codes take a byte each too
        elif form in ("pack-quantized", "mixed-precision"):
            storage = "packed-int"
    elif kind == "float" and symmetric:
        if bits == 8 and form in ("float-quantized", "naive-quantized", "mixed-precision"):
            storage = "fp8"
        elif (bits, group) == (4, NVFP4_GROUP) and form in ("nvfp4-pack-quantized", "mixed-precision"):
            storage = "nvfp4"
    if storage is None or block is None:
        raise _unsupported(f"compressed-tensors' {bits}-bit {kind!r} by {strategy!r} in the format {form!r}")
    return Scheme(
        storage, bits, block, symmetric, weights.values.get("actorder") in (True, "group", "dynamic")
    )


def _modelopt(config: Fields) -> Quantization:
    if "quantization" in config:
        config = config.section("quantization")

    def scheme(fields: Fields) -> Scheme:
        algorithm = fields.text("quant_algo").upper()
        if algorithm not in _MODELOPT_SCHEMES:
            raise _unsupported(f"ModelOpt's {algorithm!r}")
        return _MODELOPT_SCHEMES[algorithm]

    rules = [_rule(config, name, _glob, None) for name in ("ignore", "exclude_modules")]
    if config.values.get("quant_algo") == "MIXED_PRECISION":
        layers = config.section("quantized_layers")
        names: dict[Scheme, list[str]] = {}
        for name in layers.values:
            names.setdefault(scheme(layers.section(name)), []).append(_glob(name))
        rules += [Rule(re.compile("|".join(patterns)), own) for own, patterns in names.items()]
    elif "quant_algo" in config:  # there is none where only the cache was calibrated
        rules.append(Rule(re.compile(_LINEARS), scheme(config)))
    return Quantization("modelopt", tuple(rules), fp8_cache=_declares_fp8_cache(config))


def _awq(config: Fields) -> Quantization:
    bits = config.count("bits", config.values.get("w_bit", 4))
    version = config.text("version", config.text("format", "gemm")).lower()
    if (bits, version) != (4, "gemm"):
        raise _unsupported(f"{bits}-bit AWQ in the version {version!r}")
    scheme = Scheme("awq", bits, (1, _group_size(config, config.values.get("q_group_size", 128))), False)
    return Quantization("awq", _all_but(config, "modules_to_not_convert", scheme))


def _gptq(config: Fields) -> Quantization:
    def scheme(fields: Fields) -> Scheme:
        bits, form = (
            fields.count("bits"),
            fields.text("checkpoint_format", fields.text("format", "gptq")).lower(),
        )
        if bits not in (4, 8) or form not in ("gptq", "gptq_v2"):
            raise _unsupported(f"{bits}-bit GPTQ in the format {form!r}")
        group = _group_size(fields, 128)
        reordered = bool(group) and fields.flag("desc_act") and not fields.flag("static_groups")
        return Scheme(
            "gptq" if form == "gptq" else "gptq_v2", bits, (1, group), fields.flag("sym", True), reordered
        )

    # GPTQModel's overrides: "-:regex" leaves modules plain, and "+:regex" changes their settings.
    rules, overrides = [], config.section("dynamic")
    for key in overrides.values:
        own = None if key.startswith("-:") else scheme(config.overlaid(overrides.section(key).values))
        rules.append(Rule(_compiled(config, "dynamic", [re.sub(r"^[-+]:", "", key)]), own))
    rules.append(
        Rule(re.compile(_LINEARS if config.flag("lm_head") else _LINEARS_BUT_THE_HEAD), scheme(config))
    )
    return Quantization("gptq", tuple(rules))


def _fp8(config: Fields) -> Quantization:
    """The form of transformers and vLLM, in which Qwen publishes."""
    block = _block(config, "weight_block_size") if "weight_block_size" in config else PER_TENSOR
    plain = "ignored_layers" if "ignored_layers" in config else "modules_to_not_convert"
    return Quantization("fp8", _all_but(config, plain, Scheme("fp8", 8, block)))


def _gguf(config: Fields) -> Quantization:
    """`types` lists the modules of each type. A * stands for any part of a name, and the first match wins."""

    def pattern(module: str) -> str:
        return ".*".join(map(re.escape, module.split("*"))) + "$"

    types = config.section("types")
    if not types.values.keys() <= QUANTIZED.keys():
        raise config.invalid("types", f"keyed by {', '.join(QUANTIZED)}")
    kinds = (QUANTIZED[name] for name in types.values)
    schemes = {kind.name: Scheme("gguf", kind.bits, (1, _GGUF_GROUP), gguf_type=kind) for kind in kinds}
    return Quantization("gguf", tuple(_rule(types, name, pattern, own) for name, own in schemes.items()))


def _declares_fp8_cache(config: Fields) -> bool:
    name = "kv_cache_scheme" if "kv_cache_scheme" in config else "kv_cache_quant_algo"
    declared = config.values.get(name)
    if isinstance(declared, dict) and (declared.get("type"), declared.get("num_bits")) == ("float", 8):
        return True
    if declared not in (None, {}, "FP8"):
        raise _unsupported(f"a {name} other than FP8")
    return bool(declared)


def _group_size(config: Fields, default: int) -> int:
    """0 where a group is a whole row, which configs write as -1."""
    return max(config.count("group_size", default, least=-1), 0)


def _block(config: Fields, name: str) -> tuple[int, int]:
    rows, columns = config.counts(name, 2)
    return rows, columns


def _glob(name: str) -> str:
    """Matches a module and all that is inside it."""
    return f"{fnmatch.translate(name)}|{fnmatch.translate(name + '.*')}"


def _all_but(config: Fields, name: str, scheme: Scheme) -> tuple[Rule, ...]:
    plain = _rule(config, name, lambda part: rf".*\b{re.escape(part)}\b", None)
    return plain, Rule(re.compile(_LINEARS_BUT_THE_HEAD), scheme)


def _rule(config: Fields, name: str, pattern: Callable[[str], str], scheme: Scheme | None) -> Rule:
    return Rule(_compiled(config, name, map(pattern, config.texts(name))), scheme)


def _compiled(config: Fields, name: str, patterns: Iterable[str]) -> re.Pattern[str]:
    try:
        return re.compile("|".join(f"(?:{pattern})" for pattern in patterns) or "(?!)")
    except re.error as error:
        raise config.invalid(name, f"made of valid regular expressions ({error.msg})") from error


def _unsupported(what: str) -> ConfigError:
    return ConfigError(
        f"This checkpoint is quantized with {what}, which is not supported. "
        "Use a W4A16, W8A16, FP8, NVFP4, AWQ or GPTQ export, or the 16-bit original."
    )
