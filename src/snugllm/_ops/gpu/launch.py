"""Launches Triton kernels: chained to one another, or only rehearsed so that all compile at once."""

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

from snugllm._ops.gpu.card import Card

_MAX_COMPILERS = 16


@triton.jit
def await_inputs(CHAINED: tl.constexpr):
    """Let the next kernel start up, and wait for the previous one to finish.

    A decode step is hundreds of kernels of a few microseconds, so the gaps between them count. Before
    this call, a chained kernel must write nothing, and read nothing but weights.
    """
    if CHAINED:
        gdc_launch_dependents()
        gdc_wait()


@triton.jit
def await_inputs_alone(CHAINED: tl.constexpr):
    """The same, but the next kernel starts up only after the wait. It may read all that came before."""
    if CHAINED:
        gdc_wait()
        gdc_launch_dependents()


class Rehearsal:
    """The kernels that would have been launched."""

    def __init__(self, compilers: ThreadPoolExecutor) -> None:
        self._compilers = compilers
        self.triton_kernels: set[Any] = set()
        self.other_builds: dict[Callable[[], object], Future[object]] = {}

    def build(self, compile_kernel: Callable[[], object]) -> None:
        if compile_kernel not in self.other_builds:
            self.other_builds[compile_kernel] = self._compilers.submit(compile_kernel)


current_rehearsal: ContextVar[Rehearsal | None] = ContextVar("rehearsal", default=None)


def launch(card: Card, kernel: Any, grid: tuple[int, ...], *arguments: Any, **options: Any) -> None:
    """The kernel must take a constant CHAINED, and pass it to `await_inputs`."""
    options["CHAINED"] = options["launch_pdl"] = card.chains_kernels
    if (rehearsal := current_rehearsal.get()) is not None:
        rehearsal.triton_kernels.add(kernel.warmup(*arguments, grid=grid, **options))
    else:
        kernel[grid](*arguments, **options)


@contextmanager
def rehearsing(load: bool = True) -> Iterator[Rehearsal]:
    """Inside, kernels do not run, and so leave garbage. They compile side by side, and are ready on exit."""
    # A kernel is loaded onto its thread's GPU, and a new thread starts on the first.
    gpu = torch.cuda.current_device() if torch.cuda.is_initialized() else -1  # which leaves it unset
    threads = min(_MAX_COMPILERS, os.cpu_count() or 1)
    with ThreadPoolExecutor(threads, initializer=torch.cuda.set_device, initargs=(gpu,)) as compilers:
        rehearsal = Rehearsal(compilers)
        token = current_rehearsal.set(rehearsal)
        try:
            with triton.AsyncCompileMode(compilers):
                yield rehearsal
        finally:
            current_rehearsal.reset(token)
        rehearsal.triton_kernels = {
            k.result() if hasattr(k, "result") else k for k in rehearsal.triton_kernels
        }
        if load:  # asking for a kernel's launcher builds it, with a C compiler
            list(compilers.map(lambda kernel: kernel.run, rehearsal.triton_kernels))
        for build in rehearsal.other_builds.values():
            build.result()
