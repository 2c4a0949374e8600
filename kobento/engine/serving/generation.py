"""A generation is an accepted request, as the event loop sees it."""

import asyncio
import time
from collections.abc import AsyncGenerator, Callable
from dataclasses import dataclass

from kobento.engine.errors import DeadlineExceeded
from kobento.engine.jobs import AnyJob, Ended, Event
from kobento.engine.requests import Delta


@dataclass(frozen=True)
class Deadlines:
    waiting: float = 300  # seconds until the first token
    generating: float = 1800  # and from then until the last


class Generation:
    """Collects a job's events for its reader. Leaving its `with` block, or its stream, cancels any remaining work."""

    def __init__(
        self, model: str, job: AnyJob, stop: Callable[[Ended], None], began: float, deadlines: Deadlines
    ) -> None:
        self.model = model
        self.usage = job.usage
        self.choices = len(job.unfinished)
        self.loop = asyncio.get_running_loop()
        self.ended: asyncio.Future[Ended] = self.loop.create_future()
        self.has_token = False
        self.stop = stop
        self._job = job
        self._began = began  # time.monotonic()
        self._deadlines = deadlines
        self._timer = self._expire(began + deadlines.waiting - time.monotonic(), waited_too_long(deadlines))
        self._unread: list[Delta] = []
        self._news = asyncio.Event()

    def _expire(self, seconds: float, error: DeadlineExceeded) -> asyncio.TimerHandle:
        """Sets a timer that stops the job with this error."""
        return self.loop.call_later(seconds, self.stop, Ended(error))

    def receive(self, event: Event) -> None:
        """Takes one of the job's events. The first token replaces the deadline for waiting with that for generating."""
        self._news.set()
        if isinstance(event, Ended):
            self._timer.cancel()
            self.ended.set_result(event)
            return
        self._unread.append(event)
        if not self.has_token:
            self.has_token = True
            seconds = self._deadlines.generating
            self._timer.cancel()
            error = DeadlineExceeded(f"The answer took longer than the limit of {seconds:g} s.")
            self._timer = self._expire(seconds, error)

    @property
    def guesses(self) -> tuple[int, int]:
        """How many guesses have been made for it, and how many of those were kept."""
        return self._job.guesses_made, self._job.guesses_kept

    @property
    def seconds_to_first_token(self) -> float | None:
        if self._job.first_token is None:
            return None
        return self._job.first_token - self._began

    @property
    def seconds_per_token(self) -> float | None:
        """The mean time that one choice took for each token after its first, or None if there were no such tokens."""
        later_tokens = self.usage.completion_tokens / self.choices - 1
        if self._job.first_token is None or later_tokens <= 0:
            return None
        return (self._job.last_token - self._job.first_token) / later_tokens

    @property
    def outcome(self) -> str:
        """How the request ended. To a reader that has left, one that hasn't ended is as good as cancelled."""
        if not self.ended.done() or self.ended.result().cancelled:
            return "cancelled"
        return "failed" if self.ended.result().error else "finished"

    def cancel(self) -> None:
        if not self.ended.done():
            self.stop(Ended(cancelled=True))

    def __enter__(self) -> "Generation":
        return self

    def __exit__(self, *_: object) -> None:
        self.cancel()

    async def deltas(self, patience: float | None = None) -> AsyncGenerator[list[Delta], None]:
        """Yields all that has come since the last read, so a slow reader catches up. A failure is raised at the end.

        If nothing comes for `patience` seconds, it yields an empty list.
        """
        with self:
            while self._unread or not self.ended.done():
                timer = self.loop.call_later(patience, self._news.set) if patience else None
                await self._news.wait()
                self._news.clear()
                if timer:
                    timer.cancel()
                if self._unread or not self.ended.done():
                    deltas = self._unread
                    self._unread = []
                    yield deltas
            if error := self.ended.result().error:
                raise error

    async def answers(self) -> list[Delta]:
        """Returns the whole stream, added up for each choice."""
        answers = [Delta(index) for index in range(self.choices)]
        async for deltas in self.deltas():
            for delta in deltas:
                answers[delta.choice].extend(delta)
        return answers


def waited_too_long(deadlines: Deadlines) -> DeadlineExceeded:
    return DeadlineExceeded(f"The request waited longer than the limit of {deadlines.waiting:g} s for its first token.")
