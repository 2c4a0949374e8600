"""The one fixture that `make gpu-check` takes too. It can't load conftest.py, which needs BentoML."""

import contextlib
import os
import threading

import pytest

from kobento.runners import processes
from kobento.runners.selection import findings


@pytest.fixture(scope="session", autouse=True)
def one_child_for_all_references():
    """Has one process compute the references of the hundreds of models that the tests load, and import torch once."""
    child, lock, owner = processes.Child(), threading.Lock(), os.getpid()

    @contextlib.contextmanager
    def shared():
        with lock:
            yield child

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            findings, "child_process", lambda: shared() if os.getpid() == owner else processes.child_process()
        )
        yield
    child.end()
