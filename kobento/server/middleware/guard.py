"""Every request must pass the guard, whichever route it is for.

It checks the API key, and that a body is bounded JSON.
"""

import hmac
from contextlib import ExitStack
from pathlib import Path

from starlette.requests import ClientDisconnect, Request
from starlette.responses import HTMLResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from kobento.engine.errors import RequestError
from kobento.protocol.errors import NotJSON, Unauthorized
from kobento.protocol.json_body import parse_body
from kobento.server.errors import client_gone, error_response
from kobento.server.middleware.uploads import Uploads
from kobento.server.parsed_body import PARSED_BODY
from kobento.server.ui.gateway import is_for_page

OPEN_PATHS = ("/livez", "/healthz", "/readyz", "/health", "/api/health")
_DOCS_PATHS = ("/docs", "/openapi.json", "/static_content/swagger-ui-bundle.js", "/static_content/swagger-ui.css")
_SIGN_IN_PAGE = Path(__file__).parents[1] / "ui" / "sign_in.html"


class Guard:
    """This middleware checks the key, and reads and parses the body of a POST, before any route sees the request."""

    def __init__(self, app: ASGIApp, api_key: str | None, open_metrics: bool, body_seconds: float) -> None:
        self._app = app
        self._uploads = Uploads(body_seconds)
        self._key = (api_key or "").encode()
        self._open_paths = (*OPEN_PATHS, "/metrics") if open_metrics else OPEN_PATHS
        # The cookie opens only the page and /docs, and the key can't be worked out from it. Servers on one host share
        # their cookies, so each key has its own name for it. Replicas have the same key, and so the same cookie.
        self._cookie_name = f"kobento_page_{hmac.new(self._key, b'name', 'sha256').hexdigest()[:8]}"
        self._cookie_value = hmac.new(self._key, b"page", "sha256").hexdigest()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        request = Request(scope, receive)
        unread: list[bytes] = []  # the body, until the app has received it
        answering = ExitStack()  # counts a large body as held, until the answer has ended
        try:
            answer = self._check_key(request) or self._app
            if request.method == "POST":
                unread.append(await self._read_json(request, answering))
        except RequestError as error:
            answer = error_response(scope["path"], error)
        except ClientDisconnect:
            answer = client_gone

        async def replay() -> Message:
            return {"type": "http.request", "body": unread.pop()} if unread else await receive()

        try:
            await answer(scope, replay, send)
        finally:
            answering.close()
            scope.pop(PARSED_BODY, None)  # an idle connection keeps the scope of its last request

    async def _read_json(self, request: Request, answering: ExitStack) -> bytes:
        """Returns the body's bytes, and leaves their parsed JSON in the scope for the route."""
        body = await self._uploads.read(request)
        _check_media_type(request)
        answering.enter_context(self._uploads.held(body))
        request.scope[PARSED_BODY] = parse_body(body or b"{}")
        return body

    def _check_key(self, request: Request) -> Response | None:
        """Returns None if the request may go on, or the response to a step of signing in. Else raises Unauthorized."""
        path = request.scope["path"]
        if not self._key or path in self._open_paths:
            return None
        scheme, _, token = request.headers.get("authorization", "").partition(" ")
        given = [token if scheme.lower() == "bearer" else "", request.headers.get("x-api-key", "")]
        if any(hmac.compare_digest(key.strip().encode("latin-1"), self._key) for key in given):
            return self._signed_in(request) if path == "/sign-in" else None
        cookie = request.cookies.get(self._cookie_name, "")
        if hmac.compare_digest(cookie.encode(), self._cookie_value.encode()):
            if path == "/sign-out" and request.method == "POST":
                return self._signed_out()
            if is_for_page(request.scope) or path in _DOCS_PATHS:
                return None
        elif path in ("/", "/docs") and request.method == "GET" and "text/html" in request.headers.get("accept", ""):
            return HTMLResponse(_SIGN_IN_PAGE.read_bytes(), headers={"cache-control": "no-store"})
        raise Unauthorized("A valid API key is needed, sent as `Authorization: Bearer KEY` or `x-api-key: KEY`.")

    def _signed_in(self, request: Request) -> Response:
        """Returns the response that sets the page's cookie."""
        response = Response(status_code=204)
        origin = request.headers.get("origin", str(request.url))  # only the browser knows if a proxy speaks HTTPS to it
        response.set_cookie(
            self._cookie_name, self._cookie_value, httponly=True, samesite="strict", secure=origin.startswith("https:")
        )
        return response

    def _signed_out(self) -> Response:
        response = Response(status_code=204)
        response.delete_cookie(self._cookie_name, httponly=True, samesite="strict")
        return response


def _check_media_type(request: Request) -> None:
    """Raises NotJSON for any other type, because any web page can send those without a CORS preflight."""
    media_type = request.headers.get("content-type", "").partition(";")[0].strip().lower()
    if media_type != "application/json" and (media_type or "origin" in request.headers):
        raise NotJSON("Send the body as JSON, with `Content-Type: application/json`.")
