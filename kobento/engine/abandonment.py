"""Lets the preparing of a request stop once nobody waits for it."""

import threading
from contextvars import ContextVar

abandoned: ContextVar[threading.Event] = ContextVar("abandoned")


class Abandoned(BaseException):
    """Like asyncio's CancelledError, it passes the handlers of ordinary errors."""


def stop_if_abandoned() -> None:
    if (event := abandoned.get(None)) and event.is_set():
        raise Abandoned
