"""Reads flags the way vLLM's launch scripts write them."""

import argparse
import json
import re
from collections.abc import Sequence
from decimal import Decimal
from typing import Any, NoReturn

from snugllm._errors import ConfigError

_SIZE = re.compile(r"(\d+(?:_\d+)*(?:\.\d+)?) ?(?:([kmgtKMGT])(i?[bB])?)?")


class Parser(argparse.ArgumentParser):
    """Only flags that were given reach the result, so that each default is written in one place."""

    def __init__(self, **settings: Any) -> None:
        super().__init__(allow_abbrev=False, argument_default=argparse.SUPPRESS, **settings)

    def error(self, message: str) -> NoReturn:
        raise ConfigError(f"{message.rstrip('.')}. See `{self.prog} --help`.")


def standard_spelling(arguments: Sequence[str]) -> list[str]:
    """Turn the underscores in flags' names into dashes."""
    spelled = []
    for argument in arguments:
        name, equals, value = argument.partition("=")
        spelled.append(f"{name.replace('_', '-')}{equals}{value}" if name.startswith("--") else argument)
    return spelled


def size(text: str) -> int:
    """A count, or bytes. The units g and GB are decimal; G and GiB are binary. Likewise for k, m and t."""
    if not (match := _SIZE.fullmatch(text)) or ("." in text and not match[2]):
        raise argparse.ArgumentTypeError(f"{text!r} is not a size like 4096, 32k, 512M or 15.18GiB")
    number, prefix, unit = match.groups()
    if prefix is None:
        return int(number)
    binary = unit.startswith("i") if unit else prefix.isupper()
    factor: int = (1024 if binary else 1000) ** ("kmgt".index(prefix.lower()) + 1)
    return int(Decimal(number) * factor)


def length(text: str) -> int | str:
    return "auto" if text in ("auto", "-1") else size(text)


def json_object(text: str) -> dict[str, Any]:
    try:
        value = json.loads(text)
    except ValueError:
        value = None
    if not isinstance(value, dict):
        raise argparse.ArgumentTypeError(f"{text!r} is not a JSON object")
    return value
