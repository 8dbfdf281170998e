"""Requests for more adapters than there are places."""

import random

import pytest
from support.fake_runner import expected_output, fake_layout
from support.simulation import Simulation

from snugllm._step import NO_ADAPTER, Adapter

ADAPTERS = [Adapter(bytes([number])) for number in range(4)]


def simulation(places, slabs=200, **options):
    """At every step, each request's place must hold its own adapter. `loads` counts the changes."""
    sim = Simulation(fake_layout((32, 16), (None, 16)), slabs, 240, loras=places, **options)
    schedule, held, by_slot, sim.loads = sim.scheduler.schedule, {NO_ADAPTER: None}, {}, 0

    def checked():
        if plan := schedule():
            held.update(plan.step.adapter_loads)
            sim.loads += len(plan.step.adapter_loads)
            by_slot.update({arrival.slot: arrival.adapter_place for arrival in plan.step.arrivals})
            assert len(held) <= places + 1
            for request, slot in zip(plan.sampled, plan.step.slots[plan.step.samples], strict=True):
                assert held[by_slot[slot]] is request.adapter
        return plan

    sim.scheduler.schedule = checked
    return sim


def test_requests_that_alternate_still_run_in_batches():
    sim = simulation(places=1)
    for number in range(8):
        sim.add(str(number), [number], 10, adapter=ADAPTERS[number % 2])
    sim.add("base", [9], 10)
    sim.step()

    assert [request.id for request in sim.scheduler.running] == ["0", "2", "4", "6", "base"]
    assert sim.scheduler.stats().waiting == 4
    sim.drain()
    assert sim.loads == 2


def test_a_busy_adapter_cannot_keep_its_place_for_ever():
    sim = simulation(places=1)
    sim.add("first", [1], 6, adapter=ADAPTERS[0])
    sim.add("other", [2], 1, adapter=ADAPTERS[1])
    for number in range(25):
        sim.add(str(number), [number], 6, adapter=ADAPTERS[0])
        sim.step()
    assert sim.generated("other")


@pytest.mark.parametrize("seed", range(3))
def test_random_traffic_with_aborts_and_preemption(seed):
    draws, prompts = random.Random(seed), {}
    sim = simulation(1 + seed, slabs=24, tokens=48, overlap=seed < 2)
    for number in range(20):
        prompts[name := str(number)] = draws.choices(range(3), k=draws.randint(1, 30))
        sim.add(name, prompts[name], 200, adapter=draws.choice([None, *ADAPTERS]), group=str(number // 5))
        if draws.random() < 0.3:
            sim.scheduler.abort(dropped := draws.choice(list(prompts)))
            del prompts[dropped]
        for _ in range(draws.randrange(4)):
            sim.step()
    sim.drain()
    assert sim.scheduler.stats().preemptions
    assert all(sim.generated(name) == expected_output(prompt, 200) for name, prompt in prompts.items())
