"""What the server logs: one line for each request, and never a client's text."""

import logging
import time
from urllib.parse import quote

from pydantic import ValidationError
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from kobento.engine.serving.generation import Generation

logger = logging.getLogger(__name__)

GENERATIONS = "kobento.generations"  # a key of the ASGI scope
_UNLOGGED = ("/livez", "/healthz", "/readyz", "/metrics", "/assets/", "/static")


def set_up_logging() -> None:
    logging.getLogger("kobento").setLevel(logging.INFO)
    logging.getLogger("opentelemetry.sdk.trace").setLevel(logging.ERROR)  # it warns whenever a client hangs up
    for handler in logging.getLogger("bentoml").handlers:
        handler.addFilter(_is_not_about_a_bad_body)


def _is_not_about_a_bad_body(record: logging.LogRecord) -> bool:
    """BentoML logs a traceback for one, with the client's text in it."""
    return not (record.exc_info and isinstance(record.exc_info[1], ValidationError))


class AccessLog:
    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        path = scope["path"]
        start = time.perf_counter()
        status = "-"
        generations: list[Generation] = scope.setdefault(GENERATIONS, [])

        async def watch(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            await send(message)

        try:
            await self._app(scope, receive, watch)
        finally:
            if not path.startswith(_UNLOGGED):
                log_request(f"{scope['method']} {quote(path[:200])} {status}", start, generations)


def log_request(what: str, start: float, generations: list[Generation]) -> None:
    logger.info("%s %.0f ms%s", what, (time.perf_counter() - start) * 1e3, "".join(map(_summary, generations)))


def _summary(generation: Generation) -> str:
    usage = generation.usage
    counts = f"prompt={usage.prompt_tokens} cached={usage.cached_tokens} generated={usage.completion_tokens}"
    return f" model={generation.model} {counts} {generation.outcome}"
