"""Copies between host and device that never make the host wait for the GPU.

They pass through pinned memory from torch's caching allocator, which reuses a block only once the copy
from it has finished. So any number of steps may be in flight.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

Fence = Callable[[], None]


def upload(array: NDArray[Any], device: torch.device) -> Tensor:
    return _pinned(array, device).to(device, non_blocking=True)


def upload_into(target: Tensor, array: NDArray[Any]) -> None:
    target.copy_(_pinned(array, target.device), non_blocking=True)


class Mirror:
    """A flat tensor that skips a copy of what it holds already, as steps of decodes repeat their inputs."""

    def __init__(self, size: int, dtype: torch.dtype, device: torch.device | str) -> None:
        self.tensor = torch.zeros(size, dtype=dtype, device=device)
        self._written = b""

    def write(self, array: NDArray[Any], will_change: bool = False) -> None:
        """Make the tensor start with this. Unless it `will_change`, nothing else may write there."""
        if (content := array.tobytes()) != self._written:
            upload_into(self.tensor[: array.size], array.ravel())
        self._written = b"" if will_change else content


def staging_bytes(shape: tuple[int, ...], device: torch.device) -> NDArray[np.uint8]:
    """An array whose first rows `upload` sends without a copy. It must not change after that."""
    return torch.empty(shape, dtype=torch.uint8, pin_memory=device.type != "cpu").numpy()


def download(tensor: Tensor) -> Tensor:
    """Start a copy to the host. It is complete once a later `fence` has been waited for."""
    return tensor.to("cpu", non_blocking=True)


def fence(device: torch.device) -> Fence:
    """A function that waits for all work queued until now, and for none queued later."""
    if device.type == "cpu":
        return lambda: None
    event = torch.Event(device)
    event.record()
    return event.synchronize


def _pinned(array: NDArray[Any], device: torch.device) -> Tensor:
    host = torch.from_numpy(array)
    if device.type == "cpu":
        return host
    owner = array.base.base if isinstance(array.base, np.ndarray) else array.base
    if isinstance(owner, Tensor) and owner.is_pinned():  # from `staging_bytes`
        rows = owner[: len(host)]
        if (rows.data_ptr(), rows.shape, rows.stride()) == (host.data_ptr(), host.shape, host.stride()):
            return rows
    return torch.empty(host.shape, dtype=host.dtype, pin_memory=True).copy_(host)
