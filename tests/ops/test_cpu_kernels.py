"""The CPU's C kernels against float64 arithmetic."""

import logging
import shutil

import pytest
import torch
from support.kernel_rig import DEVICE, Rig, layer_spec, relative_error, storable

from snugllm._ops import cpu
from snugllm._ops.cpu.build import native_library
from snugllm._ops.cpu.native import NativeOps
from snugllm._ops.reference import ReferenceOps

LAYERS = {
    "plain": layer_spec(64, q_heads=9, kv_heads=3),
    "partly turned": layer_spec(80, q_heads=2, kv_heads=1, pairs=21),
    "sliding": layer_spec(96, q_heads=2, kv_heads=2, window=47),
    "window within a tile": layer_spec(16, window=3),
    "compact": layer_spec(512, q_heads=8, kv_heads=1, k_eq_v=True),
}
RUNS = [(0, 0, 1), (1, 7, 1), (2, 16, 1), (3, 203, 1), (4, 54, 1), (5, 119, 19)]
on_the_cpu = pytest.mark.skipif(DEVICE != "cpu", reason="the rig's tensors are on the GPU")


@pytest.fixture
def ops():
    if not shutil.which("gcc"):
        pytest.skip("needs GCC")
    torch.manual_seed(0)
    ops = cpu.fastest_ops()
    assert isinstance(ops, NativeOps)
    return ops


@on_the_cpu
@pytest.mark.parametrize(("layer", "fmt"), storable(LAYERS))
def test_ragged_batches(ops, layer, fmt):
    rig = Rig(LAYERS[layer], fmt, len(RUNS), 204, torch.float32, norms=layer != "plain")
    assert all(error < 1e-5 for error in rig.attention_errors(ops, RUNS))


@on_the_cpu
@pytest.mark.parametrize("fmt", ["float32", "int8_per_token_head", "int4_recent_int8"])
@pytest.mark.parametrize("layer", LAYERS)
def test_a_token_and_its_drafts_each_see_what_they_would_alone(ops, layer, fmt):
    runs = [(slot, start, 9) for slot, start in enumerate([0, 11, 30, 44, 195])]
    rig = Rig(LAYERS[layer], fmt, len(runs), 204, torch.float32)
    assert all(error < 1e-5 for error in rig.attention_errors(ops, runs, drafts=True))


@on_the_cpu
def test_a_16_bit_model_and_steep_scores(ops):
    rig = Rig(LAYERS["sliding"], "int8_per_token_head", len(RUNS), 204)
    rig.layer.query_norm.mul_(100)
    assert all(error < 5e-3 for error in rig.attention_errors(ops, RUNS))


@on_the_cpu
def test_a_nan_stays_in_its_own_row(ops):
    rig = Rig(LAYERS["plain"], "float32", 2, 16, torch.float32)
    batch = rig.batch([(0, 0, 1), (1, 0, 1)])
    q, kv = rig.projections(batch)
    q[0] = torch.nan
    output = ops.attend(rig.layer, batch, rig.rope(ops, batch), q, kv)
    assert output[0].isnan().all()
    assert output[1].isfinite().all()


@pytest.mark.parametrize("shape", [(5, 96), (3, 2, 100), (300, 64)])
@pytest.mark.parametrize("size", [1e-4, 1, 1e4])
def test_norms(ops, size, shape):
    x, weight = torch.randn(shape) * size, torch.randn(shape[-1])
    assert relative_error(ops.norm(x, weight, 1e-6), ReferenceOps().norm(x.double(), weight, 1e-6)) < 1e-6


@pytest.mark.parametrize("activation", ["silu", "gelu_tanh"])
@pytest.mark.parametrize("width", [24, 25])
def test_gated_products_of_every_size(ops, width, activation):
    x = torch.cat([torch.linspace(-12, 12, 999), torch.tensor([-1e12, -200, 0, 200, 1e12])])[:, None]
    weight = torch.rand(2 * width, 1) + 0.5
    expected = ReferenceOps().gated_linear(x.double(), weight.double(), activation)
    found = ops.gated_linear(x, weight, activation)
    torch.testing.assert_close(found.double(), expected, rtol=1e-6, atol=1e-5)


@pytest.mark.parametrize("compiler", ["no-such-compiler", "false"])
def test_pytorch_serves_without_a_compiler(compiler, monkeypatch, caplog):
    monkeypatch.setenv("CC", compiler)
    monkeypatch.setattr(cpu, "native_library", native_library.__wrapped__)
    monkeypatch.setattr(logging.getLogger("snugllm"), "propagate", True)
    with caplog.at_level(logging.INFO, "snugllm"):
        assert type(cpu.fastest_ops()) is cpu.CpuOps
    assert "need GCC" in caplog.text
