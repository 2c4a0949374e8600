"""This is the server's way into the engine, where a Request becomes a Generation."""

import asyncio
import contextlib
import math
import time
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING

from kobento.engine.engine import Events
from kobento.engine.errors import Overloaded, RequestError, ShuttingDown, UnknownModel, WrongKind
from kobento.engine.jobs import AnyJob, Ended
from kobento.engine.models.loading import FolderLoader
from kobento.engine.requests import AnyRequest, Request
from kobento.engine.serving.generation import Deadlines, Generation, waited_too_long
from kobento.engine.serving.preparation import Preparer
from kobento.engine.serving.residency import Residency, ServedModel
from kobento.engine.specs import ModelSpec
from kobento.runners.pooling.kinds import Kind, can_do

if TYPE_CHECKING:
    from kobento.engine.models.model import Model


IDENTIFY_SECONDS = 10
_QUERY_SIZE = 512  # a pooling request up to this size is prepared on the event loop
_NO_NAME = (None, "", "default")


@dataclass(frozen=True)
class Policy:
    idle_seconds: float | None = None
    park_seconds: float | None = None
    max_requests: int = 512  # waiting and running together
    deadlines: Deadlines = field(default_factory=Deadlines)


class AsyncEngine:
    def __init__(self, specs: list[ModelSpec], loader: FolderLoader, policy: Policy) -> None:
        """The first model is the default."""
        self.models = [ServedModel(spec) for spec in specs]
        self.generations: dict[AnyJob, Generation] = {}  # those that have not ended
        self.on_end: Callable[[Generation], None] = lambda _: None
        self.on_refusal: Callable[[str], None] = lambda _: None  # given the model's name
        self._policy = policy
        self.preparer = Preparer()
        self._started = False
        self.draining = False
        self._waits: set[asyncio.Timeout] = set()  # of the admitted requests that have no generation yet
        self._residency = Residency(self.models, loader)
        self._residency.when_idle(policy.idle_seconds, self._residency.unload_if_idle)
        self._residency.when_idle(policy.park_seconds, self._park)

    def _park(self, served: ServedModel) -> None:
        if served.model:
            served.model.engine.call(served.model.core.park)

    @property
    def healthy(self) -> bool:
        return all(served.model.engine.healthy for served in self.models if served.model)

    @property
    def ready(self) -> bool:
        return self._started and self.healthy and not self.draining

    async def start(self) -> None:
        """Loads the default model, and then starts to identify the kinds of the others."""
        async with self.using(self.models[0]):
            self._started = True
        for served in self.models[1:]:
            self._residency.identify(served)

    async def identify(self, models: list[ServedModel], seconds: float = IDENTIFY_SECONDS) -> None:
        """Waits until the kinds of these models are known, but at most `seconds`: the Hub may be slow to tell."""
        tasks = [self._residency.identify(served) for served in models if not served.kind]
        if tasks:
            await asyncio.wait(tasks, timeout=seconds)

    async def choose(self, kind: Kind, name: str | None = None, route: str | None = None) -> ServedModel:
        """Returns the model for a request, as `find` does, but among those of this kind.

        A request that names no model gets the first of the kind. One with an unknown name gets the only model of the
        kind, or raises UnknownModel if there is not exactly one.
        """
        try:
            found = self.find(name, route)
        except UnknownModel:
            await self.identify(self.models)
            suitable = self._suitable_for(kind)
            if len(suitable) != 1:
                raise
            return suitable[0]
        is_named = name not in _NO_NAME or name in (found.spec.name, *found.spec.aliases)
        if is_named or route in found.spec.routes or len(self.models) == 1:
            return found
        for served in self.models:
            await self.identify([served])
            if (served.kind or "generation") == kind:
                return served
        return next(iter(self._suitable_for(kind)), found)

    def _suitable_for(self, kind: Kind) -> list[ServedModel]:
        """Returns the models of this kind or, if there are none, the others that can do its work."""
        of_kind = [served for served in self.models if (served.kind or "generation") == kind]
        return of_kind or [served for served in self.models if served.kind and can_do(served.kind, kind)]

    def find(self, name: str | None = None, route: str | None = None, *, exactly: bool = False) -> ServedModel:
        """Returns the model with this name or alias, or raises UnknownModel.

        Unless `exactly` is set, a request that names no model gets the one that claims its route, or else the first. A
        server with only one model then answers to any name.
        """
        for served in self.models:
            if name in (served.spec.name, *served.spec.aliases):
                return served
        if not exactly and (name in _NO_NAME or len(self.models) == 1):
            return next((served for served in self.models if route in served.spec.routes), self.models[0])
        names = ", ".join(served.spec.name for served in self.models)
        raise UnknownModel(f"The model {name!r:.100} does not exist. This server has: {names}.", "model")

    @contextlib.asynccontextmanager
    async def using(self, served: ServedModel) -> AsyncIterator["Model"]:
        """Loads the model if need be, and keeps it in memory until the block ends."""
        model = await self._residency.acquire(served)
        try:
            yield model
        finally:
            self._residency.release(served)

    def check_capacity(self) -> None:
        """Raises ShuttingDown or Overloaded if the server can't take another request."""
        if self.draining:
            raise ShuttingDown
        most = self._policy.max_requests
        if sum(served.users + served.waiting for served in self.models) >= most:
            raise Overloaded(f"The server already has its limit of {most} requests. Try again.")

    @contextlib.asynccontextmanager
    async def admitted(self, served: ServedModel) -> AsyncIterator["Model"]:
        """Holds the model for a client's work. Unlike `using`, it takes a place in the queue, and has a deadline."""
        try:
            self.check_capacity()
            async with self._waiting(), self.using(served) as model:
                yield model
        except RequestError:
            self.on_refusal(served.spec.name)
            raise

    @contextlib.asynccontextmanager
    async def _waiting(self) -> AsyncIterator[None]:
        """Ends the block with an error at the deadline for waiting, or when `drain` runs out of time."""
        wait = asyncio.timeout(self._policy.deadlines.waiting)
        try:
            async with wait:
                self._waits.add(wait)
                yield
        except TimeoutError:
            if self.draining:
                raise ShuttingDown from None
            raise waited_too_long(self._policy.deadlines) from None
        finally:
            self._waits.discard(wait)

    async def reload(self, served: ServedModel) -> None:
        """Loads the model again, from its source as that is now. Raises ReloadFailed, with the cause."""
        await self._residency.reload(served)

    async def submit(self, request: AnyRequest) -> Generation:
        """Starts a request. One that can't be answered raises a RequestError here, before any of its answer exists."""
        began = time.monotonic()
        served = await self.choose(request.kind, request.model, request.route)
        if served.kind and not can_do(served.kind, request.kind):  # it isn't loaded only to say so
            self.on_refusal(served.spec.name)
            raise WrongKind(served.spec.name, served.kind, request.kind)
        async with self.admitted(served) as model:
            job = await self._prepare(model, request)
            self._residency.hold(served)
        stop = partial(model.engine.end, job)
        generation = Generation(served.spec.name, job, stop, began, self._policy.deadlines)
        self.generations[job] = generation
        generation.ended.add_done_callback(lambda _: self._finish(served, job))
        self._loop = generation.loop
        model.engine.submit(job, self._wake_loop)
        return generation

    async def _prepare(self, model: "Model", request: AnyRequest) -> AnyJob:
        prepare = partial(model.processor.prepare, request)
        if isinstance(request, Request):
            return await self.preparer.run(request.size, prepare, has_grammar=bool(request.constraint or request.tools))
        if request.size <= _QUERY_SIZE:  # it is tokenised in less time than a thread takes to wake
            return prepare()
        return await self.preparer.run(request.size, prepare)

    async def drain(self, seconds: float | None) -> None:
        """Refuses new work, and gives the rest this long to finish. What is left then ends with an error."""
        self.draining = True
        deadline = time.monotonic() + (math.inf if seconds is None else seconds)
        while self._waits or self.generations:
            if time.monotonic() >= deadline:
                for wait in self._waits:
                    if not wait.expired():
                        wait.reschedule(0)
                for generation in self.generations.values():
                    generation.stop(Ended(ShuttingDown()))
            await asyncio.sleep(0.05)

    def close(self) -> None:
        for served in self.models:
            if served.model:
                served.model.engine.close()

    def _wake_loop(self, events: Events) -> None:
        """Passes events from a compute thread to the event loop."""
        with contextlib.suppress(RuntimeError):  # the loop has closed
            self._loop.call_soon_threadsafe(self._hand_over, events)

    def _hand_over(self, events: Events) -> None:
        for job, event in events:
            self.generations[job].receive(event)

    def _finish(self, served: ServedModel, job: AnyJob) -> None:
        self._residency.release(served)
        self.on_end(self.generations.pop(job))
