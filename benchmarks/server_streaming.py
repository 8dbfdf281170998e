"""What streaming costs the server's front process, measured against a stand-in engine that keeps a pace.

python benchmarks/server_streaming.py MODEL --tokens-per-second 25000

MODEL supplies only its config and tokenizer. The engine and the clients are processes of their own.
"""

import argparse
import asyncio
import json
import multiprocessing
import selectors
import socket
import time
from types import SimpleNamespace

from snugllm._config import hub
from snugllm._config.model.reader import read_spec
from snugllm._config.options import EngineOptions
from snugllm._engine.messages import EngineOutput, EngineStats
from snugllm._frontend.input_processor import InputProcessor, TextFiles
from snugllm._server.engine_messages import WIRE, Progress, Ready
from snugllm._server.http import run_http
from snugllm._server.options import ServerOptions
from snugllm._wire import Channel

STATS = EngineStats(0, 0, 0, 1, 0, 0, 0, 0, 0)


def engine(connection, flags, words):
    names = []
    while len(names) < flags.streams:
        names += [request.request_id for request in Channel(connection, WIRE).receive().requests()]
    start, period = time.monotonic(), flags.streams / flags.tokens_per_second
    for step in range(1, flags.tokens + 1):
        reason = "length" if step == flags.tokens else None
        outputs = [EngineOutput(name, [words[step % len(words)]], finish_reason=reason) for name in names]
        connection.sendall(WIRE.pack(Progress(outputs, STATS)))
        time.sleep(max(start + step * period - time.monotonic(), 0))
    time.sleep(1)


def clients(address, flags):
    body = json.dumps({"messages": [{"role": "user", "content": "Hi"}], "stream": True} | flags.body)
    head = "POST /v1/chat/completions HTTP/1.1\r\nhost: x\r\nconnection: close\r\n"
    request = f"{head}content-type: application/json\r\ncontent-length: {len(body)}\r\n\r\n{body}".encode()
    selector = selectors.DefaultSelector()
    for _ in range(flags.streams):
        connection = socket.create_connection(address)
        connection.sendall(request)
        selector.register(connection, selectors.EVENT_READ)
    events, start = 0, None
    while selector.get_map():
        for key, _ in selector.select():
            data = key.fileobj.recv(2**20)
            events += data.count(b"data:")
            if not data:
                selector.unregister(key.fileobj)
        start = start or (events and time.monotonic())
        time.sleep(0.02)  # reading in bulk leaves the cores to the server
    tokens = flags.streams * flags.tokens
    print(f"{tokens / (time.monotonic() - start):.0f} tokens/s arrived, {tokens / events:.2f} to an event")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--streams", type=int, default=128)
    parser.add_argument("--tokens", type=int, default=1500, help="in each stream")
    parser.add_argument("--tokens-per-second", type=float, default=16000)
    parser.add_argument("--body", type=json.loads, default={}, help="further fields of each request")
    flags = parser.parse_args()

    options = EngineOptions(flags.model)
    files, spec = TextFiles.load(options), read_spec(hub.fetch(flags.model, what="config"), None)
    processor = InputProcessor(options, files, spec, spec.max_positions)
    words = files.tokenizer.encode("the old river follows a quiet road", add_special_tokens=False)
    ours, theirs = socket.socketpair()
    listener = socket.socket(proto=socket.IPPROTO_TCP)
    listener.bind(("127.0.0.1", 0))
    listener.listen(flags.streams)
    processes = multiprocessing.get_context("spawn")
    processes.Process(target=engine, args=(theirs, flags, words)).start()
    theirs.close()
    processes.Process(target=clients, args=(listener.getsockname(), flags)).start()

    process = SimpleNamespace(connection=ours, cause_of_death=lambda: "The stand-in has finished.")
    processes = SimpleNamespace(children=[process])
    start = time.process_time()
    asyncio.run(
        run_http(listener, processes, [Ready(spec, 0, {}, STATS)], processor, ServerOptions(), flags.model)
    )
    print(f"{(time.process_time() - start) / flags.streams / flags.tokens * 1e6:.1f} us of CPU per token")


if __name__ == "__main__":
    main()
