"""This module gives every error its HTTP status, and its shape in OpenAI's API and in Anthropic's."""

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
MAX_PROBLEMS = 20  # the most of pydantic's errors that are looked at, or sent to the client
_MAX_FIELD_CHARACTERS = 200
# pydantic puts the branch of a union in an error's location: one of these names, or one with brackets, like list[str].
_UNION_BRANCHES = ("str", "int", "bool", "ToolChoice", "ResponsesToolChoice", "FunctionName", "_Document")


def status_of(error: RequestError) -> int:
    return next((status for kind, status in _STATUSES.items() if isinstance(error, kind)), 500)


def openai_error(error: RequestError) -> dict[str, Any]:
    status = status_of(error)
    if status >= 500:
        kind = "server_error"
    elif status == 429:
        kind = "rate_limit_error"
    else:
        kind = "invalid_request_error"
    return {"error": {"message": str(error), "type": kind, "param": error.field, "code": error.code}}


def anthropic_error(error: RequestError) -> dict[str, Any]:
    status = status_of(error)
    kind = _ANTHROPIC_TYPES.get(status, "api_error" if status >= 500 else "invalid_request_error")
    return {"type": "error", "error": {"type": kind, "message": str(error)}}


def invalid_body(problems: Sequence[Any], skip: int = 0) -> InvalidRequest:
    """Returns one error for pydantic's list of problems.

    Their locations start with `skip` steps that are not the client's.
    """
    # Each branch of a union reports a problem, and the deepest is from the branch that came nearest to fitting.
    problem = max(problems[:MAX_PROBLEMS], key=lambda problem: len(problem["loc"]))
    steps = [str(step) for step in problem["loc"][skip:] if "[" not in str(step) and step not in _UNION_BRANCHES]
    field = ".".join(steps)[:_MAX_FIELD_CHARACTERS] or "body"
    return InvalidRequest(f"{field}: {problem['msg']}", field)
