"""An error's shape on each family of routes."""

from collections.abc import Sequence
from typing import Any

from starlette.responses import JSONResponse, Response
from starlette.types import Receive, Scope, Send

from kobento.engine.errors import (
    ContextExceeded,
    RequestError,
)
from kobento.protocol.errors import UnknownRoute, anthropic_error, invalid_body, openai_error, status_of

API_METHOD_PATHS = ("/generate", "/chat", "/complete", "/embed", "/rerank", "/classify", "/list_models")
FASTAPI_PATHS = ("/v1/chat", "/api/generate", "/api/generate/stream", "/api/health")
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 408: {"Connection": "close"}, 429: {"Retry-After": "1"}}


async def client_gone(scope: Scope, receive: Receive, send: Send) -> None:
    """Nobody reads it, but it gives the request a status in the log and the metrics."""
    await Response(status_code=499)(scope, receive, send)


def error_response(path: str, error: RequestError) -> JSONResponse:
    status = status_of(error)
    if path in FASTAPI_PATHS and status == 400 and not isinstance(error, ContextExceeded):
        location = ["body", *filter(None, [error.field])]
        return validation_response(path, [{"type": "value_error", "loc": location, "msg": str(error)}])
    if path in API_METHOD_PATHS or (isinstance(error, UnknownRoute) and path.startswith("/api/")):
        content: dict[str, Any] = {"error": str(error)}  # which is Ollama's shape too
    elif path in FASTAPI_PATHS:
        content = {"detail": str(error)}
    else:
        content = anthropic_error(error) if "/v1/messages" in path else openai_error(error)
    return JSONResponse(content, status, _HEADERS.get(status))


def validation_response(path: str, problems: Sequence[Any]) -> JSONResponse:
    """The offending input is never echoed: it may be huge."""
    if path in FASTAPI_PATHS:
        detail = [{key: problem[key] for key in ("type", "loc", "msg")} for problem in problems[:20]]
        return JSONResponse({"detail": detail}, 422)
    return error_response(path, invalid_body(problems, skip=1))
