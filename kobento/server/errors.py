"""This module gives an error the shape that each family of routes has for it."""

from collections.abc import Sequence
from typing import Any

from starlette.responses import JSONResponse, Response
from starlette.types import Receive, Scope, Send

from kobento.engine.errors import ContextExceeded, RequestError
from kobento.protocol.errors import MAX_PROBLEMS, UnknownRoute, anthropic_error, invalid_body, openai_error, status_of
from kobento.server.access_log import note_refusal

API_METHOD_PATHS = ("/generate", "/chat", "/complete", "/embed", "/rerank", "/classify", "/list_models")
# These legacy routes keep the errors of the FastAPI servers that they come from.
FASTAPI_PATHS = ("/v1/chat", "/api/generate", "/api/generate/stream", "/api/health")
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 408: {"Connection": "close"}, 429: {"Retry-After": "1"}}


async def client_gone(scope: Scope, receive: Receive, send: Send) -> None:
    """Answers a client that has hung up. Nobody reads this, but it gives a status to the log and the metrics."""
    await Response(status_code=499)(scope, receive, send)


def error_response(path: str, error: RequestError) -> JSONResponse:
    """Returns the error as the clients of the route at `path` expect it, and notes it for the log."""
    note_refusal(error)
    status = status_of(error)
    if path in FASTAPI_PATHS and status == 400 and not isinstance(error, ContextExceeded):
        location = ["body", error.field] if error.field else ["body"]
        return _fastapi_response([{"type": "value_error", "loc": location, "msg": str(error)}])
    if path in API_METHOD_PATHS or (isinstance(error, UnknownRoute) and path.startswith("/api/")):
        content: dict[str, Any] = {"error": str(error)}  # which is Ollama's shape too
    elif path in FASTAPI_PATHS:
        content = {"detail": str(error)}
    elif "/v1/messages" in path:
        content = anthropic_error(error)
    else:
        content = openai_error(error)
    return JSONResponse(content, status, _HEADERS.get(status))


def validation_response(path: str, problems: Sequence[Any]) -> JSONResponse:
    """Returns the reply to a body that pydantic has refused. The input is never echoed, because it may be huge."""
    error = invalid_body(problems, skip=1)
    if path not in FASTAPI_PATHS:
        return error_response(path, error)
    note_refusal(error)
    return _fastapi_response(problems)


def _fastapi_response(problems: Sequence[Any]) -> JSONResponse:
    detail = [{key: problem[key] for key in ("type", "loc", "msg")} for problem in problems[:MAX_PROBLEMS]]
    return JSONResponse({"detail": detail}, 422)
