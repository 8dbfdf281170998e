"""A wrong drafter still gives right answers, so these look at the drafts themselves."""

import random
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from support.drafters import ALWAYS, oracle_drafts, record_drafts, save_random_drafter
from support.engines import assert_like_the_oracle, generate, open_engine
from support.random_models import WINDOW, random_tokens, save_random_model

from snugllm._config import speculation
from snugllm._ops.batch import InputBatch
from snugllm._runner.drafters.ngram import NgramDrafter
from snugllm._step import NO_DRAFT, REJECTED, Arrival, Sampling


@pytest.mark.parametrize(("shape", "centroids"), [("gemma4-31b", False), ("gemma4-e2b", True)])
def test_the_drafts_are_transformers_also_after_a_prefix_hit(tmp_path, shape, centroids):
    target = save_random_model(tmp_path / "target", shape)
    drafter = save_random_drafter(tmp_path / "drafter", target.config, centroids)
    config = {"model": str(tmp_path / "drafter"), **ALWAYS}
    with open_engine(tmp_path / "target", "cpu", overlap=True, speculative_config=config) as engine:
        seen = record_drafts(engine)
        for hit in 0, 1:
            seen.clear()
            [answer] = generate(engine, [random_tokens(2 * WINDOW + 17)], 20)
            text = answer.prompt + answer.tokens
            assert bool(answer.cached_tokens) == hit and len(seen) > 5
            assert seen == [(at, oracle_drafts(target, drafter, text[: at + 1], 4)) for at, _ in seen]
            assert_like_the_oracle([answer], target, "cpu")


def looked_up(text, shortest, longest, count):
    for length in range(longest, shortest - 1, -1):
        for end in range(len(text) - 1, length - 1, -1):
            if text[end - length : end] == text[-length:]:
                return (text[end:] * count)[:count]
    return [NO_DRAFT] * count


@pytest.mark.parametrize("history", [1000, 64])
@pytest.mark.parametrize("lookup", [(1, 1), (2, 4), (5, 5)])
def test_ngrams_take_the_latest_of_the_longest_matches(lookup, history, monkeypatch):
    monkeypatch.setattr(speculation, "_MOST_HISTORY", history)
    plan, rng = speculation.Speculation({3: 2}, lookup=lookup), random.Random(0)
    drafter = NgramDrafter(SimpleNamespace(speculation=plan, max_num_seqs=2, max_model_len=500, device="cpu"))
    slots = torch.tensor([1])
    for length in 100, 1, 30:  # each in the slot of the one before
        # A short ring forgets, so there the text repeats within what it holds.
        source = rng.choices(range(3), k=400) if history > 64 else rng.choices(range(3), k=23) * 20
        drafter.admit(Arrival(1, Sampling(), np.array(source[:length], np.int32), length))
        for _ in range(40):
            batch = InputBatch(slots, slots, torch.tensor([length - 1], dtype=torch.int32))
            assert drafter.propose(batch, 3).tolist() == [looked_up(source[:length], *lookup, 3)]
            count = rng.randint(1, 4)
            new = [*source[length : length + count], *[REJECTED] * (4 - count)]
            drafter.remember(slots, torch.tensor([new], dtype=torch.int32), torch.tensor([count]), None)
            length += count


@pytest.mark.parametrize(
    ("setting", "length"),
    [
        ({"synthetic_acceptance_length": 1.0}, 1.0),
        ({"synthetic_acceptance_length": 2.6}, 2.6),
        ({"synthetic_acceptance_rates": [0.9, 0.5, 0.5, 0.1]}, 3.0),
    ],
)
def test_synthetic_acceptance_meets_its_rate(tmp_path, setting, length):
    save_random_drafter(tmp_path / "drafter", save_random_model(tmp_path, "gemma4-31b").config)
    config = {"model": str(tmp_path / "drafter"), "rejection_sample_method": "synthetic", **setting, **ALWAYS}
    with open_engine(tmp_path, "cpu", load_format="dummy", speculative_config=config) as engine:
        answers = generate(engine, [random_tokens(5, seed) for seed in range(8)], 30)
        stats = engine.stats().speculation
    assert {len(answer.tokens) for answer in answers} == {30}
    assert 1 + stats.accepted_tokens / stats.drafts == pytest.approx(length, abs=0.1)
