"""`snugllm check`."""

import json

import pytest
import torch
from support.engines import DTYPES
from support.random_models import oracle_logits, random_config, save_random_model
from support.tiny import DEVICES, tiny_model
from support.toy import BOS, VOCAB_SIZE, ids_of, save_toy_tokenizer

from snugllm._cli import main
from snugllm._cli.check.report import Accuracy, Report, Result
from snugllm._cli.check.texts import SAMPLE
from snugllm._runner import torch_runner

INT8, INT4 = "int8_per_token_head", "int4_per_token_head"


@pytest.fixture
def check(capsys):
    def output(model, flags):
        assert main(["check", str(model), *flags.split()]) == 0
        text = capsys.readouterr().out
        return json.loads(text) if "--json" in flags else text

    return output


@pytest.fixture(scope="module")
def gemma(tmp_path_factory):
    folder = tmp_path_factory.mktemp("gemma")
    oracle = save_random_model(folder, "gemma4-12b", vocab_size=VOCAB_SIZE)
    save_toy_tokenizer(folder)
    return folder, oracle


@pytest.mark.parametrize("device", DEVICES)
def test_the_baseline_is_the_oracle_and_fewer_bits_cost_more(check, gemma, device):
    folder, oracle = gemma
    flags = f"--json --window 700 --tokens 700 --device {device} --dtype {DTYPES[device]}"
    baseline, int4 = check(folder, f"{flags} --kv-cache-dtype {INT4}")["formats"].values()
    _, int8 = check(folder, f"{flags} --kv-cache-dtype {INT8}")["formats"].values()

    ids = [BOS, *ids_of(SAMPLE.read_text("utf-8"))][:700]  # far longer than a step and the sliding window
    loss = torch.nn.functional.cross_entropy(oracle_logits(oracle, ids[:-1]), torch.tensor(ids[1:]))
    assert baseline["perplexity"] == pytest.approx(loss.exp().item(), rel=1e-4 if device == "cpu" else 0.02)
    assert (baseline["mean_kl"], baseline["same_top_token"]) == (0, 1)
    assert 0 < int8["mean_kl"] < int4["mean_kl"] / 20
    assert int4["mean_kl"] < int4["p99_kl"]


def test_all_formats_share_one_load_and_count_requests_as_plan_does(check, gemma, monkeypatch, capsys):
    loads, load_model = [], torch_runner.load_model
    monkeypatch.setattr(torch_runner, "load_model", lambda *args: loads.append(1) or load_model(*args))
    budget = "--kv-cache-memory-bytes 1G --max-model-len 200 --dtype float32 --json"
    report = check(gemma[0], f"{budget} --tokens 64 --device cpu")
    main(["plan", str(gemma[0]), *budget.split()])
    plans = json.loads(capsys.readouterr().out)["formats"]

    assert len(loads) == 1
    assert "sliding=int8,global=int4" in plans
    assert {name: row["resident_requests"] for name, row in report["formats"].items()} == {
        name: row["resident_requests"] for name, row in plans.items()
    }
    assert report["formats"][report["recommended"]]["mean_kl"] <= 0.01


def test_the_table_names_a_mix_and_its_flags(check, gemma):
    flags = f"--kv-cache-dtype {INT8} --kv-cache-dtype-skip-layers 0"
    text = check(gemma[0], f"--max-model-len 400 --tokens 64 --device cpu {flags}")
    assert "int8:3,float32:1" in text and "recall: not measured" in text
    assert f"Recommended: {flags}\n" in text


@pytest.mark.parametrize("device", DEVICES)
def test_a_trained_model_recalls_every_depth_from_int4(check, device):
    report = check(
        tiny_model(), f"--json --tokens 512 --max-model-len 1K --kv-cache-dtype {INT4} --device {device}"
    )
    assert [row["recalled"] for row in report["formats"].values()] == [[True] * 5] * 2


def test_a_random_model_recalls_nothing(check, gemma):
    report = check(gemma[0], "--json --tokens 64 --device cpu --kv-cache-dtype auto")
    assert [row["recalled"] for row in report["formats"].values()] == [[False] * 5]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--text absent.txt", "Cannot read absent.txt"),
        ("--window 1", "--window must be at least 8"),
        ("--window 2000", "Use 1024 or less"),
        ("--max-model-len auto", "needs a fixed length"),
        ("--kv-cache-dtype-skip-layers 9", "names layer 9"),
    ],
)
def test_bad_flags_are_refused_before_weights_load(tmp_path, capsys, flags, message):
    random_config("llama", vocab_size=VOCAB_SIZE).save_pretrained(tmp_path)
    save_toy_tokenizer(tmp_path)
    assert main(["check", str(tmp_path), *flags.split()]) == 1
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("smallest", "expected"),
    [((0.009, True), "int4"), ((0.011, True), "int8"), ((0.001, False), "int8"), ((None, True), "int8")],
)
def test_the_recommendation_weighs_size_accuracy_and_recall(smallest, expected):
    rows = {"auto": (200, 0, True), "fp8": (100, 0.004, True), "int8": (103, 0.001, True)}
    results = [
        Result(name, "", Accuracy(kl, kl, 1, 9, [False, recalled]), size, 1)
        for name, (size, kl, recalled) in (rows | {"int4": (53, *smallest)}).items()
    ]
    assert Report("model", "text", 1, 1, 1, 1, 1, results).recommended.kv_cache_dtype == expected
