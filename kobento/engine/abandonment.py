"""Lets the preparing of a request stop once nobody waits for it."""

import threading
from contextvars import ContextVar

# The event is set once nobody waits for the request that this thread is preparing.
abandoned: ContextVar[threading.Event] = ContextVar("abandoned")


class Abandoned(BaseException):
    """Nobody waits for the request any more. Like asyncio's CancelledError, this passes `except Exception`."""


def stop_if_abandoned() -> None:
    """Raises Abandoned if nobody waits for the request that this thread is preparing."""
    if (event := abandoned.get(None)) and event.is_set():
        raise Abandoned
