"""Kernel tests run for real where there is a GPU, and in Triton's interpreter elsewhere."""

import shutil
from dataclasses import replace

import pytest
import torch

pytest.importorskip("triton")

import triton.language as tl
from support.cuda_emulator import EmulatedKernel
from triton.runtime import interpreter

from snugllm._ops.gpu import nvrtc
from snugllm._ops.gpu.info import GpuInfo
from snugllm._ops.gpu.ops import TritonOps

HAS_GPU = torch.cuda.is_available()


@pytest.fixture(params=[pytest.param("gpu", marks=pytest.mark.gpu)] if HAS_GPU else ["interpreter"])
def gpu(request):
    """The interpreter gets a small GPU, so that a few programs fill it."""
    return GpuInfo.of(torch.device("cuda")) if HAS_GPU else GpuInfo(multiprocessors=3)


@pytest.fixture
def ops(gpu):
    return TritonOps(gpu)


@pytest.fixture(params=["triton", "cuda"])
def either_ops(request, gpu, monkeypatch):
    """With the portable kernels, and with those in CUDA C++."""
    if request.param == "cuda" and not HAS_GPU:
        if not shutil.which("g++"):
            pytest.skip("emulating the CUDA kernels needs g++")
        monkeypatch.setattr(nvrtc, "CudaKernel", EmulatedKernel)
    return TritonOps(gpu, cuda=request.param == "cuda")


@pytest.fixture(autouse=True)
def remembered_types(monkeypatch):
    """The interpreter spends a third of its time on working out the same few types."""
    if HAS_GPU:
        return
    make, to_numpy, known = tl.block_type.__init__, interpreter._get_np_dtype, {}

    def make_once(self, element_ty, shape):
        if (key := (element_ty.name, *shape)) not in known:
            make(self, element_ty, shape)
            known[key] = vars(self).copy()
        vars(self).update(known[key])

    def to_numpy_once(dtype):
        if dtype.name not in known:
            known[dtype.name] = to_numpy(dtype)
        return known[dtype.name]

    monkeypatch.setattr(tl.block_type, "__init__", make_once)
    monkeypatch.setattr(interpreter, "_get_np_dtype", to_numpy_once)


@pytest.fixture(autouse=True)
def quicker_interpreter(monkeypatch):
    """It patches triton.language anew at every call of a helper. Once a module and launch is enough."""
    patch, launch, patched = interpreter._patch_lang, interpreter.GridExecutor.__call__, set()

    def patch_once(function):
        if function.__module__ not in patched:
            patched.add(function.__module__)
            return patch(function)

    def launch_afresh(*arguments, **options):
        patched.clear()
        return launch(*arguments, **options)

    monkeypatch.setattr(interpreter, "_patch_lang", patch_once)
    monkeypatch.setattr(interpreter.GridExecutor, "__call__", launch_afresh)
    builder = interpreter.interpreter_builder  # its overflow checks are worked out, and then never asserted
    monkeypatch.setattr(builder, "options", replace(builder.options, sanitize_overflow=False))
