"""How hosts find each other. Host 0 leads: it runs the engine, and the others connect to it."""

import hashlib
import logging
import select
import socket
import time
from dataclasses import fields

import msgspec

from snugllm._distributed.rank_messages import WIRE, Hello, Welcome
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


def listen(address: str, port: int) -> socket.socket:
    try:
        family = socket.getaddrinfo(address, port, type=socket.SOCK_STREAM)[0][0]
        return socket.create_server((address, port), family=family)
    except (OSError, UnicodeError) as error:
        raise ConfigError(
            f"Cannot listen on port {port} of {address!r}: {error}. "
            "master_addr must be an address of the host with node_rank 0, and master_port must be free."
        ) from None


def gather_followers(setup: RunnerSetup, store_port: int) -> list[Channel]:
    """Wait for all other hosts. The port is closed once they have joined."""
    placement = setup.placement
    if placement.hosts == 1:
        return []
    joined: dict[int, Channel] = {}
    deadline = time.monotonic() + _JOIN_PATIENCE_S
    with listen(placement.address, placement.port) as listener:
        logger.info(
            "Waiting for the other hosts on port %d of %s.", placement.port, listener.getsockname()[0]
        )
        while missing := _missing(placement.hosts, joined):
            listener.settimeout(max(deadline - time.monotonic(), 0.001))
            try:
                channel = Channel(listener.accept()[0], WIRE, "A host")
            except TimeoutError:
                for channel in joined.values():
                    channel.close()
                raise ConfigError(
                    f"Host {missing[0]} did not join in {_JOIN_PATIENCE_S // 60} minutes. "
                    f"Run the same `snugllm serve` there, with --node-rank {missing[0]}."
                ) from None
            if host := _admit(channel, setup, _missing(placement.hosts, joined)):
                channel.name, joined[host] = f"Host {host}", channel
    for channel in joined.values():
        channel.send(Welcome(store_port))
    return list(joined.values())


def join_leader(setup: RunnerSetup) -> tuple[Channel, Welcome]:
    placement = setup.placement
    logger.info("Joining host 0 on port %d of %s.", placement.port, placement.address)
    channel = Channel(_connect(placement.address, placement.port), WIRE, "Host 0")
    _keep_watch(channel.connection)
    channel.send(Hello(placement.host, _settings(setup)))
    try:
        reply = channel.receive(_HELLO_BYTES)
    except (EOFError, OSError, ValueError):
        reply = Failed("Host 0 hung up before all hosts had joined. See its log, and check master_port.")
    if not isinstance(reply, Welcome):
        channel.close()
        raise ConfigError(reply.cause if isinstance(reply, Failed) else "Host 0 gave no welcome.")
    return channel, reply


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


def _missing(hosts: int, joined: dict[int, Channel]) -> list[int]:
    """A host that waits says nothing, so one with something to read has left. It may join again."""
    for host, channel in list(joined.items()):
        readable = select.poll()
        readable.register(channel.connection, select.POLLIN)
        if readable.poll(0):
            logger.warning("Host %d has left.", host)
            joined.pop(host).close()
    return [host for host in range(1, hosts) if host not in joined]


def _admit(channel: Channel, setup: RunnerSetup, missing: list[int]) -> int | None:
    """The caller's node rank. A wrong caller is turned away, and the wait goes on."""
    channel.connection.settimeout(_HELLO_PATIENCE_S)
    try:
        hello = channel.receive(_HELLO_BYTES)
    except (EOFError, OSError, ValueError):
        hello = None
    if isinstance(hello, Hello):
        unlike = [name for name, digest in _settings(setup).items() if hello.settings.get(name) != digest]
        if not unlike and hello.node_rank in missing:
            _keep_watch(channel.connection)
            logger.info("Host %d has joined.", hello.node_rank)
            return hello.node_rank
        cause = (
            f"The hosts differ in: {', '.join(unlike)}. Give each the same model and flags."
            if unlike
            else "Two hosts have the same node_rank. Give each its own."
        )
        logger.warning("A host was turned away. %s", cause)
        channel.send(Failed(cause))
    channel.close()
    return None


def _keep_watch(connection: socket.socket) -> None:
    connection.settimeout(None)
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for name, value in _TCP_OPTIONS.items():
        if hasattr(socket, name):
            connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)


def _settings(setup: RunnerSetup) -> dict[str, str]:
    """All that hosts must agree on. Each has its own copy of the weights."""
    settings = {_SETTING_NAMES.get(f.name, f.name): getattr(setup, f.name) for f in fields(setup)}
    placement = settings.pop("placement")
    settings["load_format"] = settings.pop("weights") is None, settings.pop("streamed")
    del settings["drafter_weights"]
    settings |= {"version": __version__, "nnodes": placement.hosts, "tensor_parallel_size": placement.ranks}
    encode = msgspec.msgpack.Encoder(enc_hook=to_plain, order="deterministic").encode
    return {name: hashlib.sha256(encode(value)).hexdigest() for name, value in settings.items()}
