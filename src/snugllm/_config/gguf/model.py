"""One model, put together from its GGUF files: a split set, and a per-layer table that was stored apart."""

import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from snugllm._config.gguf.file_names import Role, companions, parts_of
from snugllm._config.gguf.header import Header, StoredTensor, damaged, read_header
from snugllm._config.gguf.tensor_names import LAYER_NAMES, part_of, renamed
from snugllm._config.model.fields import Fields
from snugllm._errors import ConfigError

MAX_LAYERS = 1024
MAX_HEAD_DIM = 8192
PER_LAYER_TABLE = "per_layer_token_embd.weight"


@dataclass(frozen=True)
class GgufModel:
    path: Path
    header: Header  # of the first file, which alone has the metadata
    architecture: str
    stored: Mapping[str, StoredTensor]  # under GGUF's names

    @property
    def fields(self) -> Fields:
        """The architecture's own keys, without their prefix."""
        prefix, whole = f"{self.architecture}.", self.header.fields.values
        own = {key.removeprefix(prefix): value for key, value in whole.items() if key.startswith(prefix)}
        return Fields(own, self.path, prefix)

    @property
    def layers(self) -> int:
        return self.bounded("block_count", MAX_LAYERS)

    @property
    def head_dim(self) -> int:
        usual = self.fields.count("embedding_length") // max(self.by_layer("attention.head_count"))
        return self.bounded("attention.key_length", MAX_HEAD_DIM, usual)

    def bounded(self, key: str, most: int, default: int | None = None) -> int:
        if (count := self.fields.count(key, default)) > most:
            raise self.fields.invalid(key, f"at most {most}")
        return count

    def by_layer(self, key: str, default: int | None = None) -> list[int]:
        """A count that is given either once, or for each layer."""
        if (name := f"{self.architecture}.{key}") not in self.header.arrays:
            return [self.fields.count(key, default)] * self.layers
        counts = self.header.items(name, int, self.layers)
        return self.fields.overlaid({key: counts}).counts(key, self.layers)

    def shape(self, name: str, dims: int) -> tuple[int, ...]:
        if name not in self.stored or len(self.stored[name].shape) != dims:
            raise ConfigError(f"{self.path} has no {dims}-dim tensor {name}. Use a file with a whole model.")
        return self.stored[name].shape

    def factors(self, name: str, length: int) -> list[float]:
        """The values of one of the rope's small tensors."""
        if self.shape(name, 1) != (length,) or self.stored[name].type.name != "F32":
            raise damaged(self.path, f"its {name} is not {length} float32 values")
        tensor = self.stored[name]
        values: list[float] = np.fromfile(tensor.file, "<f4", length, offset=tensor.start).tolist()
        return values

    def tensors(self) -> dict[str, StoredTensor]:
        """Under the names of a text-only checkpoint."""
        named = (pair for tensor in self.stored.values() for pair in renamed(self.architecture, tensor))
        return dict(pair for name, tensor in named for pair in self._unfused(name, tensor))

    def _unfused(self, name: str, tensor: StoredTensor) -> Iterator[tuple[str, StoredTensor]]:
        """The converter can join Q, K and V, which only Phi-3's checkpoints do."""
        if ".qkv_proj." not in name or self.architecture == "phi3":
            yield name, tensor
            return
        layer = min(int(name.split(".")[2][:9]), self.layers - 1)
        q = self.by_layer("attention.head_count")[layer]
        kv = self.by_layer("attention.head_count_kv", q)[layer]
        head = tensor.shape[0] // (q + 2 * kv)
        for side, first, count in ("q", 0, q), ("k", q, kv), ("v", q + kv, kv):
            yield name.replace("qkv_proj", f"{side}_proj"), part_of(tensor, first * head, count * head)


def read_model(path: Path) -> GgufModel:
    """`path` is the only file, or the first of a split set."""
    header = read_header(path)
    stored = _split_set(path, header)
    kind = header.fields.text("general.type", "model")
    if kind != "model" or (architecture := header.fields.text("general.architecture")) == "clip":
        raise ConfigError(
            f"{path} holds no model, only a companion of the type {kind!r:.40}. "
            "Give the model's own file. An mmproj file beside it is found by itself."
        )
    if architecture not in LAYER_NAMES:
        raise ConfigError(
            f"{path} has the architecture {architecture!r:.40}, which is not supported. "
            "Use Gemma 4, Gemma 3n, Llama, Mistral, Qwen2, Qwen3 or Phi-3."
        )
    if "per_layer_model_proj.weight" in stored and PER_LAYER_TABLE not in stored:
        stored[PER_LAYER_TABLE] = _separate_table(path)
    return GgufModel(path, header, architecture, stored)


def beside(path: Path, role: Role) -> list[Path]:
    """The companion files that may go with a model, the likeliest first."""
    # Repositories keep a split set in a folder named for its type, and the companions above it.
    nested = path.parent.name and f"-{path.parent.name.lower()}" in path.name.lower()
    root = path.parent.parent if nested else path.parent
    files = [
        (folder / name).relative_to(root).as_posix()
        for folder in {path.parent, root}
        if os.access(folder, os.R_OK)
        for name in os.listdir(folder)
    ]
    return [root / name for name in companions(path.relative_to(root).as_posix(), files, role)]


def _split_set(path: Path, first: Header) -> dict[str, StoredTensor]:
    count = first.fields.count("split.count", 1, least=0)
    if count <= 1:
        return dict(first.tensors)
    names = parts_of(path.name)
    if len(names) != count:
        raise ConfigError(
            f"{path} is one of {count} parts. Keep them in one folder, "
            f"under their own names: NAME-00001-of-{count:05}.gguf and so on."
        )
    stored: dict[str, StoredTensor] = {}
    for index, part in enumerate(map(path.with_name, names)):
        if not part.exists():
            raise ConfigError(f"{part} is missing. Download all {count} parts of the model.")
        header = read_header(part)
        if header.fields.count("split.no", least=0) != index or stored.keys() & header.tensors.keys():
            raise damaged(part, f"it is not part {index + 1} of this model")
        stored |= header.tensors
    if len(stored) != (expected := first.fields.count("split.tensors.count", len(stored), least=0)):
        raise damaged(path, f"its parts hold {len(stored)} tensors in place of {expected}")
    return stored


def _separate_table(path: Path) -> StoredTensor:
    for file in beside(path, "table"):
        if table := read_header(file).tensors.get(PER_LAYER_TABLE):
            return table
    raise ConfigError(f"{path} lacks its per-layer embeddings. Put its ple-*.gguf file in the same folder.")
