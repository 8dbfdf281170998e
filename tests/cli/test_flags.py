"""How the command reads its flags."""

import os
import runpy

import pytest
from support import flag_docs

from snugllm import __version__
from snugllm._cli import main
from snugllm._cli.flags import ENGINE_FLAGS
from snugllm._cli.parsing import flag, size
from snugllm._config.declaration import declared
from snugllm._config.options import EngineOptions
from snugllm._config.vllm_options import ALIASES, ROWS, TABLE
from snugllm._server.options import ServerOptions


@pytest.fixture
def served(monkeypatch):
    """The options that a command line would serve with."""

    def read(line):
        words = line.split() if isinstance(line, str) else line
        calls = []
        monkeypatch.setattr("snugllm._cli.serve.serve", lambda *options: calls.append(options) or 0)
        assert main(["serve", *words]) == 0
        return calls[0]

    return read


@pytest.fixture
def refusal(capsys):
    """The one line that a command line is refused with."""

    def read(*words):
        assert main(["serve", *words]) == 1
        (message,) = capsys.readouterr().err.splitlines()
        return message

    return read


@pytest.fixture
def config(tmp_path):
    """The command line for a file that holds this text."""

    def write(text, encoding="utf-8"):
        (tmp_path / "c.yaml").write_text(text, encoding, newline="")
        return ["a/b", "--config", str(tmp_path / "c.yaml")]

    return write


def test_every_option_is_a_flag(capsys):
    with pytest.raises(SystemExit):
        main(["serve", "--help"])

    shown = capsys.readouterr().out
    assert [name for name in (*ENGINE_FLAGS, *declared(ServerOptions)) if flag(name) not in shown] == []


def test_each_of_vllms_options_is_in_one_class():
    assert set(TABLE["works"]) <= {"config", *flag_docs.OURS}
    assert not (ROWS.keys() | ALIASES.keys()) & flag_docs.OURS.keys(), "Move these to the table's `works`."
    groups = TABLE["skipped"] + TABLE["refused"]
    assert sum(len(g.get(shape, ())) for g in groups for shape in ("switches", "values", "lists")) == len(
        ROWS
    )


def test_the_docs_are_made_from_the_options():
    assert flag_docs.PAGE.read_text("utf-8") == flag_docs.page(), "Run: python tests/support/flag_docs.py"


def test_flags_left_out_keep_their_defaults(served):
    assert served("a/b") == served("--model a/b") == (EngineOptions("a/b", seed=-1), ServerOptions())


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
        seed=-1,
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
        ("serve a/b --enable-sleep-mode", "--enable-sleep-mode is not supported"),
        ("plan a/b --data-parallel-size 2", "--data-parallel-size is a flag of `snugllm serve`"),
        ("serve --made-up 2 a/b", "--made-up is not supported"),
        ("serve a/b --max-modle-len 2", "Did you mean --max-model-len?"),
        ("serve a/b --enforce-eager false", "false is not supported"),
        ("serve a/b --load-format tensorizer", "Hugging Face's format"),
        ("serve a/b --structured-outputs-config.enable_in_reasoning true", "--structured-outputs-config"),
        ("plan a/b --one --two", "--two"),
        ("serve a/b -dp 2 -dpl 1", "Replicas share one host"),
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


def words_for(name, row):
    return [flag(name), *([] if row.shape == "switches" or "=" in name else ["7"])]


def test_every_refused_flag_is_named_at_once_with_its_remedy(refusal):
    rows = {name: row for name, row in ROWS.items() if row.refused and "=" not in name}
    words = [word for name, row in rows.items() for word in words_for(name, row)]

    message = refusal("a/b", *words, "--made-up", "hidden", "--port", "x", "--chat-template", "absent")

    assert [name for name, row in rows.items() if flag(name) not in message or row.why not in message] == []
    assert all(name in message for name in ("--made-up", "--port", "--chat-template"))
    assert "hidden" not in message


def test_faults_that_span_flags_are_named_with_all_others(refusal):
    line = "a/b --made-up --port x --nnodes 2 -dp 2 --headless --ssl-keyfile k"

    message = refusal(*line.split(), "--attention-backend=A", "-ac.backend=B")

    faults = (
        "--made-up",
        "--port",
        "multiple of nnodes",
        "master_addr",
        "one host",
        "--headless",
        "TLS",
        "backends",
    )
    assert [fault for fault in faults if fault not in message] == []
    assert "multiple" not in refusal("a/b", "-tp", "x", "--nnodes", "2")


def test_a_refused_flag_passes_where_it_asks_for_nothing(served):
    off = [f"--no-{name}" for name, row in ROWS.items() if row.refused and row.shape == "switches"]
    harmless = [f"{flag(name)}={row.harmless[0]}" for name, row in ROWS.items() if row.harmless]

    assert served(["a/b", *off, *harmless, "--hf-overrides", "{}"]) == served("a/b")


def test_every_flag_with_no_effect_starts(served, caplog):
    caplog.set_level("INFO", "snugllm")
    rows = {name: row for name, row in ROWS.items() if not row.refused and "=" not in name}

    options = served(["a/b", *(word for name, row in rows.items() for word in words_for(name, row))])

    assert options == served("a/b")
    (notice,) = caplog.messages
    assert [name for name in rows if flag(name) not in notice] == []


@pytest.mark.parametrize(
    ("line", "meaning"),
    [
        ("--tensor-parallel 2 --gpu-memory-util 0.5", "-tp 2 --gpu-memory-utilization 0.5"),
        ("--kv-cache-memory=1G --device-memory-utilization .5", "--kv-cache-memory-bytes 1G --gpu-mem .5"),
        ("--hf-token --uvicorn-log-level INFO", "--hf-token true"),
        ("--allowed-origins https://A.example/ file://", '--allowed-origins ["https://a.example","file://"]'),
        ("--root-path llm/", "--root-path /llm"),
        ("--load-format fastsafetensors --quantization None", ""),
        ("-ac.backend=TRITON_ATTN -ac.flash_attn_version=2", "--attention-config.backend TRITON_ATTN"),
        ("-cc.custom_ops+=rms_norm --structured-outputs-config.backend outlines", ""),
        ("--chat-template /vllm-workspace/examples/tool_chat_template_gemma4.jinja", ""),
        ("--limit-mm-per-prompt image=2,video=1", '--limit-mm-per-prompt {"image":{"count":2},"video":1}'),
    ],
)
def test_vllms_other_spellings(line, meaning, served):
    assert served(f"a/b {line}") == served(f"a/b {meaning}")


def test_vllms_module_is_the_serve_command(monkeypatch, capsys):
    monkeypatch.setattr("sys.argv", ["api_server", "--model", "a/b", "--port", "x"])

    with pytest.raises(SystemExit, match="1"):
        runpy.run_module("snugllm.entrypoints.openai.api_server", run_name="__main__")

    assert "--port must be" in capsys.readouterr().err


def test_a_template_file_may_begin_with_a_byte_order_mark(served, tmp_path):
    (tmp_path / "tool_chat_template_gemma4.jinja").write_text("{{ 1 }}", "utf-8-sig")

    assert (
        served(f"a/b --chat-template {tmp_path}/tool_chat_template_gemma4.jinja")[1].chat_template
        == "{{ 1 }}"
    )


def test_a_token_for_the_hub_is_passed_on_and_never_shown(served, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "stored")

    assert "hidden" not in repr(served("a/b --hf-token hidden"))
    assert os.environ["HF_TOKEN"] == "hidden"


def test_command_line_outranks_the_config_file(served, tmp_path):
    (tmp_path / "c.yaml").write_text(
        "model: a/b\nport: 1\nmax_model_len: 32K\nenable-prefix-caching: false\nno-enforce-eager: false\n"
        "served-model-name: [x, y]\ndefault-chat-template-kwargs:\n  enable_thinking: true\nrevision:\n"
    )

    engine, server = served(f"--config {tmp_path}/c.yaml --port 2")

    assert engine == EngineOptions(
        "a/b", max_model_len=32768, enable_prefix_caching=False, enforce_eager=True, seed=-1
    )
    assert server == ServerOptions(
        port=2, served_model_name=["x", "y"], default_chat_template_kwargs={"enable_thinking": True}
    )
    assert served(f"c/d --config {tmp_path}/c.yaml")[0].model == "c/d"


@pytest.mark.parametrize(
    ("text", "line"),
    [
        ("api-key: 012345", "--api-key 012345"),
        ("api-key: [0x1F, no, -a_b, 1:30]", None),
        ("served-model-name: 3.10\nrevision: 1e5", "--served-model-name 3.10 --revision 1e5"),
        ("served-model-name: off\nport: 0100", "--served-model-name off --port 0100"),
        ('enable-prefix-caching: "false"\nenforce-eager: Yes', "--no-enable-prefix-caching --enforce-eager"),
        ('enable-sleep-mode: "false"\nno-enable-prefix-caching: true', "--no-enable-prefix-caching"),
        ("limit-mm-per-prompt: '{\"image\": 2}'", "--limit-mm-per-prompt.image 2"),
        (
            "limit-mm-per-prompt.image: 2\nlimit-mm-per-prompt.audio: 0",
            "--limit-mm-per-prompt image=2,audio=0",
        ),
        (
            'default-chat-template-kwargs: {a: "false", b: 012, c: "3.10", d: 1e-3, e: off}',
            '--default-chat-template-kwargs {"a":false,"b":"012","c":"3.10","d":0.001,"e":false}',
        ),
        ("<<: {port: 1, host: h}\nport: 2", "--port 2 --host h"),
        ("# nothing yet", ""),
    ],
)
def test_a_value_in_the_config_file_means_what_it_would_as_a_flag(text, line, served, config):
    if line is None:
        assert served(config(text))[1].api_key == ("0x1F", "no", "-a_b", "1:30")
    else:
        assert served(config(text)) == served(f"a/b {line}")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_file_from_windows_reads_the_same(encoding, served, config):
    assert served(config("api-key: k\r\nport: 1\r\n", encoding)) == served("a/b --api-key k --port 1")


@pytest.mark.parametrize(
    ("text", "names"),
    [
        (
            "made-up: 2\napi-keys:\nenable-sleep-mode: true\nport: x",
            "--made-up --api-keys --enable-sleep --port",
        ),
        ("enforce-eager: maybe\nport: [1]", "--enforce-eager --port"),
        ("ssl-certfile:", "--ssl-certfile"),
        ("a0: &a0 [1]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(60)), "--a60"),
        ("[1]", "must map"),
        ("api-key: [hidden", "Cannot read"),
        ("a: &a [*a]", "Cannot read"),
    ],
)
def test_mistakes_in_the_config_file_are_named(text, names, config, refusal):
    message = refusal(*config(text))

    assert all(name in message for name in names.split())
    assert "hidden" not in message


@pytest.mark.parametrize(
    "value", ["", "#Xy12", '""', '" "', "~", "null", "[]", "{}", "[a, ~]", "{{ key }}", "\n- #a"]
)
def test_a_config_file_that_asks_for_a_key_and_gives_none_is_refused(value, config, refusal, monkeypatch):
    monkeypatch.setenv("VLLM_API_KEY", "another")

    assert "--api-key" in refusal(*config(f"api-key: {value}"))


@pytest.mark.parametrize("keys", [[], [""], [" "], ["hidden", ""]])
def test_a_flag_that_asks_for_a_key_and_gives_none_is_refused(keys, refusal):
    message = refusal("a/b", "--api-key", *keys)

    assert "--api-key" in message
    assert "hidden" not in message


@pytest.mark.parametrize("value", ["", " \n"])
def test_a_blank_key_variable_is_refused(value, refusal, monkeypatch):
    monkeypatch.setenv("VLLM_API_KEY", value)

    assert "VLLM_API_KEY is blank" in refusal("a/b")


def test_the_command_line_outranks_another_spelling_in_the_file(served, config):
    engine, _ = served([*config("kv-cache-memory: 1G"), "--kv-cache-memory-bytes", "5"])

    assert engine.kv_cache_memory_bytes == 5


def test_a_second_config_file_does_not_drop_the_key_of_the_first(served, config, tmp_path):
    (tmp_path / "other.yaml").write_text("port: 1")

    _, server = served([*config("api-key: k"), "--config", str(tmp_path / "other.yaml")])

    assert server == ServerOptions(port=1, api_key="k")


def test_variables_that_only_vllm_reads_are_named(served, monkeypatch, caplog):
    caplog.set_level("INFO", "snugllm")
    for name in "VLLM_APIKEY", "VLLM_API_KEY":
        monkeypatch.setenv(name, "hidden")

    served("a/b")

    assert "VLLM_APIKEY" in caplog.text and "VLLM_API_KEY" not in caplog.text and "hidden" not in caplog.text


def test_key_can_come_from_vllms_variable(served, monkeypatch):
    monkeypatch.setenv("VLLM_API_KEY", "hidden\n")

    assert [served(line)[1].api_key for line in ("a/b", "a/b --api-key k")] == [("hidden",), ("k",)]
