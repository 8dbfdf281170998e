"""Makes flags of declared options."""

import argparse
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from snugllm._cli.parsing import flag, json_or_pairs, json_or_text, size
from snugllm._config.declaration import Option, Options, declared
from snugllm._config.options import EngineOptions
from snugllm._config.vllm_options import ALIASES, ROWS, TABLE, read_options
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


def add_vllm_flags(parser: argparse.ArgumentParser, ours: Mapping[str, Option]) -> None:
    """Hidden from the help. They are read so that their values are not taken for the model."""
    readings: dict[str, dict[str, Any]] = {
        "switches": {"action": argparse.BooleanOptionalAction},
        "values": {"type": json_or_text},
        "lists": {"nargs": "+"},
    }
    for name, row in ROWS.items():
        if name.isidentifier() and name not in ours:
            spellings = filter(None, (flag(name), TABLE["short"].get(name)))
            parser.add_argument(*spellings, help=argparse.SUPPRESS, **readings[row.shape])
    for alias, name in ALIASES.items():
        reading = _reading(name, ours[name]) if name in ours else readings["values"]
        parser.add_argument(flag(alias), help=argparse.SUPPRESS, **reading)


def read_engine_flags(flags: Mapping[str, Any]) -> EngineOptions:
    """`flags` must hold nothing else by now."""
    options = EngineOptions(**read_options(with_model(flags), EngineOptions, spell=flag)[0])
    options.export_token()
    return options


def with_model(flags: Mapping[str, Any]) -> dict[str, Any]:
    """The model may be given by position or by flag."""
    flags = dict(flags)
    models = [flags.pop(name) for name in ("model", "model_flag") if name in flags]
    if not models or models[0] != models[-1]:
        raise ConfigError("Name one model: a folder, or a name on the Hugging Face hub.")
    return flags | {"model": models[0]}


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
    if text in ("", "None") and option.default is None and not option.guard:  # as vLLM reads them
        return None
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
    nargs = "+" if option.kind is Sequence else "?" if option.alone else None
    return {"type": partial(from_text, option), "nargs": nargs, "metavar": option.metavar or usual}
