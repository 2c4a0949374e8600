"""Decides whether a model has a 4-bit copy, and makes that in the background."""

import logging
import math
import os
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property

import numpy as np

from kobento.runners.base import GUESSING_SEQUENCES
from kobento.runners.cpu.drafting.builder import BODY_CODING, HEAD_CODING, copy_codings
from kobento.runners.cpu.drafting.guesser import Guesser, Original
from kobento.runners.files.cache import Bytes
from kobento.runners.native.memory import aligned_floats
from kobento.runners.native.target import INSTRUCTION_SET

logger = logging.getLogger(__name__)

SMALLEST_MODEL_BYTES = 128 << 20  # a smaller one's step waits too little for memory, so a copy is hardly faster
_UNQUANTISED = {"float32", "bfloat16", "float16"}

_START_SECONDS = 1.0  # so that a first answer, or a command that soon ends, has the machine to itself
_IDLE_SECONDS = 0.05  # a model that has taken no step for this long has no streams
_REST_BESIDE_STREAMS = 3  # times as long as it has worked
_EXIT_SECONDS = 0.5  # the work stops within milliseconds, unless it only waits for a kernel to be compiled


class _Cancelled(Exception):
    """The copy that is being made is no longer wanted."""


class Activity:
    """Activity is what the runner is doing, as far as the making of its copy must give way to that."""

    def __init__(self) -> None:
        self._sequences = 0  # in its latest step
        self._busy_until = 0.0  # by time.monotonic()

    @contextmanager
    def step(self, sequences: int) -> Iterator[None]:
        self._sequences = sequences
        self._busy_until = math.inf
        try:
            yield
        finally:
            self._busy_until = time.monotonic() + _IDLE_SECONDS

    @property
    def running(self) -> int:
        """The number of sequences that are running now."""
        return self._sequences if time.monotonic() < self._busy_until else 0


class DraftCopy:
    """A model's 4-bit copy exists only while whoever owns the memory budget allows it."""

    def __init__(self, original: Original, activity: Activity) -> None:
        self._original = original
        self._activity = activity
        self._making: _Making | None = None
        self._has_failed = False

    @cached_property
    def size(self) -> int:
        """The bytes of its weights."""
        original = self._original
        codings = copy_codings(original.config, original.plan.storage, original.forward_pass.builder.layouts)
        return sum(4 * replace(layout, storage=coding).words for layout, coding in codings.items())

    @property
    def guesser(self) -> Guesser | None:
        """What runs the copy, once that has been made."""
        making = self._making
        if making and not making.guesser and making.process != os.getpid():  # a fork has left its thread behind
            self.drop()
            self.make()
        return making.guesser if making else None

    def make(self) -> None:
        """Starts to make the copy, unless that has been done."""
        if not self._making and not self._has_failed:
            self._making = _Making(self._original, self._activity)
            weakref.finalize(self, self._making.stop)  # when the model is unloaded, or the process exits

    def wait(self) -> None:
        """Returns once the copy has been made, or won't be."""
        if making := self._making:
            making.thread.join()

    def drop(self) -> None:
        """Frees the copy's memory, or stops making it."""
        if self._making:
            self._making.cancel()
            self._making = None

    def give_up(self) -> None:
        """Drops the copy for good."""
        self._has_failed = True
        self.drop()


def copy_of(original: Original, activity: Activity) -> DraftCopy | None:
    """Returns the copy of a model that can gain by one. It is not made yet."""
    plan = original.plan
    layouts = set(original.forward_pass.builder.layouts)
    generates = plan.checkpoint.purpose.output == "logits" and not plan.checkpoint.pipeline
    is_unquantised = all(layout.storage in _UNQUANTISED for layout in layouts)
    is_large = sum(4 * layout.words for layout in layouts) >= SMALLEST_MODEL_BYTES
    is_wanted = plan.options.speculate and generates and is_unquantised and is_large
    return DraftCopy(original, activity) if is_wanted else None


class _Making:
    """A thread makes the copy. It has a quarter of a core beside one or two streams, and waits while there are more."""

    def __init__(self, original: Original, activity: Activity) -> None:
        self.guesser: Guesser | None = None
        self.process = os.getpid()
        self._cache = original.plan.cache
        self._name = BODY_CODING, HEAD_CODING, original.plan.precision, original.plan.dtype, INSTRUCTION_SET
        self._activity = activity
        self._cancelled = threading.Event()
        self._worked_since = 0.0
        self.thread = threading.Thread(target=self._run, args=[original], name="kobento-copier", daemon=True)
        self.thread.start()

    def cancel(self) -> None:
        if self.process == os.getpid():  # in a forked child, the event's lock may be held for good
            self._cancelled.set()
        self.guesser = None

    def stop(self) -> None:
        """Cancels the work and waits for its end, since a kernel must not be running when the interpreter exits."""
        self.cancel()
        if self.thread is not threading.current_thread():  # the garbage collector may call this from any thread
            self.thread.join(_EXIT_SECONDS)

    def _run(self, original: Original) -> None:
        try:
            self._rest(_START_SECONDS)
            self._pause()
            self.guesser = Guesser(original, self._keep, self._pause)
            self._rest(0)
        except _Cancelled:
            self.guesser = None
        except Exception:
            logger.exception("The 4-bit copy can't be made, so the model runs without one.")

    def _rest(self, seconds: float) -> None:
        if self._cancelled.wait(seconds):
            raise _Cancelled
        self._worked_since = time.thread_time()

    def _pause(self) -> None:
        worked = time.thread_time() - self._worked_since
        self._rest(_REST_BESIDE_STREAMS * worked if self._activity.running else 0)
        while self._activity.running > GUESSING_SEQUENCES:
            self._rest(_IDLE_SECONDS)

    def _keep(self, size: int, fill: Callable[[Bytes], None]) -> Bytes:
        """Returns the packed copy. It is made in memory, as the cache folder's lock would hold up other loads."""
        found = self._cache.found(self._name, size)
        if found is not None:
            return found
        memory = aligned_floats(size // 4).view(np.uint8)
        fill(memory)
        kept = self._cache.kept_if_room(self._name, memory)
        return memory if kept is None else kept
