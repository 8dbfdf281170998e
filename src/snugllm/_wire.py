"""How processes and hosts talk: each message is a dataclass, sent as MessagePack behind a short header.

A message is decoded by its type annotations, so it can hold nothing else, and a new field needs no code here.
A union may have only one dataclass, one mapping and one sequence among its members.
"""

import asyncio
import re
import socket
import struct
import threading
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, get_args, get_origin

import msgspec
import numpy as np

_HEADER = struct.Struct("!QB")  # the payload's length, and the place of its type in the union


@dataclass(frozen=True)
class Failed:
    """The last message of a process that cannot go on."""

    cause: str  # one line
    is_config_error: bool = False


class Wire:
    """Packs and unpacks one union of message types."""

    def __init__(self, messages: object) -> None:
        self._kinds = {cls: kind for kind, cls in enumerate(get_args(messages))}
        self._decoders = [msgspec.msgpack.Decoder(cls, dec_hook=from_plain) for cls in self._kinds]
        self._encoder = msgspec.msgpack.Encoder(enc_hook=to_plain)

    def pack(self, message: object) -> bytes:
        payload = self._encoder.encode(message)
        return _HEADER.pack(len(payload), self._kinds[type(message)]) + payload

    def unpack(self, kind: int, payload: bytes | bytearray) -> Any:
        """Raises ValueError for what is no message."""
        try:
            return self._decoders[kind].decode(payload)
        except (msgspec.DecodeError, IndexError, RecursionError, re.error) as error:
            raise ValueError(f"This is no message of snugllm's: {error}") from None

    async def read(self, reader: asyncio.StreamReader) -> Any:
        """`Channel.receive`, for an event loop."""
        length, kind = _HEADER.unpack(await reader.readexactly(_HEADER.size))
        return self.unpack(kind, await reader.readexactly(length))


class Channel:
    """A blocking connection. Any thread may send, and one may receive."""

    def __init__(self, connection: socket.socket, wire: Wire, name: str = "") -> None:
        self.connection = connection
        self.name = name  # of the other side
        self._wire = wire
        self._sending = threading.Lock()

    def send(self, message: object) -> None:
        self.send_packed(self._wire.pack(message))

    def send_packed(self, packed: bytes) -> None:
        """A broken connection is left for the receiving thread to report."""
        with self._sending, suppress(OSError):
            self.connection.sendall(packed)

    def receive(self, most_bytes: int = 2**40) -> Any:
        """Raises EOFError once the other side has closed, and OSError or ValueError for worse."""
        length, kind = _HEADER.unpack(self._read(_HEADER.size))
        if length > most_bytes:
            raise ValueError("This is no message of snugllm's.")
        return self._wire.unpack(kind, self._read(length))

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


def to_plain(value: object) -> object:
    """The types that msgspec does not know."""
    match value:
        case np.ndarray():
            return value.dtype.str, value.shape, value.tobytes()
        case np.generic():
            return value.item()
        case Mapping():
            return dict(value)
        case Path():
            return str(value)
        case re.Pattern():
            return value.pattern, value.flags
    raise TypeError(f"A {type(value).__name__} cannot be sent to another process.")


def from_plain(hint: Any, plain: Any) -> object:
    cls = get_origin(hint) or hint
    if cls is np.ndarray:
        dtype, shape, data = plain
        # The bytearray makes it writable. `frombuffer` refuses a dtype of Python objects.
        return np.frombuffer(bytearray(data), dtype).reshape(shape)
    if cls is Path:
        return Path(plain)
    if cls is re.Pattern:
        return re.compile(*plain)
    raise TypeError(f"A {hint} cannot come from another process.")
