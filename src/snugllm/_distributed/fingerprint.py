"""A digest of a checkpoint that is cheap at any size: a few samples of every tensor."""

import hashlib
import json
import os
from pathlib import Path
from typing import BinaryIO

from snugllm._config.model.shards import shards_of

_SAMPLE_BYTES = 2**14
_SAMPLES_PER_TENSOR = 3
_SAMPLES_PER_FILE = 1024  # of a format other than safetensors
_MOST_HEADER_BYTES = 2**27


def fingerprint(weights: Path) -> str:
    """Where the files lie makes no difference, nor how tensors are spread over shards."""
    paths = [weights / name for name in shards_of(weights)] if weights.is_dir() else [weights]
    digests: dict[str, str] = {}
    for path in filter(Path.is_file, paths):  # the loader names what is missing or damaged
        with path.open("rb", buffering=0) as file:
            if spans := _tensor_spans(file):
                digests |= {name: _sampled(file, *span, _SAMPLES_PER_TENSOR) for name, span in spans.items()}
            else:
                digests[_sampled(file, 0, path.stat().st_size, _SAMPLES_PER_FILE)] = ""
    return hashlib.sha256(json.dumps(digests, sort_keys=True).encode()).hexdigest()


def _tensor_spans(file: BinaryIO) -> dict[str, tuple[int, int]]:
    length = int.from_bytes(file.read(8), "little")
    try:
        header = json.loads(file.read(length)) if length < _MOST_HEADER_BYTES else {}
        offsets = {name: entry["data_offsets"] for name, entry in header.items() if name != "__metadata__"}
        return {name: (8 + length + start, end - start) for name, (start, end) in offsets.items()}
    except (ValueError, LookupError, TypeError, AttributeError):
        return {}


def _sampled(file: BinaryIO, start: int, length: int, samples: int) -> str:
    digest, size = hashlib.sha256(str(length).encode()), min(length, _SAMPLE_BYTES)
    for offset in sorted({(length - size) * index // (samples - 1) for index in range(samples)}):
        digest.update(os.pread(file.fileno(), size, start + offset))
    return digest.hexdigest()
