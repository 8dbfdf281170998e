"""HTTP that ends at a deadline. A socket's timeout alone starts anew with each byte that arrives."""

import http.client
import io
import socket
import time
import urllib.request
from collections.abc import Callable
from typing import Any


class DeadlineHandler(urllib.request.HTTPHandler, urllib.request.HTTPSHandler):
    """Raises TimeoutError once `seconds` have passed, over all the requests that it opens."""

    def __init__(self, seconds: float) -> None:
        super().__init__()
        self._deadline = time.monotonic() + seconds

    def do_open(
        self, http_class: Any, req: urllib.request.Request, **options: Any
    ) -> http.client.HTTPResponse:
        def respond(sock: socket.socket, **details: Any) -> http.client.HTTPResponse:
            reply = http.client.HTTPResponse(sock, **details)
            reply.fp = io.BufferedReader(_TimedReads(reply.fp.detach(), sock, self._time_left))
            return reply

        def connect(host: str, **settings: Any) -> Any:
            connection = http_class(host, **settings | {"timeout": self._time_left()})
            connection.response_class = respond
            return connection

        return super().do_open(connect, req, **options)

    def _time_left(self) -> float:
        if (seconds := self._deadline - time.monotonic()) <= 0:
            raise TimeoutError
        return seconds


class _TimedReads(io.RawIOBase):
    def __init__(self, raw: io.RawIOBase, sock: socket.socket, time_left: Callable[[], float]) -> None:
        self._raw, self._socket, self._time_left = raw, sock, time_left

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int | None:
        self._socket.settimeout(self._time_left())
        return self._raw.readinto(buffer)

    def close(self) -> None:
        self._raw.close()
        super().close()
