"""Runs `snugllm serve` as a real process."""

import json
import re
import subprocess
import sys
import time
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import httpx
from prometheus_client.parser import text_string_to_metric_families

COMMAND = (sys.executable, "-m", "snugllm")
CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
_PATIENCE_S = 300  # a GPU's first start compiles its kernels


@dataclass
class Server:
    process: subprocess.Popen
    http: httpx.Client
    log: Path

    def post(self, path, **body):
        reply = self.http.post(path, json=body)
        assert reply.status_code == 200, reply.text
        return reply.json()

    def stream(self, path, **body):
        """The chunks of a stream that ended properly."""
        with self.http.stream("POST", path, json=body | {"stream": True}) as reply:
            assert reply.status_code == 200, reply.read()
            assert reply.headers["content-type"].startswith("text/event-stream")
            *chunks, last = events(reply)
        assert last == "[DONE]"
        return chunks

    def metric(self, name, **labels):
        families = text_string_to_metric_families(self.http.get("/metrics").text)
        samples = (sample for family in families for sample in family.samples)
        (value,) = (
            s.value for s in samples if s.name == f"vllm:{name}" and labels.items() <= s.labels.items()
        )
        return value

    def wait_until_idle(self):
        deadline = time.monotonic() + 30
        while self.metric("num_requests_running") or self.metric("num_requests_waiting"):
            assert time.monotonic() < deadline
            time.sleep(0.02)

    def engine_pid(self):
        (child,) = Path(f"/proc/{self.process.pid}/task/{self.process.pid}/children").read_text().split()
        return int(child)


def events(reply):
    for line in filter(None, reply.iter_lines()):
        assert line.startswith("data: ")
        data = line.removeprefix("data: ")
        yield data if data == "[DONE]" else json.loads(data)


def streamed_text(chunks, index=0):
    choices = [choice for chunk in chunks for choice in chunk["choices"] if choice["index"] == index]
    return "".join(
        choice["delta"].get("content", "") if "delta" in choice else choice["text"] for choice in choices
    )


@contextmanager
def serving(log, model, *flags, **client):
    with log.open("w") as output:
        process = subprocess.Popen([*COMMAND, "serve", str(model), "--port=0", *flags], stderr=output)
    try:
        with httpx.Client(
            base_url=_address(process, log), timeout=_PATIENCE_S, trust_env=False, **client
        ) as http:
            yield Server(process, http, log)
    finally:
        process.kill()  # its engine follows it
        process.wait()


def _address(process, log):
    deadline = time.monotonic() + _PATIENCE_S
    while not (found := re.search(r"Serving .* at (https?://\S+)/v1", log.read_text())):
        assert process.poll() is None and time.monotonic() < deadline, log.read_text()
        time.sleep(0.05)
    return found[1]
