"""Reads the towers' tensors from an mmproj file, and undoes what the converter did to them."""

from pathlib import Path

import torch
from torch import Tensor

from snugllm._config.gguf.model import read_model
from snugllm._config.gguf.projector import find_projector, tower_tensors
from snugllm._ops.reference.packed import dequantize
from snugllm._weights.files import Entry
from snugllm._weights.gguf.blocks import repack
from snugllm._weights.gguf.checkpoint import stored_data

# A patch's values are stored colour by colour, where the model has them pixel by pixel.
_BY_COLOUR = ("patch_embedder.input_proj.weight", "patch_dense.weight", "patch_ln1.weight", "patch_ln1.bias")
_COLOURS = 3


class ProjectorFile:
    """The one beside a model. The towers take plain weights, so a quantized matrix is unpacked."""

    def __init__(self, model: Path) -> None:
        text = read_model(model)
        self._text_header, header = text.header, find_projector(text)
        self._tensors = tower_tensors(header) if header else {}
        self.entries = {
            name: Entry(
                stored.file, "F32", tuple(_restored(name, torch.empty(stored.shape, device="meta")).shape)
            )
            for name, stored in self._tensors.items()
        }

    def read(self, name: str) -> Tensor:
        stored = self._tensors[name]
        data = stored_data(stored, self._text_header)
        if stored.type.quantized:
            data = dequantize(repack(data, stored.type), torch.float32)
        return _restored(name, data)


def _restored(name: str, tensor: Tensor) -> Tensor:
    if name.endswith(_BY_COLOUR):
        values = tensor.flatten(1) if tensor.ndim > 1 else tensor
        whole = values.shape[-1] % _COLOURS == 0  # else it is refused for its shape
        return torch.unflatten(values, -1, (_COLOURS, -1)).mT.flatten(-2) if whole else values
    if name.endswith("pos_embedding") and tensor.ndim == 3:
        return tensor.transpose(0, 1)
    if name.endswith("depthwise_conv1d.weight"):
        return tensor[:, None]
    if name.endswith("per_dim_scale"):  # stored after its softplus
        return tensor.double().expm1().log()
    return tensor
