"""The server logs one line for each request, and never a client's text."""

import logging
import time
from contextvars import ContextVar
from urllib.parse import quote

from pydantic import ValidationError
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from kobento.engine.errors import RequestError
from kobento.engine.serving.generation import Generation

logger = logging.getLogger(__name__)

GENERATIONS = "kobento.generations"  # the key of the ASGI scope under which a request's generations are listed
_UNLOGGED = ("/livez", "/healthz", "/readyz", "/metrics", "/assets/", "/static")
_MAX_PATH_CHARACTERS = 200
# What the log will say of the current request's refusal. It is a list, so that a handler's own task can add to it.
_refusals: ContextVar[list[str]] = ContextVar("refusals")


def set_up_logging() -> None:
    logging.getLogger("kobento").setLevel(logging.INFO)
    logging.getLogger("opentelemetry.sdk.trace").setLevel(logging.ERROR)  # it warns whenever a client hangs up
    for handler in logging.getLogger("bentoml").handlers:
        handler.addFilter(_is_not_about_a_bad_body)


def _is_not_about_a_bad_body(record: logging.LogRecord) -> bool:
    """Whether to keep a record. BentoML logs a traceback for an invalid body, with the client's text in it."""
    return not (record.exc_info and isinstance(record.exc_info[1], ValidationError))


def note_refusal(error: RequestError) -> None:
    """Puts an error's code and field in the request's line. Its message stays out, since it may quote the client."""
    param = f" param={quote(error.field, errors='replace')}" if error.field else ""
    _refusals.get([]).append(f" code={error.code}{param}")


class AccessLog:
    """This middleware logs each request when it has ended, except for probes, metrics and static files."""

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
        refusals: list[str] = []
        _refusals.set(refusals)

        async def note_status(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            await send(message)

        try:
            await self._app(scope, receive, note_status)
        finally:
            if not path.startswith(_UNLOGGED):
                what = f"{scope['method']} {quote(path[:_MAX_PATH_CHARACTERS])} {status}"
                log_request(what, start, generations, refusal="".join(refusals))


def log_request(what: str, start: float, generations: list[Generation], refusal: str = "") -> None:
    """Logs a request that began at `start`, by `time.perf_counter`, with the token counts of its generations."""
    milliseconds = (time.perf_counter() - start) * 1e3
    logger.info("%s %.0f ms%s%s", what, milliseconds, "".join(map(_summary, generations)), refusal)


def _summary(generation: Generation) -> str:
    usage = generation.usage
    counts = f"prompt={usage.prompt_tokens} cached={usage.cached_tokens} generated={usage.completion_tokens}"
    return f" model={generation.model} {counts} {generation.outcome}"
