"""Reads safetensors files: their headers first, and then their tensors by name."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from safetensors import SafetensorError, safe_open
from torch import Tensor

from snugllm._errors import ConfigError
from snugllm._spec.shards import INDEX_FILE, refuse_gguf, refuse_lfs_pointer, shard_names

_BYTES_PER_MAPPING = 2**28


class Entry(NamedTuple):
    """What a header says about one tensor."""

    shard: Path
    dtype: str
    shape: tuple[int, ...]


class Files(Protocol):
    def read(self, name: str) -> Tensor:
        """A tensor in host memory, which the caller copies and does not keep."""


class MappedFiles:
    """Maps shards anew now and then, which lets go of the pages that were read before."""

    def __init__(self, entries: Mapping[str, Entry]) -> None:
        self._entries = entries
        self._shards: dict[Path, Any] = {}
        self._bytes_read = 0

    def read(self, name: str) -> Tensor:
        if self._bytes_read > _BYTES_PER_MAPPING:
            self._shards, self._bytes_read = {}, 0
        path = self._entries[name].shard
        if path not in self._shards:
            self._shards[path] = safe_open(path, framework="pt")
        tensor: Tensor = self._shards[path].get_tensor(name)
        self._bytes_read += tensor.nbytes
        return tensor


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
    files = {path.name for path in folder.iterdir()}
    shards = shard_names(files, folder / INDEX_FILE if INDEX_FILE in files else None)
    if not shards:
        refuse_gguf(str(folder), files)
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
        with safe_open(path, framework="pt") as shard:
            slices = {name: shard.get_slice(name) for name in shard.keys()}  # noqa: SIM118 (not a dict)
            return {name: Entry(path, s.get_dtype(), tuple(s.get_shape())) for name, s in slices.items()}
    except OSError as error:
        raise ConfigError(f"Cannot read {path}: {error.strerror or error}. Download it again.") from error
    except SafetensorError as error:
        raise ConfigError(f"{path} is truncated or damaged ({error}). Download it again.") from error
