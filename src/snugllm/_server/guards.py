"""What a request must pass before any route sees it: the API key, and the limits on its body."""

import asyncio
import hashlib
import hmac
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from typing import Any

from fastapi import Request, Response
from fastapi.routing import APIRoute
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Receive, Scope, Send

from snugllm._errors import AuthenticationError, RequestError, TooLargeError, UploadTimeoutError
from snugllm._server.bounded_json import QUICK_BYTES, parse
from snugllm._server.errors import error_response
from snugllm._server.limits import MAX_BODY_BYTES, MAX_UPLOAD_SECONDS

_OPEN_PATHS = ("/health", "/metrics")


class RequireKey:
    def __init__(self, app: ASGIApp, keys: Sequence[str]) -> None:
        self._app = app
        self._digests = [_digest(key.encode(errors="surrogateescape")) for key in keys]

    def __call__(self, scope: Scope, receive: Receive, send: Send) -> Awaitable[None]:
        if scope["path"].removeprefix(scope.get("root_path", "")) in _OPEN_PATHS or self._has_key(scope):
            return self._app(scope, receive, send)
        refusal = AuthenticationError("The API key is missing or wrong. Send `Authorization: Bearer KEY`.")
        return error_response(refusal, scope["path"], {"WWW-Authenticate": "Bearer"})(scope, receive, send)

    def _has_key(self, scope: Scope) -> bool:
        scheme, _, key = dict(scope["headers"]).get(b"authorization", b"").partition(b" ")
        # Digests are all of one length, and all are compared, so the time tells nothing about a key.
        given = _digest(key.strip())
        return (
            sum(hmac.compare_digest(given, own) for own in self._digests) > 0 and scheme.lower() == b"bearer"
        )


def _digest(key: bytes) -> bytes:
    return hashlib.sha256(key).digest()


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
            _check_size(int(self.headers.get("content-length", 0)))
            data = bytearray()
            try:
                async with asyncio.timeout(MAX_UPLOAD_SECONDS):
                    async for part in self.stream():
                        data += part
                        _check_size(len(data))
            except TimeoutError:
                message = f"The body did not arrive within {MAX_UPLOAD_SECONDS} seconds. Send it again."
                raise UploadTimeoutError(message) from None
            except ClientDisconnect:
                raise RequestError("The client closed the connection.") from None
            self._read = bytes(data)
        return self._read

    async def json(self) -> Any:
        body = await self.body()
        return parse(body) if len(body) < QUICK_BYTES else await asyncio.to_thread(parse, body)


def _check_size(size: int) -> None:
    if size > MAX_BODY_BYTES:
        raise TooLargeError(f"A request's body may have {MAX_BODY_BYTES} bytes at most. Split the request.")
