"""A GGUF model's tensors, checked against the model from the headers before any data is read."""

import re
from collections.abc import Mapping
from pathlib import Path

import torch
from torch import Tensor

from snugllm._config.gguf.header import Header, StoredTensor
from snugllm._config.gguf.model import read_model
from snugllm._config.model.spec import ModelSpec
from snugllm._config.model.split import Cut
from snugllm._config.model.tensors import needed_tensors, spare_tensors
from snugllm._errors import ConfigError
from snugllm._ops.packed import Matrix, PackedMatrix
from snugllm._ops.reference.packed import dequantize, expert_of
from snugllm._weights.cutting import cut_columns, cut_plain
from snugllm._weights.files import map_bytes
from snugllm._weights.gguf.blanks import ends_blank, refuse_blanks
from snugllm._weights.gguf.blocks import repack
from snugllm._weights.matrices import built_in_runs, copy_in_runs, stack_experts
from snugllm._weights.storage import Shape

_DTYPES = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
_ROTATED = re.compile(r"model\.layers\.(\d+)\.self_attn\.[qk]_proj\.")


class GgufCheckpoint:
    """`spec` is the whole model's. Of a tensor with a cut, only that part is delivered."""

    def __init__(self, path: Path, spec: ModelSpec, cuts: Mapping[str, Cut] | None = None) -> None:
        model = read_model(path)
        self._spec, self._cuts = spec, cuts or {}
        self._header, self._tensors = model.header, model.tensors()
        self._interleaves_heads = model.architecture == "llama"
        self._check(path)
        self._check_ends()

    def fill(self, name: str, destination: Tensor) -> None:
        matrix = self._read(name, self._cuts.get(name), destination.device)
        copy_in_runs(
            destination, dequantize(matrix, torch.float32) if isinstance(matrix, PackedMatrix) else matrix
        )

    def is_plain(self, module: str, shape: Shape) -> bool:
        stored = self._tensors.get(f"{module}.weight")
        return stored is not None and not stored.type.quantized

    def matrix(self, module: str, shape: Shape, device: torch.device, dtype: torch.dtype) -> Matrix:
        name, cut = f"{module}.weight", self._cuts.get(f"{module}.weight")
        if name in self._tensors:
            return self._read(name, cut, device)
        # The experts' gate and up are apart, and are cut alike.
        halves = [self._read(half, cut and cut._replace(runs=cut.runs[:1]), device) for half in _halves(name)]
        halves = [half.to(device, dtype) if isinstance(half, Tensor) else half for half in halves]
        return stack_experts(
            module, [[expert_of(h, index) for h in halves] for index in range(shape[0])], dtype
        )

    def activation_steps(self, module: str, shape: Shape) -> tuple[float, float]:
        return 0, 0

    def _read(self, name: str, cut: Cut | None, device: torch.device) -> Matrix:
        """A plain tensor is left in the file's pages. A quantized one is repacked on the device."""
        stored = self._tensors[name]
        data = stored_data(stored, self._header)
        if self._interleaves_heads and (layer := _ROTATED.match(name)):
            # llama.cpp turns neighbouring dims together, so its converter shuffled each head's two halves.
            pairs = self._spec.layers[int(layer[1])].head_dim // 2
            data = torch.unflatten(data, 0, (-1, pairs, 2)).transpose(1, 2).flatten(0, 2)
        columns = cut.runs[0] if cut and cut.side == "columns" and stored.type.quantized else None
        if cut and not columns:
            data = cut_plain(data, cut)
        if not stored.type.quantized:
            return data

        def repacked(run: slice) -> PackedMatrix:
            matrix = repack(data[run].to(device), stored.type)
            return cut_columns(matrix, columns) if columns else matrix

        return built_in_runs((*data.shape[:-1], stored.shape[-1]), repacked)

    def _check(self, path: Path) -> None:
        needed = needed_tensors(self._spec)
        for name, shape in list(needed.items()):
            if len(shape) == 3 and name not in self._tensors and _halves(name)[0] in self._tensors:
                del needed[name]
                needed |= dict.fromkeys(_halves(name), (shape[0], shape[1] // 2, shape[2]))
        known = spare_tensors(self._spec) | needed
        faults = [f"lacks {name}" for name in needed if name not in self._tensors]
        for name, stored in self._tensors.items():
            if name not in known:
                faults.append(f"has the unexpected tensor {stored.name!r:.80}")
            elif stored.shape != known[name]:
                faults.append(f"has {stored.name} as {list(stored.shape)} in place of {list(known[name])}")
            elif stored.type.quantized and len(stored.shape) == 1:
                faults.append(f"has the vector {stored.name} quantized")
        if faults:
            more = f" (and {len(faults) - 1} more faults)" if len(faults) > 1 else ""
            raise ConfigError(f"{path} {faults[0]}{more}. Use a file from llama.cpp's own converter.")

    def _check_ends(self) -> None:
        """Each tensor is searched for blanks as it is read. This finds most at once, at a page for each."""
        spare = spare_tensors(self._spec).keys() - needed_tensors(self._spec).keys()
        for name, stored in self._tensors.items():
            if name not in spare and ends_blank(_mapped(stored, torch.uint8).numpy()):
                stored_data(stored, self._header)


def stored_data(tensor: StoredTensor, header: Header) -> Tensor:
    """Mapped from the file: a plain tensor's values, or the bytes of each of a quantized one's rows."""
    data = _mapped(tensor, _DTYPES.get(tensor.type.name, torch.uint8))
    refuse_blanks(tensor, data.view(torch.uint8).numpy(), header)
    return data.view(*tensor.shape[:-1], -1)


def _mapped(tensor: StoredTensor, dtype: torch.dtype) -> Tensor:
    return map_bytes(tensor.file, tensor.start, tensor.size // dtype.itemsize, dtype)


def _halves(name: str) -> list[str]:
    return [name.replace("gate_up_proj", half) for half in ("gate_proj", "up_proj")]
