"""Reads flags the way vLLM's launch scripts write them."""

import argparse
import json
import re
from collections.abc import Sequence
from decimal import Decimal
from typing import Any, NoReturn

from snugllm._errors import ConfigError

_FLAG = re.compile(r"--?[A-Za-z][\w.-]*\+?")
_SIZE = re.compile(r"(\d+(?:_\d+)*(?:\.\d+)?) ?(?:([kmgtKMGT])(i?[bB])?)?")


class Parser(argparse.ArgumentParser):
    """Only flags that were given reach the result, so that each default is written in one place."""

    def __init__(self, **settings: Any) -> None:
        super().__init__(allow_abbrev=False, argument_default=argparse.SUPPRESS, **settings)

    def error(self, message: str) -> NoReturn:
        raise ConfigError(f"{message.rstrip('.')}. See `{self.prog} --help`.")


def flag(name: str) -> str:
    """Only the option's own name takes dashes, and not a `.key` or an `=value` after it."""
    return "--" + re.sub(r"^\w+", lambda match: match[0].replace("_", "-"), name)


def standard_spelling(arguments: Sequence[str]) -> list[str]:
    """Turn the underscores in flags' names into dashes, and `--a.b 1 --a.c 2` into one JSON object."""
    spelled: list[str] = []
    objects: dict[str, dict[str, Any]] = {}
    rest = iter(arguments)
    for argument in rest:
        name, equals, value = argument.partition("=")
        if not _FLAG.fullmatch(name):
            spelled.append(argument)
            continue
        name, *path = name.split(".")
        name = name.replace("_", "-")
        if not path:
            spelled.append(f"{name}{equals}{value}")
            continue
        put_nested(objects, [name, *path], json_or_text(value if equals else next(rest, "")))
    return [*spelled, *(f"{name}={json.dumps(fields)}" for name, fields in objects.items())]


def put_nested(mapping: dict[str, Any], path: Sequence[str], value: object) -> None:
    for key in path[:-1]:
        if not isinstance(mapping.get(key), dict):
            mapping[key] = {}
        mapping = mapping[key]
    mapping[path[-1]] = value


def json_or_text(text: str) -> Any:
    try:
        return json.loads(text.lower() if text in ("True", "False") else text)
    except (ValueError, RecursionError):
        return text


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


def json_or_pairs(text: str) -> Any:
    """JSON, or `image=4,audio=1` as older scripts have it."""
    if re.fullmatch(r"\w+=\d+(, ?\w+=\d+)*", text):
        return {name: int(count) for name, count in re.findall(r"(\w+)=(\d+)", text)}
    return json_or_text(text)
