"""Reads safetensors files: their headers first, and then their tensors by name."""

import json
import math
import mmap
import re
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple, Protocol

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from snugllm._config.model.shards import refuse_lfs_pointer, shards_of
from snugllm._errors import ConfigError

_LENGTH_BYTES = 8  # a file has its header's length, the header in JSON, and then the data
_DTYPES = {
    "BF16": torch.bfloat16,
    "BOOL": torch.bool,
    "F16": torch.float16,
    "F32": torch.float32,
    "F64": torch.float64,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "I8": torch.int8,
    "I16": torch.int16,
    "I32": torch.int32,
    "I64": torch.int64,
    "U8": torch.uint8,
    "U16": torch.uint16,
    "U32": torch.uint32,
    "U64": torch.uint64,
}


class Entry(NamedTuple):
    """What a header says about one tensor."""

    shard: Path
    dtype: str
    shape: tuple[int, ...]
    start: int = 0  # of its data in the shard


class Files(Protocol):
    def read(self, name: str) -> Tensor:
        """A tensor in host memory, which the caller copies and does not keep."""


class MappedFiles:
    """Maps each tensor by itself, so its pages go when it does.

    The library would map a whole shard, which Linux refuses where that is larger than the host's memory.
    """

    def __init__(self, entries: Mapping[str, Entry]) -> None:
        self._entries = entries

    def read(self, name: str) -> Tensor:
        entry = self._entries[name]
        return map_bytes(entry.shard, entry.start, math.prod(entry.shape), _DTYPES[entry.dtype]).view(
            entry.shape
        )


def map_bytes(path: Path, start: int, count: int, dtype: torch.dtype) -> Tensor:
    """`count` values from a place in a file, which is read only as they are used."""
    lead = start % mmap.ALLOCATIONGRANULARITY
    with path.open("rb") as file:
        pages = mmap.mmap(
            file.fileno(), lead + count * dtype.itemsize, access=mmap.ACCESS_COPY, offset=start - lead
        )
    data = torch.frombuffer(pages, dtype=torch.uint8, offset=lead)
    if lead % dtype.itemsize:  # not every writer aligns its tensors
        data = data.clone()
    return data.view(dtype)


class StreamedFiles:
    """Reads through the Run:ai Model Streamer. Its threads get a layer at a time, which bounds the memory."""

    def __init__(self, entries: Mapping[str, Entry]) -> None:
        self._entries = entries
        self._unread: dict[str, set[str]] = {}
        for name in entries:
            self._unread.setdefault(_layer_of(name), set()).add(name)
        self._ready: dict[str, Tensor] = {}

    def read(self, name: str) -> Tensor:
        from runai_model_streamer import SafetensorsStreamer

        if name not in self._ready:
            names = self._unread.pop(_layer_of(name), {name})
            with SafetensorsStreamer() as streamer:
                streamer.stream_files(
                    sorted({str(self._entries[n].shard) for n in names}), tensor_names=names
                )
                self._ready |= {key: tensor.clone() for key, tensor in streamer.get_tensors()}
        return self._ready.pop(name)


def _layer_of(name: str) -> str:
    layer = re.match(r".*?\.layers\.\d+\.", name)
    return layer[0] if layer else name


def read_headers(folder: Path) -> dict[str, Entry]:
    if not (shards := shards_of(folder)):
        raise ConfigError(
            f"{folder} holds no safetensors weights. Download or convert them, or use load_format 'dummy'."
        )
    entries: dict[str, Entry] = {}
    for shard in shards:
        for name, entry in _read_header(folder / shard).items():
            if name in entries:
                raise ConfigError(
                    f"Tensor {name!r} is in both {entries[name].shard} and {shard}. Remove the stale file."
                )
            entries[name] = entry
    return entries


def _read_header(path: Path) -> dict[str, Entry]:
    refuse_lfs_pointer(path)
    try:
        # The library checks the header against the file. For numpy, it reserves no memory.
        with path.open("rb") as file, safe_open(path, framework="numpy"):
            header = json.loads(file.read(int.from_bytes(file.read(_LENGTH_BYTES), "little")))
            data_start = file.tell()
    except OSError as error:
        remedy = "Give this user access" if isinstance(error, PermissionError) else "Download it again"
        raise ConfigError(f"Cannot read {path}: {error.strerror or error}. {remedy}.") from error
    except SafetensorError as error:
        raise ConfigError(f"{path} is truncated or damaged ({error}). Download it again.") from error
    return {
        name: Entry(path, tensor["dtype"], tuple(tensor["shape"]), data_start + tensor["data_offsets"][0])
        for name, tensor in header.items()
        if name != "__metadata__"
    }
