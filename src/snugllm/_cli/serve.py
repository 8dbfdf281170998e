"""Serve a model through the OpenAI API."""

import argparse
from dataclasses import fields
from typing import Any

from snugllm._cli.engine_flags import FLAGS, add_engine_flags, read_engine_flags
from snugllm._server.serve import ServerOptions, serve


def add_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("server")
    group.add_argument("--host", help=f"the address to listen on (default: {ServerOptions.host})")
    group.add_argument("--port", type=int, help=f"0 takes a free one (default: {ServerOptions.port})")
    group.add_argument(
        "--served-model-name", nargs="+", metavar="NAME", help="what clients call the model (default: MODEL)"
    )
    add_engine_flags(parser, FLAGS)

    # Spellings that launch scripts use.
    hidden: dict[str, Any] = {"help": argparse.SUPPRESS}
    parser.add_argument("--attention-config.backend", dest="attention_config", type=_as_backend, **hidden)
    parser.add_argument("--tensor-parallel-size", "-tp", type=int, **hidden)
    parser.add_argument("--enable-chunked-prefill", action=argparse.BooleanOptionalAction, **hidden)
    parser.add_argument("--trust-remote-code", action=argparse.BooleanOptionalAction, **hidden)


def run(flags: dict[str, Any]) -> int:
    own = {field.name: flags.pop(field.name) for field in fields(ServerOptions) if field.name in flags}
    return serve(read_engine_flags(flags), ServerOptions(**own))


def _as_backend(name: str) -> dict[str, str]:
    return {"backend": name}
