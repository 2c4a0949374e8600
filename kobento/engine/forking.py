"""A forked child has none of its parent's other threads, but it has their locks and their half-done work."""

import os
import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager


class Activity:
    """It counts the threads that are in the middle of some work, so that a child can tell whether it was cut off."""

    def __init__(self) -> None:
        self.cut_off = False
        self.threads: list[int] = []
        _activities.add(self)

    @contextmanager
    def under_way(self) -> Iterator[None]:
        thread = threading.get_ident()
        self.threads.append(thread)
        try:
            yield
        finally:
            self.threads.remove(thread)


_activities: weakref.WeakSet[Activity] = weakref.WeakSet()


def _after_fork() -> None:
    for activity in _activities:
        activity.cut_off |= bool(activity.threads)


os.register_at_fork(after_in_child=_after_fork)
