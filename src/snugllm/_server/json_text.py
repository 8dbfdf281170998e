"""Writes JSON without holding up the streams."""

import json
from collections.abc import Iterator
from json.encoder import encode_basestring_ascii
from typing import Any

Json = dict[str, Any]

_ITEMS_AT_ONCE = 256

# Escaping all but ASCII keeps characters like U+2028 from breaking clients that split lines.
to_json = json.JSONEncoder(separators=(",", ":")).encode
quoted = encode_basestring_ascii


class RawJson(str):
    """JSON that was written beforehand, for `long_json` to copy."""


def long_json(value: object) -> str:
    """`to_json` keeps the interpreter to itself until it is done. This gives other threads their turns."""
    if isinstance(value, RawJson):
        return value
    if isinstance(value, dict):
        return "{" + ",".join(f"{quoted(key)}:{long_json(item)}" for key, item in value.items()) + "}"
    if isinstance(value, Iterator):
        return f"[{','.join(map(long_json, value))}]"
    if isinstance(value, list):
        slices = (value[start : start + _ITEMS_AT_ONCE] for start in range(0, len(value), _ITEMS_AT_ONCE))
        return f"[{','.join(to_json(items)[1:-1] for items in slices)}]"
    return to_json(value)
