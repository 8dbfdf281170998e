"""Hands many copies at once to the GPU's copy engines, which take no multiprocessor from the kernels."""

import ctypes
from collections.abc import Callable
from functools import cache

import numpy as np
import torch
from numpy.typing import NDArray

_BATCH_VERSION = 12080  # the first driver that takes a batch
# A CUmemcpyAttributes: read the sources in the stream's order, no hints of location, and use no kernel.
_ATTRIBUTES = (ctypes.c_uint * 6)(1, 0, 0, 0, 0, 1)


def start_copies(copies: NDArray[np.int64], stream: torch.cuda.Stream | None) -> None:
    """A column for each: the target's address, the source's, and the bytes. They may run in any order.

    With no stream they are the CPU's, and are over at once.
    """
    if stream is None:
        for target, source, size in copies.T.tolist():
            ctypes.memmove(target, source, size)
    elif copies.size and (status := _copier()(np.ascontiguousarray(copies), stream.cuda_stream)):
        raise RuntimeError(f"A copy between the host and the GPU failed with CUDA's error {status}.")


@cache
def _copier() -> Callable[[NDArray[np.int64], int], int]:
    """Through ctypes, which takes an array as it is. CUDA's own bindings make an object of each address."""
    from cuda.bindings import driver

    if driver.cuDriverGetVersion()[1] < _BATCH_VERSION:
        return _one_by_one
    _, address, _ = driver.cuGetProcAddress(b"cuMemcpyBatchAsync", _BATCH_VERSION, 0)
    batch = ctypes.CFUNCTYPE(ctypes.c_int, *[ctypes.c_void_p] * 9)(int(address))

    def together(copies: NDArray[np.int64], stream: int) -> int:
        start, row, count = copies.ctypes.data, copies[0].nbytes, copies.shape[1]
        first, failed = ctypes.byref(ctypes.c_size_t(0)), ctypes.byref(ctypes.c_size_t(0))
        return int(batch(start, start + row, start + 2 * row, count, _ATTRIBUTES, first, 1, failed, stream))

    return together


def _one_by_one(copies: NDArray[np.int64], stream: int) -> int:
    from cuda.bindings import driver

    handle = driver.CUstream(stream)
    for target, source, size in copies.T.tolist():
        if status := driver.cuMemcpyAsync(target, source, size, handle)[0]:
            return int(status)
    return 0
