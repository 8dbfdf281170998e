"""The ops on a CPU: PyTorch's fastest matrix products, and C kernels where a compiler can build them."""

import math

from snugllm._ops.cpu.build import native_library
from snugllm._ops.cpu.native import NativeOps
from snugllm._ops.cpu.products import CpuOps


def fastest_ops(spare_bytes: float = math.inf) -> CpuOps:
    library = native_library()
    return CpuOps(spare_bytes) if library is None else NativeOps(library, spare_bytes)
