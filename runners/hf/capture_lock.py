"""Keeps apart a graph's capture and the calls that would break it, whichever model's thread makes them.

torch allows one capture at a time in a process. Synchronising the device, emptying the allocator's cache and destroying
a graph must all wait for its end. Another model's ordinary steps need not.
"""

import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch

_lock = threading.Lock()
_postponed: deque[Callable[[], None]] = deque()


@contextmanager
def held() -> Iterator[None]:
    """Waits until no other thread captures, and keeps any from starting to."""
    try:
        with _lock:
            yield
    finally:
        _do_postponed()


def when_free(action: Callable[[], None]) -> None:
    """Does the action under the lock: now, or else as soon as the lock's holder is done.

    It never waits, so it suits a finaliser, which the garbage collector may run in the middle of a capture.
    """
    _postponed.append(action)
    _do_postponed()


def _do_postponed() -> None:
    while _postponed and _lock.acquire(blocking=False):
        try:
            if _postponed:  # unless another thread has just taken the last
                _postponed.popleft()()
        finally:
            _lock.release()


def empty_cache() -> None:
    """Gives the memory that torch holds and doesn't use back to the card."""
    with held():
        torch.cuda.empty_cache()


def synchronize() -> None:
    """Waits for all of the device's work. It raises if the CUDA context is broken."""
    with held():
        torch.cuda.synchronize()
