"""How hosts find each other. Host 0 leads: it runs the engine, and the others connect to it.

Each side proves that it holds the API key with an HMAC of the other's nonce. No key counts as an empty one.
"""

import hashlib
import hmac
import logging
import secrets
import select
import socket
import threading
import time
from collections.abc import Sequence
from dataclasses import fields
from pathlib import Path
from typing import NamedTuple

import msgspec

from snugllm._config.environment import key_from_environment
from snugllm._distributed.fingerprint import fingerprint
from snugllm._distributed.rank_messages import WIRE, Challenge, Hello, Welcome
from snugllm._errors import ConfigError
from snugllm._runner.protocol import RunnerSetup
from snugllm._version import __version__
from snugllm._wire import Channel, Failed, to_plain

logger = logging.getLogger(__name__)

_JOIN_PATIENCE_S = 1800  # another host may still be downloading the weights
_HELLO_PATIENCE_S = 5
_RETRY_S = 0.5
_HELLO_BYTES = 2**16
# A host that loses power closes nothing, so a connection that stays silent is probed and then given up.
_TCP_OPTIONS = {"TCP_NODELAY": 1, "TCP_KEEPIDLE": 2, "TCP_KEEPINTVL": 1, "TCP_USER_TIMEOUT": 10_000}
_SETTING_NAMES = {"whole_spec": "model", "spec": "a rank's share of it", "layout": "the KV cache's layout"}
_OTHER_KEY = "The hosts do not hold the same API key. Give each the same --api-key or VLLM_API_KEY."


class _Follower(NamedTuple):
    node_rank: int
    channel: Channel
    proof: bytes  # host 0's own, for its Welcome


def _listen(address: str, port: int) -> socket.socket:
    try:
        family = socket.getaddrinfo(address, port, type=socket.SOCK_STREAM)[0][0]
        return socket.create_server((address, port), family=family)
    except (OSError, UnicodeError) as error:
        raise ConfigError(
            f"Cannot listen on port {port} of {address!r}: {error}. "
            "master_addr must be an address of the host with node_rank 0, and master_port must be free."
        ) from None


def gather_followers(setup: RunnerSetup, keys: Sequence[str] = ()) -> list[Channel]:
    """Wait for all other hosts. The port is closed once they have joined."""
    placement = setup.placement
    if placement.hosts == 1:
        return []
    keys = keys or [key_from_environment() or ""]  # which is how an LLM gets one
    joined: dict[int, _Follower] = {}
    settings = _settings(setup)
    deadline = time.monotonic() + _JOIN_PATIENCE_S
    with _listen(placement.address, placement.port) as listener:
        logger.info(
            "Waiting for the other hosts on port %d of %s.", placement.port, listener.getsockname()[0]
        )
        while missing := _missing(placement.hosts, joined):
            listener.settimeout(max(deadline - time.monotonic(), 0.001))
            try:
                channel = Channel(listener.accept()[0], WIRE, "A host")
            except TimeoutError:
                for follower in joined.values():
                    follower.channel.close()
                raise ConfigError(
                    f"Host {missing[0]} did not join in {_JOIN_PATIENCE_S // 60} minutes. "
                    f"Run the same `snugllm serve` there, with --node-rank {missing[0]}."
                ) from None
            if admitted := _admit(channel, settings, keys, _missing(placement.hosts, joined)):
                joined[admitted.node_rank] = admitted
    for follower in joined.values():
        follower.channel.send(Welcome(follower.proof))
    return [follower.channel for follower in joined.values()]


def join_leader(setup: RunnerSetup, keys: Sequence[str] = ()) -> Channel:
    placement, settings = setup.placement, _settings(setup)
    key, nonce = keys[0] if keys else "", secrets.token_bytes()
    logger.info("Joining host 0 on port %d of %s.", placement.port, placement.address)
    channel = Channel(_connect(placement.address, placement.port), WIRE, "Host 0")
    _keep_watch(channel.connection)
    try:
        if isinstance(reply := channel.receive(_HELLO_BYTES), Challenge):
            channel.send(Hello(placement.host, settings, _proof(key, b"hello", reply.nonce), nonce))
            reply = channel.receive(_HELLO_BYTES)
    except (EOFError, OSError, ValueError):
        reply = Failed("Host 0 hung up before all hosts had joined. See its log, and check master_port.")
    if isinstance(reply, Welcome) and hmac.compare_digest(reply.proof, _proof(key, b"welcome", nonce)):
        return channel
    channel.close()
    raise ConfigError(reply.cause if isinstance(reply, Failed) else _OTHER_KEY)


def _proof(key: str, purpose: bytes, nonce: bytes) -> bytes:
    return hmac.digest(key.encode(errors="surrogateescape"), purpose + nonce, "sha256")


def _connect(address: str, port: int) -> socket.socket:
    """Hosts may start in any order."""
    deadline = time.monotonic() + _JOIN_PATIENCE_S
    while True:
        try:
            return socket.create_connection((address, port), _HELLO_PATIENCE_S)
        except (OSError, UnicodeError) as error:
            if isinstance(error, UnicodeError) or time.monotonic() > deadline:
                raise ConfigError(
                    f"Cannot reach port {port} of {address!r}: {error}. Check master_addr and master_port."
                ) from None
        time.sleep(_RETRY_S)


def _missing(hosts: int, joined: dict[int, _Follower]) -> list[int]:
    """A host that waits says nothing, so one with something to read has left. It may join again."""
    for host, follower in list(joined.items()):
        readable = select.poll()
        readable.register(follower.channel.connection, select.POLLIN)
        if readable.poll(0):
            logger.warning("Host %d has left.", host)
            joined.pop(host).channel.close()
    return [host for host in range(1, hosts) if host not in joined]


def _admit(
    channel: Channel, settings: dict[str, str], keys: Sequence[str], missing: list[int]
) -> _Follower | None:
    """A wrong caller is turned away, and the wait goes on. Without the key, it learns nothing else."""
    nonce = secrets.token_bytes()
    if hello := _await_hello(channel, nonce):
        proven = [
            key for key in keys or [""] if hmac.compare_digest(hello.proof, _proof(key, b"hello", nonce))
        ]
        if not proven:
            cause = _OTHER_KEY
        elif unlike := [name for name, digest in settings.items() if hello.settings.get(name) != digest]:
            cause = f"The hosts differ in: {', '.join(unlike)}. Give each the same model and flags."
        elif hello.node_rank not in missing:
            cause = "Two hosts have the same node_rank. Give each its own."
        else:
            _keep_watch(channel.connection)
            channel.name = f"Host {hello.node_rank}"
            logger.info("%s has joined.", channel.name)
            return _Follower(hello.node_rank, channel, _proof(proven[0], b"welcome", hello.nonce))
        logger.warning("A host was turned away. %s", cause)
        channel.send(Failed(cause))
    channel.close()
    return None


def _await_hello(channel: Channel, nonce: bytes) -> Hello | None:
    patience = threading.Timer(_HELLO_PATIENCE_S, channel.close)  # a timeout would start anew with each byte
    patience.start()
    channel.send(Challenge(nonce))
    try:
        return hello if isinstance(hello := channel.receive(_HELLO_BYTES), Hello) else None
    except (EOFError, OSError, ValueError):
        return None
    finally:
        patience.cancel()


def _keep_watch(connection: socket.socket) -> None:
    connection.settimeout(None)
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for name, value in _TCP_OPTIONS.items():
        if hasattr(socket, name):
            connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)


def _settings(setup: RunnerSetup) -> dict[str, str]:
    """All that hosts must agree on."""
    settings = {_SETTING_NAMES.get(f.name, f.name): getattr(setup, f.name) for f in fields(setup)}
    placement = settings.pop("placement")
    settings["load_format"] = setup.weights is None, settings.pop("streamed")
    # Each host keeps its files where it likes.
    settings |= {name: fingerprint(value) for name, value in settings.items() if isinstance(value, Path)}
    del settings["drafter_weights"]
    del settings["offload"], settings["budget"]  # these follow from each host's own GPUs
    settings |= {"version": __version__, "nnodes": placement.hosts, "tensor_parallel_size": placement.ranks}
    encode = msgspec.msgpack.Encoder(enc_hook=to_plain, order="deterministic").encode
    return {name: hashlib.sha256(encode(value)).hexdigest() for name, value in settings.items()}
