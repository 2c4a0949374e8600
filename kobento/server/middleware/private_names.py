"""This file holds every use of a private name of BentoML or uvicorn, which have no public way to do these things.

BentoML puts some layers outside all middleware that a service can add. Its metrics are labelled with the raw path, so
unknown paths are hidden from them. Its timeout is taken out, its tracing is made lighter, and its plain "Not Found"
becomes a JSON error. Its supervisor is given private sockets.

BentoML doesn't hand a service its uvicorn server, so that is reached through its signal handler.

tests/test_private_names.py checks that they still work as they are used here.
"""

import signal
from pathlib import Path
from typing import Any

from bentoml._internal.server.http.traffic import TimeoutMiddleware
from opentelemetry.instrumentation.asgi import OpenTelemetryMiddleware
from starlette.types import ASGIApp, Receive, Scope, Send

from kobento.server.access_log import AccessLog
from kobento.server.unknown_routes import no_route

_REAL_PATH = "kobento.path"  # the key of the ASGI scope that keeps the path while it is hidden


def use_private_sockets(folder: Path) -> None:
    """Makes BentoML's supervisor listen on sockets in `folder`.

    It would otherwise take commands from any account, on two loopback ports. Call this before it starts.
    """
    from bentoml._internal.utils.circus import Arbiter  # a worker never needs it

    construct = Arbiter.__init__
    sockets = {"endpoint": f"ipc://{folder}/commands", "pubsub_endpoint": f"ipc://{folder}/events"}

    def construct_once(arbiter: Arbiter, *arguments: Any, **options: Any) -> None:
        Arbiter.__init__ = construct  # type: ignore[method-assign]
        construct(arbiter, *arguments, **(options | sockets))

    Arbiter.__init__ = construct_once  # type: ignore[method-assign, assignment]


class UvicornServer:
    """This wraps the process's uvicorn server, given its handler of SIGTERM: the bound method `Server.handle_exit`."""

    def __init__(self, handle_exit: Any) -> None:
        self._handle_exit = handle_exit
        self._config = handle_exit.__self__.config

    @property
    def grace_seconds(self) -> float | None:
        """Returns how long open requests may go on once the server is told to stop. None is no limit."""
        return self._config.timeout_graceful_shutdown

    def stop(self, signal_number: int, grace_seconds: float) -> None:
        """Stops the server as the signal would have, but gives open requests only `grace_seconds`."""
        self._config.timeout_graceful_shutdown = grace_seconds  # uvicorn reads it only when it shuts down
        self._handle_exit(signal_number, None)


def find_uvicorn_server() -> UvicornServer | None:
    """Returns the server that handles SIGTERM. There is none in another program's thread, as under a test client."""
    handler = signal.getsignal(signal.SIGTERM)
    return UvicornServer(handler) if hasattr(handler, "__self__") else None


class BentoMLPatches:
    """This middleware wraps the whole stack at start-up, BentoML's layers included.

    Afterwards it gives each request back the path that was hidden from those layers.
    """

    def __init__(self, app: ASGIApp, known_paths: frozenset[str]) -> None:
        self._app = app
        self._known_paths = known_paths

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            server = scope["app"]
            known = self._known_paths | {getattr(route, "path", "") for route in server.routes}
            server.router.default = no_route
            _lighten(server.middleware_stack)
            server.middleware_stack = AccessLog(_hiding_paths(server.middleware_stack, known))
        elif _REAL_PATH in scope:
            scope["path"] = scope[_REAL_PATH]
        await self._app(scope, receive, send)


def _lighten(layer: Any) -> None:
    """Takes BentoML's timeout out of the layers inside `layer`, and leaves its tracing one span for each request."""
    while inner := getattr(layer, "app", None):
        # BentoML never cancels its timer, so it would keep some of every request in memory until `traffic.timeout`.
        if isinstance(inner, TimeoutMiddleware):
            layer.app = inner.app
        # A span for each piece of a stream would take a quarter of the event loop's time. The request keeps its own.
        if isinstance(layer, OpenTelemetryMiddleware):
            layer.exclude_send_span = layer.exclude_receive_span = True
        layer = layer.app


def _hiding_paths(app: ASGIApp, known_paths: frozenset[str]) -> ASGIApp:
    """Wraps the app so that it sees every unknown path as "/other", and no WebSocket."""

    async def hide(scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await send({"type": "websocket.close"})  # no route takes one
            return
        scope[_REAL_PATH] = scope["path"]
        if scope["path"] not in known_paths:
            scope["path"] = "/other"
        await app(scope, receive, send)

    return hide
