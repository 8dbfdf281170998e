"""What the engine decides for a GPU, whose figures are faked."""

import json
import logging
from types import SimpleNamespace

import pytest
import torch
from support.paths import shared

from snugllm._cli import main
from snugllm._config import host
from snugllm._config.offload import NO_OFFLOAD
from snugllm._config.options import EngineOptions
from snugllm._engine import cache_size
from snugllm._engine.startup import plan_setup
from snugllm._errors import ConfigError
from snugllm._runner import device, memory
from snugllm._runner.accounting import CONTEXT_BYTES, Accountant
from snugllm._runner.budget import MARGIN_BYTES

GIB = 2**30
INT8 = "int8_per_token_head"
NAMES = {"26B": "gemma-4-26B-A4B-it", "31B": "gemma-4-31B-it", "E2B": "gemma-4-E2B-it"}


@pytest.fixture
def folder(tmp_path):
    def of(model):
        """A published config. "31B-w4a16" has the 12B QAT model's scheme."""
        name, quantized, _ = model.partition("-w4a16") if model.endswith("B-w4a16") else (model, "", "")
        config = json.loads(shared(f"gemma4/configs/{NAMES.get(name, name)}/config.json").read_text())
        if quantized:
            qat = json.loads(shared("gemma4/configs/gemma-4-12B-it-qat-w4a16-ct/config.json").read_text())
            config["quantization_config"] = qat["quantization_config"]
        (tmp_path / "config.json").write_text(json.dumps(config))
        return str(tmp_path)

    return of


@pytest.fixture
def fit(folder, monkeypatch, tmp_path, caplog):
    monkeypatch.setattr(device, "find_spec", lambda name: object())
    monkeypatch.setattr(host, "_MEMINFO", tmp_path / "meminfo")
    monkeypatch.setattr(host, "_CGROUP", tmp_path)
    monkeypatch.setattr(cache_size.logger, "handlers", [caplog.handler])
    monkeypatch.setattr(cache_size.logger, "propagate", False)
    caplog.set_level(logging.INFO, cache_size.logger.name)

    def setup(model, gib, free_gib=None, host_gib=64, unified=False, **options):
        figures = {
            "is_available": True,
            "device_count": 1,
            "current_device": 0,
            "get_device_capability": (8, 9),
            "get_device_name": "A GPU",
            "get_device_properties": SimpleNamespace(is_integrated=unified),
            "mem_get_info": ((free_gib or gib) * GIB - CONTEXT_BYTES, gib * GIB),
            "synchronize": None,
            "empty_cache": None,
        }
        for name, value in figures.items():
            monkeypatch.setattr(torch.cuda, name, lambda *_, value=value: value)
        (tmp_path / "meminfo").write_text(f"MemFree:  1024 kB\nMemAvailable:   {host_gib * 2**20} kB\n")
        options = {"load_format": "dummy", "kv_cache_dtype": INT8} | options
        return plan_setup(EngineOptions(folder(model), **options))

    return setup


@pytest.mark.parametrize(
    ("model", "gib", "context"),
    [
        ("gemma-4-E2B-it-qat-w4a16-ct", 6, 131_072),
        ("E2B", 8, 131_072),
        ("gemma-4-12B-it-qat-w4a16-ct", 12, 131_072),
        ("nvidia-Gemma-4-26B-A4B-NVFP4", 12, 65_536),
        ("26B-w4a16", 8, 65_536),
        ("31B-w4a16", 24, 65_536),
    ],
)
def test_a_small_card_gets_a_long_context_and_what_the_plan_promised(
    fit, folder, capsys, model, gib, context
):
    setup = fit(model, gib)
    assert main(["plan", folder(model), f"--gpu-memory={gib}GiB", f"--kv-cache-dtype={INT8}", "--json"]) == 0
    plan = json.loads(capsys.readouterr().out)

    assert plan["longest_context"] == setup.max_model_len >= context
    assert plan["kv_cache_memory_bytes"] == setup.budget.cache
    assert setup.layout.slabs_per_request(setup.max_model_len) < setup.layout.slabs_in(setup.budget.cache)
    assert (setup.offload.dense_layers, setup.layout.format_name) == (0, INT8)
    assert setup.budget.fixed_cost < GIB


def test_a_large_card_gives_up_nothing(fit):
    setup = fit("E2B", 80)
    assert (setup.offload, setup.max_num_seqs, setup.max_num_batched_tokens) == (NO_OFFLOAD, 256, 8192)


def test_a_drafter_takes_its_room_from_the_experts(fit):
    drafter = str(shared("gemma4/configs/gemma-4-26B-A4B-it-assistant"))
    plain, drafting = fit("26B-w4a16", 12), fit("26B-w4a16", 12, speculative_config={"model": drafter})
    assert 0.3 < drafting.budget.drafter / GIB < 0.9
    assert drafting.offload.expert_slots < plain.offload.expert_slots
    assert drafting.max_model_len >= 65_536


def test_what_is_asked_for_stays(fit):
    setup = fit("26B-w4a16", 12, max_model_len=200_000, max_num_seqs=100, max_num_batched_tokens=3000)
    assert (setup.max_model_len, setup.max_num_seqs, setup.max_num_batched_tokens) == (200_000, 100, 3000)
    assert setup.offload.expert_slots < fit("26B-w4a16", 12).offload.expert_slots


def test_dense_layers_leave_for_a_start_but_not_for_a_longer_context(fit, caplog):
    with pytest.raises(ConfigError, match="Lower max_model_len to"):
        fit("31B-w4a16", 24, max_model_len=262_144)
    assert fit("31B-w4a16", 24, kv_cache_memory_bytes=10 * GIB).offload.dense_layers == 0
    setup = fit("31B-w4a16", 16)
    assert 0 < setup.offload.dense_layers < 30
    assert setup.max_model_len >= 8192
    assert "which is slow" in caplog.text


@pytest.mark.parametrize("model", ["31B-w4a16", "26B-w4a16"])
def test_cpu_offload_gb_frees_that_much(fit, model):
    none, some = (fit(model, 40, cpu_offload_gb=gib) for gib in (0, 5))
    assert none.offload == NO_OFFLOAD
    assert 5 <= Accountant(some).freed_bytes(some.offload) / GIB < 5.3
    assert none.budget.all_weights - some.budget.all_weights >= 5 * GIB
    with pytest.raises(ConfigError, match="Nothing is left for the cache"):
        fit(model, 12, cpu_offload_gb=0)


def test_a_smaller_format_is_named_and_not_taken(fit, caplog):
    setup = fit("31B-w4a16", 24, kv_cache_dtype="auto")
    assert setup.layout.format_name == "bfloat16"
    promise = f"{fit('31B-w4a16', 24).max_model_len:,} tokens in place of {setup.max_model_len:,}"
    assert f"--kv-cache-dtype {INT8}, the engine would hold {promise}" in caplog.text


def test_a_format_that_offloads_fewer_layers_is_named_for_a_fixed_length(fit, caplog):
    wide, small = (
        fit("31B-w4a16", 18, max_model_len=200_000, kv_cache_dtype=name).offload.dense_layers
        for name in ("auto", INT8)
    )
    assert f"{INT8}, the engine would offload {small} layers in place of {wide}" in caplog.text
    fit("31B-w4a16", 24)
    assert "int4_recent_int8, the engine would hold" in caplog.text


def test_memory_that_other_programs_hold_is_left_to_them(fit, caplog):
    assert fit("26B-w4a16", 12, free_gib=9).budget.usable == 9 * GIB
    assert "Only 9.00 GiB of the GPU is free" in caplog.text


def test_a_small_host_holds_fewer_layers_or_is_refused(fit, tmp_path):
    setup = fit("26B-w4a16", 16, host_gib=7)
    assert setup.budget.in_host <= 6 * GIB
    assert 0 < setup.offload.expert_layers < 30
    with pytest.raises(ConfigError, match=r"of host memory .* 6.00 GiB can be spared"):
        fit("26B-w4a16", 8, host_gib=7)

    container = {
        "max": 8 * GIB,
        "current": 5 * GIB,
        "stat": f"file 9\nactive_file {GIB}\ninactive_file {GIB}",
    }
    for name, text in container.items():
        (tmp_path / f"memory.{name}").write_text(f"{text}\n")
    with pytest.raises(ConfigError, match=r"4.00 GiB can be spared"):
        fit("26B-w4a16", 8)


def test_unified_memory_counts_the_page_cache_and_offloads_nothing(fit):
    """CUDA says that little is free, as it does after the weights were downloaded."""
    setup = fit("31B", 120, free_gib=10, host_gib=115, unified=True)
    assert setup.budget.usable == int(0.92 * 120 * GIB)
    assert fit("E2B", 16, free_gib=2, host_gib=13, unified=True, cpu_offload_gb=3).offload == NO_OFFLOAD
    with pytest.raises(ConfigError, match="Nothing is left for the cache"):
        fit("26B-w4a16", 16, host_gib=14, unified=True)


@pytest.mark.parametrize(
    ("free_gib", "extra_gib", "lost_gib"), [(70, 0, 0), (200, 0, 0), (70, 4, 4), (4, 0, None)]
)
def test_the_measured_cache_is_the_planned_one_unless_less_is_left(
    fit, monkeypatch, free_gib, extra_gib, lost_gib
):
    """Other processes change what is free, which matters only once it runs out."""
    setup = fit("E2B", 80)
    budget = setup.budget
    reserved = 3 * GIB + budget.all_weights + budget.buffers + budget.activations - MARGIN_BYTES
    figures = {"memory_reserved": reserved + extra_gib * GIB, "mem_get_info": (free_gib * GIB, 0)}
    figures |= dict.fromkeys(("reset_peak_memory_stats", "max_memory_allocated", "memory_allocated"), 0)
    for name, value in figures.items():
        monkeypatch.setattr(torch.cuda, name, lambda value=value: value)

    expected = 4 * GIB - budget.activations if lost_gib is None else budget.cache - lost_gib * GIB
    assert memory.measure_cache_bytes(setup, 3 * GIB, lambda step: None, None) == expected


@pytest.mark.parametrize("model", ["E2B", "31B", "gemma-4-12B-it"])
def test_the_towers_size_is_that_of_their_modules(fit, model):
    from snugllm._models.towers import build_modules

    setup = fit(model, 141)
    with torch.device("meta"):
        tensors = build_modules(setup.media, setup.spec.hidden_size).state_dict().values()
    assert Accountant(setup).tower_bytes == pytest.approx(2 * sum(t.numel() for t in tensors), rel=0.002)


def test_the_host_tier_shares_the_hosts_memory_with_offloaded_weights(fit, caplog):
    setup = fit("26B-w4a16", 8, host_gib=32, kv_offloading_size=16)
    assert setup.host_slabs == 16 * GIB // setup.layout.slab_bytes
    with pytest.raises(ConfigError, match="lower kv_offloading_size"):
        fit("26B-w4a16", 8, host_gib=32, kv_offloading_size=28)
    with pytest.raises(ConfigError, match=r"is 40 GiB, and 31\.00 GiB of host memory can be spared"):
        fit("E2B", 24, host_gib=32, kv_offloading_size=40)
    assert fit("E2B", 64, unified=True, kv_offloading_size=16).host_slabs == 0
    assert "kv_offloading_size has no effect" in caplog.text
