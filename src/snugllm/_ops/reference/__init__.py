"""Every op in plain PyTorch: the CPU path, the TORCH_SDPA backend, and the oracle for the kernels."""

from snugllm._ops.reference.ops import ReferenceOps
from snugllm._ops.reference.rows import read_rows

__all__ = ["ReferenceOps", "read_rows"]
