"""Makes flags of declared options."""

import argparse
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from snugllm._cli.parsing import flag, json_or_pairs, json_or_text, size
from snugllm._config.declaration import Option, Options, declared
from snugllm._config.options import EngineOptions
from snugllm._config.vllm_options import VLLM_OPTIONS, read_options
from snugllm._errors import ConfigError

ENGINE_FLAGS = tuple(name for name in declared(EngineOptions) if name != "model")
FORMAT_FLAGS = tuple(name for name in ENGINE_FLAGS if name.startswith("kv_cache_dtype"))


def add_engine_flags(parser: argparse.ArgumentParser, names: Iterable[str] = ENGINE_FLAGS) -> None:
    parser.add_argument("model", nargs="?", metavar="MODEL", help=declared(EngineOptions)["model"].help)
    parser.add_argument("--model", dest="model_flag", help=argparse.SUPPRESS)
    add_option_flags(parser, "engine", EngineOptions, names)


def add_option_flags(
    parser: argparse.ArgumentParser, title: str, cls: type[Options], names: Iterable[str] = ()
) -> None:
    group = parser.add_argument_group(title)
    options = declared(cls)
    for name in names or options:
        option = options[name]
        text = option.help + (f". One of: {', '.join(map(str, option.choices))}" if option.choices else "")
        text += f" (default: {shown})" if (shown := shown_default(option)) else ""
        spellings = filter(None, (flag(name), option.short))
        group.add_argument(*spellings, help=text.replace("%", "%%"), **_reading(name, option))


def add_vllm_flags(parser: argparse.ArgumentParser, ours: Iterable[str]) -> None:
    """Hidden, and only so that their values are not taken for the model."""
    readings: dict[type, dict[str, Any]] = {
        bool: {"action": argparse.BooleanOptionalAction},
        str: {"type": json_or_text},
        list: {"nargs": "+"},
    }
    for name in VLLM_OPTIONS.keys() - ours:
        spellings = filter(None, (flag(name), VLLM_OPTIONS[name].short))
        parser.add_argument(*spellings, help=argparse.SUPPRESS, **readings[VLLM_OPTIONS[name].kind])


def read_engine_flags(flags: Mapping[str, Any]) -> EngineOptions:
    """`flags` must hold nothing else by now."""
    return EngineOptions(**read_options(with_model(flags), EngineOptions, spell=flag)[0])


def with_model(flags: Mapping[str, Any]) -> dict[str, Any]:
    """The model may be given by position or by flag."""
    flags = dict(flags)
    models = {flags.pop(name) for name in ("model", "model_flag") if name in flags}
    if len(models) != 1:
        raise ConfigError("Name one model: a folder, or a name on the Hugging Face hub.")
    return flags | {"model": models.pop()}


def shown_default(option: Option) -> str:
    match option.default:
        case bool():
            return "on" if option.default else ""
        case int() | float():
            return f"{option.default:g}" if option.kind is float else str(option.default)
        case str():
            return option.default
        case tuple():
            return " ".join(option.default)
    return ""


def from_text(option: Option, text: str) -> Any:
    """Text that is not of the option's type stays text, and the option's own check then names the fault."""
    with suppress(ValueError, argparse.ArgumentTypeError):
        if option.kind is int:
            return int(text) if text.startswith("-") else size(text)
        if option.kind is float:
            return float(text)
    return json_or_pairs(text) if issubclass(option.kind, Options | Mapping) else text


def _reading(name: str, option: Option) -> dict[str, Any]:
    if option.kind is bool:
        return {"action": argparse.BooleanOptionalAction}
    last_word = name.rpartition("_")[2].upper()
    usual = {int: "N", float: "X", str: last_word, Sequence: last_word}.get(option.kind, "JSON")
    nargs = "+" if option.kind is Sequence else None
    return {"type": partial(from_text, option), "nargs": nargs, "metavar": option.metavar or usual}
