"""An engine is a core's compute thread. Any thread may hand it work; it needs no event loop.

Each core has its own, so the system shares the CPU among models, and none waits for another's step. The thread runs
only while there is work, so nothing keeps an unloaded model in memory.
"""

import logging
import os
import threading
import time
import weakref
from collections import defaultdict, deque
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from kobento.engine.errors import EngineClosed, GenerationFailed
from kobento.engine.jobs import AnyJob, Ended, Event
from kobento.operating_system import keep_to_fast_cores

if TYPE_CHECKING:
    from kobento.engine.core import EngineCore

logger = logging.getLogger(__name__)

Events = list[tuple[AnyJob, Event]]
Listener = Callable[[Events], None]  # runs on the compute thread, so it only passes the events on

# A stream's tokens are handed over together until they are this many, or this old.
HELD_TOKENS = 4
HELD_SECONDS = 0.04


class Engine:
    """Steps a core while it has jobs, and passes each job's events to its listener."""

    def __init__(self, core: "EngineCore[Any]", threads: int) -> None:
        """`threads` is how many run a step, of which the compute thread is one."""
        self.healthy = True
        self._core = core
        self._threads = threads
        self._lock = threading.RLock()  # guards the next three, so that a thread that ends leaves no action undone
        self._inbox: deque[Callable[[], None]] = deque()
        self._thread: threading.Thread | None = None
        self._closed = False
        self._listeners: dict[AnyJob, Listener] = {}
        self._undelivered: Events = []
        self._delivered_at = 0.0
        self.busy_at_fork = False  # if so, the core is in an unknown state, and the engine is closed
        _engines.add(self)

    def leave_thread_behind(self) -> None:
        """Drops the parent's thread and lock in a forked child, and closes the engine if it was busy.

        A child has none of its parent's threads, but it has the locks that they held.
        """
        self._lock = threading.RLock()
        self._thread = None
        if self._inbox or self._listeners:
            self.busy_at_fork = True
            self._closed = True

    def submit(self, job: AnyJob, listener: Listener) -> None:
        """Starts a job. The listener gets the job's deltas, and then exactly one Ended."""

        def start() -> None:
            self._listeners[job] = listener
            self._core.add(job)

        if not self.call(start):
            raise EngineClosed

    def end(self, job: AnyJob, how: Ended) -> None:
        self.call(lambda: self._core.end(job, how))

    def call(self, action: Callable[[], None]) -> bool:
        """Has the compute thread do the action between two steps. Returns whether the engine is still open to do it."""
        with self._lock:
            if self._closed:
                return False
            self._inbox.append(action)
            if not self._thread:
                self._thread = threading.Thread(target=self._run, name="kobento-compute", daemon=True)
                self._thread.start()
            return True

    def close(self) -> None:
        """Fails the jobs that are left, and waits for the thread to end."""
        with self._lock:
            self._closed = True
            thread = self._thread
        if thread and thread is not threading.current_thread():  # the garbage collector may close it from any thread
            thread.join()

    def _run(self) -> None:
        keep_to_fast_cores(self._threads)
        while self._has_work():
            try:
                while self._inbox:
                    self._inbox.popleft()()
                if self._closed:
                    self._fail_all(EngineClosed())
                else:
                    self._step()
            except Exception:  # a core contains its requests' faults, so this is a fault of the engine itself
                logger.exception("The engine failed.")
                self.healthy = False
                self._fail_all(GenerationFailed("The engine failed."))

    def _has_work(self) -> bool:
        """Whether the compute thread must go on. If not, it is forgotten, and the next `call` starts another."""
        with self._lock:
            if self._inbox or self._listeners:
                return True
            self._thread = None
            return False

    def _step(self) -> None:
        if self._core.busy:
            self._core.step()
        self._undelivered += self._core.take_events()
        if not self._can_wait():
            self._deliver()

    def _fail_all(self, error: GenerationFailed) -> None:
        self._undelivered += [(job, Ended(error)) for job in self._listeners]
        self._deliver()

    def _can_wait(self) -> bool:
        """Whether the undelivered events may wait for another step.

        Waking the readers takes a core from the next step. A first or last token never waits.
        """
        events = self._undelivered
        if len(events) >= HELD_TOKENS * len(self._listeners) or time.monotonic() > self._delivered_at + HELD_SECONDS:
            return False
        return all(job.usage.completion_tokens > 1 and not isinstance(event, Ended) for job, event in events)

    def _deliver(self) -> None:
        """Passes the undelivered events on. Each listener is woken once for all its jobs."""
        by_listener: dict[Listener, Events] = defaultdict(list)
        for job, event in self._undelivered:
            listener = self._listeners.pop(job, None) if isinstance(event, Ended) else self._listeners.get(job)
            if listener:
                by_listener[listener].append((job, event))
        self._undelivered = []
        self._delivered_at = time.monotonic()
        for listener, events in by_listener.items():
            listener(events)


_engines: weakref.WeakSet[Engine] = weakref.WeakSet()


def _after_fork() -> None:
    for engine in _engines:
        engine.leave_thread_behind()


os.register_at_fork(after_in_child=_after_fork)
