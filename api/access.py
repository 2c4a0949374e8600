"""The outermost layer: one log line for each request, and a bounded set of paths for BentoML's metrics."""

import logging
import time
from typing import Any
from urllib.parse import quote

from bentoml._internal.server.http.traffic import TimeoutMiddleware
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from engine.generation import Generation

logger = logging.getLogger(__name__)

GENERATIONS = "kobento.generations"  # keys of the ASGI scope
_REAL_PATH = "kobento.path"
_UNLOGGED = ("/livez", "/healthz", "/readyz", "/metrics", "/assets/", "/static")


class AccessMiddleware:
    """BentoML labels its metrics with the raw path, outside all middleware that a service can add.

    So at start-up this puts a layer outside those, which hides unknown paths, and then it restores them here.
    """

    def __init__(self, app: ASGIApp, known_paths: frozenset[str]) -> None:
        self._app, self._known_paths = app, known_paths

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            server = scope["app"]
            known = self._known_paths | {getattr(route, "path", "") for route in server.routes}
            _drop_timeout(server.middleware_stack)
            server.middleware_stack = _Outermost(server.middleware_stack, known)
        elif _REAL_PATH in scope:
            scope["path"] = scope[_REAL_PATH]
        await self._app(scope, receive, send)


def _drop_timeout(layer: Any) -> None:
    """BentoML never cancels its timer, so it would keep some of every request in memory until `traffic.timeout`."""
    while inner := getattr(layer, "app", None):
        if isinstance(inner, TimeoutMiddleware):
            layer.app = inner.app
        layer = layer.app


class _Outermost:
    def __init__(self, app: ASGIApp, known_paths: frozenset[str]) -> None:
        self._app, self._known_paths = app, known_paths

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await send({"type": "websocket.close"})  # no route takes one
            return
        path, start, status = scope["path"], time.perf_counter(), "-"
        generations: list[Generation] = []
        scope.update(
            {_REAL_PATH: path, "path": path if path in self._known_paths else "/other", GENERATIONS: generations}
        )

        async def watch(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            await send(message)

        try:
            await self._app(scope, receive, watch)
        finally:
            if not path.startswith(_UNLOGGED):
                milliseconds, work = (time.perf_counter() - start) * 1e3, "".join(map(_summary, generations))
                logger.info("%s %s %s %.0f ms%s", scope["method"], quote(path[:200]), status, milliseconds, work)


def _summary(generation: Generation) -> str:
    usage = generation.usage
    counts = f"prompt={usage.prompt_tokens} cached={usage.cached_tokens} generated={usage.completion_tokens}"
    return f" model={generation.model} {counts} {generation.outcome}"
