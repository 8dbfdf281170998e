"""The policies, against a made-up GPU whose costs are known."""

import numpy as np
import pytest

from snugllm._engine.scheduler.draft_counts import AdaptiveDrafts, ScheduledDrafts

DENSE = {0: 1.0, 2: 1.35, 4: 1.5}  # the cost of a step, by its drafts
EXPERTS = {0: 1.0, 2: 1.6, 4: 2.4}
BUSY = {0: 1.0, 2: 2.9, 4: 4.9}


def speed(policy, costs, chance, requests=1, steps=600):
    """Tokens for each request in a unit of time. Results arrive a step late, and timings are noisy."""
    rng, tokens, time, late = np.random.default_rng(0), 0, 0, None
    for _ in range(steps):
        drafts = policy.choose(requests, 8)
        if late:
            policy.observe(*late)
        accepted = np.minimum(rng.geometric(1 - chance, requests) - 1, drafts)
        late = drafts, accepted, costs[drafts] * (rng.uniform(0.98, 1.02) if rng.random() < 0.98 else 10)
        tokens, time = tokens + 1 + accepted.mean(), time + costs[drafts]
    return tokens / time


def best_speed(costs, chance):
    return max(sum(chance**place for place in range(1 + drafts)) / cost for drafts, cost in costs.items())


@pytest.mark.parametrize("requests", [1, 32])
@pytest.mark.parametrize("chance", [0, 0.3, 0.6, 0.8, 0.95])
@pytest.mark.parametrize("costs", [DENSE, EXPERTS, BUSY], ids=["dense", "experts", "busy"])
def test_the_count_is_about_the_best_and_never_much_worse_than_none(costs, chance, requests):
    found = speed(AdaptiveDrafts({2: 64, 4: 64}), costs, chance, requests, steps=2000)
    assert found > 0.93 * best_speed(costs, chance)
    assert found > 0.96


def test_drafting_stops_and_starts_again_as_the_text_changes():
    policy = AdaptiveDrafts({2: 64, 4: 64})
    for chance in 0.9, 0, 0.9:
        assert speed(policy, DENSE, chance) > 0.88 * best_speed(DENSE, chance)


@pytest.mark.parametrize("slowdown", [3, 1000])
@pytest.mark.parametrize("steps", [2, 8])
def test_a_busy_gpu_during_the_first_timings_is_soon_forgotten(slowdown, steps):
    policy = AdaptiveDrafts({4: 64})
    speed(policy, {drafts: cost * slowdown for drafts, cost in DENSE.items()}, 0.8, requests=8, steps=steps)
    policy.observe(4, np.full(8, 2), DENSE[4] * slowdown)
    assert speed(policy, DENSE, 0.8, requests=8, steps=100) > 0.85 * best_speed(DENSE, 0.8)


def test_fewer_drafts_are_seldom_tried_once_their_cost_is_confirmed():
    policy = AdaptiveDrafts({2: 64, 4: 64})
    speed(policy, DENSE, 0.95, steps=150)
    chosen = []
    for _ in range(400):
        chosen.append(drafts := policy.choose(1, 8))
        policy.observe(drafts, np.array([drafts]), DENSE[drafts])
    assert 1 <= len(chosen) - chosen.count(4) <= 2


def test_a_dropped_count_whose_last_step_was_fast_is_tried_again_at_once():
    policy = AdaptiveDrafts({4: 64})
    for drafts, seconds in (4, 9), (4, 9), (0, 1), (0, 1):
        assert policy.choose(1, 8) == drafts
        policy.observe(drafts, np.array([drafts]), seconds)
    assert policy.choose(1, 8) == 0
    policy.observe(4, np.array([4]), 9)
    policy.observe(4, np.array([4]), DENSE[4])
    assert policy.choose(1, 8) == 4


def test_each_load_has_its_own_count():
    policy = AdaptiveDrafts({2: 64, 4: 64})
    speed(policy, DENSE, 0.8, requests=1, steps=50)
    speed(policy, BUSY, 0.8, requests=60, steps=50)
    assert [policy.choose(1, 8), policy.choose(60, 8), policy.choose(65, 8)] == [4, 0, 0]
    assert [policy.choose(1, 3), policy.choose(1, 1)] == [2, 0]


def test_a_table_is_followed():
    policy = ScheduledDrafts([(1, 4), (9, 1), (33, 0)])
    assert [policy.choose(requests, 8) for requests in (1, 8, 9, 32, 33, 999)] == [4, 4, 1, 1, 0, 0]
    assert policy.choose(1, 3) == 0
