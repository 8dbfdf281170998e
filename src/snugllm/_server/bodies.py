"""Keeps the bodies of every route's requests and replies within their limits, and within the budget."""

import asyncio
from collections.abc import Callable, Coroutine
from functools import partial
from typing import Any

from fastapi import Request, Response
from fastapi.routing import APIRoute
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from snugllm._errors import RequestError, TooLargeError, UnavailableError, UploadTimeoutError
from snugllm._server.bounded_json import QUICK_BYTES, parse
from snugllm._server.budget import Budget, Claim
from snugllm._server.errors import error_response
from snugllm._server.limits import MAX_BODY_BYTES, MAX_UPLOAD_SECONDS

CLIENT_LEFT = "The client closed the connection."
SHUTTING_DOWN = "The server is shutting down. Send the request again."

_PIECE_BYTES = 2**18
_COPIES = 8  # of a body: as it came, decoded, parsed and rendered, at up to 4 bytes a character
_VALUE_BYTES = 40
_CONTAINER_BYTES = 80
_MOST_OBJECT_BYTES = 2**27  # which follows from the limits on JSON


def claim_of(request: Request) -> Claim:
    claim: Claim = request.scope["claim"]
    return claim


class ClaimMemory:
    """Gives each request its claim, and holds it until the reply has left."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app
        self._budget = Budget()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        claim = scope["claim"] = Claim(self._budget)
        has_begun = False

        async def send_in_pieces(message: Message) -> None:
            """Each piece waits for the client, or the reply would lie uncounted in the socket's queue."""
            nonlocal has_begun
            has_begun = True
            if len(body := message.get("body", b"")) <= _PIECE_BYTES:
                return await send(message)
            claim.record(len(body))
            for start in range(0, len(body), _PIECE_BYTES):
                await send({**message, "body": body[start : start + _PIECE_BYTES], "more_body": True})
            claim.record(-len(body))
            await send({**message, "body": b""})

        try:
            await self._app(scope, receive, send_in_pieces)
        except asyncio.CancelledError:  # only a shutdown cancels a request
            if not has_begun:
                await error_response(UnavailableError(SHUTTING_DOWN), scope["path"])(scope, receive, send)
        finally:
            claim.release()


class BoundedRoute(APIRoute):
    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle = super().get_route_handler()

        async def handle_bounded(request: Request) -> Response:
            return await handle(_BoundedRequest(request.scope, request.receive))

        return handle_bounded


class _BoundedRequest(Request):
    _read: bytes | None = None

    async def body(self) -> bytes:
        if self._read is None:
            try:
                async with asyncio.timeout(MAX_UPLOAD_SECONDS):
                    self._read = await self._upload(claim_of(self))
            except TimeoutError:
                message = f"The body did not arrive within {MAX_UPLOAD_SECONDS} seconds. Send it again."
                raise UploadTimeoutError(message) from None
            except ClientDisconnect:
                raise RequestError(CLIENT_LEFT) from None
        return self._read

    async def json(self) -> Any:
        body = await self.body()
        return parse(body) if len(body) < QUICK_BYTES else await claim_of(self).run(partial(parse, body))

    async def _upload(self, claim: Claim) -> bytes:
        """Only bytes that have come are claimed, so a promise of more shuts nobody out."""
        stated = int(self.headers.get("content-length", 0))
        _check_size(stated)
        data, for_objects = bytearray(), 0
        try:
            async for part in self.stream():
                _check_size(len(data) + len(part))
                claim.check(stated * _COPIES)
                objects = min(_object_bytes(part), _MOST_OBJECT_BYTES - for_objects)
                claim.take(len(part) * _COPIES + objects)
                for_objects += objects
                data += part
            return bytes(data)
        finally:
            data.clear()  # an error's traceback would keep it until the next full collection


def _object_bytes(json: bytes) -> int:
    """At most what the parser makes of this text, beyond its characters."""
    return json.count(b",") * _VALUE_BYTES + (json.count(b"{") + json.count(b"[")) * _CONTAINER_BYTES


def _check_size(size: int) -> None:
    if size > MAX_BODY_BYTES:
        raise TooLargeError(f"A request's body may have {MAX_BODY_BYTES} bytes at most. Split the request.")
