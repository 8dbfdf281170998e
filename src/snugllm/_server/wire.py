"""What the server's two processes tell each other, over a socket pair that only they hold.

To the engine:   EngineOptions and a Vocabulary once, then any number of Add and Abort.
From the engine: Ready once, then Progress after each step or abort. Failed may end it at any time.
"""

import asyncio
import pickle
import socket
import struct
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, fields
from itertools import starmap
from operator import attrgetter
from typing import Any

from snugllm._config.model.spec import ModelSpec
from snugllm._engine.media_limits import MediaLimits
from snugllm._engine.messages import EngineOutput, EngineRequest, EngineStats

_LENGTH = struct.Struct("!Q")
_AS_TUPLE = attrgetter(*(column.name for column in fields(EngineOutput)))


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
    cache_config: dict[str, str]  # the labels of vllm:cache_config_info
    stats: EngineStats
    media: MediaLimits = field(default_factory=MediaLimits)


class Progress:
    """Outputs travel as tuples, which pickle several times faster than objects."""

    def __init__(self, outputs: Iterable[EngineOutput], stats: EngineStats) -> None:
        self._rows = list(map(_AS_TUPLE, outputs))
        self.stats = stats

    def outputs(self) -> Iterator[EngineOutput]:
        return starmap(EngineOutput, self._rows)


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
