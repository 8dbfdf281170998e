"""Pinned host memory that the GPU addresses like its own.

torch takes such a tensor for one of the GPU's. So any kernel can read it, inside a CUDA graph too, and just
the bytes that it reads cross the link.
"""

import math
import weakref
from collections.abc import Callable, Sequence
from dataclasses import fields, replace
from typing import Any

import torch
from torch import Tensor

from snugllm._config.host import RESERVE_BYTES, available_host_bytes
from snugllm._errors import ConfigError
from snugllm._ops.packed import Matrix


class _Pinned:
    """torch's own pinned memory comes only in powers of two, which would waste up to half."""

    def __init__(self, size: int) -> None:
        # Engines that start together all planned with the same free memory, and the OOM killer says nothing.
        if size > (available := available_host_bytes(RESERVE_BYTES // 2)):  # this one has grown since, too
            raise ConfigError(
                f"The engine needs {size / 2**20:,.0f} MiB more of host memory, and {available / 2**20:,.0f} "
                "MiB can be spared. There was more when it started. Close other programs, or start it again."
            )
        from cuda.bindings import driver

        torch.cuda.synchronize()  # the driver's calls need a context
        status, address = driver.cuMemHostAlloc(size, driver.CU_MEMHOSTALLOC_DEVICEMAP)
        if status.value:
            raise ConfigError(
                f"The driver cannot pin {size / 2**20:,.0f} MiB more of host memory ({status.name}). Free "
                "some, lower kv_offloading_size or use a smaller model. Under WSL, raise its memory limit."
            )
        weakref.finalize(self, driver.cuMemFreeHost, address).atexit = False
        data = int(address), False  # with unified addressing, the GPU's address is the host's
        self.__cuda_array_interface__ = {"shape": (size,), "typestr": "|u1", "data": data, "version": 2}


def empty_in_host(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    if device.type == "cpu":
        return torch.empty(tuple(shape), dtype=dtype)
    return torch.as_tensor(_Pinned(math.prod(shape) * dtype.itemsize)).view(dtype).view(tuple(shape))


def tensors_of(matrix: Matrix) -> dict[str, Tensor]:
    if isinstance(matrix, Tensor):
        return {"weight": matrix}
    values = {field.name: getattr(matrix, field.name) for field in fields(matrix)}
    return {name: value for name, value in values.items() if isinstance(value, Tensor)}


def map_tensors(matrix: Matrix, change: Callable[[Tensor], Tensor]) -> Matrix:
    changed: dict[str, Any] = {name: change(tensor) for name, tensor in tensors_of(matrix).items()}
    return changed["weight"] if isinstance(matrix, Tensor) else replace(matrix, **changed)
