"""The compute thread, which steps each busy model in turn. Any thread may hand it work; it needs no event loop."""

import logging
import queue
import threading
import time
from collections import defaultdict
from collections.abc import Callable
from typing import TYPE_CHECKING

from kobento.engine.errors import EngineClosed, GenerationFailed
from kobento.engine.jobs import Ended, Event, Job

if TYPE_CHECKING:
    from kobento.engine.core import EngineCore

logger = logging.getLogger(__name__)

Events = list[tuple[Job, Event]]
Listener = Callable[[Events], None]  # runs on the compute thread, so it only passes the events on

# A stream's tokens are handed over together until they are this many, or this old.
HELD_TOKENS = 4
HELD_SECONDS = 0.04


class Engine:
    def __init__(self) -> None:
        self.healthy = True
        self._inbox: queue.SimpleQueue[tuple[EngineCore, Callable[[], None]] | None] = queue.SimpleQueue()
        self._closing = threading.Lock()  # no job may enter the inbox behind the None that ends the thread
        self._closed = False
        self._active: dict[EngineCore, None] = {}
        self._listeners: dict[Job, Listener] = {}
        self._undelivered: Events = []
        self._delivered_at = 0.0
        self._thread = threading.Thread(target=self._run, name="kobento-compute", daemon=True)
        self._thread.start()

    def submit(self, core: "EngineCore", job: Job, listener: Listener) -> None:
        """The listener gets the job's deltas, and then exactly one Ended."""

        def start() -> None:
            self._listeners[job] = listener
            core.add(job)

        if not self.call(core, start):
            raise EngineClosed

    def end(self, core: "EngineCore", job: Job, how: Ended) -> None:
        self.call(core, lambda: core.end(job, how))

    def call(self, core: "EngineCore", action: Callable[[], None]) -> bool:
        """Between two steps. Returns whether the engine is still there to do it."""
        with self._closing:
            if not self._closed:
                self._inbox.put((core, action))
            return not self._closed

    def close(self) -> None:
        """Fails the jobs that are left, and ends the thread."""
        with self._closing:
            self._closed = True
            self._inbox.put(None)
        if threading.current_thread() is not self._thread:  # the garbage collector may close it from any thread
            self._thread.join()

    def _run(self) -> None:
        while True:
            try:
                if not self._read_inbox():
                    self._fail_all(EngineClosed())
                    return
                self._step_each()
            except Exception:  # a core contains its requests' faults, so this is a fault of the engine itself
                logger.exception("The engine failed.")
                self.healthy = False
                self._fail_all(GenerationFailed("The engine failed."))

    def _read_inbox(self) -> bool:
        """Sleeps here when there is no work. Returns False once the engine is closed."""
        while not self._active or not self._inbox.empty():
            if (message := self._inbox.get()) is None:
                return False
            core, action = message
            self._active[core] = None
            action()
        return True

    def _step_each(self) -> None:
        for core in list(self._active):
            if core.busy:
                core.step()
            self._undelivered += core.take_events()
            if not core.busy:
                del self._active[core]
            if not self._can_wait():
                self._deliver()

    def _fail_all(self, error: GenerationFailed) -> None:
        self._active.clear()
        self._undelivered += [(job, Ended(error)) for job in self._listeners]
        self._deliver()

    def _can_wait(self) -> bool:
        """Waking the readers takes a core from the next step. A first or last token never waits."""
        events = self._undelivered
        if len(events) >= HELD_TOKENS * len(self._listeners) or time.monotonic() > self._delivered_at + HELD_SECONDS:
            return False
        return all(job.usage.completion_tokens > 1 and not isinstance(event, Ended) for job, event in events)

    def _deliver(self) -> None:
        """Each listener is woken once for all its jobs."""
        by_listener: dict[Listener, Events] = defaultdict(list)
        for job, event in self._undelivered:
            if listener := self._listeners.pop(job, None) if isinstance(event, Ended) else self._listeners.get(job):
                by_listener[listener].append((job, event))
        self._undelivered = []
        self._delivered_at = time.monotonic()
        for listener, events in by_listener.items():
            listener(events)
