"""What the host tier keeps and when it copies. The fake runner checks every row and every race."""

import random
from dataclasses import replace

import numpy as np
import pytest
from support.fake_runner import POISON, FakeRunner, expected_output, fake_layout
from support.simulation import Simulation

from snugllm._runner.host_slabs import independent_batches
from snugllm._step import Adapter

GEMMA = fake_layout((64, 16), (None, 128))
LAYOUTS = {
    "sliding and global": GEMMA,
    "global only": fake_layout((None, 32)),
    "precise copies": fake_layout((64, 16), (None, 128), recent=(32, 16)),
}
LARGE_SLABS = replace(GEMMA, slab_bytes=2**24)
LENGTH = 800


def text(length, seed=0):
    return random.Random(seed).choices(range(POISON), k=length)


def crowded(layout=GEMMA, host_slabs=400, **options):
    """Its pool holds two requests."""
    return Simulation(
        layout, 2 * layout.slabs_per_request(LENGTH) + 1, LENGTH, host_slabs=host_slabs, **options
    )


def flush(sim, seed=100):
    for index in range(3):
        sim.run(f"flush {seed + index}", text(LENGTH - 1, seed + index))


def copies(sim, first_step=0):
    return [row for step in sim.runner.steps[first_step:] for row in step.host_copies.rows.tolist()]


def second_round(sim):
    """The cached tokens of eight chats' second turns, whose answers must be right."""
    chats, cached = [text(600, seed) for seed in range(8)], []
    for index, chat in enumerate(chats):
        sim.run(f"first {index}", chat, 45)
        chat += sim.generated(f"first {index}") + text(20)
    for index, chat in enumerate(chats):
        cached.append(sim.run(f"second {index}", chat, 5))
        assert sim.generated(f"second {index}") == expected_output(chat, 5)
    return cached


@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
def test_eight_chats_take_turns_in_a_pool_that_holds_two(layout):
    assert second_round(crowded(layout, host_slabs=0)) == [0] * 8
    sim = crowded(layout)
    assert second_round(sim) == [640] * 8
    stats = sim.scheduler.stats()
    assert stats.prefix_hit_tokens == stats.host_hit_tokens == 8 * 640
    assert stats.saved_slabs + stats.loaded_slabs == len(copies(sim))


def test_the_tier_adds_to_the_pool_even_where_it_is_the_smaller():
    layout = fake_layout((None, 32))  # a chat ends with 21 slabs
    assert second_round(Simulation(layout, 130, LENGTH)) == [0] * 8
    assert second_round(Simulation(layout, 130, LENGTH, host_slabs=60)) == [640] * 8


def test_only_global_slabs_and_the_last_window_are_saved():
    sim = crowded()
    sim.run("first", text(769))
    flush(sim)
    saved = sim.scheduler.stats().saved_slabs
    assert saved <= 4 * (LENGTH // 128 + 1 + (64 + 32) // 16 + 1)
    assert sim.run("again", text(769)) == 768
    assert sim.scheduler.stats().loaded_slabs == 768 // 128 + 64 // 16


def test_nothing_is_copied_while_the_pool_has_room():
    sim = Simulation(GEMMA, 200, LENGTH, host_slabs=100)
    assert [sim.run(name, text(600)) for name in "ab"] == [0, 592]
    assert not copies(sim)
    assert sim.scheduler.stats().host_hit_tokens == 0


def test_a_slab_that_the_host_still_has_is_not_saved_again():
    sim = crowded(fake_layout((None, 32)))
    saves = []
    for turn in range(3):
        for seed in range(4):
            sim.run(f"{turn} {seed}", text(641, seed))
        saves.append(sim.scheduler.stats().saved_slabs)
    assert saves[1] == saves[2] == 4 * 20


def test_slabs_are_saved_before_the_step_that_overwrites_them():
    sim = Simulation(
        replace(fake_layout((None, 16)), slab_bytes=2**24), 100, LENGTH, tokens=128, host_slabs=100
    )
    for seed in range(12):
        sim.run(str(seed), text(500, seed))
    assert len(copies(sim)) > 250
    assert all(step.host_copies.unawaited >= len(step.host_copies.rows) for step in sim.runner.steps)


@pytest.mark.parametrize("slabs", [3, 30, 3000])
def test_batches_of_copies_give_what_the_copies_give_in_order(slabs):
    rng = random.Random(slabs)
    rows = np.array([rng.sample([rng.randint(1, slabs), -rng.randint(1, slabs)], 2) for _ in range(20)])
    in_order, batched = np.arange(2 * slabs + 1), np.arange(2 * slabs + 1)
    for source, target in rows:
        in_order[target] = in_order[source]
    for batch in independent_batches(rows):
        assert len(np.unique(rows[batch])) == rows[batch].size
        batched[rows[batch, 1]] = batched[rows[batch, 0]]
    assert batched.tolist() == in_order.tolist()


def test_steps_that_decode_save_what_the_next_prompts_evict():
    sim = Simulation(fake_layout((None, 16)), 400, LENGTH, tokens=128, host_slabs=800)
    for seed in range(14):
        sim.run(str(seed), text(500, seed), 8)
    first_step = len(sim.runner.steps)
    sim.run("last", text(500, 14), 8)
    saving = [len(step.token_ids) for step in sim.runner.steps[first_step:] if len(step.host_copies.rows)]
    assert set(saving) == {1}


def test_a_full_tier_drops_the_oldest():
    sim = crowded(host_slabs=40)
    for seed in range(10):
        sim.run(str(seed), text(641, seed))
    assert sim.run("newer", text(641, 6)) == 640
    assert sim.run("oldest", text(641, 0)) == 0


def test_a_prompt_that_branches_inside_a_saved_slab_leaves_the_original():
    sim = crowded(fake_layout((None, 128), (None, 16)))
    sim.run("original", text(600))
    flush(sim)
    assert sim.run("branch", text(300) + text(200, seed=1)) == 288
    flush(sim, 200)
    assert sim.run("again", text(600)) == 592


def test_samples_of_one_prompt_share_one_load():
    sim = crowded()
    sim.run("first", text(641))
    flush(sim)
    for name in "abc":
        sim.add(name, text(641), 3)
    sim.drain()
    assert [sim.outputs[name][0].cached_tokens for name in "abc"] == [640] * 3
    assert sim.scheduler.stats().loaded_slabs == 640 // 128 + 64 // 16


def test_salts_stay_apart_and_a_reset_empties_the_tier():
    sim = crowded()
    for salt in "ab":
        sim.run(salt, text(641), salt=salt)
    flush(sim)
    assert [sim.run(f"again {salt}", text(641), salt=salt) for salt in (None, "c", "a")] == [0, 0, 640]
    sim.tables.index.clear()
    assert sim.scheduler.stats().host_slabs_used == 0
    assert sim.run("after the reset", text(641), salt="b") == 0


def test_adapters_stay_apart():
    sim = crowded(loras=1)
    sim.run("first", text(641), adapter=Adapter(b"a"))
    flush(sim)
    adapters = [None, Adapter(b"b"), Adapter(b"a")]
    assert [sim.run(str(n), text(641), adapter=adapter) for n, adapter in enumerate(adapters)] == [0, 0, 640]
    assert sim.scheduler.stats().host_hit_tokens == 640


def test_rows_that_gave_nan_are_dropped_from_the_tier():
    slabs = 2 * GEMMA.slabs_per_request(LENGTH) + 1
    sim = crowded(runner=FakeRunner(GEMMA, slabs, LENGTH, poisonous=True, host_slabs=400))
    sim.run("first", text(641))
    flush(sim)
    assert sim.run("poisoned", [*text(641), POISON]) == 0
    assert sim.outputs["poisoned"][0].error
    assert sim.run("again", text(641)) == 0


def test_a_preempted_request_is_not_computed_again():
    def surplus_tokens(host_slabs):
        sim = Simulation(fake_layout((None, 16)), 45, 700, host_slabs=host_slabs)
        for seed in range(2):
            sim.add(str(seed), text(200, seed), 480)
        sim.drain()
        assert sim.scheduler.stats().preemptions == 1
        assert sim.generated("1") == expected_output(text(200, 1), 480)
        return sum(len(step.token_ids) for step in sim.runner.steps) - 2 * 679

    assert surplus_tokens(0) > 300
    assert surplus_tokens(100) < 16


def restore_beside_a_stream(layout):
    sim = Simulation(layout, 40, LENGTH, host_slabs=400)
    sim.runner.load_steps = 5
    sim.run("first", text(641))
    flush(sim)
    flush(sim, 200)
    sim.add("stream", text(10, 1), 40)
    sim.step()
    sim.add("again", text(641))
    return sim


@pytest.mark.parametrize(("layout", "steps"), [(GEMMA, 0), (LARGE_SLABS, 7)])
def test_decodes_go_on_beside_a_long_load(layout, steps):
    sim = restore_beside_a_stream(layout)
    first_step = len(sim.runner.steps)
    sim.drain()
    assert sim.outputs["again"][0].cached_tokens == 640
    assert [len(step.slots) for step in sim.runner.steps[first_step:]].index(2) == steps


def test_a_request_can_be_aborted_while_its_slabs_load():
    sim = restore_beside_a_stream(LARGE_SLABS)
    sim.step()
    assert sim.scheduler.requests["again"].restoring
    sim.scheduler.abort("again")
    assert sim.run("once more", text(641), 3) == 640
    assert sim.generated("once more") == expected_output(text(641), 3)


def test_a_load_does_not_overwrite_a_slab_that_the_same_step_copies():
    sim = Simulation(fake_layout((None, 32), (None, 48)), 20, 320, host_slabs=400)
    for seed in 1, 2, 0:
        sim.run(str(seed), text(319, seed))
    sim.add("copies two slabs", text(17))
    sim.add("loads into all that are free", text(305, 1))
    sim.drain()
    assert sim.outputs["copies two slabs"][0].cached_tokens == 16
    assert sim.outputs["loads into all that are free"][0].cached_tokens == 304
