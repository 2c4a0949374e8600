"""Every error's status, and its shape on each family of routes."""

from collections.abc import Sequence
from typing import Any

from starlette.responses import JSONResponse, Response
from starlette.types import Receive, Scope, Send

from kobento.engine.errors import (
    ContextExceeded,
    DeadlineExceeded,
    InvalidRequest,
    ModelUnavailable,
    Overloaded,
    RequestError,
    UnknownModel,
)

API_METHOD_PATHS = ("/generate", "/chat", "/complete", "/list_models")
FASTAPI_PATHS = ("/v1/chat", "/api/generate", "/api/generate/stream", "/api/health")


async def client_gone(scope: Scope, receive: Receive, send: Send) -> None:
    """Nobody reads it, but it gives the request a status in the log and the metrics."""
    await Response(status_code=499)(scope, receive, send)


class Unauthorized(RequestError):
    code = "invalid_api_key"


class BodyTooLarge(RequestError):
    code = "request_too_large"


class NotJSON(RequestError):
    code = "unsupported_media_type"


_STATUSES = {
    InvalidRequest: 400,
    Unauthorized: 401,
    UnknownModel: 404,
    BodyTooLarge: 413,
    NotJSON: 415,
    Overloaded: 429,
    ModelUnavailable: 503,
    DeadlineExceeded: 504,
}
_UNION_BRANCHES = ("str", "int", "bool", "NamedTool", "FunctionName")
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}


def status_of(error: RequestError) -> int:
    return next((status for kind, status in _STATUSES.items() if isinstance(error, kind)), 500)


def openai_error(error: RequestError) -> dict[str, Any]:
    status = status_of(error)
    kind = "server_error" if status >= 500 else "rate_limit_error" if status == 429 else "invalid_request_error"
    return {"error": {"message": str(error), "type": kind, "param": error.field, "code": error.code}}


def error_response(path: str, error: RequestError) -> JSONResponse:
    status = status_of(error)
    if path in FASTAPI_PATHS and status == 400 and not isinstance(error, ContextExceeded):
        location = ["body", *filter(None, [error.field])]
        return validation_response(path, [{"type": "value_error", "loc": location, "msg": str(error)}])
    if path in FASTAPI_PATHS:
        content: dict[str, Any] = {"detail": str(error)}
    else:
        content = {"error": str(error)} if path in API_METHOD_PATHS else openai_error(error)
    return JSONResponse(content, status, _HEADERS.get(status))


def validation_response(path: str, problems: Sequence[Any]) -> JSONResponse:
    """The offending input is never echoed: it may be huge."""
    if path in FASTAPI_PATHS:
        detail = [{key: problem[key] for key in ("type", "loc", "msg")} for problem in problems[:20]]
        return JSONResponse({"detail": detail}, 422)
    problem = max(problems[:20], key=lambda problem: len(problem["loc"]))  # of a union's branches, the nearest miss
    steps = [str(step) for step in problem["loc"][1:] if "[" not in str(step) and step not in _UNION_BRANCHES]
    field = ".".join(steps)[:200] or "body"
    return error_response(path, InvalidRequest(f"{field}: {problem['msg']}", field))
