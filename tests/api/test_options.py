"""The options of `LLM` and `SamplingParams`, and the defaults that a model brings."""

import json
import re
from types import SimpleNamespace

import numpy as np
import pytest
from support.toy import ids_of, only, save_toy_model

from snugllm import LLM, SamplingParams
from snugllm._frontend.defaults import read_eos_ids

SMALL = {"device": "cpu", "kv_cache_memory_bytes": 2**22}


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"max_model_length": 8}, "Did you mean max_model_len"),
        ({"enable_sleep_mode": True, "runner": "pooling"}, "enable_sleep_mode.*runner"),
        ({"pipeline_parallel_size": 2}, "pipeline_parallel_size"),
        ({"kv_cache_dtype": "int3"}, "int4_per_token_head"),
        ({}, "no folder"),
    ],
)
def test_bad_option_is_refused_before_the_model_is_read(options, named):
    with pytest.raises(ValueError, match=named):
        LLM("./absent", **options)


def test_defaults_come_from_the_models_generation_config(tmp_path):
    save_toy_model(tmp_path, temperature=0.5, top_k=64, max_new_tokens=3, suppress_tokens=ids_of("a"))

    llm = LLM(tmp_path, tensor_parallel_size=1, trust_remote_code=True, **SMALL)

    assert llm.get_default_sampling_params() == SamplingParams(temperature=0.5, top_k=64, max_tokens=3)
    assert len(llm.generate("Hi")[0].outputs[0].token_ids) == 3
    assert "a" not in llm.generate("Hi", SamplingParams(logit_bias=only("a")))[0].outputs[0].text


def test_defaults_can_come_from_elsewhere_or_nowhere(tmp_path):
    save_toy_model(tmp_path / "model", top_k=64)
    (tmp_path / "generation_config.json").write_text(json.dumps({"top_p": 0.5}))

    def defaults(source):
        return LLM(tmp_path / "model", generation_config=source, **SMALL).get_default_sampling_params()

    assert defaults("vllm") == SamplingParams()
    assert defaults(tmp_path) == SamplingParams(top_p=0.5)


def test_llm_takes_the_servers_options_that_vllms_does(tmp_path):
    save_toy_model(tmp_path / "model", top_k=64)
    (tmp_path / "own.jinja").write_text("{{ messages[0].content }}?")
    options = {
        "override_generation_config": {"top_k": 3, "presence_penalty": 1.5},
        "served_model_name": "x",
        "hf_token": True,
    }

    llm = LLM(tmp_path / "model", chat_template=tmp_path / "own.jinja", **options, **SMALL)

    assert llm.get_default_sampling_params() == SamplingParams(top_k=3, presence_penalty=1.5)
    assert llm.chat([{"role": "user", "content": "Hi"}], SamplingParams(max_tokens=1))[0].prompt == "Hi?"


def test_a_drawn_seed_differs_at_each_start_and_is_logged(toy_model, caplog):
    def sample(**options):
        llm = LLM(toy_model, **options, **SMALL)
        return llm.generate("Hi", SamplingParams(temperature=100, ignore_eos=True))[0].outputs[0].token_ids

    caplog.set_level("INFO", "snugllm")
    drawn = sample(seed=-1)

    assert drawn == sample(seed=int(re.search(r"--seed (\d+)", caplog.text)[1]))
    assert drawn != sample(seed=-1)
    assert sample() == sample(seed=0)


def test_stop_ids_come_from_every_file(tmp_path):
    (tmp_path / "config.json").write_text('{"text_config": {"eos_token_id": 8}}')
    assert read_eos_ids(tmp_path, None) == (8,)
    (tmp_path / "config.json").write_text('{"eos_token_id": 7, "text_config": {"eos_token_id": 8}}')
    assert read_eos_ids(tmp_path, None) == (7, 8)
    (tmp_path / "generation_config.json").write_text('{"eos_token_id": [1, 106, 50]}')
    assert read_eos_ids(tmp_path, None) == (1, 106, 50, 7, 8)
    tokenizer = SimpleNamespace(eos_token_id=106, reply_end_ids=lambda template: [9])
    assert read_eos_ids(tmp_path, tokenizer) == (106, 1, 50, 7, 8, 9)


def test_bad_generation_config_is_named(tmp_path):
    save_toy_model(tmp_path, top_p=7)

    with pytest.raises(ValueError, match=r"generation_config\.json, top_p"):
        LLM(tmp_path, **SMALL)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("n", 0),
        ("n", True),
        ("temperature", -1),
        ("temperature", float("nan")),
        ("temperature", float("inf")),
        ("top_p", 0),
        ("top_k", -2),
        ("min_p", 1.5),
        ("presence_penalty", 3),
        ("frequency_penalty", "1"),
        ("repetition_penalty", 1e-300),
        ("seed", 1.5),
        ("stop", [""]),
        ("stop_token_ids", 5),
        ("max_tokens", 0),
        ("min_tokens", 17),
        ("logit_bias", {"5": 1}),
        ("logit_bias", {5: float("nan")}),
        ("logprobs", -2),
        ("ignore_eos", "yes"),
    ],
)
def test_bad_sampling_value_is_refused_by_name(name, value):
    with pytest.raises(ValueError, match=name):
        SamplingParams(**{name: value})


def test_sampling_values_settle_on_plain_types():
    params = SamplingParams(stop="x", seed=-1, top_k=np.int64(5), stop_token_ids=(np.int32(3),))

    assert (params.stop, params.seed, params.stop_token_ids) == (["x"], None, [3])
    assert type(params.top_k) is int


def test_clone_is_independent_and_checks_later_assignments():
    params = SamplingParams(stop=["x"])
    params.clone().stop.append("y")
    params.top_p = 2

    assert params.stop == ["x"]
    with pytest.raises(ValueError, match="top_p"):
        params.clone()
