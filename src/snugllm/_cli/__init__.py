"""The `snugllm` command."""

import re
import sys
from collections.abc import Sequence

from snugllm._cli import chat, plan, serve
from snugllm._cli.bench import command as bench
from snugllm._cli.check import command as check
from snugllm._cli.parsing import Parser, standard_spelling
from snugllm._cli.stdio import run_quietly
from snugllm._config.declaration import unsupported
from snugllm._errors import ConfigError
from snugllm._logging import set_up_logging
from snugllm._version import __version__

_COMMANDS = {"serve": serve, "chat": chat, "plan": plan, "check": check, "bench": bench}


def main(arguments: Sequence[str] | None = None) -> int:
    return run_quietly(lambda: _run(arguments))


def _run(arguments: Sequence[str] | None) -> int:
    parser = Parser(
        prog="snugllm", description="Serve language models from a small, fast, quantized KV cache."
    )
    parser.add_argument("-v", "--version", action="version", version=__version__)
    commands = parser.add_subparsers(dest="command", title="commands", required=True)
    for name, command in _COMMANDS.items():
        command.add_flags(commands.add_parser(name, help=command.__doc__, description=command.__doc__))
    try:
        known, unknown = parser.parse_known_args(
            standard_spelling(sys.argv[1:] if arguments is None else arguments)
        )
        flags = vars(known)
        name = flags.pop("command")
        faults = _name_unknown(unknown, commands.choices[name], commands.choices["serve"])
        if "faults" in flags:
            flags["faults"] = faults
        elif faults:
            raise ConfigError(" ".join(faults))
        set_up_logging()
        status: int = _COMMANDS[name].run(flags)
    except ConfigError as error:
        print(f"snugllm: error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return status


def _name_unknown(words: list[str], parser: Parser, serving: Parser) -> list[str]:
    """What follows an unknown flag is not repeated, since it may be a key."""
    if not words:
        return []
    flags = [word.partition("=")[0] for word in words if word.startswith("-")]
    known, of_serve = (re.findall(r"--[\w-]+", own.format_usage()) for own in (parser, serving))
    remedy = f"See `{parser.prog} --help`."
    return [
        f"{word} is a flag of `{serving.prog}`, which this command does not take. {remedy}"
        if word in of_serve and word not in known
        else unsupported(word, known, remedy)
        for word in flags or words[:1]
    ]
