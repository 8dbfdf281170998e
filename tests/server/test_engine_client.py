"""What the server tells the engine, seen from the engine's end of the socket."""

import asyncio
import socket
from contextlib import asynccontextmanager

import pytest
from support.toy import ids_of, save_toy_tokenizer

from snugllm import SamplingParams
from snugllm._engine.messages import EngineOutput, EngineRequest, EngineStats, Failure
from snugllm._errors import RequestError
from snugllm._frontend.output.sequence import SequenceOutput
from snugllm._frontend.text.tokenizer import Tokenizer
from snugllm._server import limits
from snugllm._server.budget import Budget, Claim
from snugllm._server.engine_client import EngineClient
from snugllm._server.engine_messages import WIRE, Abort, Progress
from snugllm._server.metrics import Metrics
from snugllm._server.replica import Replica
from snugllm._step import Sampling
from snugllm._wire import Channel

STATS = EngineStats(0, 0, 0, 1, 0, 0, 0, 0, 0)


def progress(*outputs):
    return WIRE.pack(Progress(outputs, STATS))


@pytest.fixture
def choice(tmp_path):
    save_toy_tokenizer(tmp_path)
    tokenizer = Tokenizer(tmp_path)
    return lambda name, **params: SequenceOutput(
        EngineRequest(name, [5], 99, Sampling()), SamplingParams(**params), tokenizer, None
    )


@asynccontextmanager
async def connected():
    ours, engine = socket.socketpair()
    engine.settimeout(10)
    reader, writer = await asyncio.open_connection(sock=ours)
    client = EngineClient([Replica(reader, writer, Metrics("toy", {}, STATS))], most_open=8)
    relay = asyncio.create_task(client.replicas[0].relay())
    with engine:
        yield client, engine
    await relay
    writer.close()


def test_cancelling_aborts_only_what_still_runs(choice):
    async def scenario():
        async with connected() as (client, engine):
            job = client.submit([choice("a"), choice("b")], True, 0, Claim(Budget()))
            assert [request.request_id for request in Channel(engine, WIRE).receive().requests()] == [
                "a",
                "b",
            ]
            engine.sendall(progress(EngineOutput("a", ids_of("x"), finish_reason="length")))
            assert await job.changes() == [0]

            job.cancel(RequestError("gone"))

            assert Channel(engine, WIRE).receive() == Abort(["b"])

    asyncio.run(scenario())


def test_stop_string_aborts_the_request_and_later_tokens_are_dropped(choice):
    async def scenario():
        async with connected() as (client, engine):
            job = client.submit([choice("a", stop="!")], False, 0, Claim(Budget()))
            Channel(engine, WIRE).receive()
            engine.sendall(b"".join(progress(EngineOutput("a", [token])) for token in ids_of("hi!more")))

            await job.changes()

            assert job.choices[0].text == "hi"
            assert Channel(engine, WIRE).receive() == Abort(["a"])

    asyncio.run(scenario())


def test_error_in_one_request_spares_the_others(choice):
    async def scenario():
        async with connected() as (client, engine):
            failing, sound = (client.submit([choice(name)], False, 0, Claim(Budget())) for name in "ab")
            outputs = [
                EngineOutput("a", [], finish_reason="error", error=Failure("engine", "Not finite.")),
                EngineOutput("b", ids_of("x"), finish_reason="length"),
            ]
            engine.sendall(progress(*outputs))

            await sound.changes()

            assert (str(failing.error), sound.error) == ("Not finite.", None)
            assert sound.choices[0].text == "x"

    asyncio.run(scenario())


def test_a_reply_that_cannot_be_read_spares_the_others(choice):
    async def scenario():
        async with connected() as (client, engine):
            failing, sound = (client.submit([choice(name)], False, 0, Claim(Budget())) for name in "ab")
            failing.choices[0].absorb = lambda _: 1 / 0
            engine.sendall(progress(EngineOutput("a", [5]), EngineOutput("b", [5], finish_reason="length")))

            await sound.changes()

            assert "failed on this request" in str(failing.error) and sound.error is None
            assert [Channel(engine, WIRE).receive() for _ in range(3)][-1] == Abort(["a"])

    asyncio.run(scenario())


def test_output_that_nobody_reads_is_bounded(choice, monkeypatch):
    monkeypatch.setattr(limits, "MAX_UNSENT_STREAMED", 10)

    async def scenario():
        async with connected() as (client, engine):
            stuck, last = (
                client.submit([choice("a")], True, 0, Claim(Budget())),
                client.submit([choice("b")], False, 0, Claim(Budget())),
            )
            engine.sendall(progress(EngineOutput("a", [5])) * 50)
            engine.sendall(progress(EngineOutput("b", [5], finish_reason="length")))

            await last.changes()

            assert "Read the stream faster" in str(stuck.error)
            assert len(stuck.choices[0].token_ids) == 11
            assert [Channel(engine, WIRE).receive() for _ in range(3)][-1] == Abort(["a"])

    asyncio.run(scenario())
