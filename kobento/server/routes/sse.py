"""This module writes server-sent events."""

import json
import time
from collections.abc import AsyncIterator, Callable
from typing import Any

from starlette.responses import StreamingResponse

from kobento.engine.requests import Delta
from kobento.engine.serving.generation import Generation

KEEP_ALIVE_SECONDS = 10.0
COMMENT = ": keep-alive\n\n"  # a client of server-sent events passes over it

_encode = json.JSONEncoder(separators=(",", ":")).encode  # ASCII only, so no client can split a line inside a text


def event(content: Any, name: str | None = None) -> str:
    data = f"data: {_encode(content)}\n\n"
    return f"event: {name}\n{data}" if name else data


async def kept_alive(
    generation: Generation, lines_of: Callable[[list[Delta]], str], keep_alive: Callable[[], str] = lambda: COMMENT
) -> AsyncIterator[str]:
    """Yields the lines for a generation's deltas, and a keep-alive whenever there have been none for a while.

    That happens while a request is queued, while its prompt is computed, and while its text is held back.
    """
    last_sent = time.monotonic()
    async for deltas in generation.deltas(patience=KEEP_ALIVE_SECONDS):
        lines = lines_of(deltas)
        if lines or not deltas or time.monotonic() - last_sent >= KEEP_ALIVE_SECONDS:
            yield lines or keep_alive()
            last_sent = time.monotonic()


def event_stream(events: AsyncIterator[str]) -> StreamingResponse:
    headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
    return StreamingResponse(events, media_type="text/event-stream", headers=headers)
