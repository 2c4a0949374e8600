"""This module writes server-sent events."""

import json
from collections.abc import AsyncIterator
from typing import Any

from starlette.responses import StreamingResponse

_encode = json.JSONEncoder(separators=(",", ":")).encode  # ASCII only, so no client can split a line inside a text


def event(content: Any, name: str | None = None) -> str:
    data = f"data: {_encode(content)}\n\n"
    return f"event: {name}\n{data}" if name else data


def event_stream(events: AsyncIterator[str]) -> StreamingResponse:
    headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
    return StreamingResponse(events, media_type="text/event-stream", headers=headers)
