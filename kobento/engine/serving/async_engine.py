"""The server's way in: a Request becomes a Generation."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING

from kobento.engine.engine import Engine, Events
from kobento.engine.errors import Overloaded, RequestError, UnknownModel
from kobento.engine.jobs import Job
from kobento.engine.models.loading import FolderLoader
from kobento.engine.requests import Request
from kobento.engine.serving.generation import Deadlines, Generation, waited_too_long
from kobento.engine.serving.residency import Residency, ServedModel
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


class AsyncEngine:
    def __init__(self, specs: list[ModelSpec], loader: FolderLoader, policy: Policy) -> None:
        """The first model is the default."""
        self.models = [ServedModel(spec) for spec in specs]
        self.generations: dict[Job, Generation] = {}  # that have not ended
        self.on_end: Callable[[Generation], None] = lambda _: None
        self.on_refusal: Callable[[str], None] = lambda _: None  # given the model's name
        self._policy = policy
        self._engine = Engine()
        self._started = False
        self._residency = Residency(self.models, loader, policy.memory_bytes)
        self._residency.when_idle(policy.idle_seconds, self._residency.unload)
        self._residency.when_idle(policy.park_seconds, self._park)

    def _park(self, served: ServedModel) -> None:
        if served.model:
            self._engine.call(served.model.core, served.model.core.park)

    @property
    def ready(self) -> bool:
        return self._started and self._engine.healthy

    async def start(self) -> None:
        """Load the default model."""
        async with self.using(self.models[0]):
            self._started = True

    def find(self, name: str | None = None, route: str | None = None, *, exactly: bool = False) -> ServedModel:
        for served in self.models:
            if name in (served.spec.name, *served.spec.aliases):
                return served
        if not exactly and (name in (None, "", "default") or len(self.models) == 1):
            return next((served for served in self.models if route in served.spec.routes), self.models[0])
        names = ", ".join(served.spec.name for served in self.models)
        raise UnknownModel(f"The model {name!r:.100} does not exist. This server has: {names}.", "model")

    @contextlib.asynccontextmanager
    async def using(self, served: ServedModel) -> AsyncIterator["Model"]:
        model = await self._residency.acquire(served)
        try:
            yield model
        finally:
            self._residency.release(served)

    def check_capacity(self) -> None:
        if sum(served.users for served in self.models) >= (most := self._policy.max_requests):
            raise Overloaded(f"The server already has its limit of {most} requests. Try again.")

    @contextlib.asynccontextmanager
    async def admitted(self, served: ServedModel) -> AsyncIterator["Model"]:
        """`using` for a client's work: it takes a place in the queue, and has the deadline for waiting."""
        try:
            self.check_capacity()
            try:
                async with asyncio.timeout(self._policy.deadlines.waiting), self.using(served) as model:
                    yield model
            except TimeoutError:
                raise waited_too_long(self._policy.deadlines) from None
        except RequestError:
            self.on_refusal(served.spec.name)
            raise

    async def reload(self, served: ServedModel, still_wanted: Callable[[], bool] = lambda: True) -> None:
        """From its source as that is now. Raises ReloadFailed, with the cause."""
        await self._residency.reload(served, still_wanted)

    async def submit(self, request: Request) -> Generation:
        """A request that can't be answered raises a RequestError here, before any of its answer exists."""
        served = self.find(request.model, request.route)
        began = time.monotonic()
        async with self.admitted(served) as model:
            job = await asyncio.to_thread(model.inputs.prepare, request)
            self._residency.hold(served)
        stop = partial(self._engine.end, model.core, job)
        generation = self.generations[job] = Generation(served.spec.name, job, stop, began, self._policy.deadlines)
        generation.ended.add_done_callback(lambda _: self._finish(served, job))
        self._loop = generation.loop
        self._engine.submit(model.core, job, self._wake_loop)
        return generation

    def close(self) -> None:
        self._engine.close()

    def _wake_loop(self, events: Events) -> None:
        with contextlib.suppress(RuntimeError):  # the loop has closed
            self._loop.call_soon_threadsafe(self._hand_over, events)

    def _hand_over(self, events: Events) -> None:
        for job, event in events:
            self.generations[job].receive(event)

    def _finish(self, served: ServedModel, job: Job) -> None:
        self._residency.release(served)
        self.on_end(self.generations.pop(job))
