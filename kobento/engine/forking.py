"""A forked child has none of its parent's other threads, but it has their locks and their half-done work."""

import os
import threading
import weakref
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import TypeVar

Result = TypeVar("Result")

_FIRST_PROCESS = os.getpid()


class Activity:
    """Records the threads that are in the middle of some work, so that a child can tell whether that was cut off."""

    def __init__(self) -> None:
        self.cut_off = False
        self.threads: list[int] = []
        _activities.add(self)

    @contextmanager
    def under_way(self) -> Iterator[None]:
        """Counts the calling thread as being in the middle of the work, until the block ends."""
        thread = threading.get_ident()
        self.threads.append(thread)
        try:
            yield
        finally:
            self.threads.remove(thread)


def outside_forking_thread(work: Callable[[], Result]) -> Result:
    """Does the work here or, in a forked child, on a new thread.

    OpenMP keeps a team of helpers for each thread that uses torch. The thread that forked would wait for ever for its
    team, which stayed in the parent.
    """
    if os.getpid() == _FIRST_PROCESS:
        return work()
    with ThreadPoolExecutor(1) as new_thread:
        return new_thread.submit(work).result()


_activities: weakref.WeakSet[Activity] = weakref.WeakSet()


def _after_fork() -> None:
    for activity in _activities:
        if activity.threads:
            activity.cut_off = True


os.register_at_fork(after_in_child=_after_fork)
