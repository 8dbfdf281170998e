"""Serve a model through the OpenAI API."""

import argparse
import json
import os
from dataclasses import fields
from pathlib import Path
from typing import Any

from snugllm._cli.engine_flags import FLAGS, add_engine_flags, read_engine_flags
from snugllm._cli.parsing import Parser, flag, json_object, json_or_text, standard_spelling
from snugllm._config.vllm_options import LACKING, SHORT_FLAGS, UNNEEDED_SWITCHES, UNNEEDED_VALUES
from snugllm._errors import ConfigError
from snugllm._frontend.text.chat_template import check_template
from snugllm._frontend.text.markup import CALL_SYNTAXES, THOUGHT_SYNTAXES
from snugllm._server.follower import serve_as_follower
from snugllm._server.lifecycle import serve
from snugllm._server.options import ServerOptions

_SWITCH: dict[str, Any] = {"action": argparse.BooleanOptionalAction}
_FILE: dict[str, Any] = {"metavar": "FILE"}
_JSON: dict[str, Any] = {"type": json_object, "metavar": "JSON"}
_LIST: dict[str, Any] = {"nargs": "+", "metavar": "NAME"}
_JSON_LISTS = ("allowed_origins", "allowed_methods", "allowed_headers")  # vLLM takes each as one JSON list

# Option: (help, how argparse reads it)
SERVER_FLAGS: dict[str, tuple[str, dict[str, Any]]] = {
    "host": (f"the address to listen on (default: {ServerOptions.host})", {}),
    "port": (f"0 takes a free one (default: {ServerOptions.port})", {"type": int}),
    "served_model_name": ("what clients call the model (default: MODEL)", _LIST),
    "api_key": ("clients must send one of these (default: $VLLM_API_KEY)", {"nargs": "+", "metavar": "KEY"}),
    "allowed_origins": ("the web pages that may call the server (default: none)", _LIST | {"metavar": "URL"}),
    "allowed_methods": ("that those pages may use (default: all)", _LIST),
    "allowed_headers": ("that those pages may send (default: all)", _LIST),
    "allow_credentials": ("let those pages send cookies", _SWITCH),
    "ssl_certfile": ("serve HTTPS with this certificate", _FILE),
    "ssl_keyfile": ("the certificate's key", _FILE),
    "ssl_ca_certs": ("the authorities that sign clients' certificates", _FILE),
    "ssl_cert_reqs": (
        "a client's certificate: 0 none, 1 optional, 2 required",
        {"type": int, "choices": (0, 1, 2)},
    ),
    "root_path": ("the prefix that a proxy strips from paths", {"metavar": "PATH"}),
    "disable_fastapi_docs": ("serve no OpenAPI page", _SWITCH),
    "max_num_queued_reqs": (
        f"past this many open sequences, answer 429 (default: {ServerOptions.max_num_queued_reqs})",
        {"type": int, "metavar": "N"},
    ),
    "shutdown_timeout": (
        f"how long open requests may run on after SIGTERM (default: {ServerOptions.shutdown_timeout:g})",
        {"type": float, "metavar": "SECONDS"},
    ),
    "chat_template": ("a Jinja file, or its text, in place of the model's template", _FILE),
    "default_chat_template_kwargs": ('variables for the template, like {"enable_thinking": true}', _JSON),
    "override_generation_config": ('sampling defaults, like {"temperature": 0.5}', _JSON),
    "reasoning_parser": ("how thoughts are marked (default: from the model)", {"choices": THOUGHT_SYNTAXES}),
    "tool_call_parser": ("how tool calls are marked (default: from the model)", {"choices": CALL_SYNTAXES}),
    "enable_auto_tool_choice": ("let the model choose to call a tool (default: True)", _SWITCH),
    "exclude_tools_when_tool_choice_none": ("then leave the tools out of the prompt", _SWITCH),
}


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--config", metavar="FILE", help="a YAML file of flags; the command line outranks it")
    group = parser.add_argument_group("server")
    for name, (text, reading) in SERVER_FLAGS.items():
        group.add_argument(flag(name), help=text, **reading)
    group.add_argument("--headless", help="serve no HTTP, which any --node-rank but 0 implies", **_SWITCH)
    add_engine_flags(parser, FLAGS)

    for name in (*UNNEEDED_SWITCHES, *UNNEEDED_VALUES, *LACKING):
        is_switch = name in UNNEEDED_SWITCHES or any(value is False for value in LACKING.get(name, ()))
        reading = _SWITCH if is_switch else {"type": json_or_text}
        if name in ("cudagraph_capture_sizes", "lora_modules"):
            reading = {"nargs": "+"}
        spellings = filter(None, (flag(name), SHORT_FLAGS.get(name)))
        parser.add_argument(*spellings, help=argparse.SUPPRESS, **reading)


def run(flags: dict[str, Any]) -> int:
    if "config" in flags:
        from_file = _read_config(Path(flags.pop("config")))
        if flags.keys() & {"model", "model_flag"}:
            from_file.pop("model_flag", None)
        flags = from_file | flags
    own = {field.name: flags.pop(field.name) for field in fields(ServerOptions) if field.name in flags}
    server = _server_options(own)
    headless = flags.pop("headless", False)
    options = read_engine_flags(flags)
    if options.node_rank:
        return serve_as_follower(options)
    if headless:
        raise ConfigError(
            "--headless is for the hosts that follow host 0. Give --node-rank, or leave it out."
        )
    return serve(options, server)


def _server_options(given: dict[str, Any]) -> ServerOptions:
    if "api_key" not in given and (key := os.environ.get("VLLM_API_KEY")):
        given["api_key"] = [key]
    if not all(key.strip() for key in given.get("api_key", ())):
        raise ConfigError("--api-key is empty. Give a key, or leave the flag out.")
    for name in given.keys() & _JSON_LISTS:
        lists = (value if isinstance(value := json_or_text(text), list) else [text] for text in given[name])
        given[name] = [str(item) for items in lists for item in items]
    if "chat_template" in given:
        given["chat_template"] = _read_template(given["chat_template"])
    options = ServerOptions(**given)
    if options.max_num_queued_reqs < 1:
        raise ConfigError("--max-num-queued-reqs must be at least 1.")
    if not options.shutdown_timeout >= 0:
        raise ConfigError("--shutdown-timeout must be 0 or more seconds.")
    return options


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
