"""A folder of safetensors, checked against the model from its headers before any data is read."""

from collections.abc import Mapping
from pathlib import Path

import torch
from torch import Tensor

from snugllm._config.model.schemes import BITSANDBYTES, Scheme
from snugllm._config.model.size import declared_scheme
from snugllm._config.model.spec import ModelSpec
from snugllm._config.model.split import Cut
from snugllm._errors import ConfigError
from snugllm._ops.packed import Matrix
from snugllm._weights.bitsandbytes import by_rows, quantize_nf4
from snugllm._weights.contents import Contents, Piece
from snugllm._weights.cutting import cut_plain, cut_quantized
from snugllm._weights.files import Files, MappedFiles, StreamedFiles, read_headers
from snugllm._weights.matrices import copy_in_runs, quantize_rows, stack_experts
from snugllm._weights.storage import Shape, normalize, stored_parts


class Checkpoint:
    """`spec` is the whole model's. Of a tensor with a cut, only that part is delivered."""

    def __init__(
        self, folder: Path, spec: ModelSpec, streamed: bool = False, cuts: Mapping[str, Cut] | None = None
    ) -> None:
        entries = read_headers(folder)
        contents = Contents(spec, entries)
        for name in contents.added_biases:
            if MappedFiles(entries).read(name).any():
                raise ConfigError(
                    f"The checkpoint's {name!r} is not zero, but the model has no such bias. "
                    "Use the original weights that go with its config.json."
                )
        self._spec = spec
        self._cuts = cuts or {}
        self._pieces, self._stored_names = contents.pieces, contents.stored_names
        used = {name: entries[name] for name in self._stored_names.values()}
        self._files: Files = StreamedFiles(used) if streamed else MappedFiles(used)

    def fill(self, name: str, destination: Tensor) -> None:
        tensor, cut = self._read(name), self._cuts.get(name)
        copy_in_runs(destination, (cut_plain(tensor, cut) if cut else tensor).view_as(destination))

    def is_plain(self, module: str, shape: Shape) -> bool:
        stored = self._pieces[module][0]
        return stored.module == module and not stored.scheme and not self._scheme_at_load(module, shape)

    def matrix(self, module: str, shape: Shape, device: torch.device, dtype: torch.dtype) -> Matrix:
        stored, cut = self._pieces[module], self._cuts.get(f"{module}.weight")
        if cut and stored[0].module != module:  # an expert's gate and up are apart, and are cut alike
            cut = cut._replace(runs=cut.runs[:1])
        pieces = [self._piece(piece, cut, device, dtype) for piece in stored]
        matrix = pieces[0]
        if len(matrix.shape) < len(shape):
            each = len(pieces) // shape[0]
            matrix = stack_experts(
                module, [pieces[at : at + each] for at in range(0, len(pieces), each)], dtype
            )
        if isinstance(matrix, Tensor) and (scheme := self._scheme_at_load(module, shape)):
            group = scheme.group(shape[-1])
            return quantize_nf4(matrix, group) if scheme.code == "nf4" else quantize_rows(matrix, scheme.code)
        return matrix

    def activation_steps(self, module: str, shape: Shape) -> tuple[float, float]:
        scheme = self._pieces[module][0].scheme

        def step(name: str) -> float:
            stored = scheme and scheme.rounds_activations and name in self._stored_names
            return self._read(name).item() if stored else 0

        return step(f"{module}.input_scale"), step(f"{module}.output_scale")

    def _scheme_at_load(self, module: str, shape: Shape) -> Scheme | None:
        quantization = self._spec.quantization
        return declared_scheme(self._spec, module, shape) if quantization and quantization.at_load else None

    def _piece(self, piece: Piece, cut: Cut | None, device: torch.device, dtype: torch.dtype) -> Matrix:
        module, shape, scheme = piece
        if scheme is None:
            weight = self._read(f"{module}.weight").view(shape)
            return (cut_plain(weight, cut).contiguous() if cut else weight).to(device, dtype, copy=True)
        parts = {
            name: self._read(f"{module}.{name}")
            for name in stored_parts(scheme, shape)
            if f"{module}.{name}" in self._stored_names
        }
        if scheme.storage in BITSANDBYTES:
            scheme, parts = by_rows(module, scheme, shape, parts)
        if cut:
            scheme, parts = cut_quantized(module, scheme, shape, parts, cut)
            shape = cut.shape_of(shape)
        parts = {name: part.to(device, copy=True) for name, part in parts.items()}
        return normalize(module, scheme, shape, parts, dtype)

    def _read(self, name: str) -> Tensor:
        return self._files.read(self._stored_names[name])
