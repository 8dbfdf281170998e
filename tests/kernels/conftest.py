"""Kernel tests run for real where there is a GPU, and in Triton's interpreter elsewhere."""

import shutil

import pytest
import torch

pytest.importorskip("triton")

from support.cuda_emulator import EmulatedKernel

from snugllm._ops.gpu import nvrtc
from snugllm._ops.gpu.card import Card
from snugllm._ops.gpu.ops import TritonOps

HAS_GPU = torch.cuda.is_available()


@pytest.fixture(params=[pytest.param("gpu", marks=pytest.mark.gpu)] if HAS_GPU else ["interpreter"])
def card(request):
    """The interpreter gets a small card, so that a few programs fill it."""
    return Card.of(torch.device("cuda")) if HAS_GPU else Card(multiprocessors=3)


@pytest.fixture
def ops(card):
    return TritonOps(card)


@pytest.fixture(params=["triton", "cuda"])
def either_ops(request, card, monkeypatch):
    """With the portable kernels, and with those in CUDA C++."""
    if request.param == "cuda" and not HAS_GPU:
        if not shutil.which("g++"):
            pytest.skip("emulating the CUDA kernels needs g++")
        monkeypatch.setattr(nvrtc, "CudaKernel", EmulatedKernel)
    return TritonOps(card, cuda=request.param == "cuda")
