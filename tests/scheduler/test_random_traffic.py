"""Random traffic over random layouts. The fake runner checks every read, and the simulation every count."""

import random
from dataclasses import replace

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st
from support.fake_runner import POISON, expected_output, expected_scores, fake_layout
from support.simulation import Simulation

from snugllm._step import Adapter

MAX_LEN = 260
ADAPTERS = [None] * 6 + [Adapter(b"a"), Adapter(b"b")]  # which take turns in one place

groups = st.tuples(st.sampled_from([None, None, 1, 5, 16, 17, 40, 64]), st.sampled_from([16, 32, 48, 80]))
precise_copies = st.sampled_from([None, None, (32, 16), (32, 80)])
layouts = st.builds(
    lambda pairs, recent: fake_layout(*pairs, recent=recent),
    st.lists(groups, min_size=1, max_size=3),
    precise_copies,
)


def random_request(rng, earlier, max_tokens):
    """Mostly a cut of an earlier conversation with a new ending, so that prefixes match at every length."""
    base = rng.choice(earlier)
    prompt = base[: rng.choice([len(base), rng.randint(0, len(base))])]
    prompt = [*prompt, *rng.choices(range(POISON), k=rng.choice([0, 1, 7, 30, 120]))][: MAX_LEN - 1] or [0]
    options = {
        "max_tokens": rng.choice(max_tokens),
        "stop_token_ids": frozenset(rng.sample(range(POISON), rng.choice([0, 0, 0, 1, 10]))),
        "logprobs": rng.choice([None, 0, 2]),
        "prompt_logprobs": rng.choice([None, None, None, 1]),
        "salt": rng.choice([None, None, None, "salt"]),
        "group": rng.choice([None, "large", "large", "other"]),
        "adapter": rng.choice(ADAPTERS),
        "streamed": rng.random() < 0.3,
    }
    answer = expected_output(
        prompt, min(options["max_tokens"], MAX_LEN - len(prompt)), options["stop_token_ids"]
    )
    return prompt, options, answer


def check_outputs(outputs, prompt, options, answer):
    reason = "stop" if answer[-1] in options["stop_token_ids"] else "length"
    assert [output.finish_reason for output in outputs] == [None] * (len(outputs) - 1) + [reason]
    assert outputs[0].cached_tokens < len(prompt)
    scores = expected_scores(prompt + answer)
    if options["logprobs"] is None:
        assert all(output.logprobs is None for output in outputs)
    else:
        values = np.concatenate([output.logprobs.values for output in outputs])
        assert values.shape[1] == options["logprobs"] + 1
        assert values[:, 0].tolist() == scores[len(prompt) - 1 : -1]
    assert all(output.prompt_logprobs is None for output in outputs[1:])
    if options["prompt_logprobs"] is not None:
        assert outputs[0].cached_tokens == 0
        assert outputs[0].prompt_logprobs.token_ids.tolist() == [[token] * 2 for token in prompt[1:]]
        assert outputs[0].prompt_logprobs.values[:, 0].tolist() == scores[: len(prompt) - 1]


@settings(max_examples=180, derandomize=True, deadline=None, database=None)
@given(
    layout=layouts,
    spare_slabs=st.sampled_from([0, 0, 1, 3, 10, 60]),
    seqs=st.sampled_from([1, 3, 8, 8]),
    tokens=st.sampled_from([3, 16, 50, 400]),
    caching=st.sampled_from([True, True, False]),
    overlap=st.sampled_from([True, True, False]),
    drafts=st.sampled_from([(), (), (1,), (2, 4), (8,)]),
    seed=st.integers(0, 2**32),
)
def test_every_request_gets_its_own_answer(layout, spare_slabs, seqs, tokens, caching, overlap, drafts, seed):
    rng = random.Random(seed)
    slabs = layout.slabs_per_request(MAX_LEN) + 1 + spare_slabs
    sim = Simulation(
        layout,
        slabs,
        MAX_LEN,
        seqs=seqs,
        tokens=tokens,
        caching=caching,
        overlap=overlap,
        drafts=drafts,
        threshold=rng.choice([0, 0, 8]),
        loras=1,
    )
    run_traffic(sim, rng, 12)


@settings(max_examples=80, derandomize=True, deadline=None, database=None)
@given(
    layout=layouts,
    slab_bytes=st.sampled_from([1, 2**24, 2**27]),  # which decides the pace of saves, and what a long load is
    spare_slabs=st.sampled_from([0, 0, 1, 3, 10]),
    host_slabs=st.sampled_from([1, 4, 20, 60, 200, 200]),
    tokens=st.sampled_from([16, 50, 400]),
    overlap=st.sampled_from([True, True, False]),
    drafts=st.sampled_from([(), (), (2, 4)]),
    seed=st.integers(0, 2**32),
)
def test_no_slab_from_the_host_tier_is_stale_or_used_while_it_is_copied(
    layout, slab_bytes, spare_slabs, host_slabs, tokens, overlap, drafts, seed
):
    rng = random.Random(seed)
    slabs = layout.slabs_per_request(MAX_LEN) + 1 + spare_slabs
    layout = replace(layout, slab_bytes=slab_bytes)
    sim = Simulation(
        layout, slabs, MAX_LEN, tokens=tokens, overlap=overlap, drafts=drafts, host_slabs=host_slabs, loras=1
    )
    sim.runner.load_steps = rng.choice([0, 2, 30])
    run_traffic(sim, rng, 24, max_tokens=[1, 2, 20, 20, 60])


def run_traffic(sim, rng, count, max_tokens=(1, 2, 20, 150, MAX_LEN)):
    conversations, requests, aborted = [[]], {}, {}
    for name in map(str, range(count)):
        prompt, options, answer = requests[name] = random_request(rng, conversations, max_tokens)
        conversations.append(prompt + answer)
        sim.add(name, prompt, **options)
        for _ in range(rng.choice([0, 0, 1, 3, 40])):
            sim.step()
        if sim.scheduler.requests and rng.random() < 0.15:
            victim = rng.choice(list(sim.scheduler.requests))
            sim.scheduler.abort(victim)
            aborted[victim] = len(sim.generated(victim))
        if rng.random() < 0.03:
            sim.tables.index.clear()
    sim.drain()

    for name, (prompt, options, answer) in requests.items():
        assert sim.generated(name) == answer[: aborted.get(name)]
        if name not in aborted:
            check_outputs(sim.outputs[name], prompt, options, answer)
    stats = sim.scheduler.stats()
    assert (stats.running, stats.waiting, stats.slabs_held) == (0, 0, 0)
    assert stats.generated_tokens == sum(len(sim.generated(name)) for name in requests)
