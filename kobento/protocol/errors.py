"""Every error's HTTP status, and its shape in OpenAI's API and in Anthropic's."""

from collections.abc import Sequence
from typing import Any

from kobento.engine.errors import (
    DeadlineExceeded,
    InvalidRequest,
    ModelUnavailable,
    Overloaded,
    ReloadFailed,
    RequestError,
    ShuttingDown,
    UnknownModel,
)


class Unauthorized(RequestError):
    code = "invalid_api_key"


class ForeignOrigin(RequestError):
    code = "origin_not_allowed"


class ForeignHost(RequestError):
    code = "host_not_allowed"


class BodyTooSlow(RequestError):
    code = "request_timeout"


class BodyTooLarge(RequestError):
    code = "request_too_large"


class NotJSON(RequestError):
    code = "unsupported_media_type"


class UnknownResponse(RequestError):
    code = "previous_response_not_found"


class UnknownRoute(RequestError):
    code = "unknown_url"


_STATUSES = {
    InvalidRequest: 400,
    Unauthorized: 401,
    ForeignOrigin: 403,
    ForeignHost: 403,
    UnknownModel: 404,
    UnknownResponse: 404,
    UnknownRoute: 404,
    BodyTooSlow: 408,
    BodyTooLarge: 413,
    NotJSON: 415,
    ReloadFailed: 422,
    Overloaded: 429,
    ModelUnavailable: 503,
    ShuttingDown: 503,
    DeadlineExceeded: 504,
}
_ANTHROPIC_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    408: "timeout_error",
    413: "request_too_large",
    429: "rate_limit_error",
    504: "timeout_error",
}
_UNION_BRANCHES = ("str", "int", "bool", "ToolChoice", "ResponsesToolChoice", "FunctionName", "_Document")


def status_of(error: RequestError) -> int:
    return next((status for kind, status in _STATUSES.items() if isinstance(error, kind)), 500)


def openai_error(error: RequestError) -> dict[str, Any]:
    status = status_of(error)
    kind = "server_error" if status >= 500 else "rate_limit_error" if status == 429 else "invalid_request_error"
    return {"error": {"message": str(error), "type": kind, "param": error.field, "code": error.code}}


def anthropic_error(error: RequestError) -> dict[str, Any]:
    status = status_of(error)
    kind = _ANTHROPIC_TYPES.get(status, "api_error" if status >= 500 else "invalid_request_error")
    return {"type": "error", "error": {"type": kind, "message": str(error)}}


def invalid_body(problems: Sequence[Any], skip: int = 0) -> InvalidRequest:
    """From pydantic's errors, whose locations start with `skip` steps that are not the client's."""
    problem = max(problems[:20], key=lambda problem: len(problem["loc"]))  # of a union's branches, the nearest miss
    steps = [str(step) for step in problem["loc"][skip:] if "[" not in str(step) and step not in _UNION_BRANCHES]
    field = ".".join(steps)[:200] or "body"
    return InvalidRequest(f"{field}: {problem['msg']}", field)
