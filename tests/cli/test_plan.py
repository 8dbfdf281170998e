"""`snugllm plan`."""

import json
import logging
import subprocess
import sys

import pytest
from support.paths import shared
from support.random_models import random_config

from snugllm import LLM
from snugllm._cli import main


@pytest.fixture
def plan(capsys):
    def output(model, flags):
        assert main(["plan", str(model), *flags.split()]) == 0
        text = capsys.readouterr().out
        return json.loads(text) if "--json" in flags else text

    return output


@pytest.fixture
def config_only(tmp_path):
    random_config("gemma4-26b").save_pretrained(tmp_path)
    return tmp_path


@pytest.mark.parametrize(("name", "least"), [("int8_per_token_head", 50), ("int4_per_token_head", 98)])
def test_requests_of_32k_that_26b_holds(plan, name, least):
    flags = f"--kv-cache-memory-bytes 15.18GiB --max-model-len 32768 --kv-cache-dtype {name} --json"

    assert plan(shared("gemma4/configs/gemma-4-26B-A4B-it"), flags)["resident_requests"] >= least


def test_table_shows_the_figures_of_the_json(plan, config_only):
    formats = plan(config_only, "--kv-cache-memory-bytes 1G --json")["formats"]
    rows = [line.split() for line in plan(config_only, "--kv-cache-memory-bytes 1G").splitlines()]

    shown = {row[0]: (row[1], row[-1]) for row in rows if row and row[0] in formats}
    assert len(shown) == 11
    assert shown == {
        name: (f"{figures['bytes_per_token']:,}", f"{figures['resident_requests']:,}")
        for name, figures in formats.items()
    }


def test_a_mix_costs_what_its_formats_cost_in_their_own_layers(plan, config_only):
    budget = "--kv-cache-memory-bytes 1G --json"
    formats = plan(config_only, budget)["formats"]
    mixed = plan(config_only, f"{budget} --kv-cache-dtype fp8 --kv-cache-dtype-global int4_per_token_head")
    skipped = plan(config_only, f"{budget} --kv-cache-dtype fp8 --kv-cache-dtype-skip-layers sliding_window")

    def costs(*names):
        return [formats[name]["groups"][g]["bytes_per_token"] for g, name in enumerate(names)]

    assert mixed["kv_cache_dtype"] == "sliding=fp8_e4m3,global=int4"
    assert [group["bytes_per_token"] for group in mixed["groups"]] == costs("fp8_e4m3", "int4_per_token_head")
    assert [group["bytes_per_token"] for group in skipped["groups"]] == costs("bfloat16", "fp8_e4m3")


def test_start_up_log_prints_the_plans_figures(plan, config_only, caplog):
    text = plan(config_only, "--kv-cache-memory-bytes 8M --kv-cache-dtype int8_per_token_head")
    options = {"kv_cache_memory_bytes": 2**23, "kv_cache_dtype": "int8_per_token_head"}

    with caplog.at_level(logging.INFO, "snugllm"):
        LLM(config_only, device="cpu", load_format="dummy", skip_tokenizer_init=True, **options)

    figures = text.partition("\n\n")[2]
    assert "resident_requests" in figures
    assert figures in "\n".join([*caplog.messages, ""])


def test_cards_size_leaves_the_cache_what_the_weights_do_not_take(plan):
    report = plan(shared("gemma4/configs/gemma-4-26B-A4B-it"), "--gpu-memory 80GiB --json")

    assert report["weight_bytes"] == pytest.approx(2 * 25.8e9, rel=0.01)  # with the vision tower
    used = report["kv_cache_memory_bytes"] + report["weight_bytes"] + report["allowance_bytes"]
    assert used == int(0.92 * 80 * 2**30)


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        ("", "one budget"),
        ("--gpu-memory 80G --kv-cache-memory-bytes 1G", "one budget"),
        ("--gpu-memory 80", "Give it a unit"),
        ("--kv-cache-memory-bytes 16", "Give it a unit"),
        ("--gpu-memory 500M", "Nothing is left"),
        ("--gpu-memory 2G --max-num-batched-tokens 1M", "lower max_num_batched_tokens, or"),
        ("--gpu-memory 500M --enable-lora", "lower max_loras or max_lora_rank, or"),
        ("--gpu-memory 80G --max-model-len 1M", "1024 positions"),
    ],
)
def test_impossible_plan_is_refused(config_only, flags, named, capsys):
    assert main(["plan", str(config_only), *flags.split()]) == 1
    assert named in capsys.readouterr().err


def test_needs_no_torch(config_only):
    script = "import sys; sys.modules['torch'] = None; from snugllm._cli import main; sys.exit(main())"
    command = [sys.executable, "-c", script, "plan", config_only, "--gpu-memory=24G"]

    assert "resident_requests" in subprocess.check_output(command, text=True)


def test_flags_that_change_nothing_get_a_notice(plan, config_only, caplog):
    with caplog.at_level(logging.INFO, "snugllm"):
        plan(config_only, "--kv-cache-memory-bytes 1GiB --gpu-memory-utilization 0.5 --revision main")
    assert "gpu_memory_utilization does not size the cache" in caplog.text
    assert "revision has no effect" in caplog.text


def test_a_host_tier_is_shared_among_the_ranks(plan, config_only):
    flags = "--kv-cache-memory-bytes 1G --kv-offloading-size 2 --tensor-parallel-size 2 --kv-cache-dtype fp8"
    report = plan(config_only, f"{flags} --json")
    assert report["host_tier"]["slabs"] == report["slabs"]
    assert report["host_tier"]["requests"] == report["resident_requests"]
    assert f"in {report['slabs']:,} slabs, which keep" in plan(config_only, flags)
