"""Turing's settings, forced on whatever is there: float16, small tiles, software fp8, no async copies."""

import shutil

import pytest
import torch
from support.cuda_emulator import EmulatedKernel
from support.kernel_rig import BOUND, DEVICE, Rig, layer_spec, relative_error

from snugllm._ops.gpu import nvrtc
from snugllm._ops.gpu.info import GpuInfo
from snugllm._ops.gpu.ops import TritonOps
from snugllm._ops.packed import PackedMatrix
from snugllm._ops.reference.packed import dequantize

CASES = [(layer_spec(96, 2, 1, window=47), "fp8_per_token_head")]
if DEVICE == "cuda":
    CASES += [
        (layer_spec(256, window=70), "int8_per_token_head"),
        (layer_spec(512, 8, 1, k_eq_v=True), "int4_per_token_head"),
        (layer_spec(512, 8, 1, pairs=64), "float16"),
    ]


@pytest.fixture
def ops(gpu, monkeypatch):
    if DEVICE == "cuda":
        monkeypatch.setattr(nvrtc, "machine_code", nvrtc.portable_code)
    elif shutil.which("g++"):
        monkeypatch.setattr(nvrtc, "CudaKernel", EmulatedKernel)
    else:
        pytest.skip("emulating the CUDA kernels needs g++")
    return TritonOps(GpuInfo(75, gpu.multiprocessors, 64 * 1024, scratch_bytes=2**16), cuda=True)


@pytest.mark.parametrize(("spec", "fmt"), CASES)
def test_attention(ops, spec, fmt):
    runs = [(0, 0, 1), (1, 203, 1), (2, 0, 5), (3, 100, 35)]
    errors = Rig(spec, fmt, 4, 204, torch.float16).attention_errors(ops, runs)
    assert all(error < BOUND for error in errors), errors


def test_a_prefill_whose_peaks_rise_in_many_tiles_does_not_overflow(ops):
    rig = Rig(layer_spec(64, q_heads=4, kv_heads=1), "int8_per_token_head", 1, 320, torch.float16)
    rig.layer.query_norm.mul_(12)
    assert rig.attention_errors(ops, [(0, 300, 6)])[0] < BOUND


@pytest.mark.parametrize("rows", [1, 20])
def test_four_bit_weights(ops, rows):
    torch.manual_seed(0)
    words = torch.randint(-(2**31), 2**31, (96, 4096 // 8), dtype=torch.int32, device=DEVICE)
    matrix = PackedMatrix("uint4", words, 32, torch.rand(96, 4096 // 32, device=DEVICE).half() / 100)
    x = torch.randn(rows, 4096, device=DEVICE).half()
    assert relative_error(ops.linear(x, matrix), x.double() @ dequantize(matrix, torch.float64).T) < BOUND
