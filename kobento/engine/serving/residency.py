"""Decides which models are in memory. They load on first use, and leave when idle or when another needs the room.

A busy model that must leave is drained: its running requests finish, and new ones wait until the other has its room.
They then load it again, so two models that don't fit together take turns. The 4-bit copies with which models guess have
only the memory that is left over, so they are the first to go.

All state here belongs to the event loop. Only fetching and loading run in threads.
"""

import asyncio
import contextvars
import gc
import logging
import sys
import threading
import time
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from kobento import load_progress
from kobento.engine.errors import ModelUnavailable, ReloadFailed
from kobento.engine.models.loading import FolderLoader, Located
from kobento.engine.models.memory import Size, Sizes, total_bytes, weight_bytes
from kobento.engine.serving.causes import cause_of, public_cause
from kobento.engine.specs import ModelSpec
from kobento.runners.base import KVDemand
from kobento.runners.pooling.kinds import Kind

if TYPE_CHECKING:
    from kobento.engine.models.model import Model
    from kobento.runners.cpu.drafting.copy import DraftCopy

logger = logging.getLogger(__name__)

Result = TypeVar("Result")

_MANY_MODULES = 100  # a load that imports more has brought in a library such as torch, which has thousands


@dataclass(eq=False)
class ServedModel:
    """Holds the state of one of the server's models, whether or not it is loaded."""

    spec: ModelSpec
    model: "Model | None" = None
    loading: "asyncio.Task[None] | None" = None
    progress: load_progress.LoadProgress | None = None  # while it is loading
    sizes: Sizes = field(default_factory=dict)  # while it is loaded
    reserved: Sizes = field(default_factory=dict)  # for the load that is under way
    kind: Kind | None = None  # once its files have been seen
    identifying: "asyncio.Task[None] | None" = None  # the task that finds `kind`; one that fails is dropped
    facts: dict[str, Any] = field(default_factory=dict)  # from its last load
    path: Path | None = None  # of the weights of its last load
    users: int = 0  # those who have the model, or get it when its load ends
    waiting: int = 0  # requests that wait for it to stop draining, and reloads
    draining: bool = False
    last_used: float = 0
    timers: list[asyncio.TimerHandle] = field(default_factory=list)


class _NoLongerWanted(Exception):
    """Nobody is left who waits for a load."""


class Residency:
    def __init__(self, models: list[ServedModel], loader: FolderLoader) -> None:
        self._models = models
        self._loader = loader
        self._budget = loader.budget
        self._idle_actions: list[tuple[float, Callable[[ServedModel], None]]] = []
        self._first_in_line = asyncio.Lock()  # among the loads that need busy models to leave
        self._changed = asyncio.Event()
        self._copies: weakref.WeakSet[DraftCopy] = weakref.WeakSet()  # those that have room

    def when_idle(self, seconds: float | None, action: Callable[[ServedModel], None]) -> None:
        """Has the action called for a model that long after it was last loaded or released. None means never."""
        if seconds is not None:
            self._idle_actions.append((seconds, action))

    def hold(self, served: ServedModel) -> None:
        """Counts one more user of the model, which keeps it loaded until `release`."""
        served.users += 1

    async def acquire(self, served: ServedModel) -> "Model":
        """Returns the model, which stays loaded until `release`. If it can't load, the error's cause says why."""
        served.waiting += 1
        try:
            while served.draining:
                await self._changed.wait()
        finally:
            served.waiting -= 1
        self.hold(served)
        try:
            while served.model is None:  # it may join a load just as that is given up
                served.loading = served.loading or asyncio.create_task(self._load(served))
                await asyncio.shield(served.loading)  # others may be waiting for the same load
            return served.model
        except BaseException:
            self.release(served)
            raise

    def identify(self, served: ServedModel) -> "asyncio.Task[None]":
        """Returns the task that finds the model's kind without loading it, and starts one if there is none.

        A source that can't be read is left without a kind, and its load will say why.
        """

        async def find_kind() -> None:
            try:
                found = await _in_thread(lambda: self._loader.kind_of(served.spec))
                served.kind = served.kind or found
            except Exception:
                served.identifying = None

        served.identifying = served.identifying or asyncio.create_task(find_kind())
        return served.identifying

    async def reload(self, served: ServedModel) -> None:
        """Loads the model again. Whoever has the old one keeps it, and it stays for all if the new one fails."""
        served.waiting += 1
        try:
            while served.loading:  # it may have read the files before they changed
                await asyncio.wait([served.loading])
            served.loading = asyncio.create_task(self._load(served, reloading=True))
            await asyncio.shield(served.loading)
        except ModelUnavailable as error:
            cause = public_cause(error.__cause__, served.spec)
            outcome = "stays as it was" if served.model else "is not loaded"
            raise ReloadFailed(f"The model {served.spec.name!r} {outcome}. {cause}", "model") from error
        finally:
            served.waiting -= 1
            self._announce_change()
            self._restart_timers(served)

    def release(self, served: ServedModel) -> None:
        served.users -= 1
        self._announce_change()
        self._restart_timers(served)

    def _announce_change(self) -> None:
        self._changed.set()  # which wakes all who are waiting now
        self._changed.clear()

    def _restart_timers(self, served: ServedModel) -> None:
        served.last_used = time.monotonic()
        for timer in served.timers:
            timer.cancel()
        served.timers = [
            asyncio.get_running_loop().call_later(seconds, action, served) for seconds, action in self._idle_actions
        ]

    async def _load(self, served: ServedModel, reloading: bool = False) -> None:
        spec = served.spec
        modules_before = len(sys.modules)
        loop = asyncio.get_running_loop()
        served.progress = load_progress.LoadProgress()
        load_progress.current.set(served.progress)

        def make_room(located: Located, demand: KVDemand) -> int:
            load_progress.begin("waiting for room")
            return asyncio.run_coroutine_threadsafe(self._allot(served, located, demand), loop).result()

        try:
            model = await _in_thread(lambda: self._loader.open(spec, reloading=reloading, make_room=make_room))
            earlier_path = served.path
            served.path = model.plan.path
            served.model = model
            served.sizes = served.reserved
            served.facts = model.facts()
            served.kind = model.kind
            self._restart_timers(served)
            if earlier_path and all(other.path != earlier_path for other in self._models):
                loop.run_in_executor(None, self._loader.forget, earlier_path)  # such as a run's earlier checkpoint
        except _NoLongerWanted:
            logger.info("%s is not loaded, since its requests ended while it waited for room.", spec.name)
        except Exception as error:
            logger.error("The model %r can't be loaded from %s. %s", spec.name, spec.source, cause_of(error))
            cause = public_cause(error, spec)
            raise ModelUnavailable(f"The model {spec.name!r} can't be loaded. {cause}", "model") from error
        finally:
            served.loading = None
            served.progress = None
            served.reserved = {}
            self._fit_copies()
            self._announce_change()
            if len(sys.modules) > modules_before + _MANY_MODULES:
                # The new modules stay for good, and each full collection would hold up every thread to scan them.
                gc.freeze()

    async def _allot(self, served: ServedModel, located: Located, demand: KVDemand) -> int:
        """Chooses the size of the model's KV cache, and returns it once there is room for that and the weights."""
        served.reserved = {}  # of an earlier attempt
        self._budget.check(located.sizes)
        self._budget.check(served.sizes | located.sizes, ", counting the old ones")
        others: Sizes = {}
        for other in self._models:
            if other is not served:
                others |= other.sizes | other.reserved
        if shared_base := (others | served.sizes).get(located.plan.identity):
            kv_bytes = shared_base.working
        else:
            kv_bytes = self._budget.kv_share(demand, located.sizes, others)
        await self._reserve(served, located.with_kv_cache(min(kv_bytes, self._budget.kv_cache or kv_bytes)))
        return kv_bytes

    async def _reserve(self, served: ServedModel, sizes: Sizes) -> None:
        """Waits until there is room for these sizes, and reserves it.

        A load that needs no busy model to leave goes ahead of those that do.
        """
        if self._take_room(served, sizes):
            return
        async with self._first_in_line:
            try:
                while not self._take_room(served, sizes):
                    if not (served.users or served.waiting):
                        raise _NoLongerWanted
                    for other in self._in_the_way(served, sizes):
                        other.draining = True
                    await self._changed.wait()
            finally:
                for other in self._models:
                    other.draining = False
                self._announce_change()

    def _take_room(self, served: ServedModel, sizes: Sizes) -> bool:
        """Reserves the room if it is free or only idle models are in the way, and returns whether it did."""
        in_the_way = self._in_the_way(served, sizes)
        fits_once_they_leave = self._fits(self._claimed(served, sizes), served.sizes | sizes)
        if not fits_once_they_leave or any(other.users for other in in_the_way):
            return False
        for other in in_the_way:
            self._unload(other)
        served.reserved = sizes
        self._fit_copies()
        return True

    def _fit_copies(self) -> None:
        """Starts the 4-bit copies that fit beside all else, and drops the rest. Recently used models go first."""
        taken: Sizes = {}
        for served in self._models:
            taken |= served.sizes | served.reserved
        fitting = []
        for served in sorted(self._models, key=lambda served: served.last_used, reverse=True):
            copy = served.model.base.draft_copy if served.model else None
            if copy and self._budget.holds(taken | {copy: Size(copy.size)}):
                taken[copy] = Size(copy.size)
                fitting.append(copy)
        for copy in set(self._copies).difference(fitting):
            copy.drop()
        for copy in fitting:
            copy.make()
        self._copies = weakref.WeakSet(fitting)

    def _in_the_way(self, served: ServedModel, sizes: Sizes) -> list[ServedModel]:
        """Returns the loaded models that don't fit beside these sizes. Busy and recently used ones stay first."""
        staying = self._claimed(served, sizes)
        loaded = [other for other in self._models if other.model and other is not served]
        loaded.sort(key=lambda other: (not other.draining, other.users > 0, other.last_used), reverse=True)
        leaving = []
        for other in loaded:
            if self._fits(staying | other.sizes, served.sizes | sizes):
                staying |= other.sizes
            else:
                leaving.append(other)
        return leaving

    def _claimed(self, served: ServedModel, sizes: Sizes) -> Sizes:
        """Returns what no unloading frees: these sizes, those that they replace, and those of other loads."""
        reserved = {key: size for other in self._models for key, size in other.reserved.items()}
        return sizes | served.sizes | reserved

    def _fits(self, sizes: Sizes, of_the_load: Sizes) -> bool:
        """Whether all of `sizes` fit in the budget.

        `of_the_load` are the old and new sizes of the model that is loading. A reload has two KV caches for a while, so
        the budget stretches to hold those alone.
        """
        total = max(self._budget.total, total_bytes(of_the_load))
        return weight_bytes(sizes) <= self._budget.weights and total_bytes(sizes) <= total

    def unload_if_idle(self, served: ServedModel) -> None:
        if not served.loading:  # the old weights must outlast a reload that fails
            self._unload(served)

    def _unload(self, served: ServedModel) -> None:
        if served.model and not served.users:
            served.model = None  # no cycle holds it, so this frees it
            served.sizes = {}
            logger.info("Unloaded %s.", served.spec.name)
            self._fit_copies()
            self._announce_change()


async def _in_thread(function: Callable[[], Result]) -> Result:
    """Returns the function's result, from a thread of its own.

    Unlike `asyncio.to_thread`'s, it is a daemon, so that a long download doesn't hold up a shutdown.
    """
    future: Future[Result] = Future()
    future.set_running_or_notify_cancel()

    def run() -> None:
        try:
            future.set_result(function())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=contextvars.copy_context().run, args=[run], name="kobento-loader", daemon=True).start()
    return await asyncio.wrap_future(future)
