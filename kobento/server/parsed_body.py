"""Hands the JSON that the guard has parsed on to FastAPI's routes, which would otherwise parse the body again."""

from collections.abc import Callable, Coroutine
from typing import Any

from fastapi import Request, Response
from fastapi.routing import APIRoute

PARSED_BODY = "kobento.parsed_body"  # a key of the ASGI scope, which the guard sets for every POST


class _ParsedRequest(Request):
    async def json(self) -> Any:
        return self.scope[PARSED_BODY]


class ParsedBodyRoute(APIRoute):
    """A route whose request's `json()` returns what the guard has parsed."""

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handler = super().get_route_handler()

        async def handle(request: Request) -> Response:
            return await handler(_ParsedRequest(request.scope, request.receive))

        return handle
