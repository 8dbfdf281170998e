"""How the server starts, fails and ends."""

import os
import shutil
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest
from safetensors.torch import load_file, save_file
from support.server import COMMAND, COMPLETIONS, events, serving, streamed_text
from support.toy import only

FLAGS = ("--device=cpu", "--kv-cache-memory-bytes=8M")
LONG_STREAM = {"prompt": "x", "max_tokens": 1000, "logit_bias": only("x"), "stream": True}

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="finds the engine's process in /proc")


@pytest.fixture
def model(toy_model, tmp_path):
    """A copy, which a test may damage."""
    return shutil.copytree(toy_model, tmp_path / "toy")


def last_words(model, *flags):
    """The last line of a server that fails to start."""
    result = subprocess.run(
        [*COMMAND, "serve", model, *FLAGS, *flags], capture_output=True, text=True, timeout=120
    )
    assert result.returncode == 1
    assert "Traceback" not in result.stderr
    assert "Serving" not in result.stderr
    return result.stderr.splitlines()[-1]


def test_taken_port_is_reported_before_the_model_is_read():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]

        assert f"Port {port} on 127.0.0.1 is taken" in last_words("./absent", f"--port={port}")


def test_missing_tokenizer_is_named(model):
    (model / "tokenizer.json").unlink()

    assert "has no tokenizer.json" in last_words(model, "--port=0")


def test_model_that_cannot_generate_never_serves(model):
    weights = load_file(model / "model.safetensors")
    weights["model.norm.weight"] = weights["model.norm.weight"] * float("nan")
    save_file({name: tensor.clone() for name, tensor in weights.items()}, model / "model.safetensors")

    assert "trial generation" in last_words(model, "--port=0")


def test_sigterm_finishes_open_requests_and_leaves_no_child(model):
    with serving(model / "log", model, *FLAGS) as server:
        engine = Path(f"/proc/{server.engine_pid()}")
        assert "libtorch" in (engine / "maps").read_text()
        assert "libtorch" not in Path(f"/proc/{server.process.pid}/maps").read_text()

        with server.http.stream("POST", COMPLETIONS, json=LONG_STREAM | {"max_tokens": 300}) as reply:
            os.kill(server.engine_pid(), signal.SIGTERM)  # systemd signals every process
            server.process.terminate()
            *chunks, _ = events(reply)

        assert streamed_text(chunks) == "x" * 300
        assert server.process.wait(60) == 0
        assert not engine.exists()


def test_death_of_the_engine_fails_open_requests_and_ends_the_server(model):
    with serving(model / "log", model, *FLAGS) as server:
        with server.http.stream("POST", COMPLETIONS, json=LONG_STREAM | {"n": 64}) as reply:
            os.kill(server.engine_pid(), signal.SIGKILL)
            *_, failure, last = events(reply)

        assert (failure["error"]["code"], last) == (500, "[DONE]")
        assert server.process.wait(60) == 1
        assert "was killed" in server.log.read_text()


@pytest.mark.parametrize(
    ("flags", "signals"), [(["--shutdown-timeout=0"], [signal.SIGTERM]), ([], [signal.SIGINT] * 2)]
)
def test_requests_that_cannot_finish_get_an_error(model, flags, signals):
    with serving(model / "log", model, *FLAGS, *flags) as server:
        with server.http.stream("POST", COMPLETIONS, json=LONG_STREAM | {"n": 512}) as reply:
            for number in signals:
                server.process.send_signal(number)
                while "Stopping" not in server.log.read_text():
                    time.sleep(0.02)
            *_, failure, last = events(reply)

        assert (failure["error"]["code"], last) == (503, "[DONE]")
        assert server.process.wait(60) == 0
        assert "Traceback" not in server.log.read_text()


@pytest.mark.parametrize("closing", [">&-", "<&- 2>&-", ""])
def test_closed_streams_and_pipes_end_quietly(closing):
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "wb") as pipe:
        command = ["sh", "-c", f'exec "$@" {closing}', "sh", *COMMAND, "serve", "--help"]
        result = subprocess.run(command, stdout=pipe, stderr=subprocess.PIPE)

    assert (result.returncode, result.stderr) == (0, b"")
