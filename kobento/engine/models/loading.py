"""Turns a spec into a Model. The heavy libraries are imported on first use, so a server listens at once."""

import logging
import os
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

from kobento import load_progress
from kobento.engine.limits import SEEN_PICTURE_BYTES
from kobento.engine.models.memory import MEGABYTE, MemoryBudget, Size, Sizes
from kobento.engine.specs import ModelSpec
from kobento.operating_system import return_freed_memory
from kobento.runners.base import AdapterFolders, KVDemand, RunnerOptions, UnsuitableRunner
from kobento.runners.pooling.kinds import Kind

if TYPE_CHECKING:
    from kobento.engine.models.model import BaseModel, Model
    from kobento.runners.adapter import Adapter
    from kobento.runners.loading.plan import LoadPlan

logger = logging.getLogger(__name__)

SLOW_FETCH_SECONDS = 1.5  # a cached model's fetch waits less than this for the Hub
TORCH_BYTES = 300 * MEGABYTE  # what torch and transformers take, in a process whose runner or pictures need them


class Fetch(Protocol):
    def __call__(self, spec: ModelSpec, /, *, merge: bool, reloading: bool) -> Path | AdapterFolders:
        """Returns the folder of a model, or the folders of an adapter.

        With `merge`, an adapter becomes a whole model. When `reloading`, every weight is checked to be finite.
        """


@dataclass(frozen=True)
class Located:
    """This is a model that has been found on disk. Its load may put a merged model in an adapter's place."""

    plan: "LoadPlan"
    adapter: "Adapter | None"
    sizes: Sizes  # without its KV cache

    def with_kv_cache(self, kv_bytes: int) -> Sizes:
        base = self.plan.identity
        return self.sizes | {base: self.sizes[base]._replace(working=kv_bytes)}


# It waits until there is room for a model, and returns the bytes that it has set aside for the KV cache.
MakeRoom = Callable[[Located, KVDemand], int]


class FolderLoader:
    """Fetches, checks and loads models. Those of the same files and precision share their weights."""

    def __init__(
        self, fetch: Fetch, kind_of: Callable[[ModelSpec], Kind], options: RunnerOptions, budget: MemoryBudget
    ) -> None:
        """`kind_of` tells a model's kind without fetching its weights."""
        self.budget = budget
        self.kind_of = kind_of
        self._fetch = fetch
        self._options = options
        self._loaded: weakref.WeakSet[BaseModel] = weakref.WeakSet()
        self._building = threading.Lock()  # so that models of the same files find each other
        # torch reads the spin count once, when imported. Threads that spin long while they wait collapse as soon as
        # one loses its core, and those that sleep at once run at half speed.
        if "OMP_WAIT_POLICY" not in os.environ:
            os.environ.setdefault("GOMP_SPINCOUNT", "2000")

    def locate(self, spec: ModelSpec, *, merge: bool = False, reloading: bool = False) -> Located:
        """Finds the model on disk, after fetching it if need be, and plans its load."""
        from kobento.runners.adapter import Adapter
        from kobento.runners.loading.plan import plan_load

        with self._compiling_if_slow():
            found = self._fetch(spec, merge=merge, reloading=reloading)
        weights = spec.weights or self._options.weights
        options = replace(self._options, weights=weights, trust_remote_code=spec.trust_remote_code)
        plan = plan_load(found if isinstance(found, Path) else found.base, options)
        sizes: Sizes = {plan.identity: Size(plan.weight_bytes())}
        can_see = plan.tower_bytes() > 0 and bool(plan.checkpoint.image_processor)
        if can_see:  # the room is kept free, though nothing takes it before the first picture
            sizes["tower", plan.identity] = Size(weights=0, working=plan.tower_bytes() + SEEN_PICTURE_BYTES)
        if can_see or not plan.description or plan.device != "cpu":
            sizes["torch"] = Size(weights=0, working=TORCH_BYTES)
        if isinstance(found, Path):
            return Located(plan, None, sizes)
        try:
            adapter = Adapter(found, plan)
        except UnsuitableRunner as reason:
            return self._merged(spec, reason, reloading)
        unshared_key = object()
        return Located(plan, adapter, sizes | {unshared_key: Size(adapter.weight_bytes())})

    @contextmanager
    def _compiling_if_slow(self) -> Iterator[None]:
        """Starts to compile the kernels if the block takes long, as a download does. A quick one pays nothing."""

        def start() -> None:
            # These import no transformers. The block may do so, and it can't be imported by two threads at once.
            from kobento.runners.cpu import ahead
            from kobento.runners.loading.plan import may_have_gpu
            from kobento.runners.native.entry_points import start_compiling

            if not may_have_gpu(self._options):
                start_compiling(ahead.for_most_models())

        timer = threading.Timer(SLOW_FETCH_SECONDS, start)
        timer.daemon = True
        timer.start()
        try:
            yield
        finally:
            timer.cancel()
            timer.join()

    def _merged(self, spec: ModelSpec, reason: UnsuitableRunner, reloading: bool) -> Located:
        """Locates a merged model in the place of an adapter that can't share its base, and logs why."""
        logger.warning("%s can't share its base, as %s. It needs a merged copy of that.", spec.name, reason)
        return self.locate(spec, merge=True, reloading=reloading)

    def check(self, spec: ModelSpec, *, loads_next: bool = False) -> None:
        """Raises the ModelError that a load would, as far as that is known without reading the weights.

        If the model `loads_next`, the slow work of a first load is done now, since the check needs a part of it.
        """
        from kobento.runners.files.versions import read_one_version

        read_one_version(lambda: self._check(spec, loads_next))

    def _check(self, spec: ModelSpec, loads_next: bool) -> None:
        located = self.locate(spec)
        plan = located.plan
        self.budget.check(located.sizes)
        if plan.cache.recall("servable", spec.chat_template):
            return
        if loads_next:
            from kobento.runners.selection import first_load

            first_load.complete(plan)
        from kobento.engine.inputs.chat.prompts import ChatPrompter
        from kobento.runners.loading.tokenizers import tokenizer_of

        tokenizer = tokenizer_of(plan)
        if spec.chat_template and not plan.checkpoint.pipeline:
            ChatPrompter(tokenizer, spec.chat_template).check_syntax()
        if not plan.description:
            from kobento.runners.hf.loading import inspect_hf_model

            inspect_hf_model(plan.path, spec.trust_remote_code)
        plan.cache.remember("servable", spec.chat_template)

    def open(self, spec: ModelSpec, *, reloading: bool = False, make_room: MakeRoom | None = None) -> "Model":
        """Loads one version of the source. Without `make_room`, the model has the whole budget to itself."""
        from kobento.runners.files.versions import read_one_version

        def load() -> "Model":
            try:
                return self._build(spec, self.locate(spec, reloading=reloading), make_room)
            except UnsuitableRunner as reason:
                return self._build(spec, self._merged(spec, reason, reloading), make_room)

        model = read_one_version(load)
        return_freed_memory()
        runner = model.selected.runner
        logger.info(
            "Loaded %s%s: %s runner on %s, %s, context %d; %s.",
            spec.name,
            ", sharing its base" if model.processor.adapter else "",
            runner.name,
            runner.device,
            model.selected.precision,
            model.processor.context,
            model.selected.reason,
        )
        return model

    def _build(self, spec: ModelSpec, located: Located, make_room: MakeRoom | None) -> "Model":
        from kobento.runners.selection.select import kv_demand

        plan = located.plan
        demand = kv_demand(plan, min(plan.context, spec.context or plan.context))
        share = make_room(located, demand) if make_room else self.budget.kv_share(demand, located.sizes, others={})
        plan = replace(plan, options=replace(plan.options, kv_bytes=self.budget.kv_cache or share))
        load_progress.begin("reading its weights")
        with self._building:
            from kobento.engine.models.model import load_model

            model = load_model(plan, spec, located.adapter, list(self._loaded))
            self._loaded.add(model.base)
        copy = model.base.draft_copy
        sizes = located.with_kv_cache(plan.options.kv_bytes)
        if copy and not make_room and self.budget.holds(sizes | {copy: Size(copy.size)}):
            copy.make()
        return model

    def forget(self, path: Path) -> None:
        """Removes what the cache folder has of a model that won't be loaded again."""
        if self._options.cache:
            self._options.cache.forget(path)
