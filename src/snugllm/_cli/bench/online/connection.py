"""An HTTP client that does little for each chunk, so that a thousand streams do not time the client."""

import asyncio
import json
import ssl
from collections.abc import AsyncGenerator, Mapping
from contextlib import aclosing
from typing import Any
from urllib.parse import urlsplit

import httptools


class RefusedError(OSError):
    """The server answered, but not with what was asked for."""


class _Reply:
    """What httptools calls as it parses."""

    def __init__(self) -> None:
        self.body, self.is_whole = b"", False

    def on_body(self, body: bytes) -> None:
        self.body += body

    def on_message_complete(self) -> None:
        self.is_whole = True


class Remote:
    """Every failure is an OSError."""

    def __init__(self, url: str, headers: Mapping[str, str], insecure: bool) -> None:
        self._url = urlsplit(url)
        self._headers = {"Host": self._url.netloc, "Content-Type": "application/json", **headers}
        self._tls = ssl.create_default_context() if self._url.scheme == "https" else None
        if self._tls and insecure:
            self._tls.check_hostname, self._tls.verify_mode = False, ssl.CERT_NONE

    async def get(self, path: str) -> bytes:
        return b"\n".join([line async for line in self.lines(path)])

    async def lines(self, path: str, body: Mapping[str, Any] | None = None) -> AsyncGenerator[bytes, None]:
        """The reply's lines, as they come. With a body, the request is a POST."""
        port = self._url.port or (443 if self._tls else 80)
        reader, writer = await asyncio.open_connection(self._url.hostname, port, ssl=self._tls)
        try:
            writer.write(self._request(path, body))
            async with aclosing(_read_lines(reader)) as lines:
                async for line in lines:
                    yield line
        except httptools.HttpParserError as error:
            raise RefusedError(f"The reply is not HTTP: {error}") from None
        finally:
            writer.close()

    def _request(self, path: str, body: Mapping[str, Any] | None) -> bytes:
        data = b"" if body is None else json.dumps(body).encode()
        headers = self._headers | {"Content-Length": str(len(data))}
        head = [
            f"{'POST' if data else 'GET'} {self._url.path}{path} HTTP/1.1",
            *map(": ".join, headers.items()),
        ]
        return "\r\n".join([*head, "", ""]).encode() + data


async def _read_lines(reader: asyncio.StreamReader) -> AsyncGenerator[bytes, None]:
    reply = _Reply()
    parser = httptools.HttpResponseParser(reply)
    while not reply.is_whole and (data := await reader.read(2**16)):
        parser.feed_data(data)
        if parser.get_status_code() == 200:
            *lines, reply.body = reply.body.split(b"\n")
            for line in lines:
                yield line
    if not (status := parser.get_status_code()):
        raise ConnectionError("The server closed the connection without an answer.")
    if status != 200:
        raise RefusedError(f"The server answered {status}: {reply.body.decode(errors='replace')!r:.400}")
    yield reply.body
