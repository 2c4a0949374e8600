"""Turns requests into jobs off the event loop, so that no large request holds up a small one."""

import asyncio
import math
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from kobento.engine.abandonment import abandoned

Result = TypeVar("Result")

# Threads for requests of up to so many characters, and whether those may have a grammar: a short one can be slow too.
_LANES = {(16 << 10, False): 4, (16 << 10, True): 2, (128 << 10, True): 1, (math.inf, True): 1}


class Preparer:
    """A request queues only with others of its size. Large ones take turns, and leave the cores to the models."""

    def __init__(self) -> None:
        self._lanes = {kind: ThreadPoolExecutor(threads, "kobento-prepare") for kind, threads in _LANES.items()}

    async def run(self, size: int, work: Callable[[], Result], has_grammar: bool = False) -> Result:
        """If this is cancelled, work that is queued never starts, and work that has started stops at its next stage."""
        left = threading.Event()

        def watched() -> Result:
            abandoned.set(left)
            return work()

        lane = next(lane for (most, grammars), lane in self._lanes.items() if size <= most and grammars >= has_grammar)
        try:
            return await asyncio.wrap_future(lane.submit(watched))
        finally:
            left.set()
