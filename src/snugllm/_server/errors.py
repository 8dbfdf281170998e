"""Gives each type of error its HTTP status, and the body that its protocol's clients expect."""

import json
from collections.abc import Mapping
from http import HTTPStatus

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException

from snugllm import _errors
from snugllm._errors import ContextLengthError, ReplyError, RequestError
from snugllm._server.json_text import Json

SERVER_FAULT = "The server failed on this request. Its log has the cause."

_STATUSES: dict[type, int] = {
    RequestError: 400,
    _errors.AuthenticationError: 401,
    _errors.ForbiddenError: 403,
    _errors.NotFoundError: 404,
    _errors.UploadTimeoutError: 408,
    _errors.TooLargeError: 413,
    _errors.QueueFullError: 429,
    ReplyError: 500,
    _errors.UnavailableError: 503,
}
_OPENAI_TYPES = {401: "AuthenticationError", 413: "RequestTooLargeError", 429: "RateLimitError"}
_ANTHROPIC_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
    503: "overloaded_error",
}
_RESPONSES_CODES: dict[type, str] = {
    ContextLengthError: "context_length_exceeded",  # Codex knows a full context by this alone
    _errors.UnknownModelError: "model_not_found",
    _errors.AuthenticationError: "invalid_api_key",
    _errors.QueueFullError: "rate_limit_exceeded",
}


def status_of(error: ReplyError) -> int:
    return next(_STATUSES[kind] for kind in type(error).__mro__ if kind in _STATUSES)


def openai_error(error: ReplyError, status: int) -> Json:
    phrase = HTTPStatus(status).phrase.replace(" ", "").removesuffix("Error")
    kind = _OPENAI_TYPES.get(status, f"{phrase}Error")
    return {"error": {"message": str(error), "type": kind, "param": error.field, "code": status}}


def responses_error(error: ReplyError, status: int) -> Json:
    """The Responses API has OpenAI's own types and codes, where the older routes have vLLM's."""
    kind = "server_error" if status >= 500 else "invalid_request_error"
    code = _RESPONSES_CODES.get(type(error))
    return {"error": {"message": str(error), "type": kind, "param": error.field, "code": code}}


def anthropic_error(error: ReplyError, status: int) -> Json:
    message = str(error)
    if isinstance(error, ContextLengthError) and error.prompt_tokens:
        # From these words, Claude Code learns how much of its history it must drop.
        message = (
            f"prompt is too long: {error.prompt_tokens} tokens > {error.max_model_len - 1} maximum. {message}"
        )
    kind = _ANTHROPIC_TYPES.get(status, "invalid_request_error")
    return {"type": "error", "error": {"type": kind, "message": message}}


def error_response(cause: Exception, path: str, headers: Mapping[str, str] | None = None) -> Response:
    error, status = _identify(cause)
    shapes = {"/v1/messages": anthropic_error, "/v1/responses": responses_error}
    shape = next((shape for route, shape in shapes.items() if route in path), openai_error)
    return Response(json.dumps(shape(error, status)), status, headers, media_type="application/json")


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
            error = ReplyError(SERVER_FAULT)
    return error, status_of(error)


def _invalid_body(problem: Json) -> ReplyError:
    if isinstance(ours := problem.get("ctx", {}).get("error"), ReplyError):
        return ours
    if len(problem["loc"]) < 2:
        return RequestError("The body must be a JSON object, sent with Content-Type: application/json.")
    # Pydantic also lists the member of a union that it tried, which means nothing to a client.
    path = [str(step)[:60] for step in problem["loc"][1:] if not set(str(step)) & set("[-")]
    place = ".".join(step for step in path if step not in ("str", "NamedToolChoice"))
    return RequestError(f"{place}: {problem['msg']}.", str(problem["loc"][1]))
