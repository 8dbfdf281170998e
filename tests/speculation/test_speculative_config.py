import logging

import pytest
from support.drafters import ALWAYS, save_random_drafter
from support.engines import engine_options, generate, open_engine
from support.gguf_files import convert, write_gguf
from support.paths import shared
from support.random_models import random_config, random_tokens, save_random_model

from snugllm._config.model.reader import read_spec
from snugllm._config.model.size import weight_bytes
from snugllm._config.options import EngineOptions
from snugllm._config.speculation import plan_speculation
from snugllm._engine.startup import plan_setup
from snugllm._errors import ConfigError

NGRAM, SYNTHETIC = {"method": "ngram"}, {"method": "ngram", "rejection_sample_method": "synthetic"}
TABLE = "num_speculative_tokens_per_batch_size"


def config_of(given):
    return EngineOptions("model", speculative_config=given).speculative_config


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ({"method": "eagle3", "model": "x"}, "'eagle3' is not supported. Use mtp .* or ngram"),
        ({"method": "suffix"}, "'suffix' is not supported"),
        ({"method": "mtp"}, 'needs "model"'),
        ({}, 'needs "model"'),
        ("ngram", "must be a JSON object"),
        (NGRAM | {"num_speculative_tokens": 0}, "at least 1"),
        (NGRAM | {"num_speculative_token": 2}, "Did you mean speculative_config.num_speculative_tokens"),
        (NGRAM | {"prompt_lookup_min": 5, "prompt_lookup_max": 2}, "must not be above"),
        *(
            (NGRAM | {TABLE: rows}, "rows of")
            for rows in ([], [[2, 8, 1]], [[1, 8, 1], [8, 9, 0]], [1, 8, 1])
        ),
        (SYNTHETIC, "exactly one of"),
        (NGRAM | {"synthetic_acceptance_length": 2}, "exactly one of"),
        (SYNTHETIC | {"synthetic_acceptance_length": 6}, "5 or less"),
        (SYNTHETIC | {"synthetic_acceptance_rates": [0.5, 0.6, 0, 0]}, "none above the one before"),
        (SYNTHETIC | {"synthetic_acceptance_rates": ["1"] * 4}, "4 numbers"),
    ],
)
def test_faults_are_named(given, cause):
    with pytest.raises(ConfigError, match=cause):
        config_of(given)


def test_a_table_decides_which_steps_are_prepared_for():
    config = config_of(
        NGRAM | {"num_speculative_tokens": 3, TABLE: [(32, 128, 1), (1, 16, 5), (200, 256, 0)]}
    )
    plan = plan_speculation(config, None, on_gpu=False)
    assert plan.schedule == ((1, 3), (32, 1), (200, 0))
    assert plan.requests_by_drafts(seqs=256, tokens=300) == {3: 31, 1: 150}


def test_settings_that_change_nothing_are_named(caplog):
    given = NGRAM | {"draft_tensor_parallel_size": 1, "revision": "main", "num_speculative_tokens": 20}
    with caplog.at_level(logging.INFO, "snugllm"):
        assert max(plan_speculation(config_of(given), None, on_gpu=False).most_requests) == 8
    assert "no effect: draft_tensor_parallel_size, revision" in caplog.text and "at most 8" in caplog.text


def test_a_drafter_that_ngram_leaves_unused_is_named():
    assert config_of(NGRAM | {"model": "assistant"}).unneeded() == ["model"]
    assert config_of({"model": "ngram"}).unneeded() == config_of({"model": "assistant"}).unneeded() == []


def test_a_gguf_drafter_keeps_its_types_and_says_so(tmp_path, caplog):
    target = save_random_model(tmp_path, "gemma4-31b")
    path = write_gguf(tmp_path / "mtp.gguf", *convert(save_random_drafter(tmp_path / "mtp", target.config)))
    config = config_of({"model": str(path), "quantization": "fp8"})
    with caplog.at_level(logging.INFO, "snugllm"):
        assert not plan_speculation(config, read_spec(tmp_path), on_gpu=True).drafter.quantization.at_load
    assert "quantization has no effect" in caplog.text


@pytest.mark.parametrize(
    ("shape", "fields", "cause"),
    [
        ("llama", {}, "needs a Gemma 4 model"),
        ("gemma4-31b", {"hidden_size": 128}, "needs a hidden size of 64"),
        ("gemma4-31b", {"vocab_size": 512}, "needs a vocabulary of 256"),
        ("gemma4-31b", {"num_key_value_heads": 2}, "needs other windows, KV heads"),
    ],
)
def test_anothers_drafter_is_refused_before_weights_load(tmp_path, shape, fields, cause):
    save_random_drafter(tmp_path / "drafter", random_config("gemma4-31b"))
    random_config(shape, **fields).save_pretrained(tmp_path)
    with pytest.raises(ConfigError, match=cause):
        plan_setup(engine_options(tmp_path, "cpu", speculative_config={"model": str(tmp_path / "drafter")}))


def test_a_whole_model_is_no_drafter(tmp_path):
    random_config("gemma4-31b").save_pretrained(tmp_path)
    with pytest.raises(ConfigError, match=r"As a drafter, use .*-assistant"):
        plan_setup(engine_options(tmp_path, "cpu", speculative_config={"model": str(tmp_path)}))


@pytest.mark.parametrize(
    ("model", "drafter", "megabytes"),
    [
        ("gemma-4-E2B-it", "configs/gemma-4-E2B-it-assistant", 156),
        ("gemma-4-E4B-it", "configs/gemma-4-E4B-it-assistant", 158),
        ("gemma-4-26B-A4B-it", "configs/gemma-4-26B-A4B-it-assistant", 421),
        ("gemma-4-31B-it", "rebuilt/gemma-4-31B-it-assistant", 471),
    ],
)
def test_the_published_drafters_fit_their_models(model, drafter, megabytes):
    config = config_of({"model": str(shared(f"gemma4/{drafter}"))})
    plan = plan_speculation(config, read_spec(shared(f"gemma4/configs/{model}")), on_gpu=True)
    assert weight_bytes(plan.drafter, 2) / 1e6 == pytest.approx(megabytes, rel=0.01)


def test_a_plain_drafter_that_fails_a_qat_model_is_named_once(tmp_path_factory, caplog):
    folder = tmp_path_factory.mktemp("models")
    target = save_random_model(folder / "gemma-qat", "gemma4-31b")
    save_random_drafter(folder / "assistant", target.config)
    config = {"model": str(folder / "assistant"), "quantization": "fp8", **ALWAYS}
    with open_engine(folder / "gemma-qat", "cpu", speculative_config=config) as engine:
        generate(engine, [random_tokens(5, seed) for seed in range(8)], 30)
    assert caplog.text.count("needs the QAT drafter") == 1
