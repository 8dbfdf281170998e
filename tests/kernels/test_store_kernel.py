"""The fused cache write against the reference's."""

import pytest
import torch
from support.kernel_rig import BOUND, Rig, layer_spec, relative_error

from snugllm._config.cache_formats import FORMATS
from snugllm._ops.reference import ReferenceOps, read_rows

LAYERS = {
    "96": layer_spec(96, kv_heads=3, q_heads=3),
    "512 compact": layer_spec(512, kv_heads=1, k_eq_v=True),
}
RUNS = [(0, 40, 1), (1, 10, 13)]


@pytest.mark.parametrize("fmt", [name for name in FORMATS if name != "float32"])
@pytest.mark.parametrize("layer", LAYERS)
def test_the_kernel_writes_what_the_reference_writes_and_nothing_else(ops, layer, fmt):
    ours, theirs = (Rig(LAYERS[layer], fmt, 2, 48) for _ in range(2))
    batch = ours.batch(RUNS)
    _, (k, v) = ours.projections(batch)
    k[3], v[3] = 0, 0
    for rig, writer in (ours, ops), (theirs, ReferenceOps()):
        writer.store(rig.layer, batch, rig.rope(writer, batch), k, v)

    written = int((theirs.pool != 255).sum())
    assert int((ours.pool != theirs.pool).sum()) < written * 0.02  # a code's or a scale's last bit
    for slot, start, length in RUNS:
        found, expected = (
            read_rows(r.layer, slot, start, start + length, torch.float64) for r in (ours, theirs)
        )
        assert max(map(relative_error, found, expected)) < BOUND


@pytest.mark.parametrize("fmt", ["float16", "fp8_e4m3", "fp8_e5m2"])
def test_values_beyond_a_format_saturate(ops, fmt):
    rig = Rig(LAYERS["96"], fmt, 1, 16, norms=False, bases=False)
    batch = rig.batch([(0, 0, 1)])
    _, (k, v) = rig.projections(batch)
    ops.store(rig.layer, batch, rig.rope(ops, batch), k.fill_(1e6), v.fill_(-1e6))
    keys, values = read_rows(rig.layer, 0, 0, 1, torch.float64)
    largest = {"float16": 65504, "fp8_e4m3": 448, "fp8_e5m2": 57344}[fmt]
    assert (keys == largest).all() and (values == -largest).all()
