"""This module reads bodies, within limits on the size of each, on its time, and on all that are unfinished."""

import asyncio
from dataclasses import dataclass, field

from starlette.requests import Request

from kobento.engine.errors import Overloaded
from kobento.protocol.errors import BodyTooLarge, BodyTooSlow
from kobento.protocol.json_body import MAX_BODY_BYTES

BODY_SECONDS = 60
MAX_UNFINISHED_BYTES = 16 * MAX_BODY_BYTES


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

    async def read(self, request: Request) -> bytes:
        """Returns the whole body, or raises BodyTooLarge, BodyTooSlow or Overloaded."""
        _check_size(int(request.headers.get("content-length", 0)))
        upload = _Upload(asyncio.timeout(self._seconds))
        try:
            async with upload.deadline:
                async for piece in request.stream():
                    upload.body += piece
                    _check_size(len(upload.body))
                    self._make_room_for(upload)
        except TimeoutError:
            if upload.crowded_out:
                raise Overloaded(
                    f"The server already has its limit of {MAX_UNFINISHED_BYTES:,} bytes of unfinished bodies. "
                    "Try again."
                ) from None
            raise BodyTooSlow(f"The request's body took longer than the limit of {self._seconds:g} s.") from None
        else:
            return bytes(upload.body)
        finally:
            self._forget(upload)
            upload.body.clear()  # an error's traceback would keep it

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


def _check_size(size: int) -> None:
    if size > MAX_BODY_BYTES:
        raise BodyTooLarge(f"The request's body is larger than the limit of {MAX_BODY_BYTES:,} bytes.")
