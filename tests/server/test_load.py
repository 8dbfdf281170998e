"""A crowd with quitters and bad requests in it, against a pool too small for all."""

import asyncio
import json
import random
import sys
from pathlib import Path

import pytest
from support.server import CHAT, serving, streamed_text
from support.tiny import DEVICES, LONGEST_ANSWER, tiny_cases, tiny_model, user_says

REQUESTS, AT_ONCE = 2000, 200
POOL_BYTES = {"cpu": 32 * 2**20, "cuda": 16 * 2**20}
ENDINGS = "stop", "length", "abort"
MALFORMED = [
    b'{"messages": [',
    b'{"messages": "Hi"}',
    b'{"messages": [{"role": "user", "content": "Hi"}], "temperature": -1}',
    b'{"messages": [{"role": "user", "content": "' + b"river " * 3000 + b'"}]}',
    b"[" * 5000,
]

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads memory use from /proc")


async def post(url, body, leave_after=None):
    """The status and the body. HTTP/1.0 keeps this client light, so that the cores are left to the server."""
    reader, writer = await asyncio.open_connection(url.host, url.port)
    head = f"POST {CHAT} HTTP/1.0\r\ncontent-type: application/json\r\ncontent-length: {len(body)}\r\n\r\n"
    writer.write(head.encode() + body)
    try:
        if leave_after is not None:
            return await leave_after(reader)
        head, _, content = (await reader.read()).partition(b"\r\n\r\n")
        return int(head.split()[1]), content.decode()
    finally:
        writer.close()


async def visit(url, number, case):
    stream = number % 3 > 0
    body = {"messages": user_says(case["user"]), "temperature": 0, "stream": stream}
    body["cache_salt"] = str(number % 400)  # or the cache would hold nearly every prompt
    if number % 10 == 0:
        status, content = await post(url, MALFORMED[number // 10 % len(MALFORMED)])
        assert (status, json.loads(content)["error"]["code"]) == (400, 400)
    elif number % 10 == 1:  # leaves at its first token, or else from the queue
        leave_after = (
            (lambda reader: reader.readuntil(b"data: ")) if stream else (lambda _: asyncio.sleep(0.2))
        )
        await post(url, json.dumps(body | {"ignore_eos": True}).encode(), leave_after)
    else:
        # Admission keeps room for a short answer. So in two bursts, answers run on past their end.
        runs_on = 200 <= number % 1000 < 250
        body |= {"max_tokens": 160, "ignore_eos": True} if runs_on else {"max_tokens": LONGEST_ANSWER}
        status, content = await post(url, json.dumps(body).encode())
        assert status == 200, content
        if stream:
            chunks = [json.loads(line[6:]) for line in content.splitlines() if line.startswith("data: {")]
            text = streamed_text(chunks)
        else:
            text = json.loads(content)["choices"][0]["message"]["content"]
        assert text.startswith(case["answer"]) if runs_on else text == case["answer"]


def resident_mib(pid):
    (line,) = (
        line for line in Path(f"/proc/{pid}/status").read_text().splitlines() if line.startswith("VmRSS")
    )
    return int(line.split()[1]) / 1024


@pytest.mark.parametrize("device", DEVICES)
def test_good_requests_are_answered_and_nothing_leaks(device, tmp_path):
    cases = random.Random(0).choices([case for case in tiny_cases() if len(case["user"]) < 100], k=REQUESTS)
    flags = f"--device={device}", f"--kv-cache-memory-bytes={POOL_BYTES[device]}", "--max-model-len=1024"
    with serving(
        tmp_path / "log", tiny_model("gemma4-shared"), *flags, f"--max-num-seqs={AT_ONCE}"
    ) as server:
        pids, memory, visits = (server.process.pid, server.engine_pid()), [], enumerate(cases, 1)

        async def client():
            for number, case in visits:
                await visit(server.http.base_url, number, case)
                if number in (REQUESTS // 4, REQUESTS):
                    memory.append([resident_mib(pid) for pid in pids])

        async def crowd():
            await asyncio.gather(*(client() for _ in range(AT_ONCE)))

        asyncio.run(crowd())
        server.wait_until_idle()

        (front_early, engine_early), (front_late, engine_late) = memory
        print(f"MiB held: {memory}. Preemptions: {server.metric('num_preemptions_total')}")
        assert server.metric("num_preemptions_total") > 0
        assert server.metric("kv_cache_usage_perc") == 0
        endings = [server.metric("request_success_total", finished_reason=why) for why in ENDINGS]
        assert (endings[0] + endings[1], endings[2]) == (REQUESTS * 0.8, REQUESTS * 0.1)
        assert front_late < front_early + 8
        assert engine_late < engine_early * 1.1
        assert "Traceback" not in server.log.read_text()
