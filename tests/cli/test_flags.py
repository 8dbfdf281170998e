"""How the command reads its flags."""

import pytest
from support.paths import REPO

from snugllm import __version__
from snugllm._cli import main
from snugllm._cli.flags import ENGINE_FLAGS
from snugllm._cli.parsing import flag, size
from snugllm._config.declaration import declared
from snugllm._config.options import EngineOptions
from snugllm._config.vllm_options import VLLM_OPTIONS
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


def test_every_option_is_a_flag(capsys):
    with pytest.raises(SystemExit):
        main(["serve", "--help"])

    shown = capsys.readouterr().out
    assert [name for name in (*ENGINE_FLAGS, *declared(ServerOptions)) if flag(name) not in shown] == []


def test_the_table_of_vllms_options_holds_none_of_ours():
    assert not VLLM_OPTIONS.keys() & (declared(EngineOptions) | declared(ServerOptions))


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
        ("serve a/b -pp 2", "--pipeline-parallel-size=2"),
        ("serve a/b --kv-cache-dtype int3", "int8_per_token_head"),
        ("serve a/b --max-model-len lots", "--max-model-len"),
        ("serve a/b --attention-config {", "JSON object"),
        ("serve a/b --port 70000", "--port"),
        ("serve a/b --tool-call-parser mistral", "hermes"),
        ("serve a/b --chat-template absent.jinja", "--chat-template"),
        ("serve a/b --chat-template {%if%}", "not valid Jinja"),
        ("serve a/b --api-key=", "--api-key must be"),
        ("serve a/b --ssl-keyfile key.pem", "--ssl-certfile"),
        ("serve a/b --ssl-certfile absent.pem", "TLS files"),
        ("chat --url localhost", "--url"),
        ("chat --url http://[", "--url"),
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


def test_flags_that_tune_nothing_here_share_one_notice(served, caplog):
    caplog.set_level("INFO", "snugllm")

    options = served("a/b --no-async-scheduling --block-size 32 -O3 -cc.mode=0")

    assert options == served("a/b")
    (notice,) = caplog.messages
    assert all(name in notice for name in ("--async-scheduling", "--block-size", "--compilation-config"))


@pytest.mark.parametrize("name", [name for name, row in VLLM_OPTIONS.items() if row.harmless])
def test_flag_for_a_feature_we_lack_is_refused_by_name(name, served, capsys):
    is_switch = VLLM_OPTIONS[name].kind is bool

    assert main(["serve", "a/b", flag(name), *([] if is_switch else ["7"])]) == 1

    assert flag(name) in capsys.readouterr().err
    if is_switch:
        assert served(f"a/b --no-{name}") == served("a/b")


def test_docs_list_every_flag():
    docs = "".join(page.read_text("utf-8") for page in (REPO / "docs").glob("*.md"))
    names = (*ENGINE_FLAGS, *declared(ServerOptions), *VLLM_OPTIONS)

    assert [name for name in names if f"`{flag(name)}`" not in docs] == []
    others = docs.partition("## vLLM's other flags")[2].partition("\n## ")[0]
    assert [name for name in ENGINE_FLAGS if f"`{flag(name)}`" in others] == []


def test_command_line_outranks_the_config_file(served, tmp_path):
    (tmp_path / "c.yaml").write_text(
        "model: a/b\nport: 1\nmax_model_len: 32K\nenable-prefix-caching: false\nno-enforce-eager: false\n"
        "served-model-name: [x, y]\ndefault-chat-template-kwargs:\n  enable_thinking: true\nrevision:\n"
    )

    engine, server = served(f"--config {tmp_path}/c.yaml --port 2")

    assert engine == EngineOptions(
        "a/b", max_model_len=32768, enable_prefix_caching=False, enforce_eager=True
    )
    assert server == ServerOptions(
        port=2, served_model_name=["x", "y"], default_chat_template_kwargs={"enable_thinking": True}
    )
    assert served(f"c/d --config {tmp_path}/c.yaml")[0].model == "c/d"


@pytest.mark.parametrize(
    ("text", "named"),
    [
        ("max-loras: 2", "max-loras"),
        ("enable-lora: true", "--enable-lora"),
        ("[1]", "must map"),
        ("a: [", "Cannot read"),
    ],
)
def test_mistake_in_the_config_file_is_named(text, named, tmp_path, capsys):
    (tmp_path / "c.yaml").write_text(text)

    assert main(["serve", "a/b", "--config", str(tmp_path / "c.yaml")]) == 1

    (message,) = capsys.readouterr().err.splitlines()
    assert named in message


def test_key_can_come_from_vllms_variable(served, monkeypatch):
    monkeypatch.setenv("VLLM_API_KEY", "hidden")

    assert [served(line)[1].api_key for line in ("a/b", "a/b --api-key k")] == [("hidden",), ("k",)]
