"""Which files make up the GGUF model that a name stands for."""

from collections.abc import Callable, Collection
from pathlib import Path

from snugllm._config.gguf.file_names import companions, is_gguf, parts_of
from snugllm._config.gguf.header import MAGIC, read_header
from snugllm._config.gguf.model import PER_LAYER_TABLE
from snugllm._errors import ConfigError


def holds_only_gguf(files: Collection[str]) -> bool:
    """Such repositories often have a config.json too, so it is the weights that decide."""
    whole = "config.json" in files and any(
        name.endswith(".safetensors") and "/" not in name for name in files
    )
    return not whole and any(map(is_gguf, files))


def first_part(file: Path) -> Path:
    """Of the model that a file belongs to. A file's start tells GGUF, since some stores drop its suffix."""
    if not is_gguf(file.name):
        with file.open("rb") as opened:
            if opened.read(len(MAGIC)) != MAGIC:
                raise ConfigError(
                    f"{str(file)!r} is a file, but not GGUF. "
                    "Give the folder that holds config.json and the safetensors."
                )
    return file.with_name(parts_of(file.name)[0])


def needed_files(model: str, files: Collection[str], read: Callable[[str], Path]) -> list[str]:
    """A model's parts, and those of a repository's other files that it can use."""
    needed, header = parts_of(model), read_header(read(model))
    architecture = header.fields.text("general.architecture")
    if architecture == "gemma4":
        needed += companions(model, files, "projector")[:1]
    if header.fields.values.get(f"{architecture}.embedding_length_per_layer_input"):
        tables = companions(model, files, "table")[:1]
        if tables and all(PER_LAYER_TABLE not in read_header(read(part)).tensors for part in parts_of(model)):
            needed += tables
    return needed
