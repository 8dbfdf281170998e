"""Every op in plain PyTorch: the TORCH_SDPA backend, the base of the CPU's ops, and the kernels' oracle."""

from snugllm._ops.reference.cache_rows import read_rows
from snugllm._ops.reference.ops import ReferenceOps

__all__ = ["ReferenceOps", "read_rows"]
