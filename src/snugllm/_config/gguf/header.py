"""Reads the header of one GGUF file: its metadata, and where its tensors lie.

No count or offset is believed before it is checked against the file's size and the limits below.
"""

import math
import mmap
import struct
from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from snugllm._config.gguf.tensor_types import SUPPORTED, UNSUPPORTED, TensorType
from snugllm._config.model.fields import Fields
from snugllm._config.model.shards import refuse_lfs_pointer
from snugllm._errors import ConfigError

MAGIC = b"GGUF"
# Gemma 4's header has 16 MB, 1.3 million items in its arrays, 60 keys and up to 1,400 tensors.
MAX_HEADER_BYTES = 2**28
MAX_ARRAY_ITEMS = 2**24
MAX_ENTRIES = 2**16  # keys, and tensors

_VERSIONS = (2, 3)
_MAX_DIMS = 4
_DEFAULT_ALIGNMENT = 32
_STRING, _ARRAY = 8, 9
_NUMBERS = dict(zip((0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12), "BbHhIif?Qqd", strict=True))  # as struct's letters
_LENGTH = struct.Struct("<Q")


class HeaderCutOff(ConfigError):
    """The file ends within its header."""


class StoredTensor(NamedTuple):
    name: str
    file: Path
    type: TensorType
    shape: tuple[int, ...]  # in torch's order, which is the reverse of the file's
    start: int

    @property
    def row_bytes(self) -> int:
        return self.shape[-1] // self.type.weights * self.type.stored_bytes

    @property
    def size(self) -> int:
        return math.prod(self.shape[:-1]) * self.row_bytes


class Array(NamedTuple):
    """Decoded only on demand, since a vocabulary's arrays are nearly all of a header."""

    kind: int
    length: int
    data: bytes

    def items(self) -> list[Any]:
        if self.kind != _STRING:
            numbers: list[Any] = np.frombuffer(self.data, f"<{_NUMBERS[self.kind]}").tolist()
            return numbers
        texts, data, at = [], self.data, 0
        for _ in range(self.length):
            end = at + 8 + _LENGTH.unpack_from(data, at)[0]
            texts.append(data[at + 8 : end].decode(errors="replace"))
            at = end
        return texts


@dataclass(frozen=True)
class Header:
    fields: Fields  # all but the arrays
    arrays: Mapping[str, Array]
    tensors: Mapping[str, StoredTensor]

    def items(self, key: str, kind: type, length: int | None = None) -> list[Any]:
        """An array of this type and, if given, this length."""
        array = self.arrays.get(key)
        items = array.items() if array and length in (None, array.length) else []
        if not items or type(items[0]) is not kind:
            count = "" if length is None else f"{length} "
            raise damaged(self.fields.file, f"its {key} is not a list of {count}{kind.__name__} values")
        return items


def read_header(path: Path) -> Header:
    try:
        status = path.stat()
        return _read_header(path, status.st_size, status.st_mtime_ns)
    except OSError as error:
        remedy = "Give this user access" if isinstance(error, PermissionError) else "Download it again"
        raise ConfigError(f"Cannot read {path}: {error.strerror or error}. {remedy}.") from error


@lru_cache(maxsize=8)
def _read_header(path: Path, size: int, modified: int) -> Header:
    """Remembered while the file stays the same: the config, the tokenizer and the weights all need it."""
    refuse_lfs_pointer(path)
    with path.open("rb") as file:
        if file.read(len(MAGIC)) != MAGIC:
            raise ConfigError(f"{path} does not start as a GGUF file does. Download it again.")
        with mmap.mmap(file.fileno(), min(size, MAX_HEADER_BYTES), access=mmap.ACCESS_READ) as data:
            return _Parser(path, data, size).header()


def damaged(path: Path, fault: str) -> ConfigError:
    return ConfigError(f"{path} is truncated or damaged: {fault}. Download it again.")


class _Parser:
    def __init__(self, path: Path, data: mmap.mmap, size: int) -> None:
        self._path, self._data, self._size = path, data, size
        self._at = len(MAGIC)
        self._items_left = MAX_ARRAY_ITEMS

    def header(self) -> Header:
        if (version := self._number("I")) not in _VERSIONS:
            found = f"has GGUF version {version}" if version % 2**16 else "is big-endian"
            raise ConfigError(f"{self._path} {found}. Use a little-endian file of version 2 or 3.")
        tensor_count, key_count = self._count("tensors", MAX_ENTRIES), self._count("keys", MAX_ENTRIES)
        values: dict[str, Any] = {}
        for _ in range(key_count):
            if (key := self._text()) in values:
                raise damaged(self._path, f"it has the key {key!r:.80} twice")
            values[key] = self._value(self._number("I"))
        arrays = {key: value for key, value in values.items() if isinstance(value, Array)}
        fields = Fields({key: value for key, value in values.items() if key not in arrays}, self._path)
        tensors = [self._tensor() for _ in range(tensor_count)]
        alignment = fields.count("general.alignment", _DEFAULT_ALIGNMENT)
        return Header(fields, arrays, self._placed(tensors, alignment))

    def _placed(self, tensors: list[StoredTensor], alignment: int) -> dict[str, StoredTensor]:
        """The tensors by name, with their offsets counted from the start of the file."""
        first = -(-self._at // alignment) * alignment
        placed = {tensor.name: tensor._replace(start=first + tensor.start) for tensor in tensors}
        if len(placed) < len(tensors):
            raise damaged(self._path, "two tensors have the same name")
        in_order = sorted(placed.values(), key=lambda tensor: tensor.start)
        if (end := max((tensor.start + tensor.size for tensor in in_order), default=0)) > self._size:
            raise damaged(self._path, f"its tensors need {end:,} bytes, and it has {self._size:,}")
        for tensor in in_order:
            if tensor.start % alignment:
                raise damaged(self._path, f"the tensor {tensor.name!r:.80} is misaligned")
        for one, other in pairwise(in_order):
            if one.start + one.size > other.start:
                raise damaged(self._path, f"the tensors {one.name!r:.80} and {other.name!r:.80} overlap")
        return placed

    def _tensor(self) -> StoredTensor:
        name, dims = self._text(), self._number("I")
        if dims > _MAX_DIMS:
            raise damaged(self._path, f"the tensor {name!r:.80} has {dims} dims")
        shape = tuple(reversed([self._number("Q") for _ in range(dims)])) or (1,)
        kind, offset = self._number("I"), self._number("Q")
        if kind not in SUPPORTED:
            raise ConfigError(
                f"{self._path} holds {name!r:.80} in the type {UNSUPPORTED.get(kind, f'number {kind}')}, "
                f"which is not supported. Use a file made of {', '.join(t.name for t in SUPPORTED.values())}."
            )
        if 0 in shape or shape[-1] % SUPPORTED[kind].weights:
            raise damaged(self._path, f"the tensor {name!r:.80} is not whole {SUPPORTED[kind].name} blocks")
        return StoredTensor(name, self._path, SUPPORTED[kind], shape, offset)

    def _value(self, kind: int) -> Any:
        if kind == _STRING:
            return self._text()
        if kind == _ARRAY:
            return self._array()
        value = self._number(self._letter(kind))
        return float(str(np.float32(value))) if _NUMBERS[kind] == "f" else value  # 0.95, not 0.949999988

    def _array(self) -> Array:
        kind, length = self._number("I"), self._count("items in an array", self._items_left)
        self._items_left -= length
        if kind != _STRING:
            return Array(kind, length, self._take(length * struct.calcsize(f"<{self._letter(kind)}")))
        data, end, last = self._data, self._at, len(self._data) - 8
        for _ in range(length):
            if end > last:
                raise self._too_long()
            end += 8 + _LENGTH.unpack_from(data, end)[0]
        return Array(kind, length, self._take(end - self._at))

    def _letter(self, kind: int) -> str:
        if kind not in _NUMBERS:
            raise damaged(self._path, f"its metadata has a value of the unknown type {kind}")
        return _NUMBERS[kind]

    def _count(self, what: str, most: int) -> int:
        count: int = self._number("Q")
        if count > most:
            raise damaged(self._path, f"it claims {count:,} {what}, and the limit is {most:,}")
        return count

    def _text(self) -> str:
        return self._take(self._number("Q")).decode(errors="replace")

    def _number(self, letter: str) -> Any:
        return struct.unpack(f"<{letter}", self._take(struct.calcsize(f"<{letter}")))[0]

    def _take(self, count: int) -> bytes:
        start, self._at = self._at, self._at + count
        if self._at > len(self._data):
            raise self._too_long()
        return self._data[start : self._at]

    def _too_long(self) -> ConfigError:
        if self._size < MAX_HEADER_BYTES:
            return HeaderCutOff(str(damaged(self._path, "its header runs past the end of the file")))
        return damaged(self._path, f"its header runs past the limit of {MAX_HEADER_BYTES:,} bytes")
