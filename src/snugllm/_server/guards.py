"""Who may use the server: those with a key, or where it has none, anyone but another site's web pages."""

import hashlib
import hmac
import ipaddress
from collections.abc import Awaitable, Sequence
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from snugllm._errors import AuthenticationError, ForbiddenError
from snugllm._server.errors import error_response

_OPEN_PATHS = ("/health", "/ping", "/metrics")


def route_path(scope: Scope) -> str:
    return str(scope["path"]).removeprefix(scope.get("root_path", ""))


class UnderRootPath:
    """A proxy may strip the prefix or leave it, as vLLM allows."""

    def __init__(self, app: ASGIApp, root_path: str) -> None:
        self._app = app
        self._root = root_path

    def __call__(self, scope: Scope, receive: Receive, send: Send) -> Awaitable[None]:
        path = scope["path"] if scope["path"].startswith(f"{self._root}/") else self._root + scope["path"]
        return self._app({**scope, "path": path, "root_path": self._root}, receive, send)


class RequireKey:
    def __init__(self, app: ASGIApp, keys: Sequence[str]) -> None:
        self._app = app
        self._digests = [_digest(key.encode(errors="surrogateescape")) for key in keys]

    def __call__(self, scope: Scope, receive: Receive, send: Send) -> Awaitable[None]:
        if route_path(scope) in _OPEN_PATHS or self._has_key(scope):
            return self._app(scope, receive, send)
        refusal = AuthenticationError("The API key is missing or wrong. Send `Authorization: Bearer KEY`.")
        return error_response(refusal, scope["path"], {"WWW-Authenticate": "Bearer"})(scope, receive, send)

    def _has_key(self, scope: Scope) -> bool:
        headers = dict(scope["headers"])
        scheme, _, token = headers.get(b"authorization", b"").partition(b" ")
        keys = token if scheme.lower() == b"bearer" else b"", headers.get(b"x-api-key", b"")
        # Digests are all of one length, and all are compared, so the time tells nothing about a key.
        given = [_digest(key.strip()) for key in keys if key.strip()]
        return sum(hmac.compare_digest(key, own) for key in given for own in self._digests) > 0


def _digest(key: bytes) -> bytes:
    return hashlib.sha256(key).digest()


class RefuseOtherSites:
    """A page whose name is pointed at this machine passes CORS, but its requests still name it in Origin."""

    def __init__(self, app: ASGIApp, allowed: Sequence[str]) -> None:
        self._app = app
        self._allowed = allowed

    def __call__(self, scope: Scope, receive: Receive, send: Send) -> Awaitable[None]:
        own_address = (scope.get("server") or [""])[0].removeprefix("::ffff:")  # IPv4, on a socket for both
        for origin in Headers(scope=scope).getlist("origin"):
            if not ("*" in self._allowed or origin in self._allowed or _is_local(origin, own_address)):
                refusal = ForbiddenError(
                    f"This server has no API key, so pages of {origin[:200]!r} may not use it. "
                    "List that origin in --allowed-origins, or set --api-key."
                )
                return error_response(refusal, scope["path"])(scope, receive, send)
        return self._app(scope, receive, send)


def _is_local(origin: str, own_address: str) -> bool:
    """A desktop app's own scheme counts. "null" does not, since any site can send it from a sandbox."""
    try:
        parts = urlsplit(origin)
        if parts.scheme not in ("http", "https", ""):
            return "://" in origin
        host = (parts.hostname or "").removesuffix(".")
        if host == "localhost" or host.endswith(".localhost"):
            return True
        address = ipaddress.ip_address(host)
    except ValueError:
        return False
    return host == own_address or address.is_loopback or address.is_unspecified
