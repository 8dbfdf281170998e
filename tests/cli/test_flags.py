"""How the command reads its flags."""

from dataclasses import fields

import pytest

from snugllm import __version__
from snugllm._cli import main
from snugllm._cli.engine_flags import FLAGS
from snugllm._cli.parsing import size
from snugllm._config import EngineOptions
from snugllm._server.options import ServerOptions


@pytest.fixture
def served(monkeypatch):
    """The options that a command line would serve with."""

    def read(line):
        calls = []
        monkeypatch.setattr("snugllm._cli.serve.serve", lambda *options: calls.append(options) or 0)
        assert main(["serve", *line.split()]) == 0
        return calls[0]

    return read


def test_every_engine_option_is_a_flag():
    assert {"model", *FLAGS} == {field.name for field in fields(EngineOptions)}


def test_flags_left_out_keep_their_defaults(served):
    assert served("a/b") == served("--model a/b") == (EngineOptions("a/b"), ServerOptions())


def test_launch_line_for_vllm_is_understood(served):
    engine, server = served(
        "a/b_c --kv_cache_dtype=int8_per_token_head --max-model-len 32K --no_enable_prefix_caching -tp 1 "
        "--attention-config.backend FLASHINFER --trust-remote-code --port 9 --served_model_name x_y z"
    )

    assert engine == EngineOptions(
        "a/b_c",
        kv_cache_dtype="int8_per_token_head",
        max_model_len=32768,
        enable_prefix_caching=False,
        attention_config={"backend": "FLASHINFER"},
    )
    assert server == ServerOptions(port=9, served_model_name=["x_y", "z"])


@pytest.mark.parametrize(
    ("text", "value"),
    [("4096", 4096), ("32k", 32000), ("32K", 32768), ("2GB", 2 * 10**9), ("1.5GiB", 3 * 2**29)],
)
def test_sizes(text, value):
    assert size(text) == value


@pytest.mark.parametrize(
    ("line", "named"),
    [
        ("", "command"),
        ("serve", "Name one model"),
        ("serve a/b --enable-lora", "--enable-lora is not supported"),
        ("serve --max-loras 2 a/b", "--max-loras is not supported"),
        ("serve a/b -tp 2", "--tensor-parallel-size=2"),
        ("serve a/b --kv-cache-dtype int3", "int8_per_token_head"),
        ("serve a/b --max-model-len lots", "--max-model-len"),
        ("serve a/b --attention-config {", "JSON object"),
        ("serve a/b --port 70000", "--port"),
    ],
)
def test_mistake_gets_one_line(line, named, capsys):
    assert main(line.split()) == 1

    (message,) = capsys.readouterr().err.splitlines()
    assert named in message


@pytest.mark.parametrize(
    ("line", "shown"),
    [("--version", __version__), ("serve --help", "--kv-cache-dtype"), ("plan --help", "--gpu-memory")],
)
def test_help_and_version(line, shown, capsys):
    with pytest.raises(SystemExit, match="0"):
        main(line.split())

    assert shown in capsys.readouterr().out
