"""Gives each type of error its HTTP status, and the body that its protocol's clients expect."""

import json
from collections.abc import Mapping
from http import HTTPStatus
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException

from snugllm import _errors
from snugllm._errors import ReplyError, RequestError

_STATUSES: dict[type, int] = {
    RequestError: 400,
    _errors.AuthenticationError: 401,
    _errors.ForbiddenError: 403,
    _errors.UnknownModelError: 404,
    _errors.UploadTimeoutError: 408,
    _errors.TooLargeError: 413,
    _errors.QueueFullError: 429,
    ReplyError: 500,
    _errors.UnavailableError: 503,
}
_OPENAI_TYPES = {401: "AuthenticationError", 413: "RequestTooLargeError", 429: "RateLimitError"}


def status_of(error: ReplyError) -> int:
    return next(_STATUSES[kind] for kind in type(error).__mro__ if kind in _STATUSES)


def openai_error(error: ReplyError, status: int) -> dict[str, Any]:
    phrase = HTTPStatus(status).phrase.replace(" ", "").removesuffix("Error")
    kind = _OPENAI_TYPES.get(status, f"{phrase}Error")
    return {"error": {"message": str(error), "type": kind, "param": error.field, "code": status}}


def error_response(cause: Exception, path: str, headers: Mapping[str, str] | None = None) -> Response:
    error, status = _identify(cause)
    return Response(json.dumps(openai_error(error, status)), status, headers, media_type="application/json")


def add_error_handlers(app: FastAPI) -> None:
    async def respond(request: Request, cause: Exception) -> Response:
        headers = cause.headers if isinstance(cause, HTTPException) else None
        return error_response(cause, request.scope["path"], headers)

    for kind in (ReplyError, RequestValidationError, HTTPException, Exception):
        app.add_exception_handler(kind, respond)


def _identify(cause: Exception) -> tuple[ReplyError, int]:
    match cause:
        # FastAPI wraps whatever is raised while it reads a body.
        case (ReplyError() as error) | HTTPException(__cause__=ReplyError() as error):
            pass
        case HTTPException():
            return ReplyError(cause.detail), cause.status_code
        case RequestValidationError():
            error = _invalid_body(cause.errors()[0])
        case _:
            error = ReplyError("The server failed on this request. Its log has the cause.")
    return error, status_of(error)


def _invalid_body(problem: dict[str, Any]) -> ReplyError:
    if isinstance(ours := problem.get("ctx", {}).get("error"), ReplyError):
        return ours
    if len(problem["loc"]) < 2:
        return RequestError("The body must be a JSON object, sent with Content-Type: application/json.")
    # Pydantic also lists the member of a union that it tried, which means nothing to a client.
    path = [str(step)[:60] for step in problem["loc"][1:] if not set(str(step)) & set("[-")]
    place = ".".join(step for step in path if step not in ("str", "NamedToolChoice"))
    return RequestError(f"{place}: {problem['msg']}.", str(problem["loc"][1]))
