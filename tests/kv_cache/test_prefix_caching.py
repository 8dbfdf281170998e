import random

import pytest
from support.fake_runner import POISON, FakeRunner, expected_output, fake_layout
from support.simulation import Simulation

GEMMA = fake_layout((128, 16), (None, 256))
LAYOUTS = {
    "sliding and global": GEMMA,
    "global only": fake_layout((None, 16)),
    "sliding only": fake_layout((100, 16)),
    "window inside a slab": fake_layout((5, 48), (None, 80)),
}
each_layout = pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)


def text(length, seed=0):
    return random.Random(seed).choices(range(POISON), k=length)


@each_layout
@pytest.mark.parametrize(("length", "cached"), [(16, 0), (17, 16), (256, 240), (257, 256), (300, 288)])
def test_a_repeated_prompt_hits_all_whole_blocks_before_its_last_token(layout, length, cached):
    sim = Simulation(layout, 100, 512)
    assert sim.run("first", text(length), 3) == 0
    assert sim.run("second", text(length), 3) == cached
    assert sim.generated("second") == expected_output(text(length), 3)


def test_a_hit_inside_a_global_slab_copies_it_and_leaves_the_original():
    sim = Simulation(GEMMA, 100, 1024)
    sim.run("original", text(600))
    assert sim.run("branch", text(300) + text(200, seed=1)) == 288
    assert sum(len(step.slab_copies) for step in sim.runner.steps) == 1
    assert sim.run("again", text(600)) == 592


@each_layout
def test_generated_tokens_are_cached_too(layout):
    sim = Simulation(layout, 100, 512)
    sim.run("first", text(40), 200)
    assert sim.run("second", text(40) + sim.generated("first") + [1]) == 224


def test_salts_keep_prompts_apart():
    sim = Simulation(GEMMA, 100, 512)
    salts = [None, "", "a", "\ud800"]
    assert [sim.run(f"first {salt!r}", text(100), salt=salt) for salt in salts] == [0] * 4
    assert [sim.run(f"second {salt!r}", text(100), salt=salt) for salt in salts] == [96] * 4


def test_nothing_is_cached_with_prefix_caching_off():
    sim = Simulation(GEMMA, 100, 512, caching=False)
    assert [sim.run(name, text(300)) for name in "ab"] == [0, 0]
    assert len(sim.tables.pool.blank) == 99


def test_samples_of_one_prompt_share_one_prefill_and_hold_up_nobody():
    sim = Simulation(GEMMA, 200, 512, tokens=2048)
    for name in "abc":
        sim.add(name, text(300), 5)
    sim.add("other", text(50, seed=1), 5)
    sim.drain()
    assert [sim.outputs[name][0].cached_tokens for name in "abc"] == [0, 288, 288]
    assert sim.runner.steps[0].counts.tolist() == [50, 300]


def test_long_prompts_do_not_flush_each_others_resume_points():
    sim = Simulation(GEMMA, 140, 2048, tokens=2048)  # each prompt writes 125 sliding slabs
    for seed in range(6):
        sim.run(f"first {seed}", text(2000, seed))
    assert [sim.run(f"second {seed}", text(2000, seed)) for seed in range(6)] == [1984] * 6


def test_a_place_where_only_the_global_group_matched_becomes_a_resume_point():
    sim = Simulation(GEMMA, 90, 2048, tokens=64)
    cached = [sim.run(str(seed), text(400) + text(1500, seed)) for seed in (1, 2, 3)]
    assert cached == [0, 0, 400]


@each_layout
@pytest.mark.parametrize("together", [False, True], ids=["one at a time", "each round at once"])
def test_chats_that_fill_most_of_the_pool_all_resume(layout, together):
    """The template drops four tokens from the end of the old prompt."""
    chats, rounds = 8, 3
    # Besides its window, a chat keeps the slack before its prompt's end, and its answer.
    slabs = int(chats * layout.slabs_per_request(1100, chunk=64) / 0.8)
    sim = Simulation(layout, slabs, 1200, tokens=2048)
    prompts = [text(1000, seed) for seed in range(chats)]
    previous = [0] * chats
    for turn in range(rounds):
        for chat, prompt in enumerate(prompts):
            sim.add(f"{turn} {chat}", prompt, 8)
            if not together:
                sim.drain()
        sim.drain()
        for chat, prompt in enumerate(prompts):
            answer = sim.generated(f"{turn} {chat}")
            assert answer == expected_output(prompt, 8)
            assert sim.outputs[f"{turn} {chat}"][0].cached_tokens > previous[chat] - 4 - 16
            previous[chat] = len(prompt)
            prompts[chat] = prompt[:-4] + answer + text(20, seed=100 + turn)


@each_layout
@pytest.mark.parametrize("max_tokens", [1, 5])
def test_bad_logits_fail_one_request_and_leave_nothing_of_it_cached(layout, max_tokens):
    sim = Simulation(layout, 200, 512, tokens=64, runner=FakeRunner(layout, 200, 512, poisonous=True))
    sim.add("good", text(100, seed=1), 30)
    sim.add("bad", [*text(40), POISON, *text(259)], max_tokens)
    sim.drain()

    [failure] = sim.outputs["bad"]
    assert (failure.token_ids, failure.finish_reason) == ([], "error")
    assert "NaN" in failure.error.message
    assert sim.generated("good") == expected_output(text(100, seed=1), 30)
    sim.runner.poisonous = False
    assert sim.run("retry", [*text(40), POISON, *text(259)]) == 0
    assert sim.outputs["retry"][0].finish_reason == "length"
    assert sim.run("good again", text(100, seed=1)) == 96
