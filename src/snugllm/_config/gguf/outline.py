"""Downloads only what tells a GGUF model's shape: the header and the rope's tensors. The rest is a hole."""

import io
from contextlib import suppress
from pathlib import Path
from typing import Any

from snugllm._config.gguf.header import MAGIC, HeaderCutOff, read_header
from snugllm._config.gguf.tensor_names import ROPE_TENSORS
from snugllm._errors import ConfigError

_FIRST_BYTES = 2**21
_MOST_ROPE_BYTES = 2**16


def download_outline(url: str, path: Path) -> None:
    from huggingface_hub import get_hf_file_metadata

    size, have = get_hf_file_metadata(url).size or 0, 0
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("wb", buffering=0) as file:
        while have < size and (not have or _is_cut_off(path)):
            have += file.write(_download(url, have, min(max(4 * have, _FIRST_BYTES), size)))
        file.truncate(size)
        for name, tensor in read_header(path).tensors.items():
            if name in ROPE_TENSORS and tensor.size <= _MOST_ROPE_BYTES:
                file.seek(tensor.start)
                file.write(_download(url, tensor.start, tensor.start + tensor.size))


def _is_cut_off(path: Path) -> bool:
    try:
        read_header(path)
    except ConfigError as error:
        return isinstance(error, HeaderCutOff)
    return False


class _Enough(Exception):
    pass


class _Range(io.BytesIO):
    """Keeps these bytes of a file, also where a server ignores the range and sends it all."""

    def __init__(self, start: int, end: int) -> None:
        super().__init__()
        self._start, self._end, self._at = start, end, -1

    def write(self, chunk: Any) -> int:
        if self._at < 0:
            self._at = 0 if chunk.startswith(MAGIC) else self._start
        super().write(chunk[max(self._start - self._at, 0) : self._end - self._at])
        self._at += len(chunk)
        if self._at >= self._end:
            raise _Enough
        return len(chunk)


def _download(url: str, start: int, end: int) -> bytes:
    from huggingface_hub.file_download import http_get
    from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

    kept = _Range(start, end)
    with suppress(_Enough):
        http_get(url, kept, headers=build_hf_headers() | {"Range": f"bytes={start}-{end - 1}"})
        raise ConnectionError("the file is shorter than the hub says")
    return kept.getvalue()
