"""Offloaded weights give the same answers as those on the device."""

import pytest
import torch
from support.engines import generate, open_engine
from support.exporters import FORMATS, export
from support.model_driver import ModelDriver
from support.random_models import random_tokens, save_random_model

from snugllm._config.offload import Offload
from snugllm._models.load import load_model

EVERYTHING = Offload(tables=True, expert_layers=6, expert_slots=3, dense_layers=3)


def saved(folder, shape, form, **changes):
    save_random_model(folder, shape, **changes)
    if not form:
        return folder
    export(folder, folder / form, FORMATS[form], choose=lambda m: None if "router" in m else FORMATS[form])
    return folder / form


@pytest.mark.parametrize(("shape", "form"), [("gemma4-e2b", None), ("gemma4-26b", "w4a16-g128-actorder")])
def test_the_loader_places_what_it_is_told_to(tmp_path, shape, form):
    folder = saved(tmp_path, shape, form)
    driver, tokens = ModelDriver(folder), random_tokens(12)
    expected = driver.run([tokens], [[11, 1]])

    driver.model = model = load_model(
        driver.spec, folder, driver.model.ops, "cpu", torch.float32, 0, offload=EVERYTHING
    )
    found = driver.run([tokens], [[11, 1]])

    assert all(torch.equal(found[place], expected[place]) for place in expected)
    assert [layer.attention.qkv.in_host for layer in model.layers[2:4]] == [True, False]
    assert not model.head.linear.in_host
    if model.per_layer:
        assert model.per_layer.table.linear.in_host
    else:
        assert model.layers[0].feed_forward.experts.weights.in_host is not None


@pytest.mark.gpu
@pytest.mark.parametrize("form", [None, "w4a16"])
@pytest.mark.parametrize("shape", ["gemma4-e2b", "gemma4-26b"])
def test_an_engine_gives_the_same_logprobs(tmp_path, monkeypatch, shape, form):
    """One request reads the slots, a few the staging buffer, and a long prompt what was prefetched."""
    folder = saved(tmp_path, shape, form)
    batches = [
        [random_tokens(9)],
        [random_tokens(300, seed=1)],
        [random_tokens(n, seed=n) for n in (3, 5, 70)],
    ]

    def answers():
        with open_engine(folder, "cuda") as engine:
            in_host = engine.runner.model.layers[0].attention.qkv.in_host
            return in_host, [generate(engine, prompts, 12) for prompts in batches]

    _, expected = answers()
    monkeypatch.setattr("snugllm._engine.fitting.Fitter._idle_weights", lambda _: EVERYTHING)
    assert answers() == (True, expected)
