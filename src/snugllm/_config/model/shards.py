"""Which of a repository's files hold the weights."""

from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from snugllm._config.model.fields import Fields
from snugllm._errors import ConfigError

INDEX_FILE = "model.safetensors.index.json"


def shard_names(files: Collection[str], index: Path | None) -> list[str]:
    """Repositories often ship further copies: in subfolders, or under Mistral's own tensor names."""
    if "model.safetensors" in files:
        return ["model.safetensors"]
    if index is not None:
        shards = Fields.read(index).section("weight_map")
        return sorted({shards.text(tensor) for tensor in shards.values})
    return sorted(
        name
        for name in files
        if name.endswith(".safetensors") and "/" not in name and not name.startswith("consolidated")
    )


def shards_of(folder: Path) -> list[str]:
    """Those that a local folder should hold."""
    files = {path.name for path in folder.iterdir()}
    return shard_names(files, folder / INDEX_FILE if INDEX_FILE in files else None)


def refuse_lfs_pointer(path: Path) -> None:
    """A file that cannot be read is left for its reader to report."""
    with suppress(OSError), path.open("rb") as file:
        if file.read(32).startswith(b"version https://git-lfs"):
            raise ConfigError(f"{path} is a Git LFS pointer. Run 'git lfs pull' to get the file itself.")
