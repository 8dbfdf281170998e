import itertools
import math
from collections import Counter
from dataclasses import replace
from functools import cache

import numpy as np
import pytest
import torch
from support.sampling import LoneSampler

from snugllm._ops.reference import ReferenceOps
from snugllm._runner.sampling import logits as logits_module
from snugllm._step import BAD_LOGITS, Arrival, Sampling

pytestmark = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])

VOCAB, CAP = 5003, 30.0  # no multiple of any block size
PROMPT = [3, 5, 5, 9]
METHODS = [
    Sampling(),
    Sampling(temperature=1.3),
    Sampling(temperature=1.1, min_p=0.05),
    Sampling(temperature=1.0, top_k=64, top_p=0.95),
    Sampling(temperature=2.0, top_k=5),
    Sampling(temperature=1.5, top_k=40, top_p=0.6, min_p=0.2),
    Sampling(temperature=4.0, top_k=900),
    Sampling(temperature=4.0, top_k=70, top_p=0.5),
    Sampling(temperature=0.9, top_p=0.8),
    Sampling(temperature=1.0, top_p=1e-9),
]
ADJUSTMENTS = [
    {},
    {"repetition_penalty": 1.4},
    {"repetition_penalty": 0.8, "presence_penalty": 1.5, "frequency_penalty": 0.7},
    {"frequency_penalty": -0.5, "logit_bias": {0: -np.inf, 1: -3.0, 4000: 14.0}},
    {"min_tokens": 6, "stop_token_ids": frozenset({0, 1, 2, VOCAB + 7})},
]
REQUESTS = [
    replace(method, seed=2**63 + 100 * m + a, **adjustment)
    for m, method in enumerate(METHODS)
    for a, adjustment in enumerate(ADJUSTMENTS)
]


def logits_at(position, dtype=torch.bfloat16, vocab=VOCAB):
    """A dozen favourites over a long tail. Sixteen bits make many ties."""
    logits = torch.randn(vocab, generator=torch.Generator().manual_seed(position)) * 2
    logits[:12] += 11
    return logits.to(dtype)


def splitmix(seed, position):
    def scramble(x):
        x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9 % 2**64
        x = (x ^ x >> 27) * 0x94D049BB133111EB % 2**64
        return x ^ x >> 31

    return (scramble((scramble(seed) + position * 0x9E3779B97F4A7C15) % 2**64) >> 24) / 2**40


def oracle(raw, sampling, generated, cap):
    x = raw.double().numpy()
    x = np.tanh(x / cap) * cap if cap else x
    for token, bias in sampling.logit_bias.items():
        x[token] += bias
    if len(generated) < sampling.min_tokens:
        x[[token for token in sampling.stop_token_ids if token < VOCAB]] = -np.inf
    for token in {*PROMPT, *generated}:
        x[token] *= 1 / sampling.repetition_penalty if x[token] > 0 else sampling.repetition_penalty
    for token, count in Counter(generated).items():
        x[token] -= count * sampling.frequency_penalty + sampling.presence_penalty
    if not sampling.temperature:
        return x.argmax()

    weights = np.exp((x - x.max()) / sampling.temperature)
    weights[weights < sampling.min_p] = 0
    order, position = np.argsort(-x, kind="stable"), len(PROMPT) + len(generated)
    if sampling.top_k:
        order = order[x[order] >= x[order[sampling.top_k - 1]]]
    shares = weights[order] / weights[order].sum()
    nucleus = order[(shares.cumsum() - shares < sampling.top_p) | (sampling.top_p == 1)]
    for round_ in itertools.count():
        mass = weights[by_id := np.sort(order)].cumsum()
        token = by_id[(mass > splitmix(sampling.seed, position + round_ * 2**32) * mass[-1]).argmax()]
        if token in nucleus:
            return token
        order = order[: order.tolist().index(token)]


@cache
def ops_on(device):
    if device == "cpu":
        return ReferenceOps()
    from snugllm._ops.gpu.info import GpuInfo
    from snugllm._ops.gpu.ops import TritonOps

    return TritonOps(GpuInfo.of(torch.device(device)))


def admitted(requests, device, cap=CAP, vocab=VOCAB):
    sampler = LoneSampler(len(requests), vocab, cap, torch.device(device), ops_on(device), most_drafts=4)
    for slot, sampling in enumerate(requests):
        sampler.admit(Arrival(slot, sampling, np.array(PROMPT, np.int32), len(PROMPT)))
    return sampler


def sample(sampler, logits, slots, position):
    slots = np.array(slots, np.int32)
    return sampler.step(logits, slots, np.full(len(slots), position, np.int32))


def generate(sampler, slots, steps, device, dtype=torch.bfloat16):
    """Each slot's tokens."""
    positions = [len(PROMPT) + step for step in steps]
    batches = [logits_at(position, dtype).to(device).repeat(len(slots), 1) for position in positions]
    return np.array(
        [sample(sampler, x, slots, at)[0] for x, at in zip(batches, positions, strict=True)]
    ).T.tolist()


@pytest.mark.parametrize(("dtype", "cap"), [(torch.bfloat16, CAP), (torch.float32, None)])
def test_every_parameter_matches_a_sort_based_oracle(device, dtype, cap):
    outputs = generate(admitted(REQUESTS, device, cap), range(len(REQUESTS)), range(16), device, dtype)
    for sampling, tokens in zip(REQUESTS, outputs, strict=True):
        expected = [oracle(logits_at(len(PROMPT) + n, dtype), sampling, tokens[:n], cap) for n in range(16)]
        assert tokens == expected, sampling


def test_tokens_do_not_depend_on_the_batch(device):
    slots = list(range(len(REQUESTS)))
    together = generate(admitted(REQUESTS, device), slots, range(8), device)
    sampler = admitted(REQUESTS, device)
    assert [generate(sampler, [slot], range(8), device)[0] for slot in slots] == together
    assert generate(admitted(REQUESTS, device), slots[::-1], range(8), device)[::-1] == together


def test_rows_after_drafts_get_the_tokens_of_later_steps(device):
    slots, width = np.arange(len(REQUESTS), dtype=np.int32), 5
    expected = generate(admitted(REQUESTS, device), slots, range(2 * width), device)
    sampler = admitted(REQUESTS, device)
    for first in 0, width:
        logits = torch.stack([logits_at(len(PROMPT) + first + depth) for depth in range(width)])
        own, positions = np.array(expected)[:, first : first + width], slots * 0 + len(PROMPT) + first
        found, _ = sampler.step(logits.to(device).repeat(len(slots), 1), slots, positions, drafts=own[:, :-1])
        assert found == own.flatten().tolist()


def test_preemption_onto_a_used_slot_changes_nothing(device):
    slots = list(range(len(REQUESTS)))
    sampler = admitted(REQUESTS, device)
    whole = generate(sampler, slots, range(10), device)
    moved = slots[7:] + slots[:7]
    for slot, sampling, tokens in zip(moved, REQUESTS, whole, strict=True):
        sampler.admit(Arrival(slot, sampling, np.array(PROMPT + tokens[:4], np.int32), len(PROMPT)))
    assert generate(sampler, moved, range(4, 10), device) == [tokens[4:] for tokens in whole]


@pytest.mark.parametrize(("top_k", "top_p"), [(0, 1), (4, 1), (0, 0.49), (100, 0.49)])
@pytest.mark.parametrize("varying", ["seed", "position"])
def test_draws_follow_the_distribution(device, top_k, top_p, varying):
    draws, vocab = 2000, 1100
    tokens, shares = [0, 511, 512, 1099], torch.tensor([0.1, 0.5, 0.15, 0.25])
    logits = torch.full((draws, vocab), -torch.inf)
    if top_p < 1:  # as much weight again lies outside the nucleus
        logits[:, 600:680] = math.log(1 / 80) * 0.5
    logits[:, tokens] = shares.log() * 0.5
    slots = np.arange(draws, dtype=np.int32)
    seeds, positions = (slots, slots * 0 + 9) if varying == "seed" else (slots * 0, slots + 9)
    requests = [Sampling(temperature=0.5, top_k=top_k, top_p=top_p, seed=seed) for seed in seeds.tolist()]
    counts = Counter(admitted(requests, device, None, vocab).step(logits.to(device), slots, positions)[0])
    assert set(counts) == set(tokens)
    chi_square = sum((counts[t] - draws * p) ** 2 / (draws * p) for t, p in zip(tokens, shares, strict=True))
    assert chi_square < 16.3  # exceeded once in a thousand


@pytest.mark.parametrize("damage", ["one NaN", "one infinity", "all NaN", "all minus infinity"])
def test_logits_that_are_not_finite_fail_only_their_own_row(device, damage):
    slots = range(len(REQUESTS))
    requests = [replace(sampling, logprobs=2) for sampling in REQUESTS]
    logits = logits_at(0).to(device).repeat(len(slots), 1)
    healthy = sample(admitted(requests, device), logits, slots, 4)[0]
    tokens = slice(None) if damage.startswith("all") else 4321
    logits[::2, tokens] = torch.nan if "NaN" in damage else -torch.inf if "minus" in damage else torch.inf
    damaged = sample(admitted(requests, device), logits, slots, 4)[0]
    assert set(damaged[::2]) == {BAD_LOGITS}
    assert damaged[1::2] == healthy[1::2]


def test_banning_every_token_fails_the_row(device):
    requests = [replace(method, logit_bias=dict.fromkeys(range(VOCAB), -np.inf)) for method in METHODS]
    assert generate(admitted(requests, device), range(len(requests)), [0], device) == [[BAD_LOGITS]] * len(
        requests
    )


def test_logprobs_are_of_the_capped_raw_logits(device):
    requests = [
        Sampling(temperature=3.0, logit_bias={77: 100.0}, logprobs=0),
        Sampling(),
        Sampling(logprobs=5),
    ]
    logits = torch.stack([logits_at(row, torch.float32) for row in range(3)])
    expected = ((logits.double() / CAP).tanh() * CAP).log_softmax(-1)
    sampler = admitted(requests, device)
    tokens, report = sample(sampler, logits.to(device), range(3), 4)
    assert tokens[0] == 77
    for row, top in (0, 0), (2, 5):
        ids = [tokens[row], *expected[row].topk(top).indices.tolist()]
        assert report.token_ids[row, : 1 + top].tolist() == ids
        np.testing.assert_allclose(report.values[row, : 1 + top], expected[row, ids], atol=1e-5)
        assert report.ranks[row] == (expected[row] >= expected[row, tokens[row]]).sum()
    assert sample(sampler, logits[1:2].to(device), [1], 5)[1] is None


@pytest.mark.parametrize("count", [1, 64, 256, 300])
def test_the_alternatives_are_the_start_of_a_stable_sort(device, count, monkeypatch):
    monkeypatch.setattr(logits_module, "_SLICE_BYTES", 16 * 3 * 301)  # the longest lists take two slices
    vocab = 40_001
    clustered = torch.arange(vocab).bfloat16()
    logits = torch.stack(
        [logits_at(0, vocab=vocab), logits_at(1, vocab=vocab).round(), clustered, clustered * 0]
    )
    sampler = admitted([Sampling(logprobs=count)] * 4, device, vocab=vocab)
    _, report = sample(sampler, logits.to(device), range(4), 4)
    expected = logits.sort(descending=True, stable=True).indices
    assert report.token_ids.tolist() == expected[:, [0, *range(count)]].tolist()


def test_greedy_tells_apart_the_logits_that_the_cap_would_not(device):
    logits = torch.zeros(2, VOCAB, device=device)
    logits[0, [5, 9]], logits[1, 9] = torch.tensor([600.0, 700.0], device=device), 1e-7
    assert sample(admitted([Sampling()] * 2, device), logits, range(2), 4)[0] == [9, 9]
