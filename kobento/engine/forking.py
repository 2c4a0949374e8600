"""A forked child has none of its parent's other threads, but it has their locks and their half-done work."""

import os
import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager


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


_activities: weakref.WeakSet[Activity] = weakref.WeakSet()


def _after_fork() -> None:
    for activity in _activities:
        if activity.threads:
            activity.cut_off = True


os.register_at_fork(after_in_child=_after_fork)
