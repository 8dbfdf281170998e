"""Every failure reaches the client in OpenAI's error shape."""

import json
from collections.abc import Mapping
from http import HTTPStatus
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException

from snugllm._errors import RequestError

_TYPES = {401: "AuthenticationError", 413: "RequestTooLargeError", 429: "RateLimitError"}


class ApiError(HTTPException):
    def __init__(self, status: int, message: str, param: str | None = None) -> None:
        super().__init__(status, message)
        self.param = param

    def body(self) -> dict[str, Any]:
        status = self.status_code
        kind = (
            _TYPES.get(status) or f"{HTTPStatus(status).phrase.replace(' ', '').removesuffix('Error')}Error"
        )
        return {"error": {"message": self.detail, "type": kind, "param": self.param, "code": status}}

    def response(self, headers: Mapping[str, str] | None = None) -> Response:
        return Response(json.dumps(self.body()), self.status_code, headers, media_type="application/json")


def add_error_handlers(app: FastAPI) -> None:
    for kind in (RequestError, RequestValidationError, HTTPException, Exception):
        app.add_exception_handler(kind, _respond)


async def _respond(_: Request, cause: Exception) -> Response:
    return _as_api_error(cause).response(cause.headers if isinstance(cause, HTTPException) else None)


def _as_api_error(cause: Exception) -> ApiError:
    match cause:
        case ApiError():
            return cause
        case RequestError():
            return ApiError(400, str(cause))
        case RequestValidationError():
            return _invalid_body(cause.errors()[0])
        case HTTPException():
            return ApiError(cause.status_code, cause.detail)
    return ApiError(500, "The server failed on this request. Its log has the cause.")


def _invalid_body(problem: dict[str, Any]) -> ApiError:
    if len(problem["loc"]) < 2:
        return ApiError(400, "The body must be a JSON object, sent with Content-Type: application/json.")
    # Pydantic also lists the member of a union that it tried, which means nothing to a client.
    path = [str(step)[:60] for step in problem["loc"][1:] if not set(str(step)) & set("[-")]
    place = ".".join(step for step in path if step not in ("str", "NamedToolChoice"))
    return ApiError(400, f"{place}: {problem['msg']}.", str(problem["loc"][1]))
