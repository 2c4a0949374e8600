"""Which models are in memory. They load on first use, and leave when idle or when another needs the room.

All state here belongs to the event loop. Only fetching and loading run in threads.
"""

import asyncio
import contextlib
import contextvars
import gc
import logging
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, TypeVar

from kobento import load_progress
from kobento.engine.errors import ModelUnavailable, ReloadFailed
from kobento.engine.models.loading import FolderLoader, NoRoom, Sizes, check_room
from kobento.engine.serving.causes import cause_of, public_cause
from kobento.engine.specs import ModelSpec
from kobento.errors import ModelError
from kobento.runners.pooling.kinds import Kind

if TYPE_CHECKING:
    from kobento.engine.models.model import Model

logger = logging.getLogger(__name__)

Result = TypeVar("Result")

WAIT_FOR_ROOM_SECONDS = 120
_MANY_MODULES = 100  # torch and transformers have thousands


@dataclass(eq=False)
class ServedModel:
    spec: ModelSpec
    model: "Model | None" = None
    loading: "asyncio.Task[None] | None" = None
    progress: load_progress.LoadProgress | None = None  # while it is loading
    sizes: Sizes = field(default_factory=dict)  # while it is loaded
    kind: Kind | None = None  # once its files have been seen
    survey: "asyncio.Task[None] | None" = None  # that looks at them, until it has failed
    facts: dict[str, Any] = field(default_factory=dict)  # from its last load
    users: int = 0
    last_used: float = 0
    timers: list[asyncio.TimerHandle] = field(default_factory=list)


class Residency:
    def __init__(self, models: list[ServedModel], loader: FolderLoader, budget_bytes: int) -> None:
        self._models = models
        self._loader = loader
        self._budget = budget_bytes
        self._idle_actions: list[tuple[float, Callable[[ServedModel], None]]] = []
        self._one_load = asyncio.Lock()  # so that two loads never count on the same room
        self._released = asyncio.Event()

    def when_idle(self, seconds: float | None, action: Callable[[ServedModel], None]) -> None:
        if seconds is not None:
            self._idle_actions.append((seconds, action))

    def hold(self, served: ServedModel) -> None:
        served.users += 1

    async def acquire(self, served: ServedModel) -> "Model":
        """The model stays loaded until `release`. If it can't load, the error's cause says why."""
        self.hold(served)
        try:
            if served.model is None:
                served.loading = served.loading or asyncio.create_task(self._load(served))
                await asyncio.shield(served.loading)  # others may be waiting for the same load
            assert served.model is not None
            return served.model
        except BaseException:
            self.release(served)
            raise

    def survey(self, served: ServedModel) -> "asyncio.Task[None]":
        """Finds its kind without loading it. A source that can't be read has none, and its load will say why."""

        async def look() -> None:
            try:
                found = await _in_thread(lambda: self._loader.kind_of(served.spec))
                served.kind = served.kind or found
            except Exception:
                served.survey = None

        served.survey = served.survey or asyncio.create_task(look())
        return served.survey

    async def reload(self, served: ServedModel, still_wanted: Callable[[], bool]) -> None:
        """Whoever has the old model keeps it. It stays for all if the new one fails, or is then no longer wanted."""
        self.hold(served)
        try:
            while served.loading:  # it may have read the files before they changed
                await asyncio.wait([served.loading])
            served.loading = asyncio.create_task(self._load(served, still_wanted))
            await asyncio.shield(served.loading)
        except ModelUnavailable as error:
            cause = public_cause(error.__cause__, served.spec)
            raise ReloadFailed(f"The model {served.spec.name!r} stays as it was. {cause}", "model") from error
        finally:
            self.release(served)

    def release(self, served: ServedModel) -> None:
        served.users -= 1
        served.last_used = time.monotonic()
        self._released.set()
        self._restart_timers(served)

    def _restart_timers(self, served: ServedModel) -> None:
        for timer in served.timers:
            timer.cancel()
        served.timers = [asyncio.get_running_loop().call_later(after, act, served) for after, act in self._idle_actions]

    async def _load(self, served: ServedModel, still_wanted: Callable[[], bool] | None = None) -> None:
        spec, modules = served.spec, len(sys.modules)
        served.progress = load_progress.LoadProgress()
        load_progress.current.set(served.progress)
        try:
            located = await _in_thread(lambda: self._loader.locate(spec, verify=still_wanted is not None))
            check_room(located.sizes, self._budget)
            check_room(served.sizes | located.sizes, self._budget, ", counting the old ones")
            load_progress.begin("waiting for room")
            async with self._one_load:
                await self._make_room(located.sizes)
                load_progress.begin("reading its weights")
                model, sizes = await _in_thread(lambda: self._loader.load(spec, located))
                if still_wanted and not still_wanted():
                    raise ModelError("Its files changed while they were read.")
                served.model, served.sizes = model, sizes
                served.facts, served.kind = model.facts(), model.kind
            self._restart_timers(served)
        except Exception as error:
            logger.error("The model %r can't be loaded from %s. %s", spec.name, spec.source, cause_of(error))
            told = public_cause(error, spec)
            raise ModelUnavailable(f"The model {spec.name!r} can't be loaded. {told}", "model") from error
        finally:
            served.loading = served.progress = None
            if len(sys.modules) > modules + _MANY_MODULES:
                gc.freeze()  # they stay for good, and each full collection would hold up every thread to scan them

    async def _make_room(self, sizes: Sizes) -> None:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(WAIT_FOR_ROOM_SECONDS):
                while sum((self._sizes_in_use() | sizes).values()) > self._budget:
                    if idle := [served for served in self._models if served.model and not served.users]:
                        self.unload(min(idle, key=lambda served: served.last_used))
                    else:
                        self._released.clear()
                        await self._released.wait()
                return
        raise NoRoom(sum(sizes.values()), self._budget, ", and the models that hold the rest are busy")

    def unload(self, served: ServedModel) -> None:
        if served.model and not served.users:
            served.model, served.sizes = None, {}  # no cycle holds it, so this frees it
            logger.info("Unloaded %s.", served.spec.name)

    def _sizes_in_use(self) -> Sizes:
        return {key: size for served in self._models for key, size in served.sizes.items()}


async def _in_thread(function: Callable[[], Result]) -> Result:
    """In a daemon thread, unlike `asyncio.to_thread`, so that a long download doesn't hold up a shutdown."""
    future: Future[Result] = Future()
    future.set_running_or_notify_cancel()

    def run() -> None:
        try:
            future.set_result(function())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=contextvars.copy_context().run, args=[run], name="kobento-loader", daemon=True).start()
    return await asyncio.wrap_future(future)
