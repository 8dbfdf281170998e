"""Starting, refusing to start, failing in a step, and closing."""

import gc
import logging
import re
import weakref

import pytest
import torch
from safetensors.torch import load_file, save_file
from support.engines import assert_like_the_oracle, engine_options, generate, on_both_runners, open_engine
from support.fake_runner import FakeRunner, expected_output
from support.random_models import VOCAB_SIZE, random_config, random_tokens

from snugllm._engine import stats_log
from snugllm._engine.engine import Engine
from snugllm._engine.messages import EngineRequest
from snugllm._errors import ConfigError, RequestError
from snugllm._step import Sampling


def fake_engine(folder, **options):
    return Engine(engine_options(folder, "cpu", **options), FakeRunner.from_setup, overlap=True)


@pytest.fixture
def log(caplog):
    caplog.set_level(logging.INFO, "snugllm")
    return caplog


@pytest.mark.parametrize(
    ("fields", "options", "message"),
    [
        ({"head_dim": 72}, {}, "Head size 72 is not supported"),
        ({}, {"max_model_len": 1025}, "more than the 1024 positions"),
        ({}, {"kv_cache_memory_bytes": 100_000}, r"needs \d+ bytes.*Lower max_model_len to 176"),
        ({}, {"kv_cache_memory_bytes": 1, "max_model_len": "auto"}, "No request fits"),
        ({}, {"attention_backend": "TRITON_ATTN"}, "TRITON_ATTN cannot run"),
        ({}, {"attention_backend": "FASTEST"}, "Unknown attention backend 'FASTEST'"),
        ({}, {"kv_cache_dtype": "int3"}, "Unknown kv_cache_dtype 'int3'"),
    ],
)
def test_what_cannot_run_is_refused_in_one_line_before_weights_load(tmp_path, fields, options, message):
    random_config("llama", **fields).save_pretrained(tmp_path)
    with pytest.raises(ConfigError, match=message) as refusal:
        Engine(engine_options(tmp_path, "cpu", **options), lambda setup: pytest.fail("weights were loaded"))
    assert "\n" not in str(refusal.value)


def test_the_budget_that_a_refusal_names_is_enough(dense):
    with pytest.raises(ConfigError) as refusal:
        fake_engine(dense.folder, kv_cache_memory_bytes=500_000)
    needed = int(re.search(r"needs (\d+) bytes", str(refusal.value))[1])
    assert fake_engine(dense.folder, kv_cache_memory_bytes=needed).max_model_len == 512


def test_an_automatic_length_shrinks_to_the_pool_and_says_so(tmp_path, log):
    random_config("llama").save_pretrained(tmp_path)
    assert fake_engine(tmp_path, max_model_len="auto", kv_cache_memory_bytes=100_000).max_model_len == 176
    assert "So max_model_len is 176" in log.text
    assert "resident_requests 1 at 176 tokens" in log.text


def test_the_cpus_default_pool_is_modest_and_says_how_to_raise_it(dense, log):
    with open_engine(dense.folder, "cpu", kv_cache_memory_bytes=None) as engine:
        assert engine.runner.pool.slabs.numel() <= 2**30
    assert "--kv-cache-memory-bytes" in log.text


@pytest.mark.parametrize("backend", ["FLASHINFER", "FLASH_ATTN"])
def test_a_forced_backend_that_cannot_do_head_512_answers_its_first_request(dense, device, backend, log):
    with open_engine(dense.folder, device, attention_config={"backend": backend}) as engine:
        assert_like_the_oracle(generate(engine, [random_tokens(40)], 3), dense.oracle, device)
    [warning] = [record for record in log.records if record.levelno >= logging.WARNING]
    assert backend in warning.getMessage()


@on_both_runners
def test_a_model_that_cannot_generate_never_starts(dense, device, tmp_path):
    tensors = load_file(dense.folder / "model.safetensors")
    tensors["model.norm.weight"][0] = torch.nan
    save_file(tensors, tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_bytes((dense.folder / "config.json").read_bytes())
    with pytest.raises(ConfigError, match=r"trial generation at start-up failed.*NaN"):
        open_engine(tmp_path, device)


@pytest.mark.parametrize(
    ("prompt", "max_tokens", "sampling", "message"),
    [
        ([], 1, {}, "empty"),
        ([1] * 512, 1, {}, "512 tokens.*maximum context length"),
        ([1], 0, {}, "max_tokens"),
        ([VOCAB_SIZE], 1, {}, "out of vocabulary"),
        ([-1], 1, {}, "out of vocabulary"),
        ([2**40], 1, {}, "not a token id"),
        ([1.5], 1, {}, "not a token id"),
        ([1], 1, {"logit_bias": {VOCAB_SIZE: 1.0}}, "logit_bias"),
        ([1], 1, {"stop_token_ids": frozenset([-5])}, "stop_token_ids"),
        ([1], 1, {"logprobs": 21}, "allow 0 to 20"),
    ],
)
def test_a_bad_request_is_refused_and_changes_nothing(dense, prompt, max_tokens, sampling, message):
    engine = fake_engine(dense.folder)
    with pytest.raises(RequestError, match=message):
        engine.add(EngineRequest("0", prompt, max_tokens, Sampling(**sampling)))
    assert not engine.has_work


def test_a_step_that_raises_drops_every_request_and_trusts_no_cached_row(dense, monkeypatch):
    engine, prompt = fake_engine(dense.folder), list(range(40))
    engine.add(EngineRequest("lost", prompt, 5, Sampling()))
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(engine.runner, "submit", lambda step: 1 / 0)
        engine.step()
    assert not engine.has_work
    [answer] = generate(engine, [prompt], 5)
    assert (answer.tokens, answer.cached_tokens) == (expected_output(prompt, 5), 0)


@pytest.mark.parametrize("disabled", [False, True])
def test_a_busy_engine_logs_its_rates_unless_told_not_to(dense, log, monkeypatch, disabled):
    monkeypatch.setattr(stats_log, "INTERVAL_SECONDS", 0.0)
    generate(fake_engine(dense.folder, disable_log_stats=disabled), [[1, 2, 3]], 3)
    assert ("1 running, 0 waiting" in log.text) != disabled


@on_both_runners
def test_engines_in_one_process_do_not_disturb_each_other(dense, kv_shared, device):
    prompts = [random_tokens(50)]
    with open_engine(dense.folder, device) as first:
        with open_engine(kv_shared.folder, device) as second:
            assert_like_the_oracle(generate(first, prompts, 4), dense.oracle, device)
            assert_like_the_oracle(generate(second, prompts, 4), kv_shared.oracle, device)
        assert_like_the_oracle(generate(first, prompts, 4), dense.oracle, device)


def test_closing_frees_the_weights_and_the_pool_at_once(dense, device):
    gc.disable()
    try:
        with open_engine(dense.folder, device, overlap=True) as engine:
            tensors = [
                weakref.ref(engine.runner.pool.slabs),
                weakref.ref(engine.runner.model.head.linear.weight),
            ]
            engine.add(EngineRequest("unfinished", random_tokens(40), 10, Sampling()))
            engine.step()
        assert [tensor() for tensor in tensors] == [None, None]
    finally:
        gc.enable()
    with pytest.raises(RuntimeError, match="closed"):
        engine.add(EngineRequest("late", [1], 1, Sampling()))
