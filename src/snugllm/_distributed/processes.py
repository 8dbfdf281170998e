"""Starts the processes of one host's ranks."""

import fcntl
import ipaddress
import logging
import os
import signal
import socket
import struct
import subprocess
import sys
from contextlib import suppress

from snugllm._distributed.rank_messages import WIRE, Place
from snugllm._runner.protocol import RunnerSetup
from snugllm._wire import Channel

_SIOCGIFADDR = 0x8915  # Linux's request for an interface's IPv4 address


class RankProcess(Channel):
    """It ends by itself as soon as this side of its socket closes, however that comes about."""

    def __init__(self, place: Place, environment: dict[str, str]) -> None:
        ours, theirs = socket.socketpair()
        super().__init__(ours, WIRE, f"Rank {place.rank}")
        with theirs:
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-m", "snugllm._distributed.rank_main", str(theirs.fileno())],
                stdin=subprocess.DEVNULL,
                env=environment,
                pass_fds=[fd for fd in (theirs.fileno(), place.store_socket) if fd is not None],
                start_new_session=True,  # Ctrl-C is for the engine's process to act on
            )
        self.send(place)

    def cause_of_death(self) -> str:
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(timeout=0.5)
        status = self.process.returncode
        if status == -signal.SIGKILL:
            return f"{self.name} was killed. The usual cause is that its host ran out of memory."
        if status is not None and status < 0:
            return f"{self.name} ended on a signal: {signal.strsignal(-status)}."
        return f"{self.name} ended" + ("." if status is None else f" with status {status}.")


def start_ranks(
    setup: RunnerSetup, own_address: str, store: tuple[str, int], store_socket: int | None = None
) -> list[RankProcess]:
    """`own_address` is where other ranks reach this host."""
    placement, local_ranks = setup.placement, setup.placement.local_ranks
    environment = _environment(own_address, local_ranks)
    on_gpus = setup.device == "cuda"
    level = logging.getLogger("snugllm").getEffectiveLevel()
    processes = []
    for local_rank in range(local_ranks):
        rank = placement.host * local_ranks + local_rank
        place = Place(
            rank,
            placement.ranks,
            gpu=(0 if placement.share_gpu else local_rank) if on_gpus else None,
            backend="nccl" if on_gpus and not placement.share_gpu else "gloo",
            store_host=store[0],
            store_port=store[1],
            store_socket=None if rank else store_socket,
            log_level=max(level, logging.WARNING) if local_rank else level,
        )
        processes.append(RankProcess(place, environment))
    return processes


def _environment(own_address: str, local_ranks: int) -> dict[str, str]:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    defaults = {"OMP_NUM_THREADS": str(max(cores // local_ranks, 1)), "NCCL_RAS_ENABLE": "0"}
    forced = {"PYTHONPATH": os.pathsep.join(map(str, sys.path))}  # scripts also put Path objects there
    # Left alone, gloo listens on the address of the host's name, and NCCL on any interface but loopback.
    if ipaddress.ip_address(own_address).is_loopback:
        loopback = next(name for _, name in socket.if_nameindex() if name in ("lo", "lo0"))
        forced |= {"GLOO_SOCKET_IFNAME": loopback, "NCCL_SOCKET_IFNAME": f"={loopback}"}
    elif interface := interface_of(own_address):
        defaults |= {"GLOO_SOCKET_IFNAME": interface, "NCCL_SOCKET_IFNAME": f"={interface}"}
    return defaults | dict(os.environ) | forced


def interface_of(address: str) -> str | None:
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as any_socket:
        for _, name in socket.if_nameindex():
            with suppress(OSError):
                reply = fcntl.ioctl(any_socket, _SIOCGIFADDR, struct.pack("256s", name.encode()))
                if socket.inet_ntoa(reply[20:24]) == address:
                    return name
    return None
