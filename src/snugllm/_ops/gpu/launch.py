"""Launches Triton kernels with programmatic dependent launch (PDL), or precompiles them side by side."""

import os
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from snugllm._ops.gpu.info import GpuInfo

_MAX_COMPILERS = 16


@triton.jit
def await_inputs(PDL: tl.constexpr):
    """Let the next kernel start up, and wait for the previous one to finish.

    A decode step is hundreds of kernels of a few microseconds, so the gaps between them count. Before
    this call, a kernel must write nothing, and read nothing but weights.

        kernel 1   | load weights | compute ...... |
        kernel 2                  | load weights |  wait  | compute ...... |
    """
    if PDL:
        gdc_launch_dependents()
        gdc_wait()


@triton.jit
def await_inputs_alone(PDL: tl.constexpr):
    """The same, but the next kernel starts up only after the wait. It may read all that came before."""
    if PDL:
        gdc_wait()
        gdc_launch_dependents()


class Precompilation:
    """The kernels that would have been launched."""

    def __init__(self, compilers: ThreadPoolExecutor) -> None:
        self._compilers = compilers
        self.triton_kernels: set[Any] = set()
        self.other_builds: dict[Callable[[], object], Future[object]] = {}
        self._calls: set[object] = set()

    def compile(self, kernel: Any, arguments: tuple[Any, ...], options: dict[str, Any]) -> None:
        """Most layers repeat another's call, and Triton is slow to see that while it is still compiling."""
        call = kernel, *options, *map(_traits, (*arguments, *options.values()))
        if call not in self._calls:
            self._calls.add(call)
            self.triton_kernels.add(kernel.warmup(*arguments, grid=(1,), **options))

    def build(self, compile_kernel: Callable[[], object]) -> None:
        if compile_kernel not in self.other_builds:
            self.other_builds[compile_kernel] = self._compilers.submit(compile_kernel)


def _traits(argument: Any) -> tuple[object, object]:
    """All that a kernel's variant can depend on."""
    if isinstance(argument, tuple):
        return tuple, tuple(map(_traits, argument))
    if hasattr(argument, "data_ptr"):
        return argument.dtype, argument.data_ptr() % 16
    return type(argument), argument


current_precompilation: ContextVar[Precompilation | None] = ContextVar("precompilation", default=None)


def launch(gpu: GpuInfo, kernel: Any, grid: tuple[int, ...], *arguments: Any, **options: Any) -> None:
    """The kernel must take a constant PDL, and pass it to `await_inputs`. An empty grid still precompiles."""
    options["PDL"] = options["launch_pdl"] = gpu.has_pdl
    options.setdefault("enable_fp_fusion", True)  # Triton 3.9 warns that its default is to change
    if (precompilation := current_precompilation.get()) is not None:
        precompilation.compile(kernel, arguments, options)
    elif all(grid):
        kernel[grid](*arguments, **options)


def new_indices(like: torch.Tensor, count: int, dtype: torch.dtype) -> torch.Tensor:
    """A kernel's output that torch goes on to index with, and so must not be garbage while precompiling."""
    return (like.new_zeros if current_precompilation.get() else like.new_empty)(count, dtype=dtype)


@contextmanager
def precompiling(load: bool = True) -> Iterator[Precompilation]:
    """Inside, kernels do not run, and so leave garbage. They compile side by side, and are ready on exit."""
    with ThreadPoolExecutor(min(_MAX_COMPILERS, os.cpu_count() or 1)) as compilers:
        precompilation = Precompilation(compilers)
        token = current_precompilation.set(precompilation)
        try:
            with triton.AsyncCompileMode(_WithLaunchers(compilers) if load else compilers):
                yield precompilation
        finally:
            current_precompilation.reset(token)
        precompilation.triton_kernels = {
            k.result() if hasattr(k, "result") else k for k in precompilation.triton_kernels
        }
        if load:
            for kernel in precompilation.triton_kernels:
                _ = kernel.run
        for build in precompilation.other_builds.values():
            build.result()


class _WithLaunchers:
    """Follows each Triton compile with the kernel's launcher, which a C compiler builds into Triton's cache.

    That may happen side by side. But all launchers are modules of one name, and a thread that imports one
    while another does may get the other's. So those are thrown away, and the real ones imported in turn.
    """

    def __init__(self, compilers: ThreadPoolExecutor) -> None:
        self._compilers, self._build_launcher = compilers, triton.runtime.driver.active.launcher_cls

    def submit(self, compile_kernel: Callable[[], Any]) -> Future[Any]:
        def compile_both() -> Any:
            kernel = compile_kernel()
            self._build_launcher(kernel.src, kernel.metadata)
            return kernel

        return self._compilers.submit(compile_both)
