"""Reads `--config`. A value means what it would as a flag, so `012345` and `3.10` stay as written."""

from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

import yaml

from snugllm._cli.flags import from_text
from snugllm._cli.parsing import json_or_text, put_nested
from snugllm._config.declaration import Option
from snugllm._config.vllm_options import ALIASES, ROWS
from snugllm._errors import ConfigError

_SWITCH_WORDS = {"true": True, "yes": True, "on": True, "1": True}
_SWITCH_WORDS |= {"false": False, "no": False, "off": False, "0": False}


def read_config(path: str, options: Mapping[str, Option]) -> dict[str, Any]:
    """The file's flags. Their names and values are checked later, with those of the command line."""
    try:
        with open(path, "rb") as file:  # given a file, PyYAML quotes no line in its errors, and so no key
            root = yaml.compose(file, yaml.SafeLoader)
        if root is not None and not isinstance(root, yaml.MappingNode):
            raise ConfigError("it must map flags to values, as in `port: 8000`.")
        flags: dict[str, Any] = {}
        for key, node in _entries(root) if root else ():
            _put(flags, key, node, options)
    except (OSError, ValueError, RecursionError, yaml.YAMLError) as error:
        raise ConfigError(f"Cannot read --config {path}: {' '.join(str(error).split())}") from None
    return flags


def _put(flags: dict[str, Any], key: str, node: yaml.Node, options: Mapping[str, Option]) -> None:
    name, *path = key.split(".")
    name = name.replace("-", "_")
    if path:
        return put_nested(flags, [name, *path], _as_json(node))
    if ALIASES.get(name) in options:  # or it would outrank the command line's usual spelling
        name = ALIASES[name]
    option, positive = options.get(name), name.removeprefix("no_")
    if _is_blank(node):
        if option is not None and option.guard:
            flags[name] = ""  # which its check refuses
        elif option is None and positive not in ROWS and positive not in options:
            flags[name] = None  # a misspelt name is a fault, whatever its value
    elif _is_switch(positive, options) and (state := _SWITCH_WORDS.get(str(node.value).lower())) is not None:
        flags[positive] = state == (name == positive)
    else:
        flags[name] = _as_json(node) if option is None else _as_flag(node, option)


def _as_flag(node: yaml.Node, option: Option) -> Any:
    def word(item: yaml.Node) -> Any:
        is_text = isinstance(item, yaml.ScalarNode) and not _is_blank(item)
        return from_text(option, item.value) if is_text else _as_json(item)

    if isinstance(node, yaml.SequenceNode):
        return list(map(word, node.value))
    return [word(node)] if option.kind is Sequence else word(node)


@cache  # aliases of aliases would otherwise grow exponentially
def _as_json(node: yaml.Node) -> Any:
    """As after a dotted flag, but quotes keep a number as text."""
    if isinstance(node, yaml.MappingNode):
        return {key: _as_json(value) for key, value in _entries(node)}
    if isinstance(node, yaml.SequenceNode):
        return list(map(_as_json, node.value))
    if node.tag.endswith(":bool") or node.value.lower() in ("true", "false"):
        return _SWITCH_WORDS.get(node.value.lower())
    value = None if _is_blank(node) else json_or_text(node.value)
    return node.value if getattr(node, "style", None) and not isinstance(value, dict) else value


def _entries(node: yaml.MappingNode) -> list[tuple[str, yaml.Node]]:
    yaml.SafeLoader("").flatten_mapping(node)  # follows `<<: *defaults`
    return [(key.value if isinstance(key.value, str) else "{...}", value) for key, value in node.value]


def _is_blank(node: yaml.Node) -> bool:
    return node.tag.endswith(":null") or node.value == []


def _is_switch(name: str, options: Mapping[str, Option]) -> bool:
    return options[name].kind is bool if name in options else name in ROWS and ROWS[name].shape == "switches"
