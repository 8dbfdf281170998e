"""JAX's codec and sampler follow the rules of torch's, which serve as their oracles."""

from dataclasses import replace

import jax
import numpy as np
import pytest
import torch
from support.sampling import LoneSampler

from snugllm._config.cache_formats import FORMATS
from snugllm._jax import codec
from snugllm._jax.platform import mesh_for
from snugllm._jax.programs import precompiled
from snugllm._jax.sampler import Sampler
from snugllm._ops.reference import ReferenceOps
from snugllm._ops.reference import codec as torch_codec
from snugllm._step import BAD_LOGITS, Arrival, Sampling, TokenMasks

# The shapes of the engine tests, whose compiled programs then serve here too.
ROWS, VOCAB = 8, 256
SLOTS = np.arange(ROWS, dtype=np.int32)
PROMPT = np.array([3, 5, 5, 9], np.int32)
ADJUSTMENTS = [
    {},
    {"repetition_penalty": 1.4},
    {"repetition_penalty": 0.8, "presence_penalty": 1.5, "frequency_penalty": 0.7},
    {"frequency_penalty": -0.5, "logit_bias": {0: -np.inf, 1: -3.0, 200: 6.0}},
    {"min_tokens": 9, "stop_token_ids": frozenset(range(9))},
]


@pytest.mark.parametrize(
    "fmt", [f for f in FORMATS.values() if not f.recent_tokens], ids=lambda fmt: fmt.name
)
def test_rows_come_back_as_from_torchs_codec(fmt):
    rows = (
        torch.randn(16, 96, generator=torch.Generator().manual_seed(0)) * torch.logspace(-3, 3, 16)[:, None]
    )
    rows[0], rows[1] = 0, 2.5
    expected = torch_codec.decode(*torch_codec.encode(rows, fmt), fmt, torch.float32).numpy()

    there_and_back = jax.jit(lambda rows: codec.decode(*codec.encode(rows, fmt), fmt, "float32"))

    np.testing.assert_allclose(there_and_back(on_the_cpu(rows.numpy())), expected, rtol=1e-5, atol=1e-12)


def on_the_cpu(array):
    return jax.device_put(array, jax.devices("cpu")[0])


def logits_at(position):
    """The same row for every slot: a dozen favourites over a long tail."""
    row = np.random.default_rng(position).normal(size=VOCAB) + 5 * (np.arange(VOCAB) < 12)
    return np.tile(row.astype(np.float32), (ROWS, 1))


def masks_of(allowed, eos_redirects=()):
    bits = [np.packbits(np.isin(np.arange(VOCAB), ids), bitorder="little") for ids in allowed.values()]
    return TokenMasks(
        np.array(list(allowed), np.int32), np.array(bits), np.array(eos_redirects, np.int32).reshape(-1, 3)
    )


def admit(sampler, requests):
    for index in range(ROWS):
        sampler.admit(Arrival(index, requests[index % len(requests)], PROMPT, len(PROMPT) - 1))
    return sampler


def pick(sampler, logits, position, masks=None):
    return np.asarray(sampler.sample(logits, SLOTS, SLOTS * 0 + position, masks))


@pytest.fixture(scope="module")
def sampler():
    def start():
        sampler = admit(Sampler(mesh_for("cpu", 1), ROWS + 1, VOCAB), [Sampling(temperature=1, min_tokens=1)])
        token_ids = sampler.sample(logits_at(0), SLOTS, SLOTS, masks_of({0: [0]}, [(0, 1, 0)]))
        sampler.score(logits_at(0), token_ids, ROWS, 0)
        return sampler

    return precompiled(start)


def test_biases_penalties_masks_and_eos_redirects_pick_what_torchs_do(sampler):
    requests = [Sampling(**adjustment) for adjustment in ADJUSTMENTS]
    oracle = admit(LoneSampler(ROWS, VOCAB, None, torch.device("cpu"), ReferenceOps()), requests)
    admit(sampler, requests)
    masks = masks_of({4: [1, 2], 5: range(40, 90), 7: range(6, 200)}, [(1, 3, 77), (1, 4, 77)])
    for position in range(4, 40):
        logits, own = logits_at(position), masks if position % 3 == 0 else None
        expected, _ = oracle.step(torch.tensor(logits), SLOTS, SLOTS * 0 + position, own)
        assert pick(sampler, logits, position, own).tolist() == expected


def test_masks_of_other_passes_rows_are_passed_over(sampler):
    masks = masks_of({-1: [20], 2: [30, 31], ROWS: [40]}, [(0, 3, 30), (1, 3, 31), (2, 3, 30)])
    best = logits_at(0)[0].argmax()
    assert pick(admit(sampler, [Sampling()]), logits_at(0), 4, masks).tolist() == [
        best,
        best,
        31,
        *[best] * 5,
    ]


@pytest.mark.parametrize(
    "settings",
    [{}, {"top_k": 5}, {"top_p": 0.7}, {"min_p": 0.3}, {"top_k": 9, "top_p": 0.8, "min_p": 0.1}],
    ids=str,
)
def test_draws_follow_the_distribution(sampler, settings):
    request, logits = Sampling(temperature=1.3, **settings), logits_at(0)
    order = np.argsort(-logits[0])
    weights = np.exp((logits[0, order] - logits.max()) / request.temperature)
    weights *= (weights >= request.min_p) & (np.arange(VOCAB) < (request.top_k or VOCAB))
    weights *= weights.cumsum() - weights < request.top_p * weights.sum()
    admit(sampler, [replace(request, seed=2**63 + row) for row in range(ROWS)])

    draws = np.concatenate([pick(sampler, logits, position) for position in range(300)])

    shares = np.bincount(draws, minlength=VOCAB)[order] / len(draws)
    assert not shares[weights == 0].any()
    assert np.abs(shares - weights / weights.sum()).max() < 0.03


def test_a_draw_depends_on_its_seed_and_position_alone(sampler):
    one, other = Sampling(temperature=2, seed=1), Sampling(temperature=2, seed=1 + 2**32)
    admit(sampler, [one, other, Sampling(temperature=1, top_p=0.5), one])
    draws = np.array([pick(sampler, logits_at(0), position) for position in range(20)]).T.tolist()
    admit(sampler, [one])
    assert (
        [pick(sampler, logits_at(0), position)[6] for position in range(20)]
        == draws[0]
        == draws[3]
        != draws[1]
    )


@pytest.mark.parametrize("temperature", [0, 1])
def test_nan_or_no_token_left_fails_only_its_own_row(sampler, temperature):
    usual, logits = Sampling(temperature=temperature, top_k=3), logits_at(0)
    admit(sampler, [usual] * 7 + [replace(usual, logit_bias=dict.fromkeys(range(VOCAB), -np.inf))])
    logits[2, 100] = np.nan
    assert np.flatnonzero(pick(sampler, logits, 4) == BAD_LOGITS).tolist() == [2, 7]


@pytest.mark.parametrize("top", [0, 3, VOCAB])
def test_logprobs_are_of_the_raw_logits(sampler, top):
    logprobs = torch.tensor(logits_at(0)[0]).log_softmax(-1).numpy()
    order = np.argsort(-logprobs).tolist()

    report = sampler.score(logits_at(0), SLOTS + 9, 5, top)()

    assert report.token_ids.tolist() == [[token, *order[:top]] for token in range(9, 14)]
    assert report.ranks.tolist() == [order.index(token) + 1 for token in range(9, 14)]
    np.testing.assert_allclose(report.values, logprobs[report.token_ids], atol=1e-5)
