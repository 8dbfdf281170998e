"""The limits that apply before a request is one: uvicorn's fast parser has none of its own."""

import asyncio
from http import HTTPStatus

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from snugllm._server import limits


class BoundedConnection(HttpToolsProtocol):
    _head_bytes = 0  # since the parser last gave anything up
    _deadline: asyncio.TimerHandle | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._expect_request()
        if len(self.connections) > limits.MAX_CONNECTIONS:
            self._refuse(503, f"This server takes {limits.MAX_CONNECTIONS} connections. Try again shortly.")

    def connection_lost(self, exc: Exception | None) -> None:
        self._stop_waiting()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        self._head_bytes += len(data)
        super().data_received(data)
        if self._head_bytes > limits.MAX_HEAD_BYTES or len(self.headers or ()) > limits.MAX_HEADERS:
            self._refuse_head()

    def on_headers_complete(self) -> None:
        size = len(self.url) + sum(len(name) + len(value) for name, value in self.headers)
        if size > limits.MAX_HEAD_BYTES or len(self.headers) > limits.MAX_HEADERS:
            self._refuse_head()
            raise ValueError  # which stops the parser
        self._head_bytes = 0
        self._stop_waiting()
        super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        self._head_bytes = 0
        super().on_body(body)

    def on_response_complete(self) -> None:
        if not self.pipeline:
            self._expect_request()
        super().on_response_complete()

    def _expect_request(self) -> None:
        self._stop_waiting()
        self._deadline = self.loop.call_later(limits.MAX_HEAD_SECONDS, self.transport.abort)

    def _stop_waiting(self) -> None:
        if self._deadline:
            self._deadline.cancel()

    def _refuse_head(self) -> None:
        most = f"{limits.MAX_HEADERS} headers, and {limits.MAX_HEAD_BYTES} bytes before its body"
        self._refuse(431, f"A request may have {most}. Send less.")

    def _refuse(self, status: int, text: str) -> None:
        if not self.transport.is_closing():
            head = f"HTTP/1.1 {status} {HTTPStatus(status).phrase}\r\nconnection: close\r\n"
            self.transport.write(f"{head}content-length: {len(text)}\r\n\r\n{text}".encode())
            self.transport.close()

    def send_400_response(self, msg: str) -> None:
        if not self.transport.is_closing():
            super().send_400_response(msg)
