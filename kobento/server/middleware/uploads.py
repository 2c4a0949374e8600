"""This module reads bodies, within limits on the size of each, on its time, and on all that are unfinished."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from starlette.requests import Request

from kobento.engine.errors import Overloaded
from kobento.protocol.errors import BodyTooSlow
from kobento.protocol.json_body import MAX_BODY_BYTES, MAX_BYTES_WITH_PICTURES, check_size

BODY_SECONDS = 60
MAX_UNFINISHED_BYTES = 4 * MAX_BYTES_WITH_PICTURES
MAX_HELD_BYTES = 4 * MAX_BYTES_WITH_PICTURES  # of the bodies past MAX_BODY_BYTES that are still being answered
_BODY = "The request's body"


@dataclass(eq=False)
class _Upload:
    deadline: asyncio.Timeout
    body: bytearray = field(default_factory=bytearray)
    crowded_out: bool = False  # its deadline was brought forward, to make room for others


class Uploads:
    """This reads bodies, and keeps count of the bytes of those that are unfinished.

    When those are too many, the one that has been silent longest is refused, so that stalled ones keep nobody out.
    """

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._sizes: dict[_Upload, int] = {}  # the one that has been silent longest is first
        self._total = 0
        self._held = 0

    async def read(self, request: Request) -> bytes:
        """Returns the whole body, or raises BodyTooLarge, BodyTooSlow or Overloaded."""
        check_size(_BODY, int(request.headers.get("content-length", 0)))
        upload = _Upload(asyncio.timeout(self._seconds))
        try:
            async with upload.deadline:
                async for piece in request.stream():
                    upload.body += piece
                    check_size(_BODY, len(upload.body))
                    self._make_room_for(upload)
        except TimeoutError:
            if upload.crowded_out:
                raise Overloaded(
                    f"The server already has its limit of {MAX_UNFINISHED_BYTES:,} bytes of unfinished bodies. "
                    "Try again."
                ) from None
            raise BodyTooSlow(f"The request's body took longer than the limit of {self._seconds:g} s.") from None
        else:
            check_size(_BODY, len(upload.body), upload.body)
            return bytes(upload.body)
        finally:
            self._forget(upload)
            upload.body.clear()  # an error's traceback would keep it

    @contextmanager
    def held(self, body: bytes) -> Iterator[None]:
        """Counts a large body for as long as it is being answered. Raises Overloaded if there are too many."""
        size = len(body) if len(body) > MAX_BODY_BYTES else 0
        if self._held + size > MAX_HELD_BYTES:
            raise Overloaded(
                f"The server already has its limit of {MAX_HELD_BYTES:,} bytes of large bodies. Try again."
            )
        self._held += size
        try:
            yield
        finally:
            self._held -= size

    def _make_room_for(self, upload: _Upload) -> None:
        """Counts the upload as the latest to be heard from, and crowds out others until the total is in bounds."""
        self._forget(upload)
        self._sizes[upload] = len(upload.body)
        self._total += len(upload.body)
        while self._total > MAX_UNFINISHED_BYTES:
            stalled = next(iter(self._sizes))
            self._forget(stalled)
            if not stalled.deadline.expired():
                stalled.crowded_out = True
                stalled.deadline.reschedule(0)  # a time in the past, so its `read` times out at once

    def _forget(self, upload: _Upload) -> None:
        self._total -= self._sizes.pop(upload, 0)
