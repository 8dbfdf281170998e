"""A line for each request. It leaves out the query, the headers and the body, where keys and prompts are."""

import logging
from collections.abc import Awaitable, Collection

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from snugllm._server.guards import route_path

logger = logging.getLogger(__name__)


class AccessLog:
    def __init__(self, app: ASGIApp, quiet_paths: Collection[str]) -> None:
        self._app = app
        self._quiet_paths = quiet_paths

    def __call__(self, scope: Scope, receive: Receive, send: Send) -> Awaitable[None]:
        def send_and_log(message: Message) -> Awaitable[None]:
            if message["type"] == "http.response.start":
                _log(scope, message["status"])
            return send(message)

        return self._app(scope, receive, send if route_path(scope) in self._quiet_paths else send_and_log)


def _log(scope: Scope, status: int) -> None:
    host, port = scope.get("client") or ("-", 0)
    line = f"{scope['method']} {scope['raw_path'][:200].decode('latin-1')} HTTP/{scope['http_version']}"
    logger.info('%s:%d - "%s" %d', _escaped(host[:64]), port, _escaped(line), status)


def _escaped(text: str) -> str:
    """A client must not be able to forge a line, or to move a terminal's cursor."""
    return text.encode("unicode_escape").decode().replace('"', "%22")
