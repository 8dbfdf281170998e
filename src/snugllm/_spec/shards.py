"""Which of a repository's files hold the weights."""

from collections.abc import Collection
from pathlib import Path

from snugllm._spec.fields import Fields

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
