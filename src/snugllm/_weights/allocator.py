"""Gives each matrix its lasting memory: in the host if it is offloaded, or else on the device."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from snugllm._config.lora import LoraLimits
from snugllm._config.model.size import weight_bytes
from snugllm._config.model.split import Share
from snugllm._config.offload import Offload, classify
from snugllm._ops.host_memory import empty_in_host, map_tensors
from snugllm._ops.packed import Matrix

_ALIGNMENT = 256
_MOST_TENSORS = 8  # of one matrix


class WeightAllocator:
    """The layers' matrices lie end to end in one arena.

    Apart, each would be rounded up, and would trap the memory of loading's temporaries: 380 MiB for 31B.
    """

    def __init__(
        self,
        share: Share,
        offload: Offload,
        device: torch.device,
        dtype: torch.dtype,
        lora: LoraLimits | None = None,
    ) -> None:
        self._spec, self._offload, self._device = share.whole, offload, device
        shapes = {
            name: shape
            for name, shape in share.shapes.items()
            if self._in_arena(name.removesuffix(".weight"))
        }
        size = weight_bytes(self._spec, dtype.itemsize, shapes) if shapes else 0
        size += lora.bytes_for(shapes, dtype.itemsize) if lora else 0
        self._free = torch.empty(
            size + len(shapes) * _MOST_TENSORS * _ALIGNMENT, dtype=torch.uint8, device=device
        )
        self._given: set[int] = set()

    def in_host(self, module: str) -> bool:
        return self._offload.holds(self._spec, module)

    def empty(self, module: str, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        size = math.prod(shape) * dtype.itemsize
        if self.in_host(module):
            tensor = empty_in_host(shape, dtype, self._device)
        elif self._has_room(module, size):
            tensor = self._free[:size].view(dtype).view(*shape)
            self._free = self._free[-(-size // _ALIGNMENT) * _ALIGNMENT :]
        else:
            return torch.empty(*shape, dtype=dtype, device=self._device)
        self._given.add(tensor.data_ptr())
        return tensor

    def on_device(self, module: str, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        """For what stays on the device even where the module is offloaded."""
        if self.in_host(module):
            return torch.empty(*shape, dtype=dtype, device=self._device)
        return self.empty(module, shape, dtype)

    def place(self, module: str, matrix: Matrix) -> Matrix:
        """Move a matrix that was made elsewhere."""

        def placed(tensor: Tensor) -> Tensor:
            if tensor.data_ptr() in self._given or not (
                self.in_host(module) or self._has_room(module, tensor.nbytes)
            ):
                return tensor
            strides = torch.empty_like(tensor, device="meta").stride()
            return (
                self.empty(module, [tensor.numel()], tensor.dtype)
                .as_strided(tensor.shape, strides)
                .copy_(tensor)
            )

        return map_tensors(matrix, placed)

    def _in_arena(self, module: str) -> bool:
        return classify(self._spec, module)[0] in ("dense", "experts") and not self.in_host(module)

    def _has_room(self, module: str, size: int) -> bool:
        """The config sized the arena, and a checkpoint may differ from it."""
        return self._in_arena(module) and size <= len(self._free)
