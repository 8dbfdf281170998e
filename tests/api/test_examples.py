"""Every script in examples/ runs, and prints what it promises."""

import ast
import re
import runpy
import sys

import pytest
from support.paths import REPO
from support.server import serving
from support.tiny import POOL_BYTES, tiny_model


@pytest.fixture
def run_example(monkeypatch, capsys):
    def run(name, argument):
        script = str(REPO / "examples" / name)
        monkeypatch.setattr(sys, "argv", [script, str(argument)])
        runpy.run_path(script, run_name="__main__")
        return capsys.readouterr().out

    return run


def test_generate(run_example, toy_model):
    first, second = run_example("generate.py", toy_model).splitlines()

    assert first.startswith("'The capital of France is' -> ")
    assert second.startswith("'Continue: 7, 8, 9' -> ")


def test_chat(run_example, toy_model):
    first, second = re.findall(r"\((\d+) of \d+ prompt tokens", run_example("chat.py", toy_model))

    assert int(first) == 0 < int(second)


def test_structured_output(run_example, toy_model):
    city = ast.literal_eval(run_example("structured_output.py", toy_model))

    assert city.keys() == {"name", "continent", "is_capital"}


def test_streaming_client(run_example, tmp_path):
    with serving(
        tmp_path / "log", tiny_model(), "--device=cpu", f"--kv-cache-memory-bytes={POOL_BYTES}"
    ) as server:
        printed = run_example("streaming_client.py", server.http.base_url.join("/v1"))

    assert printed == "[get_weather('Lima')]\nIt is 21 degrees in Lima.\n"
