"""The thread that steps the models in turn, so that the event loop never waits for one."""

import asyncio
import contextlib
import logging
import queue
import threading
from collections import defaultdict
from typing import TYPE_CHECKING

from engine.errors import GenerationFailed
from engine.generation import Generation
from engine.jobs import Ended, Event, Job

if TYPE_CHECKING:
    from engine.batcher import Batcher

logger = logging.getLogger(__name__)


class ComputeThread:
    def __init__(self) -> None:
        # A job comes with its Generation to start, and with an Ended to stop.
        self._inbox: queue.SimpleQueue[tuple[Batcher, Job, Generation | Ended]] = queue.SimpleQueue()
        self._active: dict[Batcher, None] = {}
        self._readers: dict[Job, Generation] = {}
        self.healthy = True
        threading.Thread(target=self._run, name="kobento-compute", daemon=True).start()

    def submit(self, model: str, batcher: "Batcher", job: Job) -> Generation:
        generation = Generation(model, job, cancel=lambda: self._inbox.put((batcher, job, Ended(cancelled=True))))
        self._inbox.put((batcher, job, generation))
        return generation

    def _run(self) -> None:
        while True:
            try:
                self._read_inbox()
                self._step_each()
            except Exception:  # a batcher contains its requests' faults, so this is a fault of the engine itself
                logger.exception("The engine failed.")
                self.healthy = False
                self._active.clear()
                self._deliver([(job, Ended(GenerationFailed("The engine failed."))) for job in self._readers])

    def _read_inbox(self) -> None:
        """Sleeps here when there is no work."""
        while not self._active or not self._inbox.empty():
            self._take(*self._inbox.get())

    def _take(self, batcher: "Batcher", job: Job, message: Generation | Ended) -> None:
        self._active[batcher] = None
        if isinstance(message, Ended):
            batcher.end(job, message)
        else:
            self._readers[job] = message
            batcher.add(job)

    def _step_each(self) -> None:
        for batcher in list(self._active):
            if batcher.busy:
                batcher.step()
            self._deliver(batcher.take_events())
            if not batcher.busy:
                del self._active[batcher]

    def _deliver(self, events: list[tuple[Job, Event]]) -> None:
        """One wake-up of the event loop for the whole step."""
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
