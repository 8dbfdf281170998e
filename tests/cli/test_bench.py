"""`snugllm bench` reports consistent figures, and refuses what it cannot measure."""

import json

import pytest
import torch
from support.tiny import tiny_model

from snugllm._cli import main

SMALL = ["--device", "cpu", "--input-len", "12", "--output-len", "3", "--kv-cache-memory-bytes", "32M"]


def test_latency_times_each_run(capsys, tmp_path):
    runs = ["--batch-size", "2", "--num-iters", "3", "--num-iters-warmup", "0"]
    file = tmp_path / "latency.json"
    model = str(tiny_model("gemma4-dense"))
    assert main(["bench", "latency", "--model", model, *SMALL, *runs, "--output-json", str(file)]) == 0
    report = json.loads(file.read_text())
    assert len(report["latencies"]) == 3
    assert report["percentiles"]["50"] == sorted(report["latencies"])[1]
    assert report["output_tokens_per_second"] * report["avg_latency"] == pytest.approx(2 * 3)
    assert "latency_p99" in capsys.readouterr().out


def test_throughput_counts_prompts_and_answers(capsys):
    flags = ["--num-prompts", "5", "--n", "2", "--load-format", "dummy", "--json"]
    assert main(["bench", "throughput", str(tiny_model("gemma4-dense")), *SMALL, *flags]) == 0
    report = json.loads(capsys.readouterr().out)
    assert report["total_num_tokens"] == 5 * (12 + 2 * 3)
    assert report["tokens_per_second"] * report["elapsed_time"] == pytest.approx(report["total_num_tokens"])


def test_settings_are_set_beside_greedy(capsys, tmp_path):
    flags = ["--streams", "2", "--output-json", str(file := tmp_path / "settings.json")]
    assert main(["bench", "settings", str(tiny_model("gemma4-dense")), *SMALL, *flags]) == 0
    greedy, *others = json.loads(file.read_text())["settings"]
    for record in others:
        assert record["share_of_greedy"] == record["tokens_per_second"] / greedy["tokens_per_second"]
    assert len(others) == 11 and "a forced tool" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["latency", "any/model", "--batch-size", "0"], "at least 1"),
        (["latency", "any/model", "--max-model-len", "100"], "take 160 tokens"),
        (["latency", "any/model", "--temperature", "-1"], "0 or more"),
        (["throughput", "any/model", "--dataset-name", "sharegpt"], "random"),
        (["kernels", "--output-json", "no/such/folder.json"], "cannot write"),
    ],
)
def test_bad_flags_are_refused_before_anything_loads(capsys, flags, cause):
    assert main(["bench", *flags]) == 1
    assert cause in capsys.readouterr().err


@pytest.mark.parametrize("name", ["kernels", "matmul"])
def test_kernels_need_a_gpu(capsys, monkeypatch, name):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert main(["bench", name]) == 1
    assert "needs a CUDA GPU" in capsys.readouterr().err


@pytest.mark.gpu
def test_kernels_report_every_case(capsys):
    assert main(["bench", "kernels", "--kv-cache-dtype", "int4_per_token_head"]) == 0
    table = capsys.readouterr().out
    assert table.count("of a copy") == 10 and table.count("TFLOP/s") == 2


@pytest.mark.gpu
def test_matmul_reports_every_kind_of_weights(capsys):
    assert main(["bench", "matmul", "--rows", "5", "--json"]) == 0
    products = json.loads(capsys.readouterr().out)["products"]
    assert [record["weights"] for record in products] == ["w4a16", "fp8", "bfloat16"]
