"""A prefix that comes back from the host tier gives the very answer that it gives from the pool."""

from functools import partial
from types import SimpleNamespace

import pytest
import torch
from support.drafters import ALWAYS, save_random_drafter
from support.engines import assert_like_the_oracle, engine_options, generate, open_engine
from support.random_models import random_tokens, save_random_model

from snugllm._engine.startup import plan_setup
from snugllm._errors import ConfigError
from snugllm._kv_cache.capacity import budget_for

LENGTH = 256


def crowded(model, device, **options):
    """Its pool holds two requests."""
    layout = plan_setup(engine_options(model.folder, device, **options)).layout
    sizes = {"kv_cache_memory_bytes": budget_for(layout, LENGTH, 2), "kv_offloading_size": 0.1}
    return open_engine(model.folder, device, overlap=True, max_model_len=LENGTH, **sizes | options)


def take_turns(engine, order):
    chats, answers = {chat: random_tokens(150, seed=chat) for chat in order}, {}
    for chat in order:
        (answers[chat],) = generate(engine, [chats[chat]], 4)
        chats[chat] = chats[chat] + answers[chat].tokens + random_tokens(20)
    return list(answers.values())


@pytest.mark.parametrize("fmt", ["auto", "int4_recent_int8"])
def test_chats_that_take_turns_get_the_answers_of_chats_that_do_not(dense, device, fmt):
    with crowded(dense, device, kv_cache_dtype=fmt, max_num_batched_tokens=8) as engine:
        restored = take_turns(engine, [0, 1, 2, 3, 4] * 2)
        loaded = engine.stats().loaded_slabs
        engine.reset_prefix_cache()
        resident = take_turns(engine, sorted([0, 1, 2, 3, 4] * 2))
        assert engine.stats().loaded_slabs == loaded > 0
    assert restored == resident
    assert all(answer.cached_tokens >= 128 for answer in restored)


@pytest.mark.parametrize("drafts", [None, {"method": "ngram", **ALWAYS}], ids=["plain", "drafts"])
def test_a_crowded_batch_is_preempted_and_restored(kv_shared, device, drafts):
    prompts = [random_tokens(40, seed) for seed in range(4)]
    with crowded(kv_shared, device, speculative_config=drafts) as engine:
        answers = generate(engine, prompts, 210)
        stats = engine.stats()
    assert stats.preemptions and stats.loaded_slabs
    assert_like_the_oracle(answers, kv_shared.oracle, device)


def test_a_drafter_reads_restored_slabs(dense, device, tmp_path):
    """Wrong drafts would only be rejected, so they are compared themselves."""
    save_random_drafter(tmp_path, dense.oracle.config)
    drafts = {"model": str(tmp_path), **ALWAYS}
    with crowded(dense, device, speculative_config=drafts, max_num_batched_tokens=8) as engine:
        seen = []

        def submit(submit, step):
            result = submit(step)
            if step.drafts:
                seen.append(engine.runner._latest.token_ids[step.slots.tolist()].tolist())
            return result

        engine.runner.submit = partial(submit, engine.runner.submit)
        restored, restored_drafts = take_turns(engine, [0, 1, 2, 3] * 2), sorted(seen)
        loaded = engine.stats().loaded_slabs
        engine.reset_prefix_cache()
        seen.clear()
        resident = take_turns(engine, sorted([0, 1, 2, 3] * 2))
        assert engine.stats().loaded_slabs == loaded > 0
    assert restored == resident and restored_drafts == sorted(seen) != []
    assert all(answer.cached_tokens >= 128 for answer in restored)


@pytest.mark.gpu
def test_two_ranks_each_restore_their_share(tmp_path, monkeypatch):
    monkeypatch.setenv("SNUGLLM_SHARE_GPU", "1")
    model = SimpleNamespace(folder=tmp_path, oracle=save_random_model(tmp_path, "gemma4-31b"))
    with crowded(model, "cuda", tensor_parallel_size=2) as engine:
        answers = take_turns(engine, [0, 1, 2, 3] * 2)
        assert engine.stats().loaded_slabs
    assert all(answer.cached_tokens >= 128 for answer in answers)
    assert_like_the_oracle(answers, model.oracle, "cuda")


@pytest.mark.gpu
@pytest.mark.parametrize("late", ["copies", "steps"])
def test_either_stream_may_fall_far_behind_the_other(dense, late, monkeypatch):
    monkeypatch.setattr("snugllm._engine.scheduler.prompt_reader._LONG_LOAD_BYTES", 0)
    prompts = [random_tokens(100 + 10 * seed, seed) for seed in range(8)]
    with crowded(dense, "cuda") as engine:
        stream = engine.runner._host_slabs._stream if late == "copies" else torch.cuda.current_stream()

        def submit_late(submit, step):
            with torch.cuda.stream(stream):
                torch.cuda._sleep(5_000_000)
            return submit(step)

        engine.runner.submit = partial(submit_late, engine.runner.submit)
        answers = generate(engine, prompts, 12) + generate(engine, prompts, 12)
    assert all(answer.cached_tokens >= 96 for answer in answers[8:])
    assert_like_the_oracle(answers, dense.oracle, "cuda")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"runtime": "jax"}, "The jax runtime has no kv_offloading_size"),
        ({"enable_prefix_caching": False}, "needs enable_prefix_caching"),
        ({"kv_offloading_size": -1}, "kv_offloading_size"),
        ({"kv_offloading_size": 1e-9}, "the shortest prefix takes"),
        ({"kv_offloading_size": 60_000}, "of host memory can be spared"),
        ({"kv_offloading_size": 2**34}, "is in GiB"),
    ],
)
def test_a_tier_that_cannot_be_had_is_refused_before_weights_load(dense, options, message):
    with pytest.raises(ConfigError, match=message):
        plan_setup(engine_options(dense.folder, "cpu", **{"kv_offloading_size": 1} | options))
