"""What the pool held before, and where in it a request lands, never shows in an answer."""

from hashlib import sha256

import numpy as np
import pytest
import torch
from support.engines import engine_options, fill_pool, generate, on_both_runners, open_engine, spare_jax
from support.random_models import random_tokens
from support.tiny import MAX_MODEL_LEN, POOL_BYTES, tiny_model, user_says

from snugllm import LLM, SamplingParams
from snugllm._engine.startup import plan_setup
from snugllm._kv_cache.capacity import budget_for
from snugllm._kv_cache.layout import NULL_SLAB

INT8 = "int8_per_token_head"
NAN_BYTE = 0xFF  # NaN in every float type, and so in every scale


def record_writes(runner, monkeypatch):
    """A list that gains, after each step, a digest of the codes and scales at the positions that it ran."""
    digests, submit = [], runner.submit

    def recording(step):
        wait = submit(step)
        slots, digest = step.slots.repeat(step.counts), sha256()
        positions = np.concatenate(
            [np.arange(*run) for run in zip(step.starts, step.starts + step.counts, strict=True)]
        )
        for cache in runner.pool.caches:
            columns, offsets = divmod(positions, cache.group.slab_tokens)
            slabs = cache.table[slots.tolist(), columns.tolist()].long()
            for plane in (cache.keys, cache.values, cache.key_scales, cache.value_scales):
                if plane is not None:
                    digest.update(plane[slabs, :, offsets.tolist()].cpu().numpy().tobytes())
        digests.append(digest.digest())
        return wait

    monkeypatch.setattr(runner, "submit", recording)
    return digests


@pytest.mark.parametrize(
    ("kv_cache_dtype", "slots", "caching"),
    [
        (INT8, 4, True),
        (INT8, 6, False),
        ("int4_per_token_head", 8, False),
        ("fp8_per_token_head", 6, True),
        ("fp8_e4m3", 8, True),
        ("fp8_e5m2", 4, False),
    ],
)
def test_the_first_batch_answers_and_writes_as_later_ones_do(
    device, kv_cache_dtype, slots, caching, monkeypatch
):
    llm = LLM(
        tiny_model("gemma4-shared"),
        device=device,
        kv_cache_dtype=kv_cache_dtype,
        max_num_seqs=slots,
        enable_prefix_caching=caching,
        max_model_len=MAX_MODEL_LEN,
        kv_cache_memory_bytes=POOL_BYTES,
    )
    starts = range(100, 820, 15)
    chats = [user_says(f"Continue: {n}, {n + 1}, {n + 2}") for n in starts]
    digests = record_writes(llm._engine.runner, monkeypatch)
    written = []
    for turn in range(4):
        if turn == 3:
            llm.reset_prefix_cache()  # so that it has the same rows to write as the first
        outputs = llm.chat(chats, SamplingParams(temperature=0, max_tokens=4), use_tqdm=False)
        assert [output.outputs[0].text for output in outputs] == [f"{n + 3}," for n in starts]
        written.append(digests.copy())
        digests.clear()
    assert written[0] == written[3]


@on_both_runners
@pytest.mark.parametrize("kv_cache_dtype", ["auto", INT8])
def test_a_pool_of_nans_flooded_to_the_brim_answers_as_a_fresh_one(dense, device, kv_cache_dtype):
    if kv_cache_dtype == INT8:
        spare_jax(device)
    options = {"kv_cache_dtype": kv_cache_dtype, "enable_prefix_caching": False}
    layout = plan_setup(engine_options(dense.folder, device, **options)).layout
    options |= {"max_model_len": 200, "kv_cache_memory_bytes": budget_for(layout, 200, requests=3)}
    longest_slab = max(group.slab_tokens for group in layout.groups)
    probes = [random_tokens(20 + extra, seed=extra) for extra in range(longest_slab)]
    with open_engine(dense.folder, device, **options) as engine:
        fill_pool(engine, 0)
        fresh = generate(engine, probes, 2)
        assert all(answer.finish_reason == "length" for answer in fresh)

        fill_pool(engine, NAN_BYTE)
        assert generate(engine, probes, 2) == fresh
        generate(engine, [random_tokens(4, seed) for seed in range(6)], 130)
        assert engine.stats().preemptions > 0  # which happens only when no slab is free
        assert generate(engine, probes, 2) == fresh


def test_a_request_touches_only_its_own_slabs_and_padding_only_the_null_slab(kv_shared, device):
    with open_engine(kv_shared.folder, device, kv_cache_dtype=INT8) as engine, torch.inference_mode():
        pool = engine.runner.pool
        pool.slabs.fill_(NAN_BYTE)
        generate(engine, [random_tokens(20, seed) for seed in range(3)], 3)
        touched = set((pool.slabs != NAN_BYTE).any(dim=1).nonzero().flatten().tolist())
        assert touched - {NULL_SLAB} == {int(slab) for table in pool.tables for slab in table.unique()} - {
            NULL_SLAB
        }
        assert all((table[-1] == NULL_SLAB).all() for table in pool.tables)
        assert sorted(layer for group in engine.layout.groups for layer in group.layers) == [0, 1, 2]


def test_slabs_beyond_four_gibibytes_are_addressed_rightly(dense, device):
    prompts = [random_tokens(70), random_tokens(5, seed=1)]
    options = {"kv_cache_dtype": INT8, "enable_prefix_caching": False, "kv_cache_memory_bytes": 2**32 + 2**24}
    with open_engine(dense.folder, device, **options) as engine:
        expected = generate(engine, prompts, 4)
        engine._scheduler.tables.pool.blank.sort()  # the last in the list is taken first
        assert generate(engine, prompts, 4) == expected
        assert int(engine.runner.pool.tables[0].max()) * engine.layout.slab_bytes > 2**32
