"""The work that a part of the page is doing for each visitor."""

import asyncio
import copy
from collections.abc import AsyncIterator, Coroutine, Iterator
from contextlib import contextmanager
from typing import Any

import gradio as gr

from kobento.engine.errors import RequestError
from kobento.engine.serving.async_engine import AsyncEngine
from kobento.server.ui.transcript import html

REFRESH_SECONDS = 0.1  # Gradio's work for an update costs more than a token does

Updates = dict[Any, Any]  # by component


class Tasks:
    """Gradio's own cancelling leaves a page as it was. Here the event outlives its task, and shows how that ended."""

    def __init__(self) -> None:
        self._latest: dict[str | None, asyncio.Task[Any]] = {}

    @contextmanager
    def run(self, visit: gr.Request, work: Coroutine[Any, Any, Any]) -> Iterator[asyncio.Task[Any]]:
        """In place of what the visitor was doing."""
        self.abandon(visit)
        task = self._latest[visit.session_hash] = asyncio.create_task(work)
        try:
            yield task
        finally:
            if self.is_wanted(visit, task):
                self.abandon(visit)

    def stop(self, visit: gr.Request) -> None:
        if task := self._latest.get(visit.session_hash):
            task.cancel()

    def abandon(self, visit: gr.Request) -> None:
        self.stop(visit)
        self._latest.pop(visit.session_hash, None)

    def is_wanted(self, visit: gr.Request, task: asyncio.Task[Any]) -> bool:
        return self._latest.get(visit.session_hash) is task


class Shown:
    """Each update of a component costs the browser time, and undoes what the visitor did to it meanwhile."""

    def __init__(self) -> None:
        self._sent: Updates = {}

    def changes(self, updates: Updates) -> Updates:
        new = {component: update for component, update in updates.items() if self._sent.get(component) != update}
        self._sent |= {component: copy.copy(update) for component, update in new.items()}  # Gradio empties an update
        return new


async def refreshes(task: asyncio.Task[Any]) -> AsyncIterator[None]:
    """Until it is done."""
    while not (await asyncio.wait([task], timeout=REFRESH_SECONDS))[0]:
        yield


def waiting_notice(engine: AsyncEngine, names: list[str]) -> str:
    loading = {served.spec.name: served.progress for served in engine.models if served.progress}
    return html.waiting({name: loading[name] for name in names if name in loading})


def closing_notice(task: asyncio.Task[Any]) -> str:
    try:
        task.result()
    except RequestError as error:
        return html.error(str(error))
    except asyncio.CancelledError:
        pass
    return ""
