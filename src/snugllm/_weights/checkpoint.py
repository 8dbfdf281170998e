"""A folder of safetensors, checked against the model from its headers before any data is read."""

from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from safetensors import SafetensorError, safe_open
from torch import Tensor

from snugllm._errors import ConfigError
from snugllm._spec.model import ModelSpec
from snugllm._spec.shards import INDEX_FILE, shard_names
from snugllm._spec.tensors import needed_tensors, spare_tensors

_FLOAT_DTYPES = ("BF16", "F16", "F32", "F64")
_MULTIMODAL_TEXT = "model.language_model."
_TOWERS = tuple(
    f"model.{name}."
    for name in ("vision_tower", "vision_embedder", "embed_vision", "audio_tower", "embed_audio")
)


class Entry(NamedTuple):
    """What a header says about one tensor."""

    shard: Path
    dtype: str
    shape: tuple[int, ...]


class Checkpoint:
    """Holds exactly what the model needs, or raises a ConfigError that names what is wrong."""

    def __init__(self, folder: Path, spec: ModelSpec) -> None:
        self._entries = _read_headers(folder)
        self._stored_names = match_tensors(spec, self._entries)

    def fill(self, name: str, destination: Tensor) -> None:
        stored = self._stored_names[name]
        # Mapping the shard anew for each tensor lets go of the pages that were read before.
        with safe_open(self._entries[stored].shard, framework="pt") as shard:
            destination.copy_(shard.get_tensor(stored))


def match_tensors(spec: ModelSpec, entries: Mapping[str, Entry]) -> dict[str, str]:
    """The checkpoint's own name for each tensor that the model needs."""
    multimodal = any(name.startswith(_MULTIMODAL_TEXT) for name in entries)

    def stored(name: str) -> str:
        return name.replace("model.", _MULTIMODAL_TEXT, 1) if multimodal else name

    needed = needed_tensors(spec)
    known = {stored(name): shape for name, shape in (needed | spare_tensors(spec)).items()}
    text = {name: entry for name, entry in entries.items() if not (multimodal and name.startswith(_TOWERS))}
    faults = {
        "lacks": [stored(name) for name in needed if stored(name) not in text],
        "has the unexpected tensor": [repr(name) for name in text if name not in known],
        "has the misshapen tensor": [
            f"{name}, {list(entry.shape)} in place of {list(known[name])}"
            for name, entry in text.items()
            if known.get(name, entry.shape) != entry.shape
        ],
        "has the quantized tensor": [
            f"{name}, of type {entry.dtype}"
            for name, entry in text.items()
            if name in known and entry.dtype not in _FLOAT_DTYPES
        ],
    }
    found = [
        f"{fault} {names[0]}" + (f" (and {len(names) - 1} more)" if len(names) > 1 else "")
        for fault, names in faults.items()
        if names
    ]
    if found:
        raise ConfigError(
            f"The checkpoint {' and '.join(found)}. Use the original weights that go with its config.json."
        )
    return {name: stored(name) for name in needed}


def _read_headers(folder: Path) -> dict[str, Entry]:
    files = {path.name for path in folder.iterdir()}
    shards = shard_names(files, folder / INDEX_FILE if INDEX_FILE in files else None)
    if not shards:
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
    try:
        with path.open("rb") as file:
            if file.read(32).startswith(b"version https://git-lfs"):
                raise ConfigError(f"{path} is a Git LFS pointer. Run 'git lfs pull' to get the weights.")
        with safe_open(path, framework="pt") as shard:
            slices = {name: shard.get_slice(name) for name in shard.keys()}  # noqa: SIM118 (not a dict)
            return {name: Entry(path, s.get_dtype(), tuple(s.get_shape())) for name, s in slices.items()}
    except OSError as error:
        raise ConfigError(f"Cannot read {path}: {error.strerror or error}. Download it again.") from error
    except SafetensorError as error:
        raise ConfigError(f"{path} is truncated or damaged ({error}). Download it again.") from error
