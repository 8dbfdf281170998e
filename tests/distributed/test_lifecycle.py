"""How ranks and hosts start, fail and end."""

import ipaddress
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from support.engines import engine_options
from support.server import COMMAND, COMPLETIONS, serving
from support.toy import only, save_toy_model

from snugllm import LLM, SamplingParams, StructuredOutputsParams
from snugllm._cli import main
from snugllm._distributed.hosts import _connect, _proof, _settings, gather_followers, join_leader
from snugllm._distributed.processes import interface_of, start_ranks
from snugllm._distributed.rank_messages import WIRE, Challenge, Hello, Welcome
from snugllm._engine.startup import plan_setup
from snugllm._errors import ConfigError
from snugllm._runner.budget import GpuMemory
from snugllm._server.follower import _Drain
from snugllm._wire import Channel

SMALL = {"device": "cpu", "kv_cache_memory_bytes": 2**23}
SOON_S = 15
LISTENING = "0A"

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="inspects processes through /proc")


@pytest.fixture
def port():
    with socket.create_server(("127.0.0.1", 0)) as free:
        return free.getsockname()[1]


def children(pid):
    lists = Path(f"/proc/{pid}/task").glob("*/children")
    return [int(child) for path in lists for child in path.read_text().split()]


def listening_addresses(pid):
    own = set()
    for descriptor in Path(f"/proc/{pid}/fd").iterdir():
        with suppress(FileNotFoundError):
            own.add(os.readlink(descriptor))
    for table in Path(f"/proc/{pid}/net").glob("tcp*"):
        for row in map(str.split, table.read_text().splitlines()[1:]):
            if row[3] == LISTENING and f"socket:[{row[9]}]" in own:
                address, _, port = row[1].partition(":")
                packed = (int(word, 16).to_bytes(4, sys.byteorder) for word in re.findall(".{8}", address))
                yield ipaddress.ip_address(b"".join(packed)), int(port, 16)


def test_llm_outlasts_an_interruption_and_stops_when_a_rank_is_killed(toy_model, monkeypatch):
    llm = LLM(toy_model, tensor_parallel_size=2, **SMALL)
    runner = llm._engine.runner
    processes = [rank.process for rank in runner.group.ranks]
    addresses = [address for process in processes for address in listening_addresses(process.pid)]
    assert addresses and all(address.is_loopback for address, _ in addresses)

    def interrupt(masks):
        raise KeyboardInterrupt

    guided = SamplingParams(structured_outputs=StructuredOutputsParams(regex="(ab|cd){3}!"))
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(runner, "sample", interrupt)
        llm.generate("x", guided, use_tqdm=False)
    assert re.fullmatch("(ab|cd){3}!", llm.generate("x", guided, use_tqdm=False)[0].outputs[0].text)

    # Rank 0 is left waiting in a collective.
    processes[1].send_signal(signal.SIGSTOP)
    with ThreadPoolExecutor() as pool:
        answer = pool.submit(llm.generate, "x", use_tqdm=False)
        time.sleep(0.3)
        processes[1].kill()
        with pytest.raises(RuntimeError, match="Rank 1 was killed"):
            answer.result(SOON_S)
    assert [process.returncode for process in processes] == [-signal.SIGKILL] * 2
    with pytest.raises(RuntimeError, match="Rank 1 was killed"):
        llm.generate("x", use_tqdm=False)


def test_fault_that_a_rank_finds_at_load_is_the_callers_error(tmp_path):
    save_toy_model(tmp_path)
    os.truncate(tmp_path / "model.safetensors", 1000)
    before = set(children(os.getpid()))

    with pytest.raises(ConfigError, match="truncated or damaged"):
        LLM(tmp_path, tensor_parallel_size=2, **SMALL)

    assert set(children(os.getpid())) <= before


def test_ranks_end_by_themselves_when_the_engine_vanishes(toy_model, monkeypatch):
    monkeypatch.setattr(sys, "path", [*sys.path, Path("not a str")])
    setup = plan_setup(engine_options(toy_model, "cpu", tensor_parallel_size=2))
    ranks = start_ranks(setup, "127.0.0.1")

    for rank in ranks:
        rank.connection.close()

    assert [rank.process.wait(60) for rank in ranks] == [0, 0]


def test_two_hosts_serve_and_both_stop_when_a_rank_is_killed(toy_model, tmp_path, port):
    flags = "--device=cpu --kv-cache-memory-bytes=8M"
    flags += f" -tp 2 --nnodes 2 --master-addr 127.0.0.1 --master-port {port} --api-key secret"
    second_log = tmp_path / "second"
    with ExitStack() as stack:
        second = subprocess.Popen(
            [*COMMAND, "serve", toy_model, *flags.split(), "--node-rank=1", "--headless"],
            stderr=stack.enter_context(second_log.open("w")),
        )
        stack.callback(second.wait)
        stack.callback(second.kill)
        first = stack.enter_context(
            serving(tmp_path / "first", toy_model, *flags.split(), headers={"x-api-key": "secret"})
        )

        (rank_0,), (rank_1,) = children(first.engine_pid()), children(second.pid)
        ports = [list(listening_addresses(pid)) for pid in (first.engine_pid(), second.pid, rank_0, rank_1)]
        assert list(map(len, ports)) == [0, 0, 1, 1]  # gloo's, where a late caller gets nothing
        for address, number in ports[2] + ports[3]:
            for greeting in b"", bytes(8), b"GET / HTTP/1.1\r\n\r\n":
                with socket.create_connection((str(address), number)) as caller:
                    caller.sendall(greeting)

        reply = first.post(COMPLETIONS, prompt="x", max_tokens=5, logit_bias=only("y"))
        assert reply["choices"][0]["text"] == "yyyyy"

        os.kill(rank_1, signal.SIGKILL)  # while no request is open

        assert (first.process.wait(SOON_S), second.wait(SOON_S)) == (1, 1)
    for log in first.log, second_log:
        assert "Rank 1 was killed" in log.read_text() and "Traceback" not in log.read_text()
    assert not Path(f"/proc/{rank_0}").exists()


def test_wrong_callers_are_turned_away_while_host_0_waits(toy_model, port, tmp_path):
    elsewhere, tuned = (shutil.copytree(toy_model, tmp_path / name) for name in ("elsewhere", "tuned"))
    tensors = load_file(tuned / "model.safetensors")
    tensors[min(tensors, key=lambda name: tensors[name].numel())] += 1
    save_file(tensors, tuned / "model.safetensors")
    hosts = {"tensor_parallel_size": 2, "nnodes": 2, "master_addr": "127.0.0.1", "master_port": port}
    first, second = (plan_setup(engine_options(toy_model, "cpu", node_rank=n, **hosts)) for n in (0, 1))

    with ThreadPoolExecutor() as pool:
        gathering = pool.submit(gather_followers, first, ["old", "key"])
        try:
            for keys in [], ["wrong"]:
                with pytest.raises(ConfigError, match="same API key"):
                    join_leader(replace(second, dtype="float16"), keys)
            with pytest.raises(ConfigError, match=r"differ in: weights\."):
                join_leader(replace(second, weights=tuned), ["key"])
            with pytest.raises(ConfigError, match=r"differ in: dtype, max_num_seqs\."):
                join_leader(replace(second, dtype="float16", max_num_seqs=3), ["key"])
            with socket.create_connection(("127.0.0.1", port)) as browser:
                browser.sendall(b"GET / HTTP/1.1\r\n\r\n")
        finally:
            leader = join_leader(replace(second, weights=elsewhere), ["key"])
        (follower,) = gathering.result(SOON_S)

    assert follower.name == "Host 1"
    leader.close()
    follower.close()


def test_a_host_follows_no_leader_that_lacks_the_key(toy_model, port):
    hosts = {"tensor_parallel_size": 2, "nnodes": 2, "master_addr": "127.0.0.1", "master_port": port}
    second = plan_setup(engine_options(toy_model, "cpu", node_rank=1, **hosts))

    with ThreadPoolExecutor() as pool, socket.create_server(("127.0.0.1", port)) as listener:
        joining = pool.submit(join_leader, second, ["the secret"])
        with closing(Channel(listener.accept()[0], WIRE)) as follower:
            follower.send(Challenge(b"nonce"))
            hello = follower.receive()
            follower.send(Welcome(hello.proof))

    assert b"the secret" not in WIRE.pack(hello)
    with pytest.raises(ConfigError, match="same API key"):
        joining.result()


def test_an_llm_that_leads_hosts_reads_the_key_variable_as_a_server_does(toy_model, port, monkeypatch):
    hosts = {"tensor_parallel_size": 2, "nnodes": 2, "master_addr": "127.0.0.1", "master_port": port}
    first, second = (plan_setup(engine_options(toy_model, "cpu", node_rank=n, **hosts)) for n in (0, 1))
    monkeypatch.setenv("VLLM_API_KEY", "")
    with pytest.raises(ConfigError, match="VLLM_API_KEY is blank"):
        gather_followers(first)

    monkeypatch.setenv("VLLM_API_KEY", "key\n")
    with ThreadPoolExecutor() as pool:
        gathering = pool.submit(gather_followers, first)
        with closing(join_leader(second, ["key"])), closing(gathering.result(SOON_S)[0]) as follower:
            assert follower.name == "Host 1"


def test_a_follower_outlives_sigterm_while_steps_come():
    drain = _Drain(patience=60)
    with pytest.raises(KeyboardInterrupt):
        drain.stop_once_idle()

    drain.note_step()
    drain.stop_once_idle()

    assert signal.alarm(0) == 1


def test_host_that_restarts_while_host_0_waits_joins_again(toy_model, port):
    hosts = {"tensor_parallel_size": 4, "nnodes": 4, "master_addr": "127.0.0.1", "master_port": port}
    first, *others = (plan_setup(engine_options(toy_model, "cpu", node_rank=n, **hosts)) for n in range(4))

    with ThreadPoolExecutor() as pool:
        gathering = pool.submit(gather_followers, first)
        early = Channel(_connect("127.0.0.1", port), WIRE)
        early.send(Hello(1, _settings(others[0]), _proof("", b"hello", early.receive().nonce), b""))
        early.close()
        leaders = list(pool.map(join_leader, others))
        followers = gathering.result(SOON_S)

    assert sorted(link.name for link in followers) == ["Host 1", "Host 2", "Host 3"]
    for link in *leaders, *followers:
        link.close()


def test_interface_is_found_by_its_address(tmp_path, monkeypatch):
    (tmp_path / "table").write_text("fd000000000000000000000000000007 04 40 00 82     eth1\n")
    monkeypatch.setattr("snugllm._distributed.processes._IPV6_TABLE", tmp_path / "table")

    assert list(map(interface_of, ["127.0.0.1", "fd00::7", "::2"])) == ["lo", "eth1", None]


def test_more_ranks_than_gpus_are_refused(toy_model, monkeypatch):
    card = {"is_available": True, "device_count": 1, "get_device_capability": (9, 0), "get_device_name": "A"}
    for name, value in card.items():
        monkeypatch.setattr(torch.cuda, name, lambda value=value: value)
    monkeypatch.setattr("snugllm._runner.device.gpu_memory", lambda _: GpuMemory(2**33, 2**33, 0))
    options = engine_options(toy_model, "cuda", tensor_parallel_size=2)

    with pytest.raises(ConfigError, match="needs 2 GPUs on this host, and torch sees 1"):
        plan_setup(options)

    monkeypatch.setenv("SNUGLLM_SHARE_GPU", "1")
    assert plan_setup(options).enforce_eager
    with pytest.raises(ConfigError, match="Set kv_cache_memory_bytes"):
        plan_setup(replace(options, kv_cache_memory_bytes=None))


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        ("-tp 0", "--tensor-parallel-size must be an integer of at least 1"),
        ("-tp 2 --nnodes 2", "need master_addr"),
        ("-tp 3 --nnodes 2 --master-addr 127.0.0.1", "multiple of nnodes"),
        ("--node-rank 1", "below nnodes"),
        ("--master-port 70000", "--master-port"),
        ("--headless", "--node-rank"),
    ],
)
def test_mistaken_flags_get_one_line(toy_model, flags, named, capsys):
    assert main(["serve", str(toy_model), *flags.split()]) == 1

    assert named in capsys.readouterr().err.splitlines()[-1]


def test_llm_runs_only_on_host_0(toy_model):
    with pytest.raises(ConfigError, match="Only the host with node_rank 0"):
        LLM(toy_model, tensor_parallel_size=2, nnodes=2, node_rank=1, master_addr="127.0.0.1", **SMALL)
