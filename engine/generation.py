"""An accepted request, as the event loop sees it."""

import asyncio
from collections.abc import AsyncGenerator, Callable

from engine.jobs import Ended, Event, Job
from engine.requests import Answer, Delta


class Generation:
    """Leaving its `with` block, or its stream, cancels whatever work is left."""

    def __init__(self, model: str, job: Job, cancel: Callable[[], None]) -> None:
        self.model, self.usage, self.choices = model, job.usage, job.sampling.n
        self.loop = asyncio.get_running_loop()
        self.ended: asyncio.Future[Ended] = self.loop.create_future()
        self._cancel = cancel
        self._unread: list[Delta] = []
        self._news = asyncio.Event()

    def receive(self, event: Event) -> None:
        if isinstance(event, Ended):
            self.ended.set_result(event)
        else:
            self._unread.append(event)
        self._news.set()

    def __enter__(self) -> "Generation":
        return self

    def __exit__(self, *_: object) -> None:
        if not self.ended.done():
            self._cancel()

    async def deltas(self) -> AsyncGenerator[list[Delta], None]:
        """All that has come since the last read, so a slow reader catches up at once. A failure is raised at the end."""
        with self:
            while self._unread or not self.ended.done():
                await self._news.wait()
                self._news.clear()
                if self._unread:
                    deltas, self._unread = self._unread, []
                    yield deltas
            if error := self.ended.result().error:
                raise error

    async def answers(self) -> list[Answer]:
        """The stream, added up."""
        answers = [Answer("", "length") for _ in range(self.choices)]
        async for deltas in self.deltas():
            for delta in deltas:
                answers[delta.choice].text += delta.text
                answers[delta.choice].finish_reason = delta.finish_reason or "length"
        return answers
