"""The one way in: a Request becomes a Generation."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from kobento.engine.compute import ComputeThread
from kobento.engine.errors import Overloaded, RequestError, UnknownModel
from kobento.engine.jobs import Ended
from kobento.engine.requests import Request
from kobento.engine.serving.generation import Deadlines, Generation, waited_too_long
from kobento.engine.serving.residency import Loader, Residency, Slot
from kobento.engine.specs import ModelSpec

if TYPE_CHECKING:
    from kobento.engine.models.model import Model


@dataclass(frozen=True)
class Policy:
    memory_bytes: int = 1 << 62  # for all models' weights
    idle_seconds: float | None = None
    park_seconds: float | None = None
    max_requests: int = 512  # waiting and running together
    deadlines: Deadlines = field(default_factory=Deadlines)


class Engine:
    def __init__(self, specs: list[ModelSpec], loader: Loader, policy: Policy) -> None:
        """The first model is the default."""
        self.slots = [Slot(spec) for spec in specs]
        self.generations: set[Generation] = set()  # that have not ended
        self.on_end: Callable[[Generation], None] = lambda _: None
        self.on_refusal: Callable[[str], None] = lambda _: None  # given the model's name
        self._policy, self._compute, self._started = policy, ComputeThread(), False
        self._residency = Residency(self.slots, loader, policy.memory_bytes)
        self._residency.when_idle(policy.idle_seconds, self._residency.unload)
        self._residency.when_idle(policy.park_seconds, self._park)

    def _park(self, slot: Slot) -> None:
        if slot.model:
            self._compute.call(slot.model.batcher, slot.model.batcher.park)

    @property
    def ready(self) -> bool:
        return self._started and self._compute.healthy

    async def start(self) -> None:
        """Load the default model."""
        async with self.using(self.slots[0]):
            self._started = True

    def find(self, name: str | None = None, route: str | None = None) -> Slot:
        for slot in self.slots:
            if name in (slot.spec.name, *slot.spec.aliases):
                return slot
        if name in (None, "", "default") or len(self.slots) == 1:
            return next((slot for slot in self.slots if route in slot.spec.routes), self.slots[0])
        served = ", ".join(slot.spec.name for slot in self.slots)
        raise UnknownModel(f"The model {name!r:.100} does not exist. This server has: {served}.", "model")

    @contextlib.asynccontextmanager
    async def using(self, slot: Slot) -> AsyncIterator["Model"]:
        model = await self._residency.acquire(slot)
        try:
            yield model
        finally:
            self._residency.release(slot)

    @contextlib.asynccontextmanager
    async def admitted(self, slot: Slot) -> AsyncIterator["Model"]:
        """`using` for a client's work: it takes a place in the queue, and has the deadline for waiting."""
        try:
            if sum(slot.users for slot in self.slots) >= (most := self._policy.max_requests):
                raise Overloaded(f"The server already has its limit of {most} requests. Try again.")
            try:
                async with asyncio.timeout(self._policy.deadlines.waiting), self.using(slot) as model:
                    yield model
            except TimeoutError:
                raise waited_too_long(self._policy.deadlines) from None
        except RequestError:
            self.on_refusal(slot.spec.name)
            raise

    async def submit(self, request: Request) -> Generation:
        """A request that can't be answered raises a RequestError here, before any of its answer exists."""
        slot, began = self.find(request.model, request.route), time.monotonic()
        async with self.admitted(slot) as model:
            job = await asyncio.to_thread(model.prepare, request)
            self._residency.hold(slot)
        batcher = model.batcher

        def stop(how: Ended) -> None:
            self._compute.call(batcher, lambda: batcher.end(job, how))

        generation = Generation(slot.spec.name, job, stop, began, self._policy.deadlines)
        generation.ended.add_done_callback(lambda _: self._finish(slot, generation))
        self.generations.add(generation)
        self._compute.submit(batcher, job, generation)
        return generation

    def _finish(self, slot: Slot, generation: Generation) -> None:
        self.generations.remove(generation)
        self._residency.release(slot)
        self.on_end(generation)
