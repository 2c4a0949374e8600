"""Turns requests into jobs off the event loop, so that no large request holds up a small one."""

import asyncio
import math
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple, TypeVar

from kobento.engine.abandonment import abandoned
from kobento.engine.requests import WITH_PICTURES

Result = TypeVar("Result")


class _Lane(NamedTuple):
    """A lane is a queue with threads of its own. A request takes the first lane that it fits."""

    most_characters: float
    takes_grammars: bool  # a short request with a grammar can be slow too
    threads: int

    def fits(self, size: int, has_grammar: bool) -> bool:
        return size <= self.most_characters and (self.takes_grammars or not has_grammar)


_LANES = (
    _Lane(most_characters=16 * 1024, takes_grammars=False, threads=4),
    _Lane(most_characters=16 * 1024, takes_grammars=True, threads=2),
    _Lane(most_characters=128 * 1024, takes_grammars=True, threads=1),
    _Lane(most_characters=WITH_PICTURES - 1, takes_grammars=True, threads=1),
    _Lane(most_characters=math.inf, takes_grammars=True, threads=1),
)


class Preparer:
    """A request queues only with others of its size. Large ones take turns, and leave the cores to the models."""

    def __init__(self) -> None:
        self._lanes = {lane: ThreadPoolExecutor(lane.threads, "kobento-prepare") for lane in _LANES}

    async def run(self, size: int, work: Callable[[], Result], has_grammar: bool = False) -> Result:
        """Does the work in a thread of the lane for its size, and returns its result.

        If this is cancelled, work that is queued never starts, and work that has started stops at its next stage.
        """
        caller_left = threading.Event()

        def watched() -> Result:
            abandoned.set(caller_left)
            return work()

        executor = next(executor for lane, executor in self._lanes.items() if lane.fits(size, has_grammar))
        try:
            return await asyncio.wrap_future(executor.submit(watched))
        finally:
            caller_left.set()
