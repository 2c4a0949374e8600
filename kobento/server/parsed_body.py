"""The guard parses each body, and this module hands its JSON to FastAPI's routes so that they don't parse it again."""

from collections.abc import Callable, Coroutine
from typing import Any

from fastapi import Request, Response
from fastapi.routing import APIRoute

PARSED_BODY = "kobento.parsed_body"  # a key of the ASGI scope, which the guard sets for every POST


class _ParsedRequest(Request):
    async def json(self) -> Any:
        return self.scope[PARSED_BODY]


class ParsedBodyRoute(APIRoute):
    """On a route of this class, the request's `json()` returns what the guard has parsed."""

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handler = super().get_route_handler()

        async def handle(request: Request) -> Response:
            return await handler(_ParsedRequest(request.scope, request.receive))

        return handle
