"""Walks a JSON schema."""

from collections.abc import Callable, Mapping
from typing import Any
from urllib.parse import unquote

Schema = Mapping[str, Any]

DEFINITIONS = ("$defs", "definitions")

_BY_NAME = {"properties", "patternProperties", "dependentSchemas", *DEFINITIONS}
_ONE_OR_A_LIST = {"anyOf", "oneOf", "allOf", "not", "if", "then", "else", "items", "prefixItems", "contains"}
_ONE_OR_A_LIST |= {"additionalItems", "additionalProperties", "propertyNames"}


def map_subschemas(schema: Schema, change: Callable[[Any, str | None], Any]) -> dict[str, Any]:
    """A copy in which each schema directly within is changed. `change` also gets its name, if it has one.

    Values such as an enum's or a default are data, and a property may well be named `pattern` or `$ref`.
    """
    copy = dict(schema)
    for key, value in schema.items():
        if key in _BY_NAME and isinstance(value, Mapping):
            copy[key] = {name: change(inner, name) for name, inner in value.items()}
        elif key in _ONE_OR_A_LIST:
            is_list = isinstance(value, list | tuple)
            copy[key] = [change(inner, None) for inner in value] if is_list else change(value, None)
    return copy


def follow_pointer(root: Schema, pointer: object) -> Any:
    """What a `$ref` points to, or None if that is not in `root`."""
    if not isinstance(pointer, str) or pointer.partition("/")[0] != "#":
        return None
    target: Any = root
    try:
        for step in unquote(pointer).split("/")[1:]:
            name = step.replace("~1", "/").replace("~0", "~")
            target = target[int(name) if isinstance(target, list) else name]
    except (LookupError, TypeError, ValueError):
        return None
    return target
