"""The one way in: a Request becomes a Generation."""

import asyncio
import contextlib
from collections.abc import AsyncIterator
from typing import TYPE_CHECKING

from engine.compute import ComputeThread
from engine.errors import UnknownModel
from engine.generation import Generation
from engine.requests import Request
from engine.residency import Loader, Residency, Slot
from engine.specs import ModelSpec

if TYPE_CHECKING:
    from engine.model import Model


class Engine:
    def __init__(self, specs: list[ModelSpec], loader: Loader, budget_bytes: int, idle_seconds: float | None) -> None:
        """The first model is the default."""
        self.slots = [Slot(spec) for spec in specs]
        self._residency = Residency(self.slots, loader, budget_bytes, idle_seconds)
        self._compute = ComputeThread()
        self._started = False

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

    async def submit(self, request: Request) -> Generation:
        """A request that can't be answered raises a RequestError here, before any of its answer exists."""
        slot = self.find(request.model, request.route)
        model = await self._residency.acquire(slot)
        try:
            job = await asyncio.to_thread(model.prepare, request)
        except BaseException:
            self._residency.release(slot)
            raise
        generation = self._compute.submit(slot.spec.name, model.batcher, job)
        generation.ended.add_done_callback(lambda _: self._residency.release(slot))
        return generation
