"""Starts the processes of one host's ranks."""

import fcntl
import ipaddress
import logging
import os
import socket
import struct
import sys
from contextlib import suppress
from pathlib import Path

from snugllm._distributed.rank_messages import WIRE, Place
from snugllm._process import ChildProcess, usable_cores
from snugllm._runner.protocol import RunnerSetup

_MAIN = "snugllm._distributed.rank_main"
_SIOCGIFADDR = 0x8915  # Linux's request for an interface's IPv4 address
_IPV6_TABLE = Path("/proc/net/if_inet6")


def start_ranks(setup: RunnerSetup, own_address: str) -> list[ChildProcess]:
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
            log_level=max(level, logging.WARNING) if local_rank else level,
        )
        processes.append(ChildProcess(_MAIN, WIRE, f"Rank {rank}", environment))
        processes[-1].send(place)
    return processes


def _environment(own_address: str, local_ranks: int) -> dict[str, str]:
    defaults = {"OMP_NUM_THREADS": str(max(usable_cores() // local_ranks, 1)), "NCCL_RAS_ENABLE": "0"}
    forced = {"PYTHONPATH": os.pathsep.join(map(str, sys.path))}  # scripts also put Path objects there
    # Left alone, gloo listens on the address of the host's name, and NCCL on any interface but loopback.
    if ipaddress.ip_address(own_address).is_loopback:
        loopback = next(name for _, name in socket.if_nameindex() if name in ("lo", "lo0"))
        forced |= {"GLOO_SOCKET_IFNAME": loopback, "NCCL_SOCKET_IFNAME": f"={loopback}"}
    elif interface := interface_of(own_address):
        defaults |= {"GLOO_SOCKET_IFNAME": interface, "NCCL_SOCKET_IFNAME": f"={interface}"}
    return defaults | dict(os.environ) | forced


def interface_of(address: str) -> str | None:
    if (parsed := ipaddress.ip_address(address)).version == 6:
        rows = map(str.split, _IPV6_TABLE.read_text().splitlines()) if _IPV6_TABLE.exists() else ()
        return next((row[-1] for row in rows if row[0] == parsed.packed.hex()), None)
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as any_socket:
        for _, name in socket.if_nameindex():
            with suppress(OSError):
                reply = fcntl.ioctl(any_socket, _SIOCGIFADDR, struct.pack("256s", name.encode()))
                if socket.inet_ntoa(reply[20:24]) == address:
                    return name
    return None
