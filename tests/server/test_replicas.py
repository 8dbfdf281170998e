"""Several engines behind one port."""

import os
import signal
import time
from functools import partial
from pathlib import Path

import pytest
from support.server import COMPLETIONS, events, serving, streamed_text
from support.toy import only

from snugllm._config.options import EngineOptions
from snugllm._config.vllm_options import read_options
from snugllm._errors import ConfigError
from snugllm._server import affinity, engine_process
from snugllm._server.affinity import Affinity, Load

IDLE = {0: Load(0, 0), 1: Load(0, 0)}
SYSTEM = list(range(500))


def turns(name, count):
    """A conversation, whose template rewrites the last tokens of each prompt."""
    return [*SYSTEM, *[name] * 60 * count, 1, 2, 3]


def test_conversations_with_one_system_prompt_spread_and_then_return():
    router, opened = Affinity(), [0, 0]

    def send(tokens):
        index = router.choose(tokens, None, {i: Load(count, 0) for i, count in enumerate(opened)})
        opened[index] += 1
        return index

    homes = {name: send(turns(name, 1)) for name in range(6)}

    assert sorted(homes.values()) == [0, 0, 0, 1, 1, 1]
    assert all(send(turns(name, 2)) == homes[name] for name in (0, 2, 4, 1, 3, 5))


@pytest.mark.parametrize("load, home", [(Load(3, 0), 0), (Load(9, 0), 1), (Load(3, 1), 1), (None, 1)])
def test_a_conversation_leaves_a_replica_that_is_overloaded_or_dead(load, home):
    router = Affinity()
    assert router.choose(turns(7, 1), None, IDLE) == 0

    assert router.choose(turns(7, 2), None, IDLE | {0: load} if load else {1: IDLE[1]}) == home
    assert router.choose(turns(7, 3), None, IDLE) == home


def test_idle_replicas_take_turns_and_little_is_remembered(monkeypatch):
    monkeypatch.setattr(affinity, "_REMEMBERED_BLOCKS", 50)
    router = Affinity()

    assert [router.choose(SYSTEM, salt, IDLE) for salt in "abcd"] == [0, 1, 0, 1]
    assert len(router._sent_to) == 50 and len(router._prompt_ends) == 2


def test_each_replica_gets_gpus_of_its_own(monkeypatch):
    monkeypatch.setattr(engine_process, "_visible_gpus", lambda: ["4", "5", "6", "7", "9"])
    options = EngineOptions("model", tensor_parallel_size=2)

    environments = engine_process.replica_environments(options, 2)

    assert [environment["CUDA_VISIBLE_DEVICES"] for environment in environments] == ["4,5", "6,7"]
    with pytest.raises(ConfigError, match="3 replicas need 6 GPUs, and there are 5"):
        engine_process.replica_environments(options, 3)


def test_the_host_must_hold_every_replicas_tier(monkeypatch):
    monkeypatch.setattr("snugllm._engine.host_tier_size.available_host_bytes", lambda: 20 * 2**30)
    options = EngineOptions("model", device="cpu", kv_offloading_size=8)
    assert len(engine_process.replica_environments(options, 2)) == 2
    with pytest.raises(ConfigError, match="Each of 3 replicas takes a kv_offloading_size of 8 GiB"):
        engine_process.replica_environments(options, 3)


def test_only_a_server_takes_several_replicas():
    assert read_options({"model": "m", "data_parallel_size": 1}, EngineOptions) == [{"model": "m"}]
    with pytest.raises(ConfigError, match="Only `snugllm serve` runs replicas"):
        read_options({"model": "m", "data_parallel_size": 2}, EngineOptions)


def test_two_engines_share_the_work_and_outlive_each_other(toy_model, tmp_path):
    with serving(
        tmp_path / "log", toy_model, "--device=cpu", "--kv-cache-memory-bytes=8M", "-dp", "2"
    ) as server:

        def cached(prompt):
            usage = server.post(COMPLETIONS, prompt=prompt, max_tokens=1)["usage"]
            return usage["prompt_tokens_details"]["cached_tokens"]

        def generated():
            return [server.metric("generation_tokens_total", engine=engine) for engine in "01"]

        assert [cached([name] * 70) for name in (5, 6)] == [0, 0]
        assert [cached([name] * 70 + [9] * 40) for name in (6, 5)] == [64, 64]
        server.post(COMPLETIONS, prompt=["a", "b"], max_tokens=1, n=2)
        assert generated() == [4, 4]

        body = {"prompt": "x", "max_tokens": 600, "logit_bias": only("y"), "stream": True}
        pid = server.process.pid
        first_engine = int(Path(f"/proc/{pid}/task/{pid}/children").read_text().split()[0])
        stream = partial(server.http.stream, "POST", COMPLETIONS, json=body)
        with stream() as one, stream() as other:
            os.kill(first_engine, signal.SIGKILL)
            replies = [[*events(reply)][:-1] for reply in (one, other)]
        finished, failed = sorted(replies, key=lambda chunks: "error" in chunks[-1])
        assert failed[-1]["error"]["code"] == 500 and streamed_text(finished) == "y" * 600
        assert server.http.get("/health").status_code == 200
        assert cached([5] * 70) == 0

        while "Engine 0 serves again" not in (log := server.log.read_text()):
            assert "stays out" not in log and server.process.poll() is None
            time.sleep(0.1)
        server.post(COMPLETIONS, prompt=["a", "b"], max_tokens=1)
        assert generated()[0] == 1
        server.process.terminate()
        assert server.process.wait(60) == 0
    assert "Traceback" not in server.log.read_text()
