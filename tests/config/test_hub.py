"""Fetching by name, against a small hub that runs inside the test."""

import hashlib
import json
import re
import struct
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import huggingface_hub.constants
import numpy as np
import pytest
from support.drafters import save_random_drafter
from support.gguf_files import convert, write_gguf
from support.random_models import save_random_model

from snugllm._cli import main
from snugllm._config import hub as _hub
from snugllm._config.gguf import outline
from snugllm._errors import ConfigError

COMMIT = "a" * 40
INDEX = {"weight_map": {"a": "model-1.safetensors", "b": "model-2.safetensors"}}
FILES = {
    "config.json": "{}",
    "generation_config.json": "{ }",
    "tokenizer.json": "tokens",
    "chat_template.jinja": "template",
    "model.safetensors.index.json": json.dumps(INDEX),
    "model-1.safetensors": "one",
    "model-2.safetensors": "two",
    "consolidated.safetensors": "copy",
    "original/model.safetensors": "another copy",
    "pytorch_model.bin": "pickle",
}
GGUF = (b"GGUF" + struct.pack("<IQQQ20sIQ6s", 3, 0, 1, 20, b"general.architecture", 8, 6, b"gemma4")).decode()
SPLIT = [f"Q8_0/model-Q8_0-0000{part}-of-00002.gguf" for part in (1, 2)]
GGUFS = [*SPLIT, "model-Q4_0.gguf", "mmproj-BF16.gguf", "mmproj-F32.gguf", "mtp-model.gguf", "config.json"]
REPOS = {"ours/model": FILES, "ours/gated": FILES, "ours/gguf": dict.fromkeys(GGUFS, GGUF)}


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests.append(self.path)
        owner, name, *rest = self.path.partition("?")[0].removeprefix("/api/models").strip("/").split("/")
        files = REPOS.get(repo := f"{owner}/{name}")
        if self.server.down:
            self.reply(503)
        elif files is None:
            self.reply(404, {"X-Error-Code": "RepoNotFound"})
        elif rest and rest[1] not in ("main", COMMIT):
            self.reply(404, {"X-Error-Code": "RevisionNotFound"})
        elif not rest or rest[0] == "revision":
            siblings = [{"rfilename": file} for file in files]
            self.reply(200, body=json.dumps({"id": repo, "sha": COMMIT, "siblings": siblings}))
        elif rest[0] == "tree":
            self.reply(404)  # as some mirrors do
        elif name == "gated":
            self.reply(403, {"X-Error-Code": "GatedRepo"})
        else:
            assert rest[1] == COMMIT  # a branch may move between two files
            text = files["/".join(rest[2:])]
            self.reply(200, {"X-Repo-Commit": COMMIT, "ETag": etag(text)}, text)

    do_HEAD = do_GET

    def reply(self, status, headers=(), body=""):
        if self.server.ranges and (
            asked := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
        ):
            status, body = 206, body[int(asked[1]) : int(asked[2]) + 1]
        self.send_response(status)
        for name, value in dict(headers, **{"Content-Length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body.encode("latin-1"))

    def log_message(self, *args):
        pass


def etag(text):
    return hashlib.sha1(text.encode()).hexdigest()


@pytest.fixture
def hub(monkeypatch, tmp_path):
    server = ThreadingHTTPServer(("127.0.0.1", 0), Hub)
    server.requests, server.down, server.ranges = [], False, True
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    endpoint = f"http://127.0.0.1:{server.server_port}"
    template = endpoint + "/{repo_id}/resolve/{revision}/{filename}"
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(huggingface_hub.constants, "ENDPOINT", endpoint)
    monkeypatch.setattr(huggingface_hub.constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "default"))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_DISABLE_TELEMETRY", True)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    _hub._list_files.cache_clear()
    yield server
    _hub._list_files.cache_clear()
    server.shutdown()
    server.server_close()


@pytest.mark.parametrize(
    ("what", "files"),
    [
        ("config", {"config.json", "generation_config.json"}),
        ("tokenizer", {"tokenizer.json", "chat_template.jinja"}),
        ("weights", {"model.safetensors.index.json", "model-1.safetensors", "model-2.safetensors"}),
    ],
)
def test_only_the_needed_files_are_downloaded(hub, tmp_path, what, files):
    folder = _hub.fetch("ours/model", what=what, download_dir=str(tmp_path / "chosen"))
    assert folder.is_relative_to(tmp_path / "chosen")
    assert {path.name: path.read_text() for path in folder.rglob("*")} == {
        name: FILES[name] for name in files
    }


@pytest.mark.parametrize(
    ("name", "parts"), [("ours/gguf:q8_0", SPLIT), ("ours/gguf/model-Q4_0.gguf", ["model-Q4_0.gguf"])]
)
def test_only_the_chosen_gguf_files_are_downloaded_and_then_serve_offline(hub, tmp_path, name, parts):
    path = _hub.fetch(name, what="weights")
    folder = next(tmp_path.rglob(f"snapshots/{COMMIT}"))
    assert path == folder / parts[0]
    assert set(folder.rglob("*.*")) == {folder / file for file in (*parts, "mmproj-BF16.gguf")}
    _hub._list_files.cache_clear()
    hub.down = True
    assert _hub.fetch(name, what="config") == path


@pytest.mark.parametrize("ranges", [True, False])
def test_an_outline_has_a_gguf_file_s_header_and_rope_but_no_weights(hub, tmp_path, monkeypatch, ranges):
    tensors = {"token_embd.weight": np.ones(2**16, np.float32), "rope_freqs.weight": np.ones(4, np.float32)}
    whole = write_gguf(tmp_path / "whole.gguf", "llama", {"words": ["word"] * 300}, tensors).read_bytes()
    monkeypatch.setitem(REPOS, "ours/large", {"model.gguf": whole.decode("latin-1")})
    monkeypatch.setattr(outline, "_FIRST_BYTES", 1000)
    hub.ranges = ranges
    found = _hub.fetch("ours/large", what="config", outline_dir=tmp_path / "outline").read_bytes()
    rope = len(whole) - 32
    assert found == whole[:4000] + bytes(rope - 4000) + whole[rope:]
    assert not (tmp_path / "default").exists()


@pytest.mark.parametrize(
    ("architecture", "kind", "cause"),
    [("llama", 16, "in the type IQ2_XXS"), ("mamba", 0, "has the architecture 'mamba'")],
)
def test_an_unusable_gguf_file_is_refused_before_it_is_downloaded(
    hub, tmp_path, monkeypatch, architecture, kind, cause
):
    whole = write_gguf(
        tmp_path / "whole.gguf", architecture, {}, {"w": np.ones(256, np.float32)}
    ).read_bytes()
    described = struct.pack("<Q1sIQ", 1, b"w", 1, 256)
    whole = whole.replace(described + bytes(4), described + struct.pack("<I", kind))
    monkeypatch.setitem(REPOS, "ours/odd", {"model.gguf": whole.decode("latin-1")})
    with pytest.raises(ConfigError, match=f"^ours/odd/model.gguf .*{cause}"):
        _hub.fetch("ours/odd", what="config")
    assert not (tmp_path / "default").exists()


def test_a_gguf_file_s_header_is_asked_for_only_until_the_file_is_cached(hub, monkeypatch):
    asked = []

    def fail(url, path):
        asked.append(url)
        raise OSError("no room for an outline")

    monkeypatch.setattr(_hub, "download_outline", fail)
    paths = {_hub.fetch("ours/gguf:q4_0", what=what) for what in ("config", "weights")}
    assert [path.read_text() for path in paths] == [GGUF] and len(asked) == 1


def test_plan_downloads_neither_a_gguf_model_nor_its_drafter(hub, tmp_path, monkeypatch, capsys):
    target = save_random_model(tmp_path / "target", "gemma4-31b")
    models = {"model.gguf": target, "mtp-model.gguf": save_random_drafter(tmp_path / "mtp", target.config)}
    files = {name: write_gguf(tmp_path / name, *convert(model)) for name, model in models.items()}
    monkeypatch.setitem(
        REPOS, "ours/both", {n: file.read_bytes().decode("latin-1") for n, file in files.items()}
    )
    assert main(["plan", "ours/both", "--gpu-memory=8G", "--speculative-config.model=ours/both"]) == 0
    assert "drafter" in capsys.readouterr().out
    assert not (tmp_path / "default").exists()


def fetch_all():
    """As a new process would."""
    _hub._list_files.cache_clear()
    return {_hub.fetch("ours/model", what=what) for what in ("config", "tokenizer", "weights")}


@pytest.mark.parametrize("down", [False, True])
def test_a_cached_model_costs_one_request_and_outlives_the_hub(hub, down):
    first = fetch_all()
    hub.requests.clear()
    hub.down = down
    assert fetch_all() == first
    assert len(hub.requests) == 1


def test_a_failure_is_not_remembered(hub):
    hub.down = True
    with pytest.raises(ConfigError, match=r"Could not download 'ours/model' \(.*503.*\)"):
        _hub.fetch("ours/model", what="config")
    hub.down = False
    assert (_hub.fetch("ours/model", what="config") / "config.json").exists()


def test_an_interrupted_download_is_finished_although_the_hub_is_slow(hub, monkeypatch):
    (folder,) = fetch_all()
    (folder / "model-2.safetensors").unlink()
    monkeypatch.setattr(_hub, "_IMPATIENT_S", 1e-9)
    assert fetch_all() == {folder}
    assert (folder / "model-2.safetensors").read_text() == "two"


def test_offline_mode_uses_the_cache_alone(hub, monkeypatch):
    folder = _hub.fetch("ours/model", what="config")
    hub.requests.clear()
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    assert _hub.fetch("ours/model", what="config") == folder
    with pytest.raises(ConfigError, match="Unset HF_HUB_OFFLINE"):
        fetch_all()
    assert not hub.requests


@pytest.mark.parametrize("revision", [None, "main", COMMIT])
def test_a_fetched_model_loads_offline_by_its_name(hub, monkeypatch, revision):
    folder = _hub.fetch("ours/model", revision, what="weights")
    _hub._list_files.cache_clear()
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)

    assert _hub.fetch("ours/model", revision, what="weights") == folder
    found = huggingface_hub.try_to_load_from_cache("ours/model", "model-1.safetensors", revision=revision)
    assert found == str(folder / "model-1.safetensors")


@pytest.mark.parametrize("down", [False, True])
def test_any_files_can_be_chosen(hub, down):
    def choose(files, read):
        return [name for name in files if name.startswith("original/")]

    folder = _hub.fetch_files("ours/model", None, choose)
    _hub._list_files.cache_clear()
    hub.down = down

    assert _hub.fetch_files("ours/model", None, choose) == folder
    assert [path.read_text() for path in folder.rglob("*.*")] == ["another copy"]


@pytest.mark.parametrize(
    ("model", "revision", "what", "message"),
    [
        ("ours/unknown", None, "config", "neither a folder nor a model"),
        ("not a name", None, "config", "neither a folder nor a model"),
        ("ours/gated", None, "config", "is gated"),
        ("ours/model", "v9", "config", "no revision 'v9'"),
        ("ours/gguf", None, "config", "several GGUF models"),
        ("ours/gguf:Q2_K", None, "weights", "no GGUF model with the tag 'Q2_K'"),
        ("ours/model:Q4_K_M", None, "config", "has no GGUF model"),
        ("./model.Q4_0.gguf", None, "config", "no file"),
        ("./absent", None, "config", "no folder"),
        ("~no-such-user/model", None, "config", "no folder"),
        pytest.param("/" + "x" * 300, None, "config", "Cannot read", id="unreadable"),
        (__file__, None, "config", "is a file"),
    ],
)
def test_errors_are_one_line(hub, model, revision, what, message):
    with pytest.raises(ConfigError, match=message) as caught:
        _hub.fetch(model, revision, what=what)
    assert "\n" not in str(caught.value)


def test_a_local_folder_is_used_as_it_is(hub, tmp_path):
    assert _hub.fetch(str(tmp_path), what="weights") == tmp_path
    assert not hub.requests
