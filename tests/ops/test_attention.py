from dataclasses import replace

import numpy as np
import pytest
import torch
from support.kernel_rig import in_random_bases, relative_error, shuffled_pool, storable

from snugllm._config.cache_formats import FORMATS
from snugllm._config.model.spec import LayerSpec, ModelSpec, RopeSpec
from snugllm._kv_cache.layout import NULL_SLAB, plan_layout
from snugllm._ops.batch import Chunk, InputBatch
from snugllm._ops.layer_cache import AttentionLayer, LayerCache
from snugllm._ops.reference import ReferenceOps, attention, read_rows

EPS = 1e-6
SLOTS, LENGTH = 4, 96


def rope(pairs, distance):
    return RopeSpec(tuple(0.7**pair for pair in range(pairs)), distance)


LAYERS = {
    "plain": LayerSpec(4, 2, 32, rope(16, 16), 0.2, 8),
    "partial rope": LayerSpec(2, 2, 48, rope(12, 12), 0.2, 8),
    "sliding": LayerSpec(4, 1, 32, rope(16, 16), 0.2, 8, window=20),
    "k_eq_v": LayerSpec(4, 2, 64, rope(8, 32), 0.2, 8, k_eq_v=True),
}


class Rig:
    """The middle layer of three, on a pool that starts as NaN and has its slabs shuffled."""

    def __init__(self, spec, fmt="float32", compact=True):
        torch.manual_seed(0)
        model = ModelSpec("gemma4", (spec,) * 3, 8, 8, LENGTH, EPS, "silu", True, "float32")
        self.layout = plan_layout(model, FORMATS[fmt], compact)
        self.pool, self.tables = shuffled_pool(self.layout, SLOTS, LENGTH)
        norms = torch.rand(2, spec.head_dim, dtype=torch.float64) + 0.5
        cache = in_random_bases(LayerCache.of(self.pool, self.layout, 1, self.tables))
        self.spec, self.ops = spec, ReferenceOps()
        self.layer = AttentionLayer(spec, cache, EPS, *norms, value_norm=True)
        self.q, self.k, self.v = (
            torch.randn(SLOTS, LENGTH, heads * spec.head_dim, dtype=torch.float64)
            for heads in (spec.q_heads, spec.kv_heads, spec.kv_heads)
        )
        if spec.k_eq_v:
            self.v = self.k

    def attend(self, runs, store=True):
        """Run (slot, start, length) runs. Those of one token must come first."""
        slots = np.array([slot for slot, _, length in runs for _ in range(length)], np.int32)
        positions = np.array([start + i for _, start, length in runs for i in range(length)], np.int32)
        first_rows = np.cumsum([0] + [length for *_, length in runs]).tolist()
        chunks = [Chunk(slot, row, *rest) for (slot, *rest), row in zip(runs, first_rows, strict=False)]
        long = tuple(chunk for chunk in chunks if chunk.length > 1)
        at = torch.from_numpy(slots), torch.from_numpy(positions)
        batch = InputBatch(torch.zeros(len(slots)), *at, chunks=long)
        table = self.ops.rope_table(batch.positions, torch.tensor(self.spec.rope.frequencies), 1.0)
        kv = (self.k[at], self.v[at]) if store else None
        return self.ops.attend(self.layer, batch, table, self.q[at], kv), slots, positions

    def finished(self, raw, weight, turned=True):
        x = raw.unflatten(-1, (-1, self.spec.head_dim))
        x = x / (x.square().mean(-1, keepdim=True) + EPS).sqrt() * weight
        for pair, frequency in enumerate(self.spec.rope.frequencies if turned else ()):
            other = pair + self.spec.rope.pair_distance
            spin = torch.exp(1j * frequency * torch.arange(LENGTH, dtype=torch.float64))[:, None]
            point = torch.complex(x[..., pair], x[..., other]) * spin
            x[..., pair], x[..., other] = point.real, point.imag
        return x

    def check(self, runs):
        """Compare each row with the formula, on the rows that the cache holds."""
        queries = self.finished(self.q, self.layer.query_norm)
        starts = [start for _, start, length in runs for _ in range(length)]
        for output, slot, position, start in zip(*self.attend(runs), starts, strict=True):
            first = max(position + 1 - (self.spec.window or LENGTH), 0)
            # A chunk's rows read what its first row does, and its later tokens as recent ones.
            pieces = [
                (0, start + 1),
                *((at, min(at + 32, position + 1)) for at in range(start + 1, position + 1, 32)),
            ]
            if self.layer.cache.precise is None:
                pieces = [(0, position + 1)]
            keys, values = (
                torch.cat(rows)[first:].repeat_interleave(self.spec.q_heads // self.spec.kv_heads, dim=1)
                for rows in zip(
                    *(read_rows(self.layer, slot, *piece, torch.float64) for piece in pieces), strict=True
                )
            )
            scores = torch.einsum("hd,thd->ht", queries[slot, position], keys) * self.spec.score_scale
            expected = torch.einsum("ht,thd->hd", scores.softmax(-1), values).flatten()
            torch.testing.assert_close(output, expected, atol=2e-5, rtol=0)


@pytest.mark.parametrize(("kind", "fmt"), storable(LAYERS))
def test_ragged_batches_match_the_formula(kind, fmt):
    rig = Rig(LAYERS[kind], fmt)
    rig.check([(0, 0, 1), (1, 0, 15), (2, 0, 19), (3, 0, 37)])
    rig.check([(2, 19, 1), (0, 1, 1), (1, 15, 1), (3, 37, 23)])
    rig.check([(1, 16, 1), (3, 60, 1), (3, 61, 1), (0, 2, 1), (2, 20, 1)])


def test_only_the_first_16_and_the_newest_32_tokens_are_read_in_8_bits():
    rig = Rig(LAYERS["plain"], "int4_recent_int8")
    rig.attend([(0, 0, LENGTH)])
    _, values = read_rows(rig.layer, 0, 0, 71, torch.float64)
    errors = (values - rig.finished(rig.v[0], 1, turned=False)[:71]).square().mean((1, 2)).sqrt()
    assert (errors < 0.02).tolist() == [True] * 16 + [False] * 23 + [True] * 32
    assert errors.max() < 0.2


@pytest.mark.parametrize("kind", ["plain", "sliding"])
def test_small_memory_budgets_change_nothing(kind, monkeypatch):
    monkeypatch.setattr(attention, "_GATHERED_VALUES", 3000)
    monkeypatch.setattr(attention, "_SCORES", 1000)
    rig = Rig(LAYERS[kind])
    rig.check([(0, 0, 9), (1, 0, 3), (2, 0, 10), (3, 0, 50)])
    rig.check([(0, 9, 1), (1, 3, 1), (2, 10, 1), (3, 50, 40)])
    rig.check([(3, 90, 1), (1, 4, 1), (0, 10, 1), (2, 11, 1)])


@pytest.mark.parametrize("compact", [True, False])
@pytest.mark.parametrize("kind", LAYERS)
def test_the_cache_holds_normed_and_turned_rows(kind, compact):
    rig = Rig(LAYERS[kind], compact=compact)
    assert rig.layer.cache.group.compact == (compact and kind == "k_eq_v")
    rig.attend([(2, 0, LENGTH)])
    keys, values = read_rows(rig.layer, 2, 0, LENGTH, torch.float64)
    torch.testing.assert_close(keys, rig.finished(rig.k, rig.layer.key_norm)[2], atol=5e-5, rtol=0)
    torch.testing.assert_close(values, rig.finished(rig.v, 1.0, turned=False)[2], atol=1e-6, rtol=0)


@pytest.mark.parametrize("kind", LAYERS)
def test_a_basis_is_undone_on_the_way_out(kind):
    rig = Rig(LAYERS[kind], "int8_per_token_head")
    rig.attend([(2, 0, LENGTH)])
    keys, values = read_rows(rig.layer, 2, 0, LENGTH, torch.float64)
    assert relative_error(keys, rig.finished(rig.k, rig.layer.key_norm)[2]) < 0.01
    assert relative_error(values, rig.finished(rig.v, 1.0, turned=False)[2]) < 0.01


def test_channel_scales_bring_values_within_the_range_of_unscaled_fp8():
    rig = Rig(LAYERS["plain"], "fp8_e4m3")
    rig.v *= 1e4
    rig.layer = replace(rig.layer, cache=rig.layer.cache.with_channel_scales(0.01, 200.0), value_norm=False)
    rig.attend([(1, 0, 20)])
    assert relative_error(read_rows(rig.layer, 1, 0, 20, torch.float64)[1].flatten(1), rig.v[1, :20]) < 0.03


def test_columns_behind_the_window_are_never_read():
    rig = Rig(LAYERS["sliding"])
    tokens = rig.layer.cache.group.slab_tokens
    start = 2 * tokens + 19
    rig.attend([(0, 0, start), (1, 0, start)])
    rig.tables[0][:, :2] = NULL_SLAB  # still full of NaN
    rig.check([(0, start, 1), (2, 0, 1), (1, start, 30)])


@pytest.mark.parametrize("fmt", ["bfloat16", "int4_per_token_head"])
def test_a_write_touches_only_its_own_rows(fmt):
    rig = Rig(LAYERS["k_eq_v"], fmt)
    rig.attend([(1, 0, 5)])
    cache, slab = rig.layer.cache, rig.tables[0][1, 0]
    for plane in cache.keys, cache.values, cache.key_scales, cache.value_scales:
        if plane is not None:
            written = plane[slab, :, :5].view(torch.uint8)
            assert (written != 255).any()
            written.fill_(255)
    assert (rig.pool == 255).all()


def test_a_kv_shared_layer_reads_and_never_writes():
    rig = Rig(LAYERS["k_eq_v"], "int8_per_token_head")
    first = rig.attend([(0, 0, 20)])[0]
    before = rig.pool.clone()
    rig.layer = replace(rig.layer, spec=replace(rig.spec, kv_source=1))
    assert torch.equal(rig.attend([(0, 0, 20)], store=False)[0], first)
    assert torch.equal(rig.pool, before)


def test_a_batch_of_no_rows():
    rig = Rig(LAYERS["plain"])
    assert rig.attend([], store=False)[0].shape == (0, 128)
