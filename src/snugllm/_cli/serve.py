"""Serve a model through the OpenAI API."""

import argparse
from typing import Any

from snugllm._cli.config_file import read_config
from snugllm._cli.flags import add_engine_flags, add_option_flags, add_vllm_flags, with_model
from snugllm._cli.parsing import flag
from snugllm._config.declaration import declared
from snugllm._config.environment import key_from_environment, note_unread_variables
from snugllm._config.options import EngineOptions
from snugllm._config.vllm_options import read_options
from snugllm._errors import ConfigError
from snugllm._frontend.text.template_file import read_template
from snugllm._server.follower import serve_as_follower
from snugllm._server.lifecycle import serve
from snugllm._server.options import ServerOptions

_OPTIONS = declared(ServerOptions) | declared(EngineOptions)


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.allow_abbrev = True  # as in vLLM, whose launch lines say --tensor-parallel
    parser.set_defaults(faults=[])  # so that unknown flags are named together with all other faults
    parser.add_argument(
        "--config", action="append", metavar="FILE", help="a YAML file of flags; the command line outranks it"
    )
    add_option_flags(parser, "server", ServerOptions)
    add_engine_flags(parser)
    add_vllm_flags(parser, _OPTIONS)


def run(flags: dict[str, Any]) -> int:
    options, server = _read(flags.pop("faults"), _with_config_files(flags))
    options.export_token()
    note_unread_variables()
    if options.node_rank:
        return serve_as_follower(options, server)
    return serve(options, server)


def _with_config_files(flags: dict[str, Any]) -> dict[str, Any]:
    """A later file outranks an earlier one."""
    from_files: dict[str, Any] = {}
    for path in flags.pop("config", ()):
        from_files |= read_config(path, _OPTIONS)
    if "model_flag" in flags:
        from_files.pop("model", None)
    return from_files | flags


def _read(faults: list[str], flags: dict[str, Any]) -> tuple[EngineOptions, ServerOptions]:
    try:
        if "api_key" not in flags and (key := key_from_environment()):
            flags["api_key"] = [key]
    except ConfigError as error:
        faults.append(str(error))
    if flags.get("seed") is None:
        flags["seed"] = -1  # or restarts and replicas would repeat each other's samples
    try:
        if isinstance(flags.get("chat_template"), str):
            flags["chat_template"] = read_template(flags["chat_template"])
    except ConfigError as error:
        faults.append(str(error))
    engine, server = read_options(with_model(flags), EngineOptions, ServerOptions, spell=flag, faults=faults)
    return EngineOptions(**engine), ServerOptions(**server)
