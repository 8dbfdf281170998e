"""`snugllm bench serve`, against the real server and against one whose timing is scripted."""

import json
import random
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest
from support.server import COMPLETIONS, serving

from snugllm._cli import main
from snugllm._cli.bench.online.load import Load
from snugllm._cli.bench.online.timing import Timing, summary
from snugllm._cli.bench.online.traffic import _send_times

SMALL = ["--random-input-len", "12", "--random-output-len", "3", "--num-prompts", "4"]


@pytest.fixture(scope="module")
def server(toy_model, tmp_path_factory):
    flags = "--device", "cpu", "--kv-cache-memory-bytes", "8M", "--served-model-name", "toy", "--api-key", "k"
    flags += ("--enable-force-include-usage",)
    with serving(tmp_path_factory.mktemp("bench") / "log", toy_model, *flags) as server:
        yield server


@pytest.fixture
def bench(capsys, monkeypatch):
    def run(url, *flags):
        status = main(
            ["bench", "serve", "--base-url", str(url), "--json", "--disable-tqdm", *map(str, flags)]
        )
        printed = capsys.readouterr()
        return printed.err if status else json.loads(printed.out)

    monkeypatch.setenv("OPENAI_API_KEY", "k")
    return run


def test_random_prompts_have_the_lengths_asked_for(server, bench, tmp_path):
    saving = "--save-result", "--save-detailed", "--result-dir", tmp_path / "new", "--metadata", "card=none"
    before = server.metric("generation_tokens_total")

    report = bench(server.http.base_url, *SMALL, *saving, "--max-concurrency", 2, "--num-warmups", 1)

    assert (report["completed"], report["input_lens"], report["output_lens"]) == (4, [12] * 4, [3] * 4)
    assert server.metric("generation_tokens_total") - before == 5 * 3
    assert report["output_throughput"] * report["duration"] == pytest.approx(12)
    assert report["max_concurrent_requests"] == 2
    (file,) = (tmp_path / "new").glob("openai-infqps-concurrency2-*.json")
    assert json.loads(file.read_text()) == report
    assert report["card"] == "none"


def test_a_server_may_count_tokens_for_clients_that_do_not_ask(server):
    server.http.headers["Authorization"] = "Bearer k"

    chunks = server.stream(COMPLETIONS, prompt="Hi", max_tokens=3, ignore_eos=True)

    assert all(chunk["usage"] for chunk in chunks)
    assert (chunks[-1]["choices"], chunks[-1]["usage"]["completion_tokens"]) == ([], 3)


def test_sharegpt_chats(server, bench, tmp_path):
    turns = [
        ["Hello there", "Good day"],
        ["Too few turns"],
        ["x" * 2000, "Too long"],
        ["And again", "Well met"],
    ]
    records = [{"conversations": [{"from": "any", "value": text} for text in texts]} for texts in turns]
    (tmp_path / "chats.json").write_text(json.dumps(records), "utf-8-sig")
    flags = "--dataset-name", "sharegpt", "--dataset-path", tmp_path / "chats.json", "--num-prompts", 3
    flags += "--backend", "openai-chat", "--ignore-eos", "--sharegpt-output-len", 2

    assert bench(server.http.base_url, *flags)["total_output_tokens"] == 3 * 2
    assert bench(server.http.base_url, *flags, "--no-oversample")["completed"] == 2


def test_a_run_in_which_all_fail_names_the_cause(server, bench, monkeypatch):
    assert "answered 400" in bench(server.http.base_url, *SMALL, "--top-p", 7)
    monkeypatch.setenv("OPENAI_API_KEY", "wrong")
    assert "OPENAI_API_KEY" in bench(server.http.base_url, *SMALL)


class Scripted(BaseHTTPRequestHandler):
    """Opens a chat at once, and is slow to its first token. It cuts the second stream short."""

    def do_GET(self):
        count = len(self.server.bodies)
        totals = {"drafts": 10 * count, "draft_tokens": 40 * count, "accepted_tokens": 30 * count}
        self.send_response(200 if self.path == "/metrics" else 404)
        self.end_headers()
        for name, total in totals.items():
            metric = f"vllm:spec_decode_num_{name}_total"
            self.wfile.write(f"# TYPE {metric} counter\n{metric} {total}\n".encode())

    def do_POST(self):
        self.server.bodies.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
        self.send_response(200)
        self.end_headers()
        for delta in {"role": "assistant", "content": ""}, {"content": "a"}, {"content": "b"}:
            self.wfile.write(f"data: {json.dumps({'choices': [{'delta': delta}]})}\r\n\r\n".encode())
            time.sleep(0.05 if "role" in delta else 0)
        if len(self.server.bodies) != 2:
            self.wfile.write(b"data: [DONE]\r\n\r\n")

    def log_message(self, *_):
        pass


def test_another_server(bench, toy_model):
    with ThreadingHTTPServer(("127.0.0.1", 0), Scripted) as server:
        server.bodies = []
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        flags = "--model", toy_model, "--endpoint", "/v1/chat/completions", "--max-concurrency", 1
        flags += "--random-prefix-len", 20, "--temperature", 0, "--extra-body.seed", 5, "--save-detailed"
        report = bench(f"http://127.0.0.1:{server.server_port}", *SMALL, *flags)
        server.shutdown()

    assert (report["completed"], report["failed"], report["output_lens"]) == (3, 1, [2, 0, 2, 2])
    assert min(report["ttfts"]) >= 0.05
    assert (report["spec_decode_acceptance_rate"], report["spec_decode_acceptance_length"]) == (75, 4)
    prompts = {body["messages"][0]["content"] for body in server.bodies}
    assert (len(prompts), len({prompt[:4] for prompt in prompts})) == (4, 1)
    assert all((body["temperature"], body["seed"]) == (0, 5) for body in server.bodies)


def test_the_figures_of_known_times():
    timings = [Timing(10, 0.0, [0.1, 0.2, 0.5], output_len=5), Timing(20, 0.4, [0.7, 1.5], output_len=2)]
    load = Load(percentile_metrics="ttft,tpot,itl,e2el", metric_percentiles="0,99.9", goodput=["tpot:200"])

    figures = summary(load, [*timings, Timing(30, error="refused")], 2.0)

    wanted = {"completed": 2, "failed": 1, "total_token_throughput": 18.5, "request_goodput": 0.5}
    wanted |= {"mean_ttft_ms": 200, "median_tpot_ms": 450, "median_itl_ms": 300, "p0_e2el_ms": 500}
    wanted |= {"p99.9_ttft_ms": 299.8, "max_output_tokens_per_s": 6, "max_concurrent_requests": 2}
    assert {key: figures[key] for key in wanted} == pytest.approx(wanted)


@pytest.mark.parametrize(("burstiness", "spread"), [(1, 1), (0.25, 2), (float("inf"), 0)])
def test_requests_come_at_the_rate(burstiness, spread):
    gaps = np.diff(_send_times(Load(request_rate=50, burstiness=burstiness), 4000, random.Random(0)))

    assert gaps.mean() == pytest.approx(1 / 50, rel=0.01)
    assert gaps.std() / gaps.mean() == pytest.approx(spread, abs=0.15)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--dataset-name sonnet --request-rate 0", "sharegpt. --request-rate must"),
        ("--dataset-name sharegpt", "--dataset-path"),
        ("--goodput itl:5", "ttft:500"),
        ("--metric-percentiles 101", "0 to 100"),
        ("--header hidden", "KEY=VALUE"),
        ("--base-url localhost:1", "--base-url"),
        ("--ramp-up-strategy linear", "--ramp-up-strategy is not supported"),
        (f"--save-result --result-dir {__file__}", "Cannot write"),
    ],
)
def test_bad_flags_are_refused_before_anything_is_sent(flags, cause, server, bench):
    assert cause in bench(server.http.base_url, *flags.split())
