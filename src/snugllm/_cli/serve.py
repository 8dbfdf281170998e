"""Serve a model through the OpenAI API."""

import argparse
import json
import os
from pathlib import Path
from typing import Any

from snugllm._cli.flags import add_engine_flags, add_option_flags, add_vllm_flags, with_model
from snugllm._cli.parsing import Parser, flag, standard_spelling
from snugllm._config.declaration import declared
from snugllm._config.options import EngineOptions
from snugllm._config.vllm_options import read_options
from snugllm._errors import ConfigError
from snugllm._frontend.text.chat_template import check_template
from snugllm._server.follower import serve_as_follower
from snugllm._server.lifecycle import serve
from snugllm._server.options import ServerOptions


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--config", metavar="FILE", help="a YAML file of flags; the command line outranks it")
    add_option_flags(parser, "server", ServerOptions)
    add_engine_flags(parser)
    add_vllm_flags(parser, declared(ServerOptions) | declared(EngineOptions))


def run(flags: dict[str, Any]) -> int:
    if "config" in flags:
        from_file = _read_config(Path(flags.pop("config")))
        if flags.keys() & {"model", "model_flag"}:
            from_file.pop("model_flag", None)
        flags = from_file | flags
    if "api_key" not in flags and (key := os.environ.get("VLLM_API_KEY")):
        flags["api_key"] = [key]
    if "chat_template" in flags:
        flags["chat_template"] = _read_template(flags["chat_template"])
    of_engine, of_server = read_options(with_model(flags), EngineOptions, ServerOptions, spell=flag)
    options, server = EngineOptions(**of_engine), ServerOptions(**of_server)
    if options.node_rank:
        return serve_as_follower(options)
    if server.headless:
        raise ConfigError(
            "--headless is for the hosts that follow host 0. Give --node-rank, or leave it out."
        )
    return serve(options, server)


def _read_template(given: str) -> str:
    try:
        source = given if "{{" in given or "{%" in given else Path(given).expanduser().read_text("utf-8")
    except (OSError, ValueError) as error:
        raise ConfigError(f"Cannot read --chat-template: {error}. Give a Jinja file, or its text.") from None
    check_template(source)
    return source


def _read_config(path: Path) -> dict[str, Any]:
    import yaml

    try:
        settings = yaml.safe_load(path.read_text("utf-8")) or {}
    except (OSError, ValueError, yaml.YAMLError) as error:
        raise ConfigError(f"Cannot read --config {path}: {' '.join(str(error).split())}") from None
    if not isinstance(settings, dict):
        raise ConfigError(f"{path} must map flags to values, as in `port: 8000`.")
    parser = Parser(prog="snugllm serve")
    add_flags(parser)
    flags: dict[str, Any] = {}
    for name, value in settings.items():
        known, unknown = parser.parse_known_args(standard_spelling(_as_arguments(str(name), value)))
        if unknown or "config" in known or "model" in known:
            raise ConfigError(f"In {path}, {name} is not supported as given. See `snugllm serve --help`.")
        flags |= vars(known)
    return flags


def _as_arguments(name: str, value: object) -> list[str]:
    if value is None:
        return []
    if isinstance(value, bool) and "." not in name:
        positive = name.replace("_", "-").removeprefix("no-")
        return [f"--{positive}" if value == (len(positive) == len(name)) else f"--no-{positive}"]
    if isinstance(value, list):
        return [f"--{name}", *map(str, value)] if value else []
    return [f"--{name}={json.dumps(value, default=str) if isinstance(value, dict) else value}"]
