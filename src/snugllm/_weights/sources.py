"""Opens a model's weights, which are either a folder of safetensors or a GGUF file."""

from collections.abc import Mapping
from pathlib import Path

from snugllm._config.model.spec import ModelSpec
from snugllm._config.model.split import Cut
from snugllm._weights.checkpoint import Checkpoint
from snugllm._weights.files import Entry, Files, MappedFiles, StreamedFiles, read_headers
from snugllm._weights.gguf.checkpoint import GgufCheckpoint
from snugllm._weights.gguf.projector import ProjectorFile
from snugllm._weights.loader import Source


def open_checkpoint(
    weights: Path, spec: ModelSpec, streamed: bool = False, cuts: Mapping[str, Cut] | None = None
) -> Source:
    if weights.is_file():
        return GgufCheckpoint(weights, spec, cuts)
    return Checkpoint(weights, spec, streamed, cuts)


def tower_entries(weights: Path) -> Mapping[str, Entry]:
    """Tensors by a checkpoint's names, among which are those of the towers."""
    return ProjectorFile(weights).entries if weights.is_file() else read_headers(weights)


def open_towers(weights: Path, entries: Mapping[str, Entry], streamed: bool) -> Files:
    if weights.is_file():
        return ProjectorFile(weights)
    return StreamedFiles(entries) if streamed else MappedFiles(entries)
