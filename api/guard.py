"""What every request must pass, whichever route it is for: the API key, and a body of bounded JSON."""

import hmac
from typing import Any

from pydantic_core import from_json
from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect, Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from api.errors import BodyTooLarge, NotJSON, Unauthorized, error_response
from engine.errors import InvalidRequest, RequestError

MAX_BODY_BYTES = 4 << 20
MAX_NESTING = 64

OPEN_PATHS = ("/livez", "/healthz", "/readyz", "/health", "/api/health")


class Guard:
    def __init__(self, app: ASGIApp, api_key: str | None) -> None:
        self._app, self._api_key = app, api_key

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        request = Request(scope, receive)
        try:
            self._check_key(request)
            unread = [await _json_body(request)] if request.method == "POST" else []
        except RequestError as error:
            return await error_response(scope["path"], error)(scope, receive, send)
        except ClientDisconnect:
            return None

        async def replay() -> Message:
            return {"type": "http.request", "body": unread.pop()} if unread else await receive()

        await self._app(scope, replay, send)

    def _check_key(self, request: Request) -> None:
        if self._api_key and request.scope["path"] not in OPEN_PATHS and not _bears(request.headers, self._api_key):
            raise Unauthorized("A valid API key is needed, sent as `Authorization: Bearer KEY`.")


def _bears(headers: Headers, key: str) -> bool:
    scheme, _, token = headers.get("authorization", "").partition(" ")
    return scheme.lower() == "bearer" and hmac.compare_digest(token.strip().encode("latin-1"), key.encode())


async def _json_body(request: Request) -> bytes:
    """Other types are refused because any web page can send them without a CORS preflight."""
    too_large = BodyTooLarge(f"The request's body is larger than the limit of {MAX_BODY_BYTES:,} bytes.")
    if int(request.headers.get("content-length", 0)) > MAX_BODY_BYTES:
        raise too_large
    body = bytearray()
    async for piece in request.stream():
        body += piece
        if len(body) > MAX_BODY_BYTES:
            raise too_large
    media_type = request.headers.get("content-type", "").partition(";")[0].strip().lower()
    if media_type != "application/json" and (media_type or "origin" in request.headers):
        raise NotJSON("Send the body as JSON, with `Content-Type: application/json`.")
    try:
        content = from_json(body or b"{}", allow_inf_nan=False)  # this parser also refuses lone surrogates
    except ValueError as error:
        cause = f"it nests deeper than the limit of {MAX_NESTING} levels" if "recursion" in str(error) else error
        raise InvalidRequest(f"The body is not valid JSON: {cause}.") from error
    _check_nesting(content)
    return bytes(body)


def _check_nesting(content: Any) -> None:
    level = [content]
    for _ in range(MAX_NESTING + 1):
        containers = [
            item.values() if isinstance(item, dict) else item for item in level if isinstance(item, dict | list)
        ]
        if not containers:
            return
        level = [item for container in containers for item in container]
    raise InvalidRequest(f"The body nests deeper than the limit of {MAX_NESTING} levels.")
