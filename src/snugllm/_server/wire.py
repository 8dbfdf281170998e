"""What the server's two processes tell each other, over a socket pair that only they hold.

To the engine:   EngineOptions once, then any number of Add and Abort.
From the engine: Ready once, then a list of EngineOutput per step. Failed may end it at any time.
"""

import asyncio
import pickle
import socket
import struct
from dataclasses import dataclass
from typing import Any

from snugllm._engine.messages import EngineRequest
from snugllm._spec.model import ModelSpec

_LENGTH = struct.Struct("!Q")


@dataclass(frozen=True)
class Add:
    requests: list[EngineRequest]


@dataclass(frozen=True)
class Abort:
    request_ids: list[str]


@dataclass(frozen=True)
class Ready:
    """The engine has loaded the model and has run a real generation."""

    spec: ModelSpec
    max_model_len: int


@dataclass(frozen=True)
class Failed:
    cause: str  # one line


def pack(message: object) -> bytes:
    payload = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
    return _LENGTH.pack(len(payload)) + payload


def receive(connection: socket.socket) -> Any:
    """Wait for the next message. Raises EOFError or OSError once the other process is gone."""
    (length,) = _LENGTH.unpack(_read_exactly(connection, _LENGTH.size))
    return pickle.loads(_read_exactly(connection, length))


async def receive_async(reader: asyncio.StreamReader) -> Any:
    """`receive`, for an event loop."""
    (length,) = _LENGTH.unpack(await reader.readexactly(_LENGTH.size))
    return pickle.loads(await reader.readexactly(length))


def _read_exactly(connection: socket.socket, count: int) -> bytearray:
    data = bytearray()
    while len(data) < count:
        if not (part := connection.recv(count - len(data))):
            raise EOFError
        data += part
    return data
