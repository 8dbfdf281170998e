"""How a server's time and memory grow with each part of a request, from a usual size to ten times that.

python benchmarks/request_growth.py MODEL [FLAGS OF `snugllm serve`]

Linux only. Time is the CPU time of the server's front process and its grammar trials, which is what other
clients could wait for; the engine's own time is in performance.md. Memory is the front process's peak growth.
"""

import base64
import io
import itertools
import os
import re
import socket
import subprocess
import sys
import time
from contextlib import ExitStack, suppress
from pathlib import Path

import httpx
from PIL import Image

with socket.create_server(("127.0.0.1", 0)) as probe:
    PORT = probe.getsockname()[1]
CHAT = "/v1/chat/completions"
fresh = itertools.count()  # so that no cache is hit


def say(content, **fields):
    return {"messages": [{"role": "user", "content": content}], "max_tokens": 1} | fields


def turns(count):
    return [{"role": ("user", "assistant")[n % 2], "content": "How are you?"} for n in range(count)]


def schema(count):
    names = [f"field_{next(fresh)}" for _ in range(count)]
    return {"type": "object", "properties": {name: {"type": "string"} for name in names}, "required": names}


def tools(count):
    return [
        {"type": "function", "function": {"name": f"f{n}", "parameters": schema(5)}} for n in range(count)
    ]


def blocks(count):
    call = {"type": "tool_use", "id": "a", "name": "f", "input": {"n": 1}}
    result = {"type": "tool_result", "tool_use_id": "a", "content": "1"}
    return (
        turns(1) + [{"role": "assistant", "content": [call]}, {"role": "user", "content": [result]}] * count
    )


def items(count):
    call = {"type": "function_call", "call_id": "a", "name": "f", "arguments": '{"n": 1}'}
    return turns(1) + [call, {"type": "function_call_output", "call_id": "a", "output": "1"}] * count


def streamed(tokens):
    return {"max_tokens": tokens, "ignore_eos": True, "stream": True}


def image():
    file = io.BytesIO()
    Image.effect_noise((640, 480), 32).save(file, "JPEG")
    url = f"data:image/jpeg;base64,{base64.b64encode(file.getvalue()).decode()}"
    return {"type": "image_url", "image_url": {"url": url}}


# Name: the usual size, the route, and the body of a size. /tokenize does all of the front process's work.
CASES = {
    "messages": (200, "/tokenize", lambda n: {"messages": turns(n)}),
    "tools": (40, "/tokenize", lambda n: {"messages": turns(1), "tools": tools(n)}),
    "prompt words": (20_000, "/tokenize", lambda n: {"prompt": "the old river runs " * (n // 4)}),
    "schema fields": (50, CHAT, lambda n: say("Hi", structured_outputs={"json": schema(n)})),
    "stop strings": (
        4,
        CHAT,
        lambda n: say("Hi", stop=[f"end {i}" for i in range(n)], min_tokens=32, max_tokens=32),
    ),
    "prompts": (32, "/v1/completions", lambda n: {"prompt": ["Hi there"] * n, "max_tokens": 1}),
    "n": (16, CHAT, lambda n: say("Hi", n=n, temperature=1)),
    "Messages calls": (100, "/v1/messages/count_tokens", lambda n: {"messages": blocks(n)}),
    "Responses calls": (15, "/v1/responses", lambda n: {"input": items(n), "max_output_tokens": 1}),
    "Messages reply": (50, "/v1/messages", lambda n: say("Hi") | streamed(n)),
    "Responses reply": (50, "/v1/responses", lambda n: {"input": "Hi"} | streamed(n)),
    "images": (2, CHAT, lambda n: say([image() for _ in range(n)])),
}


class Meter:
    def __init__(self, pid):
        self._folder = Path(f"/proc/{pid}")
        (self._folder / "clear_refs").write_text("5")  # which resets the peak
        self._start = self._read()

    def _read(self):
        ticks = (self._folder / "stat").read_text().rpartition(")")[2].split()[11:15]
        peak = re.search(r"VmHWM:\s*(\d+)", (self._folder / "status").read_text())[1]
        return sum(map(int, ticks)) * 1000 / os.sysconf("SC_CLK_TCK"), int(peak) / 1024

    def report(self, name, size, repeats):
        (ms, mib), (first_ms, first_mib) = self._read(), self._start
        print(
            f"{name:16} {size:7} {(ms - first_ms) / repeats:8.1f} ms {mib - first_mib:7.1f} MiB", flush=True
        )


def measure(http, pid):
    for name, (usual, route, body) in CASES.items():
        if (reply := http.post(route, json=body(usual))).is_error:
            print(f"{name}: {reply.text}")
            continue
        for size, repeats in (usual, 20), (10 * usual, 4):
            meter = Meter(pid)
            for _ in range(repeats):
                http.post(route, json=body(size)).raise_for_status()
            meter.report(name, size, repeats)
    for size in 500, 5000:
        meter = Meter(pid)
        with ExitStack() as stack:
            for _ in range(size):
                connection = stack.enter_context(socket.create_connection(("127.0.0.1", PORT)))
                connection.sendall(b"GET /health HTTP/1.1\r\nhost: x\r\n\r\n")
                assert connection.recv(999).startswith(b"HTTP/1.1 200")
            meter.report("connections", size, 1)


def main():
    flags = [*sys.argv[1:], f"--port={PORT}", "--disable-uvicorn-access-log"]
    server = subprocess.Popen([sys.executable, "-m", "snugllm", "serve", *flags])
    try:
        with httpx.Client(base_url=f"http://127.0.0.1:{PORT}", timeout=600, trust_env=False) as http:
            while server.poll() is None:
                with suppress(httpx.ConnectError):
                    http.get("/health")
                    return measure(http, server.pid)
                time.sleep(0.2)
    finally:
        server.terminate()
        server.wait()


if __name__ == "__main__":
    main()
