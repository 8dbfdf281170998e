"""Turns messages into bytes and back: JSON, followed by the arrays that it points to.

Unlike a pickle, a message can name no class but those that the message types are declared to hold.
"""

import json
import re
import struct
from collections.abc import Iterator, Mapping
from dataclasses import fields, is_dataclass
from pathlib import Path
from typing import Any, get_args, get_type_hints

import numpy as np

_TEXT_LENGTH = struct.Struct("!Q")
_ALIGNMENT = 8
_COLLECTIONS: dict[str, Any] = {"tuple": tuple, "list": list, "frozenset": frozenset, "dict": dict}
_FROM_TEXT: dict[str, Any] = {"bytes": bytes.fromhex, "path": Path, "pattern": re.compile}


class Codec:
    """Anything but a JSON scalar is written as a list: its kind, and then its contents."""

    def __init__(self, messages: object) -> None:
        self._fields: dict[type, list[str]] = {}
        self._learn(messages)
        self._classes = {cls.__name__: cls for cls in self._fields}
        assert len(self._classes) == len(self._fields)

    def encode(self, message: object) -> bytes:
        arrays = bytearray()
        text = json.dumps(self._flattened(message, arrays), separators=(",", ":")).encode()
        text += b" " * (-len(text) % _ALIGNMENT)
        return _TEXT_LENGTH.pack(len(text)) + text + arrays

    def decode(self, data: bytearray) -> Any:
        """Raises ValueError for what is no message. The arrays are views of `data`."""
        try:
            end = _TEXT_LENGTH.size + _TEXT_LENGTH.unpack_from(data)[0]
            return self._built(json.loads(data[_TEXT_LENGTH.size : end]), memoryview(data)[end:])
        except (struct.error, re.error, LookupError, TypeError, OverflowError, RecursionError) as error:
            raise ValueError(f"This is no message of snugllm's: {error!r}") from None

    def _learn(self, hint: Any) -> None:
        inner = get_args(hint)
        is_record = isinstance(hint, type) and (is_dataclass(hint) or hasattr(hint, "_fields"))
        if is_record and hint not in self._fields:
            self._fields[hint] = [f.name for f in fields(hint)] if is_dataclass(hint) else hint._fields
            inner = tuple(get_type_hints(hint).values())
        for part in inner:
            self._learn(part)

    def _flattened(self, value: Any, arrays: bytearray) -> object:
        def each(values: Any) -> Iterator[object]:
            return (self._flattened(part, arrays) for part in values)

        if value is None or isinstance(value, int | float | str):
            return value
        if isinstance(value, np.ndarray):
            start = len(arrays)
            arrays += value.tobytes() + bytes(-value.nbytes % _ALIGNMENT)
            return ["array", value.dtype.str, value.shape, start, start + value.nbytes]
        if names := self._fields.get(type(value)):
            return [type(value).__name__, *each(getattr(value, name) for name in names)]
        match value:
            case tuple() | list():
                return [type(value).__name__, *each(value)]
            case frozenset() | set():
                return ["frozenset", *each(sorted(value))]
            case Mapping():
                return ["dict", *each(value.items())]
            case np.generic():
                return value.item()
            case bytes():
                return ["bytes", value.hex()]
            case Path():
                return ["path", str(value)]
            case re.Pattern():
                return ["pattern", value.pattern, value.flags]
        raise TypeError(f"A {type(value).__name__} cannot be sent to a rank.")

    def _built(self, flat: Any, arrays: memoryview) -> Any:
        if not isinstance(flat, list):
            return flat
        kind, *contents = flat
        if kind == "array":
            dtype, shape, start, end = contents
            return np.frombuffer(arrays[start:end], dtype).reshape(shape)  # which refuses Python objects
        if kind in _FROM_TEXT:
            return _FROM_TEXT[kind](*contents)
        parts = [self._built(part, arrays) for part in contents]
        return _COLLECTIONS[kind](parts) if kind in _COLLECTIONS else self._classes[kind](*parts)
