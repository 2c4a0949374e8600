"""This module tracks the work that a part of the page is doing for each visitor."""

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

Updates = dict[Any, Any]  # each component's new value or properties


class Tasks:
    """This holds each visitor's latest task.

    Gradio's own cancelling leaves a page as it was. Here the event outlives its task, and shows how that ended.
    """

    def __init__(self) -> None:
        self._latest: dict[str | None, asyncio.Task[Any]] = {}

    @contextmanager
    def run(self, visit: gr.Request, work: Coroutine[Any, Any, Any]) -> Iterator[asyncio.Task[Any]]:
        """Runs the work as a task, in place of what the visitor was doing, and cancels it when the block ends."""
        self.abandon(visit)
        task = asyncio.create_task(work)
        self._latest[visit.session_hash] = task
        try:
            yield task
        finally:
            if self.is_wanted(visit, task):
                self.abandon(visit)

    def stop(self, visit: gr.Request) -> None:
        """Cancels the visitor's task. It is still wanted, so its event shows how it ended."""
        if task := self._latest.get(visit.session_hash):
            task.cancel()

    def abandon(self, visit: gr.Request) -> None:
        """Cancels the visitor's task and forgets it, so that it is no longer wanted."""
        self.stop(visit)
        self._latest.pop(visit.session_hash, None)

    def is_wanted(self, visit: gr.Request, task: asyncio.Task[Any]) -> bool:
        """Whether the task is still the visitor's latest, and has not been abandoned."""
        return self._latest.get(visit.session_hash) is task


class Shown:
    """This remembers the updates that were sent, so that none is repeated.

    Each update of a component costs the browser time, and undoes what the visitor did to it meanwhile.
    """

    def __init__(self) -> None:
        self._sent: Updates = {}

    def changes(self, updates: Updates) -> Updates:
        """Returns the updates that differ from the last ones sent, and notes them as sent."""
        new = {component: update for component, update in updates.items() if self._sent.get(component) != update}
        self._sent |= {component: copy.copy(update) for component, update in new.items()}  # Gradio empties an update
        return new


async def refreshes(task: asyncio.Task[Any]) -> AsyncIterator[None]:
    """Yields every REFRESH_SECONDS until the task is done."""
    while True:
        done, _ = await asyncio.wait([task], timeout=REFRESH_SECONDS)
        if done:
            return
        yield


def waiting_notice(engine: AsyncEngine, names: list[str]) -> str:
    """Returns HTML with the progress of those named models that are loading, or else a plain note to wait."""
    loading = {served.spec.name: served.progress for served in engine.models if served.progress}
    return html.waiting({name: loading[name] for name in names if name in loading})


def closing_notice(task: asyncio.Task[Any]) -> str:
    """Returns HTML with the finished task's RequestError, or nothing if it succeeded or was cancelled."""
    try:
        task.result()
    except RequestError as error:
        return html.error(str(error))
    except asyncio.CancelledError:
        pass
    return ""
