"""Every failure reaches the client in OpenAI's error shape."""

import json
from http import HTTPStatus
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException

from snugllm._errors import RequestError

_TYPES = {400: "BadRequestError", 404: "NotFoundError", 500: "InternalServerError"}


class ApiError(Exception):
    def __init__(self, status: int, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.param = param

    def body(self) -> dict[str, Any]:
        kind = _TYPES.get(self.status) or f"{HTTPStatus(self.status).phrase.replace(' ', '')}Error"
        return {"error": {"message": str(self), "type": kind, "param": self.param, "code": self.status}}


def add_error_handlers(app: FastAPI) -> None:
    for kind in (ApiError, RequestError, RequestValidationError, HTTPException, Exception):
        app.add_exception_handler(kind, _respond)


async def _respond(_: Request, cause: Exception) -> Response:
    error = _as_api_error(cause)
    headers = cause.headers if isinstance(cause, HTTPException) else None
    return Response(json.dumps(error.body()), error.status, headers, media_type="application/json")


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
    if problem["type"] == "json_invalid":
        return ApiError(400, f"The body is not valid JSON: {problem['ctx']['error']}.")
    if len(problem["loc"]) < 2:
        return ApiError(400, "The body must be a JSON object, sent with Content-Type: application/json.")
    field = str(problem["loc"][1])
    return ApiError(400, f"{field}: {problem['msg']}.", field)
