"""No request delays another by more than its share."""

import pytest
from support.fake_runner import POISON, expected_output, fake_layout
from support.simulation import Simulation

LAYOUT = fake_layout((32, 16), (None, 32))


def prompt(length, first):
    return [first, *(position % POISON for position in range(length - 1))]


def steps_until_done(sim, name):
    steps = 0
    while name in sim.scheduler.requests:
        sim.step()
        steps += 1
    return steps


@pytest.mark.parametrize("seqs, slabs", [(4, 400), (64, 60)], ids=["slots", "slabs"])
def test_a_newcomer_gets_in_though_a_large_group_fills_the_batch(seqs, slabs):
    sim = Simulation(LAYOUT, slabs, 300, seqs=seqs)
    for number in range(40):
        sim.add(f"large-{number}", prompt(70, number), 100, group="large")
    for _ in range(15):
        sim.step()
    sim.add("small", prompt(70, 50), 2)

    assert steps_until_done(sim, "small") < 12

    sim.drain()
    assert all(sim.generated(f"large-{n}") == expected_output(prompt(70, n), 100, ()) for n in range(40))


def test_the_samples_of_a_prompt_run_together_in_a_full_batch():
    sim = Simulation(LAYOUT, 2000, 100, seqs=64)
    for group in range(60):
        for sample in range(4):
            sim.add(f"{group}-{sample}", [group], 4, group=str(group))

    for _ in range(12):
        sim.step()

    assert len({request.group for request in sim.scheduler.running}) <= 20
    assert sim.scheduler.stats().preemptions == 0


@pytest.mark.parametrize(
    "streamed, threshold, prompts, tokens",
    [(True, 0, 1, 256), (True, 0, 3, 768), (False, 0, 1, 2047), (False, 100, 1, 100), (True, 4096, 1, 2047)],
)
def test_each_prompt_adds_only_its_share_to_a_step_that_decodes(streamed, threshold, prompts, tokens):
    sim = Simulation(LAYOUT, 2000, 4000, tokens=2048, overlap=False, threshold=threshold)
    sim.add("running", [1], 50, streamed=streamed)
    sim.step()
    for number in range(prompts):
        sim.add(str(number), prompt(3000, number))

    assert sim.scheduler.schedule().step.counts.tolist() == [1, tokens]


@pytest.mark.parametrize("beside_a_stream", [False, True])
def test_chunks_stay_whole_where_each_step_fetches_weights(beside_a_stream):
    def first_chunk(fetches_weights):
        layout = fake_layout((64, 16), (None, 16))
        sim = Simulation(layout, 400, 4000, tokens=2048, overlap=False, fetches_weights=fetches_weights)
        for number in range(0 if beside_a_stream else 60):  # they fill the pool with kept slabs
            sim.run(str(number), prompt(64, number))
        if beside_a_stream:
            sim.add("running", [1], 50, streamed=True)
            sim.step()
        sim.add("long", prompt(3000, 100))
        return sim.scheduler.schedule().step.counts[-1]

    assert first_chunk(False) < 500 and first_chunk(True) == 2048 - beside_a_stream


def test_a_prompt_that_is_alone_takes_whole_steps():
    sim = Simulation(LAYOUT, 2000, 4000, tokens=2048, threshold=100)
    sim.add("long", prompt(3000, 0), streamed=True)

    assert sim.scheduler.schedule().step.counts.tolist() == [2048]


def test_a_short_prompt_passes_long_ones():
    sim = Simulation(LAYOUT, 2000, 4000, tokens=128, overlap=False)
    sim.add("first", prompt(3000, 0))
    sim.add("second", prompt(3000, 1))
    sim.step()
    sim.add("short", prompt(40, 2), 3)

    assert steps_until_done(sim, "short") == 3
    assert steps_until_done(sim, "first") < 25 and "second" in sim.scheduler.requests
