"""The gateway sends a browser's requests to the Gradio app.

That is built on the first visit, because Gradio is slow to import.

Only the endpoints that the page needs are let through. Gradio's file, upload and proxy routes don't exist here.
"""

import asyncio
import importlib
import re
from collections.abc import Callable
from contextlib import AsyncExitStack

from starlette.datastructures import Headers, MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from kobento.engine.serving.async_engine import AsyncEngine

_PAGE_PATHS = re.compile(
    r"/(assets|static|svelte)/[-\w/@]+(\.[-\w]+)+|/(config|theme\.css|favicon\.ico)"
    r"|/gradio_api/(queue/join|queue/data|heartbeat/\w+|app_id)",
    re.ASCII,
)
# The content security policy allows eval, because Gradio compiles its templates and scripts in the browser.
_ONLY_THIS_HOST = "default-src 'self' 'unsafe-inline' 'unsafe-eval' data: blob:; form-action 'none'; base-uri 'self'"
_FROM_OTHER_HOSTS = re.compile(rb'<(link|script)\b[^<>]*\b(?:href|src)="https?://[^<>]*>(\s*</script>)?')


def is_for_page(scope: Scope) -> bool:
    """Whether the request is a browser's for `/`, or is for one of the endpoints that the page needs."""
    if scope["path"] == "/":
        return scope["method"] == "GET" and "text/html" in Headers(scope=scope).get("accept", "")
    return _PAGE_PATHS.fullmatch(scope["path"]) is not None


class PageGateway:
    def __init__(self, app: ASGIApp, engine: Callable[[], AsyncEngine], needs_key: bool) -> None:
        self._app = app
        self._engine = engine
        self._needs_key = needs_key
        self._page: asyncio.Task[ASGIApp] | None = None
        self._running = AsyncExitStack()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or not is_for_page(scope):
            await self._app(scope, receive, send)
            return
        if self._page is None:
            self._page = asyncio.create_task(self._start())
        page = await asyncio.shield(self._page)
        await page(scope, receive, _self_contained(send) if scope["path"] == "/" else send)

    async def _start(self) -> ASGIApp:
        try:
            layout = await asyncio.to_thread(importlib.import_module, "kobento.server.ui.layout")
            page = layout.build_page(self._engine(), self._needs_key)
            await self._running.enter_async_context(page.router.lifespan_context(page))
        except BaseException:
            self._page = None  # the next visit tries again
            raise
        return page


def _self_contained(send: Send) -> Send:
    """Wraps `send` so that the index page loads nothing from other hosts.

    Gradio's index links to a font host and a CDN whatever its settings are.
    """
    body = bytearray()

    async def rewrite(message: Message) -> None:
        if message["type"] == "http.response.start":
            headers = MutableHeaders(scope=message)
            del headers["content-length"]
            headers.update({"content-security-policy": _ONLY_THIS_HOST, "vary": "accept"})
            await send(message)
        elif message["type"] == "http.response.body":
            body.extend(message.get("body", b""))
            if not message.get("more_body"):
                await send({"type": "http.response.body", "body": _FROM_OTHER_HOSTS.sub(b"", body)})

    return rewrite
