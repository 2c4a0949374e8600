"""The thread that steps the models in turn, so that the event loop never waits for one."""

import asyncio
import contextlib
import logging
import queue
import threading
import time
from collections import defaultdict
from collections.abc import Callable
from typing import TYPE_CHECKING

from kobento.engine.errors import GenerationFailed
from kobento.engine.jobs import Ended, Event, Job
from kobento.engine.serving.generation import Generation

if TYPE_CHECKING:
    from kobento.engine.core import EngineCore

logger = logging.getLogger(__name__)

# A stream's tokens are handed over together until they are this many, or this old.
HELD_TOKENS = 4
HELD_SECONDS = 0.04


class Engine:
    def __init__(self) -> None:
        self._inbox: queue.SimpleQueue[tuple[EngineCore, Callable[[], None]]] = queue.SimpleQueue()
        self._active: dict[EngineCore, None] = {}
        self._readers: dict[Job, Generation] = {}
        self._undelivered: list[tuple[Job, Event]] = []
        self._delivered_at = 0.0
        self.healthy = True
        threading.Thread(target=self._run, name="kobento-compute", daemon=True).start()

    def submit(self, core: "EngineCore", job: Job, reader: Generation) -> None:
        def start() -> None:
            self._readers[job] = reader
            core.add(job)

        self.call(core, start)

    def call(self, core: "EngineCore", action: Callable[[], None]) -> None:
        """Between two steps."""
        self._inbox.put((core, action))

    def _run(self) -> None:
        while True:
            try:
                self._read_inbox()
                self._step_each()
            except Exception:  # a core contains its requests' faults, so this is a fault of the engine itself
                logger.exception("The engine failed.")
                self.healthy = False
                self._active.clear()
                self._deliver([(job, Ended(GenerationFailed("The engine failed."))) for job in self._readers])

    def _read_inbox(self) -> None:
        """Sleeps here when there is no work."""
        while not self._active or not self._inbox.empty():
            core, action = self._inbox.get()
            self._active[core] = None
            action()

    def _step_each(self) -> None:
        for core in list(self._active):
            if core.busy:
                core.step()
            self._undelivered += core.take_events()
            if not core.busy:
                del self._active[core]
            if not self._can_wait():
                events = self._undelivered
                self._undelivered = []
                self._delivered_at = time.monotonic()
                self._deliver(events)

    def _can_wait(self) -> bool:
        """Waking the event loop and the clients takes a core from the next step. A first or last token never waits."""
        events = self._undelivered
        if len(events) >= HELD_TOKENS * len(self._readers) or time.monotonic() > self._delivered_at + HELD_SECONDS:
            return False
        return all(job.usage.completion_tokens > 1 and not isinstance(event, Ended) for job, event in events)

    def _deliver(self, events: list[tuple[Job, Event]]) -> None:
        """One wake-up of the event loop for all of them."""
        by_loop: dict[asyncio.AbstractEventLoop, list[tuple[Generation, Event]]] = defaultdict(list)
        for job, event in events:
            if reader := self._readers.pop(job, None) if isinstance(event, Ended) else self._readers.get(job):
                by_loop[reader.loop].append((reader, event))
        for loop, addressed in by_loop.items():
            with contextlib.suppress(RuntimeError):  # the loop has closed
                loop.call_soon_threadsafe(_hand_over, addressed)


def _hand_over(addressed: list[tuple[Generation, Event]]) -> None:
    for reader, event in addressed:
        reader.receive(event)
