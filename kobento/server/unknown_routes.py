"""This module answers requests that were meant for another server, or another path."""

from fastapi import Request
from starlette.types import Receive, Scope, Send

from kobento.protocol.errors import UnknownRoute
from kobento.server.errors import error_response

_OLLAMA_FIELDS = {"context", "format", "images", "keep_alive", "options", "raw", "stream", "system", "think"}
_WHERE = "OpenAI's API is under /v1, as in /v1/chat/completions and /v1/responses, and Anthropic's is /v1/messages."


async def no_route(scope: Scope, receive: Receive, send: Send) -> None:
    error = UnknownRoute(f"There is no route {scope['method']} {scope['path']!r:.100}. {_WHERE}")
    await error_response(scope["path"], error)(scope, receive, send)


async def refuse_ollama(request: Request) -> None:
    """Raises UnknownRoute if the request is meant for Ollama.

    Ollama has a route of the same name as a replaced server's, and its clients would find nothing in our reply.
    """
    body = await request.json()
    has_ollama_fields = isinstance(body, dict) and "model" in body and body.keys() & _OLLAMA_FIELDS
    if has_ollama_fields or request.headers.get("user-agent", "").startswith("ollama"):
        raise UnknownRoute(f"This request is for Ollama's API, which Kobento doesn't serve. {_WHERE}")
