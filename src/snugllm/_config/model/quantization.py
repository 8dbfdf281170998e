"""Reads each quantization library's config, and checks the `quantization` option against it."""

import fnmatch
import re
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from snugllm._config.gguf.tensor_types import QUANTIZED
from snugllm._config.model.fields import Fields
from snugllm._config.model.gptq_family import read_auto_round, read_awq, read_gptq
from snugllm._config.model.rules import (
    EMBEDDINGS,
    LINEARS,
    LINEARS_BUT_THE_HEAD,
    all_but,
    any_of,
    anywhere,
    block_size,
    group_size,
    listed_rule,
    unsupported,
)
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

_FP8_NAMES = "fp8", "fp8_per_channel", "fp8_per_tensor", "fp8_per_block"
# vLLM's names for the option, many of which also choose a kernel there.
QUANTIZATION_CHOICES: dict[str, tuple[Method, ...]] = {
    **dict.fromkeys(_FP8_NAMES, ("fp8",)),
    "compressed-tensors": ("compressed-tensors",),
    **dict.fromkeys(("modelopt", "modelopt_fp4", "modelopt_mixed"), ("modelopt",)),
    **dict.fromkeys(("awq", "awq_marlin", "auto_awq"), ("awq",)),
    **dict.fromkeys(("gptq", "gptq_marlin", "auto_gptq"), ("gptq",)),
    **dict.fromkeys(("auto-round", "inc"), ("auto-round",)),
    "gemma": ("gemma",),
    "gguf": ("gguf",),
    "bitsandbytes": ("bitsandbytes",),
    "int8_per_channel_weight_only": ("compressed-tensors",),
    "moe_wna16": ("awq", "gptq"),
}

_GGUF_GROUP = 32  # a matrix can be cut between any two of these
_CLASSES = {"Linear": LINEARS, "Embedding": EMBEDDINGS}
_BITSANDBYTES_BLOCK = 64
# What each option makes of a plain checkpoint's matrices.
_AT_LOAD = {
    **dict.fromkeys(_FP8_NAMES, Scheme("fp8", 8, PER_ROW)),
    "int8_per_channel_weight_only": Scheme("int8", 8, PER_ROW),
    "bitsandbytes": Scheme("nf4", 4, (1, _BITSANDBYTES_BLOCK)),
}
_ROUNDED_AT_LOAD = re.compile(rf"{LINEARS_BUT_THE_HEAD}(?!.*\.(router|altup)\.)")
_MODELOPT_NVFP4 = Scheme("modelopt-nvfp4", 4, (1, NVFP4_GROUP))
_MODELOPT_SCHEMES = {
    "FP8": Scheme("fp8", 8, PER_TENSOR, eight_bit_inputs=True),
    "FP8_PER_CHANNEL_PER_TOKEN": Scheme("fp8", 8, PER_ROW, eight_bit_inputs=True),
    "NVFP4": _MODELOPT_NVFP4,
    "W4A16_NVFP4": _MODELOPT_NVFP4,
}


def read_quantization(folder: Path, configs: Iterable[Fields], option: str | None) -> Quantization | None:
    """What the first of `configs` to say so declares, or else what the option asks for."""
    found = _read_declared(folder, configs)
    if option is None:
        return found
    if found is None:
        if option in _AT_LOAD:
            rule = Rule(_ROUNDED_AT_LOAD, _AT_LOAD[option])
            return Quantization(QUANTIZATION_CHOICES[option][0], (rule,), at_load=True)
        raise ConfigError(
            f"quantization is {option!r}, but this checkpoint is not quantized. "
            "Leave the option out, or quantize at load with fp8, int8_per_channel_weight_only "
            "or bitsandbytes."
        )
    agrees = found.method in QUANTIZATION_CHOICES[option]
    if option in _AT_LOAD and _AT_LOAD[option].bits == 8:  # these name a code, and no library
        agrees = {scheme.code for scheme in found.schemes} == {_AT_LOAD[option].code}
    if not agrees:
        raise ConfigError(
            f"quantization is {option!r}, but this checkpoint is in {found.method}. "
            "Leave the option out: the scheme is read from the checkpoint."
        )
    return found


def _read_declared(folder: Path, configs: Iterable[Fields]) -> Quantization | None:
    config = next((c.section("quantization_config") for c in configs if "quantization_config" in c), None)
    if config is None:
        return _modelopt(Fields.read(folder / MODELOPT_FILE)) if (folder / MODELOPT_FILE).exists() else None
    unnamed = "modelopt" if "quant_algo" in config else "bitsandbytes" if "load_in_8bit" in config else None
    method = config.text("quant_method", unnamed).lower()
    if method.startswith("modelopt"):
        return _modelopt(config)
    readers = {
        "compressed-tensors": _compressed_tensors,
        "awq": read_awq,
        "gptq": read_gptq,
        "fp8": _fp8,
        "gguf": _gguf,
        "gemma": _gemma_mobile,
        "bitsandbytes": _bitsandbytes,
        **dict.fromkeys(("auto-round", "intel/auto-round"), read_auto_round),
    }
    if method not in readers:
        raise unsupported(f"the method {method!r}")
    return readers[method](config)


def _compressed_tensors(config: Fields) -> Quantization:
    if config.section("transform_config").values.get("config_groups"):
        raise unsupported("compressed-tensors transforms (SpinQuant, QuIP)")
    if (sparsity := config.section("sparsity_config").text("format", "dense")) != "dense":
        raise unsupported(f"the sparse format {sparsity!r}")

    def pattern(target: str) -> str:
        if target.startswith("re:"):
            return target.removeprefix("re:")
        return _CLASSES.get(target, re.escape(target) + "$")

    by_name = [listed_rule(config, "ignore", pattern, None)]
    by_class: list[Rule] = []
    groups = config.section("config_groups")
    for group in map(groups.section, groups.values):
        if "weights" in group:
            form = group.text("format", config.text("format", "dense"))
            scheme = _compressed_scheme(group.section("weights"), form)
            if all(_is_static_int8(group.section(f"{side}_activations")) for side in ("input", "output")):
                scheme = replace(scheme, rounds_activations=True)
            elif _has_eight_bit_inputs(group):
                scheme = replace(scheme, eight_bit_inputs=True)
            rule = listed_rule(group, "targets", pattern, scheme)
            (by_class if _CLASSES.keys() & group.texts("targets") else by_name).append(rule)
    return Quantization("compressed-tensors", (*by_name, *by_class), fp8_cache=_declares_fp8_cache(config))


def _is_static_int8(activations: Fields) -> bool:
    usual = {"type": "int", "num_bits": 8, "strategy": "tensor", "symmetric": True, "dynamic": False}
    return bool(activations.values) and all(activations.values.get(k) in (None, v) for k, v in usual.items())


def _has_eight_bit_inputs(group: Fields) -> bool:
    """Whether the weights and their inputs share one 8-bit code."""
    sides = group.section("weights"), group.section("input_activations")
    codes = {(side.text("type", "int"), side.count("num_bits", 8)) for side in sides}
    return "input_activations" in group and codes in ({("int", 8)}, {("float", 8)})


def _compressed_scheme(weights: Fields, form: str) -> Scheme:
    kind, bits = weights.text("type", "int"), weights.count("num_bits", 8)
    group = group_size(weights, -1)
    strategy = weights.text(
        "strategy", "group" if group else "channel" if "group_size" in weights else "tensor"
    )
    blocks = {"tensor": PER_TENSOR, "channel": PER_ROW, "group": (1, group), "tensor_group": (1, group)}
    block = block_size(weights, "block_structure") if strategy == "block" else blocks.get(strategy)
    symmetric = weights.flag("symmetric", True)

    storage: Storage | None = None
    if kind == "int" and bits in (2, 4, 8):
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
        raise unsupported(f"compressed-tensors' {bits}-bit {kind!r} by {strategy!r} in the format {form!r}")
    return Scheme(
        storage, bits, block, symmetric, weights.values.get("actorder") in (True, "group", "dynamic")
    )


def _modelopt(config: Fields) -> Quantization:
    if "quantization" in config:
        config = config.section("quantization")

    def scheme(fields: Fields) -> Scheme:
        algorithm = fields.text("quant_algo").upper()
        if algorithm not in _MODELOPT_SCHEMES:
            raise unsupported(f"ModelOpt's {algorithm!r}")
        return _MODELOPT_SCHEMES[algorithm]

    rules = [listed_rule(config, name, _glob, None) for name in ("ignore", "exclude_modules")]
    if config.values.get("quant_algo") == "MIXED_PRECISION":
        layers = config.section("quantized_layers")
        names: dict[Scheme, list[str]] = {}
        for name in layers.values:
            names.setdefault(scheme(layers.section(name)), []).append(_glob(name))
        rules += [Rule(re.compile("|".join(patterns)), own) for own, patterns in names.items()]
    elif "quant_algo" in config:  # there is none where only the cache was calibrated
        rules.append(Rule(re.compile(LINEARS), scheme(config)))
    return Quantization("modelopt", tuple(rules), fp8_cache=_declares_fp8_cache(config))


def _fp8(config: Fields) -> Quantization:
    """The form of transformers and vLLM, in which Qwen publishes."""
    block = block_size(config, "weight_block_size") if "weight_block_size" in config else PER_TENSOR
    plain = "ignored_layers" if "ignored_layers" in config else "modules_to_not_convert"
    scheme = Scheme("fp8", 8, block, eight_bit_inputs="activation_scheme" in config)
    return Quantization("fp8", all_but(config, plain, scheme))


def _bitsandbytes(config: Fields) -> Quantization:
    """It quantizes `nn.Linear` modules, which a stack of experts is not."""
    scheme = Scheme("llm-int8", 8, PER_ROW)
    if not config.flag("load_in_8bit"):
        is_nf4 = config.choice("bnb_4bit_quant_type", ("nf4", "fp4"), "fp4") == "nf4"
        scheme = Scheme("nf4" if is_nf4 else "fp4", 4, (1, _BITSANDBYTES_BLOCK))
    stacks = Rule(re.compile(r".*\.experts$"), None)
    return Quantization("bitsandbytes", (stacks, *all_but(config, "llm_int8_skip_modules", scheme)))


def _gemma_mobile(config: Fields) -> Quantization:
    """The form of Google's mobile checkpoints for transformers."""

    def scheme(fields: Fields) -> Scheme:
        if (bits := fields.count("num_bits", 4)) not in (2, 4, 8):
            raise unsupported(f"{bits}-bit mobile weights")
        return Scheme("gemma", bits, PER_ROW, rounds_activations=True)

    plain = listed_rule(config, "modules_to_not_convert", lambda key: f"{key}|.*{re.escape(key)}$", None)
    rules = [plain] if config.flag("quantize_embeddings") else [plain, Rule(re.compile(EMBEDDINGS), None)]
    overrides = config.section("module_quant_configs")
    for key in overrides.values:
        own = scheme(config.overlaid(overrides.section(key).values))
        rules.append(Rule(any_of(config, "module_quant_configs", [anywhere(key)]), own))
    return Quantization("gemma", (*rules, Rule(re.compile(""), scheme(config))))


def _gguf(config: Fields) -> Quantization:
    """`types` lists the modules of each type. A * stands for any part of a name, and the first match wins."""

    def pattern(module: str) -> str:
        return ".*".join(map(re.escape, module.split("*"))) + "$"

    types = config.section("types")
    if not types.values.keys() <= QUANTIZED.keys():
        raise config.invalid("types", f"keyed by {', '.join(QUANTIZED)}")
    kinds = (QUANTIZED[name] for name in types.values)
    schemes = {kind.name: Scheme("gguf", kind.bits, (1, _GGUF_GROUP), gguf_type=kind) for kind in kinds}
    return Quantization(
        "gguf", tuple(listed_rule(types, name, pattern, own) for name, own in schemes.items())
    )


def _declares_fp8_cache(config: Fields) -> bool:
    name = "kv_cache_scheme" if "kv_cache_scheme" in config else "kv_cache_quant_algo"
    declared = config.values.get(name)
    if isinstance(declared, dict) and (declared.get("type"), declared.get("num_bits")) == ("float", 8):
        return True
    if declared not in (None, {}, "FP8"):
        raise unsupported(f"a {name} other than FP8")
    return bool(declared)


def _glob(name: str) -> str:
    """Matches a module and all that is inside it."""
    return f"{fnmatch.translate(name)}|{fnmatch.translate(name + '.*')}"
