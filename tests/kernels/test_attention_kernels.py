"""Attention kernels against float64 arithmetic on the same stored codes."""

import itertools
import operator
from dataclasses import replace

import pytest
import torch
from support.kernel_rig import BOUND, DEVICE, Rig, layer_spec, relative_error

from snugllm._ops.batch import InputBatch
from snugllm._ops.gpu.decode.cuda_decode import CudaDecode
from snugllm._ops.gpu.decode.kv_splits import Demand, plan_splits
from snugllm._ops.gpu.ops import TritonOps

RECENT, THREE_BITS = "int4_recent_int8", "int3_recent_int8"
FORMATS = ["bfloat16", "int8_per_token_head", "int4_per_token_head", "fp8_per_token_head"]
RARER_FORMATS = ["float16", "fp8_e4m3", "fp8_e5m2"]
LAYERS = {
    "64": layer_spec(64, q_heads=9, kv_heads=3),
    "80 half turned": layer_spec(80, q_heads=2, kv_heads=1, pairs=20),
    "96": layer_spec(96, q_heads=2, kv_heads=2, window=47),
    "128 group of 12": layer_spec(128, q_heads=12, kv_heads=1),
    "192": layer_spec(192, q_heads=2, kv_heads=1),
    "256 sliding": layer_spec(256, window=70),
    "512": layer_spec(512, q_heads=2, kv_heads=1, pairs=64),
    "512 compact": layer_spec(512, q_heads=8, kv_heads=1, k_eq_v=True),
    "32": layer_spec(32),
}
# Decode rows, then chunks: fresh and continued, on and off every border.
RUNS = [(0, 0, 1), (1, 15, 1), (2, 16, 1), (3, 203, 1), (4, 0, 3), (5, 119, 11)]
LONG_RUNS = [(0, 0, 1), (1, 4999, 1), (2, 1024, 1), (3, 333, 1), (4, 0, 1500), (5, 3001, 1300)]

if DEVICE == "cuda":
    CASES = [
        *itertools.product(LAYERS, FORMATS),
        *itertools.product(["96", "256 sliding", "512 compact"], [RECENT]),
        *itertools.product(["96", "512 compact"], [*RARER_FORMATS, THREE_BITS]),
    ]
else:  # every layer and every format once, and Gemma's own layers in both integer formats
    CASES = [*zip(LAYERS, itertools.cycle([*FORMATS[::-1], *RARER_FORMATS]))]
    CASES = sorted(
        {
            *CASES,
            *itertools.product(["256 sliding", "512 compact"], FORMATS[1:3]),
            ("96", FORMATS[2]),
            ("96", THREE_BITS),
        }
    )


@pytest.fixture
def ops(either_ops):
    return either_ops


@pytest.mark.parametrize(("layer", "fmt"), CASES)
def test_ragged_batches_match_float64(ops, layer, fmt):
    dtype = torch.float16 if fmt == "float16" else torch.bfloat16
    for runs in [RUNS, LONG_RUNS] if DEVICE == "cuda" else [RUNS]:
        length = max(start + count for _, start, count in runs)
        rig = Rig(LAYERS[layer], fmt, len(runs), length, dtype, norms=layer != "64")
        errors = rig.attention_errors(ops, runs)
        assert all(error < BOUND for error in errors), errors


# Wide and narrow runs, in one block of columns and in several.
DRAFT_CASES = [
    (layer_spec(64, q_heads=6, kv_heads=2, window=47), "fp8_per_token_head", 4),
    (layer_spec(256, q_heads=7, kv_heads=1), RECENT, 6),
    (layer_spec(32, q_heads=2, kv_heads=1, window=70), RECENT, 5),
]
DRAFT_STARTS = [0, 43, 94]
if DEVICE == "cuda":
    DRAFT_CASES += [
        *((LAYERS["512 compact"], fmt, 5) for fmt in [*FORMATS, RECENT, THREE_BITS]),
        *((LAYERS["512 compact"], FORMATS[1], query_len) for query_len in (2, 9)),
        *itertools.product([LAYERS["256 sliding"]], [FORMATS[1], RECENT], [5, 9]),
    ]
    DRAFT_STARTS += [12, 15, 31, 47, 48, 1023, 4999]


@pytest.mark.parametrize(("spec", "fmt", "query_len"), DRAFT_CASES)
def test_a_token_and_its_drafts_each_see_what_they_would_alone(ops, spec, fmt, query_len):
    runs = [(slot, start, query_len) for slot, start in enumerate(DRAFT_STARTS)]
    errors = Rig(spec, fmt, len(runs), max(DRAFT_STARTS) + query_len).attention_errors(ops, runs, drafts=True)
    assert all(error < BOUND for error in errors), errors


LONE_CASES = [
    (layer_spec(32, q_heads=4, kv_heads=2), "int8_per_token_head", 1),
    (layer_spec(32, q_heads=2, kv_heads=1, window=150), RECENT, 3),
]
if DEVICE == "cuda":
    LONE_CASES += itertools.product(
        [LAYERS["256 sliding"], LAYERS["512 compact"]], [*FORMATS[:3], RECENT], [1, 5]
    )


@pytest.mark.parametrize("either_ops", ["cuda"], indirect=True)
@pytest.mark.parametrize(("spec", "fmt", "query_len"), LONE_CASES)
def test_a_lone_run_is_cut_as_a_plan_would_cut_it(ops, monkeypatch, spec, fmt, query_len):
    starts = [0, 63, 150, 333, *[2100, 9000] * (DEVICE == "cuda")]
    rig = Rig(spec, fmt, 2, max(starts) + query_len)
    rig.fill([(1, 0, max(starts) + query_len)])
    demand = CudaDecode.demand
    for start in starts:
        batch = replace(rig.batch([(1, start, query_len)]), chunks=(), query_len=query_len)
        inputs = rig.rope(ops, batch), rig.projections(batch)[0], None
        unplanned = ops.attend(rig.layer, batch, *inputs)
        with monkeypatch.context() as patch:
            patch.setattr(CudaDecode, "demand", lambda *a: demand(*a)._replace(cuts_lone_run=False))
            assert torch.equal(ops.attend(rig.layer, replace(batch), *inputs), unplanned), start


def test_a_run_of_very_many_splits_is_merged_in_batches(ops, gpu):
    ops = TritonOps(replace(gpu, multiprocessors=max(gpu.multiprocessors, 14)), ops._cuda)
    rig = Rig(layer_spec(32, q_heads=2, kv_heads=1), "int8_per_token_head", 1, 2600)
    errors = rig.attention_errors(ops, [(0, 2599, 1)])
    assert all(error < BOUND for error in errors), errors


@pytest.mark.parametrize("edge_grains", [0, 4, 20])
@pytest.mark.parametrize("window", [None, 300])
def test_kv_splits_cover_each_context_once(gpu, window, edge_grains):
    starts = [0, 14, 90, 2000, 700]
    positions = torch.tensor(
        [start + row for start in starts for row in range(3)], dtype=torch.int32, device=DEVICE
    )
    batch = InputBatch(positions, positions * 0, positions, query_len=3)
    plan = plan_splits(gpu, batch, window, Demand(24, edge_grains))
    for start, (first, count) in zip(starts, plan.by_run.tolist(), strict=True):
        begins, ends = plan.splits[first : first + count, 2:4].T.tolist()
        assert (begins[0], ends[-1]) == (max(start + 1 - (window or 9999), 0), start + 3)
        assert begins[1:] == ends[:-1] and all(map(operator.lt, begins, ends))
    assert count > 1 and not plan.splits[first + count :, 3].any()


def test_contexts_that_overflow_the_scratch_take_several_passes(gpu):
    ops = TritonOps(replace(gpu, scratch_bytes=2**16))
    rig = Rig(LAYERS["64"], "int8_per_token_head", 4, 256, norms=False)
    errors = rig.attention_errors(ops, [(0, 0, 4), (1, 3, 5), (2, 100, 6), (3, 250, 6)])
    assert all(error < BOUND for error in errors), errors


@pytest.mark.parametrize("layer", ["96", "512 compact", *["256 sliding", "512"] * (DEVICE == "cuda")])
def test_a_context_in_pieces_gives_the_same_bits_as_whole(ops, gpu, layer):
    start, length = (3001, 1300) if DEVICE == "cuda" else (119, 11) if layer == "512 compact" else (30, 70)
    rig = Rig(LAYERS[layer], "int8_per_token_head", 1, start + length)
    rig.fill([(0, 0, start + length)])
    batch = rig.batch([(0, start, length)])
    arguments = rig.layer, batch, rig.rope(ops, batch), rig.projections(batch)[0], None
    in_pieces = TritonOps(replace(gpu, scratch_bytes=1), ops._cuda)
    assert torch.equal(in_pieces.attend(*arguments), ops.attend(*arguments))


@pytest.mark.parametrize("either_ops", ["cuda"], indirect=True)
@pytest.mark.parametrize(
    ("dim", "fmt"), [(32, "bfloat16"), (64, "bfloat16"), (256, "bfloat16"), (256, FORMATS[1])]
)
def test_long_and_short_jobs_follow_each_other(ops, gpu, dim, fmt):
    """On Hopper a long job's queries and wide results take other ways. The stages wrap around after two."""
    length = 43 * gpu.multiprocessors
    rig = Rig(layer_spec(dim, q_heads=2, kv_heads=1, window=1100), fmt, 3, 1100 + length)
    errors = rig.attention_errors(ops, [(0, 1100, length), (1, 0, length), (2, 0, 70)])
    assert all(error < BOUND for error in errors), errors


@pytest.mark.parametrize("either_ops", ["cuda"], indirect=True)
@pytest.mark.parametrize("layer", ["96", "256 sliding"])
def test_hopper_reads_16_bit_rows_in_place_where_slabs_are_whole_rows(ops, gpu, layer):
    """From windows that begin in mid-slab, up to rows that are still NaN. Both pools share the ops."""
    for padding in 0, 128:
        rig = Rig(replace(LAYERS[layer], window=100), "bfloat16", 3, 200, slab=(48, padding))
        errors = rig.attention_errors(ops, [(0, 120, 24), (1, 170, 3), (2, 0, 2)])
        assert all(error < BOUND for error in errors), errors
        assert ops.attention(rig.layer, rig.dtype).prefill.reads_in_place == (gpu.hopper and not padding)


def test_the_largest_float16_values_stay_finite_through_decode(ops):
    spec = layer_spec(32, q_heads=8, kv_heads=1)
    rig = Rig(spec, "fp8_per_token_head", 1, 256, torch.float16, norms=False, bases=False)
    history = rig.batch([(0, 0, 256)])
    k, v = rig.projections(history)[1]
    ops.store(rig.layer, history, rig.rope(ops, history), k, v.fill_(65504))
    for position in 60, 130, 255:
        batch = rig.batch([(0, position, 1)])
        out = ops.attend(rig.layer, batch, rig.rope(ops, batch), rig.projections(batch)[0], None)
        assert out.isfinite().all() and out.min() > 65000


@pytest.mark.parametrize(("fmt", "scratch_bytes"), [(RECENT, 2**20), (THREE_BITS, 1)])
def test_chunks_read_only_sinks_and_recent_rows_from_precise_copies(ops, gpu, fmt, scratch_bytes):
    """The borders between the two fall inside a warp's rows. One context is too short for any old row."""
    ops = TritonOps(replace(gpu, scratch_bytes=scratch_bytes), ops._cuda)
    rig = Rig(layer_spec(256, q_heads=2, kv_heads=2, window=70), fmt, 3, 128)
    errors = rig.attention_errors(ops, [(0, 37, 3), (1, 59, 3), (2, 110, 5)])
    assert all(error < BOUND for error in errors), errors


@pytest.mark.parametrize("fmt", ["int8_per_token_head", "int4_per_token_head"])
@pytest.mark.parametrize("size", [0, 1e-3, 1e4])
def test_prefill_keeps_values_of_any_size(ops, fmt, size):
    """Hopper unpacks in float16, whose range the stored rows may leave."""
    rig = Rig(layer_spec(256, q_heads=1, kv_heads=1), fmt, 1, 16, norms=False)
    batch = rig.batch([(0, 0, 3)])
    q, (k, v) = rig.projections(batch)
    found, expected = rig.found_and_expected(ops, batch, q, (k, v.fill_(size)))
    assert (found - expected).norm() <= BOUND * expected.norm() + 1e-6


def test_prefill_tells_keys_apart_that_lie_far_off_centre(ops):
    """Calibration reflects the keys' mean onto the ones, where `low` takes it. Queries point that way too."""
    spec = layer_spec(256, q_heads=1, kv_heads=1)
    spec = replace(spec, rope=replace(spec.rope, frequencies=(0.0,) * 128))
    rig = Rig(spec, "int8_per_token_head", 1, 48, norms=False)
    mean, (scales, householder) = torch.randn(256, device=DEVICE).sign(), rig.layer.cache.key_basis[0]
    scales.fill_(1)
    householder.copy_(torch.nn.functional.normalize(mean - 1, dim=0) * 2**0.5)
    q, (k, v) = rig.projections(batch := rig.batch([(0, 0, 48)]))
    q, k = (q + mean).to(q.dtype), (k + 4 * mean).to(k.dtype)
    found, expected = rig.found_and_expected(ops, batch, q, (k, v))
    assert relative_error(found, expected) < BOUND


@pytest.mark.parametrize(
    ("spec", "run"), [(LAYERS["64"], (0, 300, 12)), (layer_spec(512, 2, 1, k_eq_v=True), (0, 190, 4))]
)
def test_a_prefill_whose_peaks_rise_in_many_tiles_does_not_overflow(ops, spec, run):
    rig = Rig(spec, "int8_per_token_head", 1, 320)
    rig.layer.query_norm.mul_(12)
    assert rig.attention_errors(ops, [run])[0] < BOUND


@pytest.mark.parametrize("fmt", FORMATS[1:])
def test_scores_that_grow_steeply_do_not_overflow(ops, fmt):
    """They also magnify any rounding of the unpacked keys."""
    rig = Rig(LAYERS["256 sliding"], fmt, 2, 160)
    rig.layer.query_norm.mul_(12)
    errors = rig.attention_errors(ops, [(0, 150, 1), (1, 120, 12)])
    assert all(error < BOUND for error in errors), errors


def test_drafts_whose_peaks_rise_in_many_tiles_do_not_overflow(ops):
    spec, fmt, _ = DRAFT_CASES[1]
    rig = Rig(spec, fmt, 2, 256)
    rig.layer.query_norm.mul_(8)
    errors = rig.attention_errors(ops, [(0, 250, 5), (1, 3, 5)], drafts=True)
    assert all(error < BOUND for error in errors), errors


@pytest.mark.parametrize("window", [47, None])
def test_rows_of_a_block_see_all_of_it(ops, window):
    rig = Rig(layer_spec(64, q_heads=4, kv_heads=1, window=window), "int4_per_token_head", 3, 256)
    errors = rig.attention_errors(ops, [(0, 9, 1), (1, 0, 3), (2, 54, 70)], blocks=((54, 58), (59, 122)))
    assert all(error < BOUND for error in errors), errors
