import json
from dataclasses import asdict, replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.fake_runner import NullRunner
from support.paths import shared
from support.simulation import Simulation

from snugllm._config.cache_formats import FORMATS
from snugllm._config.model.reader import read_spec
from snugllm._config.model.spec import LayerSpec, ModelSpec, RopeSpec
from snugllm._kv_cache.capacity import budget_for, capacity, longest_request
from snugllm._kv_cache.layout import TOKEN_GRAIN, plan_layout

BUDGET = int(15.18 * 2**30)
LENGTH = 32768


def spec_26b():
    sliding = LayerSpec(16, 8, 256, RopeSpec((1.0,) * 128, 128), 1.0, 2112, window=1024)
    whole = LayerSpec(16, 2, 512, RopeSpec((1.0,) * 64, 256), 1.0, 2112, k_eq_v=True)
    layers = ((sliding,) * 5 + (whole,)) * 5
    return ModelSpec("gemma4", layers, 262144, 2816, 262144, 1e-6, "gelu_tanh", True, "bfloat16")


@pytest.mark.parametrize(
    ("name", "least"), [("int8_per_token_head", 50), ("int4_per_token_head", 98), ("int4_recent_int8", 92)]
)
def test_the_allocator_holds_as_many_26b_requests_as_the_plan_says(name, least):
    layout = plan_layout(spec_26b(), FORMATS[name])
    slabs = layout.slabs_in(BUDGET)
    resident = capacity(layout, slabs, LENGTH).resident_requests
    assert resident >= least

    # Later prompts are longer, so that all requests near full length together.
    sim = Simulation(layout, slabs, LENGTH, seqs=256, tokens=8192, runner=NullRunner())
    last_step = 12 * resident
    for index in range(resident):
        while len(sim.outputs) < index:
            sim.step()
        remaining = last_step - len(sim.outputs["0"]) if index else last_step
        sim.add(str(index), [index] * (LENGTH - remaining), LENGTH)
    while len(sim.outputs["0"]) < last_step - 2:
        sim.step()

    assert len(sim.scheduler.running) == resident
    assert min(request.computed for request in sim.scheduler.running) > LENGTH - 128
    assert sim.scheduler.stats().slabs_held >= resident * (layout.slabs_per_request(LENGTH) - 1)
    sim.audit()
    sim.drain()
    assert sim.scheduler.stats().preemptions == 0


def test_the_26b_of_these_tests_has_the_published_ones_layout():
    published = read_spec(shared("gemma4/configs/gemma-4-26B-A4B-it"))
    assert all(plan_layout(published, fmt) == plan_layout(spec_26b(), fmt) for fmt in FORMATS.values())


def test_the_figures_are_the_layouts_own():
    layout = plan_layout(spec_26b(), FORMATS["int8_per_token_head"])
    figures = capacity(layout, layout.slabs_in(BUDGET), LENGTH)
    sliding, whole = json.loads(json.dumps(asdict(figures)))["groups"]

    assert (sliding["bytes_per_token"], sliding["slab_tokens"]) == (25 * 8 * (512 + 8), 16)
    assert (whole["bytes_per_token"], whole["slab_tokens"]) == (5 * 2 * (640 + 8), 256)
    assert figures.bytes_per_request == (65 + 128) * figures.slab_bytes
    assert 0 < figures.padding < 0.016
    assert "resident_requests 50 at 32,768 tokens" in figures.describe()[0]


@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(
    name=st.sampled_from(sorted(FORMATS)),
    compact=st.booleans(),
    depth=st.integers(1, 30),
    length=st.integers(1, LENGTH),
)
def test_a_layout_depends_only_on_its_inputs_and_its_budgets_are_exact(name, compact, depth, length):
    def plan():
        return plan_layout(replace(spec_26b(), layers=spec_26b().layers[:depth]), FORMATS[name], compact)

    layout = plan()
    assert layout == plan()
    assert sorted(layer for group in layout.main_groups for layer in group.layers) == list(range(depth))
    assert all(group.slab_tokens % TOKEN_GRAIN == 0 and layout.padding(group) >= 0 for group in layout.groups)
    budget = budget_for(layout, length)
    assert longest_request(layout, layout.slabs_in(budget), length) == length
    assert longest_request(layout, layout.slabs_in(budget - 1), length) < length
