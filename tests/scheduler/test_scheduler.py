import random
import sys

import pytest
from support.fake_runner import POISON, NullRunner, expected_output, expected_scores, fake_layout
from support.simulation import Simulation

from snugllm._errors import RequestError
from snugllm._step import LAST_SAMPLED

GEMMA = fake_layout((128, 16), (None, 256))
LLAMA = fake_layout((None, 16))


def text(length, seed=0):
    return random.Random(seed).choices(range(POISON), k=length)


def test_decodes_and_prefill_chunks_share_one_budget():
    sim = Simulation(LLAMA, 100, 512, tokens=40, overlap=False)
    sim.add("short", text(10), 4)
    sim.add("long", text(100, seed=1), 2)
    sim.drain()
    assert [step.counts.tolist() for step in sim.runner.steps] == [[10, 30], [1, 39], [1, 31], [1, 1]]


def test_overlap_reads_tokens_on_the_device_and_never_runs_past_the_limit():
    sim = Simulation(LLAMA, 100, 12)
    sim.run("by max_tokens", text(3), 3)
    sim.run("by max_model_len", text(10), 100)
    fed = [step.token_ids.tolist() for step in sim.runner.steps]
    assert fed == [text(3), [LAST_SAMPLED], [LAST_SAMPLED], text(10), [LAST_SAMPLED]]
    assert sim.outputs["by max_model_len"][-1].finish_reason == "length"


def test_the_step_after_a_stop_token_is_dropped_even_if_the_id_is_reused():
    sim = Simulation(LLAMA, 100, 512, seqs=1)
    [first] = expected_output(text(5), 1)
    sim.add("id", text(5), 10, stop_token_ids=frozenset([first]))
    sim.step()
    assert len(sim.runner.steps) == 2
    sim.run("id", text(7, seed=1), 3)
    assert sim.generated("id") == [first, *expected_output(text(7, seed=1), 3)]


def test_an_id_in_use_is_refused():
    sim = Simulation(LLAMA, 100, 512)
    sim.add("id", text(5))
    with pytest.raises(RequestError, match="in use"):
        sim.add("id", text(6))


@pytest.mark.parametrize("layout", [GEMMA, LLAMA, fake_layout((40, 16))])
@pytest.mark.parametrize("caching", [False, True])
def test_the_smallest_pool_finishes_the_longest_prompt_and_then_a_short_one(layout, caching):
    sim = Simulation(layout, layout.slabs_per_request(1000) + 1, 1000, caching=caching)
    sim.add("long", text(999), 50)
    sim.add("short", text(5, seed=1), 50)
    sim.drain()
    assert sim.generated("long") == expected_output(text(999), 1)
    assert sim.generated("short") == expected_output(text(5, seed=1), 50)


def test_max_tokens_is_not_reserved_and_the_newest_request_gives_way():
    sim = Simulation(LLAMA, 27, 400)
    for seed, name in enumerate(["old", "new"]):
        sim.add(name, text(20, seed), 380)
    sim.drain()

    assert len(sim.runner.steps[0].slots) == 2
    arrivals = [arrival for step in sim.runner.steps for arrival in step.arrivals]
    answer = expected_output(text(20, seed=1), 380)
    assert len(arrivals) == 3 and sim.scheduler.stats().preemptions == 1
    assert (arrivals[2].token_ids.tolist(), arrivals[2].prompt_length) == (
        text(20, seed=1) + answer[:189],
        20,
    )
    assert sim.generated("new") == answer


def test_prompt_logprobs_survive_preemption_in_mid_prefill():
    sim = Simulation(LLAMA, 27, 400, tokens=2)
    sim.add("old", text(3), 380)
    sim.run("scored", text(270, seed=1), prompt_logprobs=0)
    assert sim.scheduler.stats().preemptions == 1
    assert sim.outputs["scored"][0].prompt_logprobs.values[:, 0].tolist() == expected_scores(
        text(269, seed=1)
    )


def test_a_crowded_pool_recomputes_little():
    sim = Simulation(LLAMA, 400, 1024, seqs=64, tokens=2048, caching=False, runner=NullRunner())
    rng = random.Random(0)
    for index in range(100):
        sim.add(str(index), text(rng.randint(100, 600)), rng.randint(20, 300))
    sim.drain()
    assert sim.scheduler.stats().preemptions <= 10


def lines_run(action):
    """A measure of work that no clock disturbs."""
    lines = 0

    def count(frame, event, argument):
        nonlocal lines
        lines += event == "line"
        return count

    before = sys.gettrace()
    sys.settrace(count)
    try:
        action()
    finally:
        sys.settrace(before)
    return lines


def decode_work(context, waiting):
    """One request decodes, while others as long wait for its slabs."""
    longest = context + 1024
    sim = Simulation(GEMMA, GEMMA.slabs_per_request(longest) + 1, longest, tokens=8192, runner=NullRunner())
    sim.add("running", [1] * context, 1000)
    for index in range(waiting):
        sim.add(str(index), [2] * context)
    while len(sim.outputs["running"]) < 10:
        sim.step()
    return lines_run(lambda: [sim.step() for _ in range(256)])


def test_a_steps_work_grows_with_neither_the_context_nor_the_queue():
    usual = pytest.approx(decode_work(context=8192, waiting=2), rel=0.01)  # stray finalizers add a few lines
    assert decode_work(context=102_400, waiting=2) == usual
    assert decode_work(context=8192, waiting=200) == usual


def test_each_turn_of_a_long_chat_runs_only_its_new_tokens():
    sim = Simulation(GEMMA, 60, 4096)
    prompt = text(200)
    sim.run("opening", prompt, 20)
    for turn in range(20):
        sim.runner.steps.clear()
        prompt = prompt[:-4] + text(100, seed=turn + 1)
        sim.run(str(turn), prompt, 20)
        assert sum(len(step.token_ids) for step in sim.runner.steps) < 100 + 20 + 16
        assert all(len(step.table_updates) <= 2 for step in sim.runner.steps[1:])


@pytest.mark.parametrize(("prompt", "output"), [(1024, 256), (128, 1024)])
def test_a_pool_with_room_for_half_the_requests_does_not_thrash(prompt, output):
    room = 15
    slabs = room * LLAMA.slabs_per_request(prompt + output) + 1
    sim = Simulation(LLAMA, slabs, 2048, seqs=32, tokens=8192, caching=False, runner=NullRunner())
    for index in range(32):
        sim.add(str(index), [index] * prompt, output)
    sim.drain()
    assert sim.scheduler.stats().preemptions <= 32 - room
