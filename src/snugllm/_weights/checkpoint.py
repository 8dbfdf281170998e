"""A folder of safetensors, checked against the model from its headers before any data is read."""

from pathlib import Path

import torch
from torch import Tensor

from snugllm._ops.packed import Matrix
from snugllm._spec.model import ModelSpec
from snugllm._spec.size import declared_scheme
from snugllm._weights.contents import Contents, Piece
from snugllm._weights.files import Files, MappedFiles, StreamedFiles, read_headers
from snugllm._weights.matrices import quantize_to_fp8, stack_experts
from snugllm._weights.storage import Shape, normalize, stored_parts


class Checkpoint:
    def __init__(self, folder: Path, spec: ModelSpec, streamed: bool = False) -> None:
        entries = read_headers(folder)
        contents = Contents(spec, entries)
        self._spec = spec
        self._pieces, self._stored_names = contents.pieces, contents.stored_names
        used = {name: entries[name] for name in self._stored_names.values()}
        self._files: Files = StreamedFiles(used) if streamed else MappedFiles(used)

    def fill(self, name: str, destination: Tensor) -> None:
        destination.copy_(self._read(name).view_as(destination))

    def is_plain(self, module: str, shape: Shape) -> bool:
        return self._pieces[module] == [(module, shape, None)] and not self._quantized_at_load(module, shape)

    def matrix(self, module: str, shape: Shape, device: torch.device, dtype: torch.dtype) -> Matrix:
        pieces = [self._piece(piece, device, dtype) for piece in self._pieces[module]]
        matrix = pieces[0]
        if len(matrix.shape) < len(shape):
            each = len(pieces) // shape[0]
            matrix = stack_experts(
                module, [pieces[at : at + each] for at in range(0, len(pieces), each)], dtype
            )
        if isinstance(matrix, Tensor) and self._quantized_at_load(module, shape):
            return quantize_to_fp8(matrix)
        return matrix

    def _quantized_at_load(self, module: str, shape: Shape) -> bool:
        quantization = self._spec.quantization
        return bool(quantization and quantization.at_load and declared_scheme(self._spec, module, shape))

    def _piece(self, piece: Piece, device: torch.device, dtype: torch.dtype) -> Matrix:
        module, shape, scheme = piece
        if scheme is None:
            return self._read(f"{module}.weight").view(shape).to(device, dtype, copy=True)
        parts = {
            name: self._read(f"{module}.{name}").to(device, copy=True)
            for name in stored_parts(scheme, shape)
            if f"{module}.{name}" in self._stored_names
        }
        return normalize(module, scheme, shape, parts, dtype)

    def _read(self, name: str) -> Tensor:
        return self._files.read(self._stored_names[name])
