"""Compiles kernels for a GPU that is not there, in place of launching them. Needs TRITON_INTERPRET unset."""

from contextlib import contextmanager
from types import SimpleNamespace
from unittest import mock

from triton.backends.compiler import GPUTarget
from triton.runtime import driver

from snugllm._ops.gpu.launch import precompiling


@contextmanager
def compiling_for(gpu):
    """Yields a Precompilation, which on exit holds every kernel that was launched inside, compiled."""
    absent_gpu = SimpleNamespace(
        get_current_device=lambda: gpu.capability,
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", gpu.capability, 32),
    )
    with mock.patch.object(driver, "_active", absent_gpu), precompiling(load=False) as precompilation:
        yield precompilation
