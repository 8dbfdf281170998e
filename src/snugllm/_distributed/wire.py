"""What the engine, its ranks and the other hosts tell each other. Tensors go through torch.distributed.

To a rank:        Place once. Then Load, and any number of Submit, TokenMasks and Collect.
From rank 0:      an Answer to each Load and Collect.
Between hosts:    Hello and Welcome, and then all that the ranks are told after Load.
Failed may come from any side, at any time.
"""

import socket
import struct
import threading
from contextlib import suppress
from dataclasses import dataclass

from snugllm._distributed.codec import Codec
from snugllm._runner.protocol import RunnerSetup
from snugllm._step import Step, StepResult, TokenMasks

_LENGTH = struct.Struct("!Q")


@dataclass(frozen=True)
class Place:
    """Who a rank is, and where it meets the others."""

    rank: int
    ranks: int
    gpu: int | None
    backend: str  # "nccl" or "gloo"
    store_host: str
    store_port: int
    store_socket: int | None  # rank 0 serves the store, on this inherited socket
    log_level: int


@dataclass(frozen=True)
class Load:
    number: int
    setup: RunnerSetup


@dataclass(frozen=True)
class Submit:
    number: int
    step: Step


@dataclass(frozen=True)
class Collect:
    """Wait for a step that was submitted."""

    number: int


@dataclass(frozen=True)
class Answer:
    number: int
    value: int | StepResult  # to a Load, the number of slabs


@dataclass(frozen=True)
class Hello:
    node_rank: int
    settings: dict[str, str]  # a digest of each, by its name


@dataclass(frozen=True)
class Welcome:
    store_port: int


@dataclass(frozen=True)
class Failed:
    cause: str  # one line
    is_config_error: bool = False


Message = Place | Load | Submit | TokenMasks | Collect | Answer | Hello | Welcome | Failed
CODEC = Codec(Message)


def pack(message: Message) -> bytes:
    payload = CODEC.encode(message)
    return _LENGTH.pack(len(payload)) + payload


class Link:
    """A connection to a rank or a host. Any thread may send, and one may receive."""

    def __init__(self, connection: socket.socket, name: str) -> None:
        self.connection = connection
        self.name = name
        self._sending = threading.Lock()

    def send(self, packed: bytes) -> None:
        """A broken connection is left for the receiving thread to report."""
        with self._sending, suppress(OSError):
            self.connection.sendall(packed)

    def receive(self, most_bytes: int = 2**40) -> Message:
        """Raises EOFError once the other side has closed, and OSError or ValueError for worse."""
        (length,) = _LENGTH.unpack(self._read(_LENGTH.size))
        if length > most_bytes:
            raise ValueError("This is no message of snugllm's.")
        message: Message = CODEC.decode(self._read(length))
        return message

    def close(self) -> None:
        with suppress(OSError):
            self.connection.shutdown(socket.SHUT_RDWR)  # which also wakes the threads that use it
        self.connection.close()

    def _read(self, count: int) -> bytearray:
        data = bytearray(count)
        unfilled = memoryview(data)
        while unfilled:
            if not (received := self.connection.recv_into(unfilled)):
                raise EOFError
            unfilled = unfilled[received:]
        return data
