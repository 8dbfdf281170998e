"""Streaming over HTTP against `LLM.generate`, with the same requests on random weights of full size.

    python benchmarks/http_throughput.py CONFIG_FOLDER

A made-up tokenizer of the model's size lets both sides turn every token into text.
"""

import argparse
import asyncio
import json
import random
import shutil
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from pathlib import Path

from tokenizers import Tokenizer, decoders, models

from snugllm import LLM, SamplingParams
from snugllm._config.model.reader import read_spec

REQUESTS, PROMPT_TOKENS, ANSWER_TOKENS, ROUNDS = 128, 1024, 256, 3
OPTIONS = {"load_format": "dummy", "kv_cache_dtype": "int8_per_token_head", "max_model_len": 4096}


def write_model(config_folder, folder):
    shutil.copyfile(Path(config_folder, "config.json"), folder / "config.json")
    words = {f"Ġword{index}": index for index in range(read_spec(folder, None).vocab_size)}
    tokenizer = Tokenizer(models.BPE(words, []))
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.save(str(folder / "tokenizer.json"))


def new_prompts():
    return [random.choices(range(100, 1000), k=PROMPT_TOKENS) for _ in range(REQUESTS)]


def offline_seconds(llm):
    prompts = [{"prompt_token_ids": ids} for ids in new_prompts()]
    start = time.perf_counter()
    llm.generate(
        prompts, SamplingParams(temperature=0, max_tokens=ANSWER_TOKENS, ignore_eos=True), use_tqdm=False
    )
    return time.perf_counter() - start


async def stream(port, body):
    """Bare sockets, since a full HTTP client would be the bottleneck."""
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    head = "POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\n"
    writer.write(f"{head}Connection: close\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode())
    reply = await reader.read()
    writer.close()
    if reply.count(b" word") != ANSWER_TOKENS:
        raise RuntimeError(f"The answer is incomplete: {reply[-300:]!r}")


async def streamed_seconds(port):
    fields = {"model": "m", "temperature": 0, "max_tokens": ANSWER_TOKENS, "ignore_eos": True, "stream": True}
    bodies = [json.dumps(fields | {"prompt": ids}) for ids in new_prompts()]
    start = time.perf_counter()
    await asyncio.gather(*(stream(port, body) for body in bodies))
    return time.perf_counter() - start


def served_seconds(folder):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    flags = [
        f"--{name}={value}" for name, value in (OPTIONS | {"port": port, "served-model-name": "m"}).items()
    ]
    server = subprocess.Popen(
        [sys.executable, "-m", "snugllm", "serve", folder, *flags], stdout=subprocess.DEVNULL
    )
    try:
        while server.poll() is None:
            try:
                urllib.request.urlopen(f"http://127.0.0.1:{port}/health").close()
            except OSError:
                time.sleep(0.2)
            else:
                return min(asyncio.run(streamed_seconds(port)) for _ in range(ROUNDS))
        raise RuntimeError("The server did not start.")
    finally:
        server.terminate()
        server.wait()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("config_folder")
    with tempfile.TemporaryDirectory() as scratch:
        write_model(parser.parse_args().config_folder, Path(scratch))
        served = served_seconds(scratch)
        llm = LLM(scratch, disable_log_stats=True, **OPTIONS)
        offline = min(offline_seconds(llm) for _ in range(ROUNDS))
    tokens = REQUESTS * ANSWER_TOKENS
    print(f"offline {tokens / offline:.0f} tokens/s, streamed {tokens / served:.0f}: {offline / served:.1%}")


if __name__ == "__main__":
    main()
