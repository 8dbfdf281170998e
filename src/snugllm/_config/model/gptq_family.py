"""The configs of GPTQ, AWQ and AutoRound, which stores its integers as either of the other two does."""

import re
from itertools import groupby

from snugllm._config.model.fields import Fields
from snugllm._config.model.rules import (
    LINEARS,
    LINEARS_BUT_THE_HEAD,
    all_but,
    any_of,
    anywhere,
    block_size,
    group_size,
    unsupported,
)
from snugllm._config.model.schemes import NVFP4_GROUP, PER_TENSOR, Quantization, Rule, Scheme

_GPTQ_BITS = (2, 3, 4, 5, 6, 8)
_PLAIN_BITS = 16
_MODULE_NAME = re.compile(r"[\w.]*\.layers\.\d+\.[\w.]*(proj|projection|gate)|lm_head")


def read_awq(config: Fields) -> Quantization:
    bits = config.count("bits", config.values.get("w_bit", 4))
    version = config.text("version", config.text("format", "gemm")).lower()
    if (bits, version) != (4, "gemm"):
        raise unsupported(f"{bits}-bit AWQ in the version {version!r}")
    scheme = Scheme("awq", bits, (1, group_size(config, config.values.get("q_group_size", 128))), False)
    return Quantization("awq", all_but(config, "modules_to_not_convert", scheme))


def read_gptq(config: Fields) -> Quantization:
    def scheme(fields: Fields) -> Scheme:
        bits, form = (
            fields.count("bits"),
            fields.text("checkpoint_format", fields.text("format", "gptq")).lower(),
        )
        if bits not in _GPTQ_BITS or form not in ("gptq", "gptq_v2"):
            raise unsupported(f"{bits}-bit GPTQ in the format {form!r}")
        group = group_size(fields, 128)
        reordered = bool(group) and fields.flag("desc_act") and not fields.flag("static_groups")
        return Scheme(
            "gptq" if form == "gptq" else "gptq_v2", bits, (1, group), fields.flag("sym", True), reordered
        )

    # Overrides: "-:regex" leaves modules plain, and "+:regex" changes their settings.
    rules, overrides = [], config.section("dynamic")
    searches = config.values.get("provider") == "auto-round"
    for key in overrides.values:
        own = None if key.startswith("-:") else scheme(config.overlaid(overrides.section(key).values))
        pattern = re.sub(r"^[-+]:", "", key)
        rules.append(
            Rule(any_of(config, "dynamic", [LINEARS + anywhere(pattern) if searches else pattern]), own)
        )
    if config.flag("lm_head"):
        rules.append(Rule(re.compile("lm_head"), scheme(config)))
    rest = LINEARS_BUT_THE_HEAD
    if listed := _flattened(config, "modules_in_block_to_quantize"):
        rest += anywhere("|".join(map(re.escape, listed)))
    return Quantization("gptq", (*rules, Rule(re.compile(rest), scheme(config))))


def read_auto_round(config: Fields) -> Quantization:
    """Its blocks are quantized, and `extra_config` has the exceptions: by name, or else by pattern."""
    if config.values.get("rotation_config") or config.values.get("spinquant_config"):
        raise unsupported("AutoRound's rotations")
    extra, backend = config.section("extra_config"), config.text("backend", "auto")
    packing = config.text(
        "packing_format", backend if backend.startswith("auto_round") else "auto_round:gptq"
    )

    def scheme_of(key: str) -> Scheme | None:
        given = {name: value for name, value in extra.section(key).values.items() if value is not None}
        return _auto_round_scheme(config.overlaid(given), packing)

    names: dict[Scheme | None, list[str]] = {}
    for name in filter(_MODULE_NAME.fullmatch, extra.values):
        names.setdefault(scheme_of(name), []).append(f"{re.escape(name)}$")
    rules = [Rule(any_of(config, "extra_config", own), scheme) for scheme, own in names.items()]
    patterns = (key for key in extra.values if extra.values[key] and not _MODULE_NAME.fullmatch(key))
    for scheme, keys in groupby(patterns, scheme_of):
        rules.append(Rule(any_of(config, "extra_config", (LINEARS + anywhere(key) for key in keys)), scheme))

    field = "block_name_to_quantize" if "block_name_to_quantize" in config else "to_quant_block_names"
    blocks = [name.strip() for names in _flattened(config, field) for name in names.split(",")]
    inside = any_of(config, field, (LINEARS + re.escape(block) for block in blocks or ["model.layers"]))
    return Quantization("auto-round", (*rules, Rule(inside, _auto_round_scheme(config, packing))))


def _auto_round_scheme(fields: Fields, packing: str) -> Scheme | None:
    bits, kind = fields.count("bits"), fields.text("data_type", "int")
    if bits >= _PLAIN_BITS:
        return None
    if kind.startswith("int") and "llm_compressor" not in packing and "mlx" not in packing:
        block = 1, group_size(fields, 128)
        if "awq" in packing and bits == 4:
            return Scheme("awq", bits, block, symmetric=False)
        if "awq" not in packing and bits in _GPTQ_BITS:
            # Only the packing for AutoGPTQ stores each zero less one.
            less_one = packing == "auto" or ("gptq" in packing and "gptqmodel" not in packing)
            return Scheme("gptq" if less_one else "gptq_v2", bits, block, fields.flag("sym", True))
    if (kind, bits) in (("nv_fp", 4), ("nv_fp4", 4)):
        return Scheme("nvfp4", bits, (1, NVFP4_GROUP))
    if kind.startswith("fp") and bits == 8 and fields.text("fmt", "e4m3") == "e4m3":
        if isinstance(size := fields.values.get("group_size"), list):
            return Scheme("fp8", bits, block_size(fields, "group_size"))
        return Scheme("fp8", bits, PER_TENSOR if size == 0 else (1, group_size(fields, -1)))
    raise unsupported(f"AutoRound's {bits}-bit {kind!r} in the packing {packing!r}")


def _flattened(config: Fields, name: str) -> list[str]:
    """A name, a list of names, or a list of such lists."""
    value = config.values.get(name) or []
    lists = [
        item if isinstance(item, list) else [item] for item in (value if isinstance(value, list) else [value])
    ]
    return config.overlaid({name: [item for own in lists for item in own]}).texts(name)
