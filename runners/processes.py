"""Runs work in processes that end, so that a server keeps neither the memory of that work nor its imports.

Compiling needs numba, and the reference logits need torch. Each takes more memory than all the rest of a server.
multiprocessing doesn't suit: it would run a user's script again in every child, and keep a process of its own.
"""

import contextlib
import gc
import os
import pickle
import pkgutil
import queue
import subprocess
import sys
import threading
import traceback
from collections.abc import Iterator
from typing import Any

from kobento.bundle import PACKAGE
from kobento.errors import ModelError
from kobento.machine import RUNTIME_MEGABYTES, usable_cores, usable_megabytes

_CHILD_MEGABYTES = 400  # the most that one takes, which is with torch and transformers imported


def most_at_once() -> int:
    """Returns how many children the cores and the memory allow."""
    fitting = (usable_megabytes() - RUNTIME_MEGABYTES) // _CHILD_MEGABYTES
    return max(1, min(usable_cores(), fitting))


class _Places:
    """Counts the children that may still start. It is made on import, before any two threads can race to make it."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self.free = threading.Semaphore(most_at_once())


_places = _Places()
os.register_at_fork(after_in_child=_places.reset)  # the threads that held places are gone


class Child:
    """A Python process that calls functions for this one. It starts at the first call, and ends if this one does."""

    def __init__(self, variables: dict[str, str] | None = None) -> None:
        """The child will have this process's environment, with these `variables` set."""
        self._variables = variables or {}
        self._process: subprocess.Popen[bytes] | None = None

    def call(self, function: str, *arguments: Any) -> Any:
        """Returns or raises what the function does. It is named as `module:name`, so it need not be imported here."""
        self._process = self._process or _start(self._variables)
        assert self._process.stdin and self._process.stdout
        try:
            # The arguments are pickled apart, so that an error in loading them is the call's, and gets a reply.
            self._process.stdin.write(pickle.dumps((function, pickle.dumps(arguments))))
            self._process.stdin.flush()
            result, error = pickle.load(self._process.stdout)
        except (BrokenPipeError, EOFError):
            status = self._process.wait()
            self.end()
            raise ModelError(f"A process that prepares it ended with status {status}. Memory may be short.") from None
        if error:
            raise error
        return result

    def end(self) -> None:
        if self._process:
            with contextlib.suppress(BrokenPipeError), self._process:
                self._process.kill()
            self._process = None


@contextlib.contextmanager
def child_process(variables: dict[str, str] | None = None) -> Iterator[Child]:
    """Waits until there is room for another child, and yields one that ends with the block."""
    child = Child(variables)
    with _places.free:
        try:
            yield child
        finally:
            child.end()


def _start(variables: dict[str, str]) -> subprocess.Popen[bytes]:
    """Starts a child that imports what this process would. It has a session of its own, so Ctrl-C doesn't reach it."""
    folders = sys.path if str(PACKAGE.parent) in sys.path else [str(PACKAGE.parent), *sys.path]
    return subprocess.Popen(
        [sys.executable, "-P", "-m", __name__],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        env=os.environ | variables | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, folders))},
        start_new_session=True,
    )


def _answer_calls() -> None:
    """Answers the parent's calls, in the child. A thread reads them, to notice at once when the parent has ended."""
    replies = os.fdopen(os.dup(sys.stdout.fileno()), "wb")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # what a library prints must not pass for a reply
    gc.set_threshold(100_000)  # most objects come from imports, and stay
    calls: queue.SimpleQueue[tuple[str, bytes]] = queue.SimpleQueue()

    def read_calls() -> None:
        with contextlib.suppress(EOFError):
            while True:
                calls.put(pickle.load(sys.stdin.buffer))
        os._exit(0)

    threading.Thread(target=read_calls, daemon=True).start()
    while True:
        function, arguments = calls.get()
        replies.write(_reply(function, arguments))
        replies.flush()


def _reply(function: str, arguments: bytes) -> bytes:
    """Returns the pickled result and error of one call."""
    try:
        return pickle.dumps((pkgutil.resolve_name(function)(*pickle.loads(arguments)), None))
    except (ModelError, MemoryError) as error:
        return pickle.dumps((None, error))
    except Exception as error:  # to read a library's own kind of error, the parent would have to import the library
        failure = RuntimeError(repr(error))
        failure.add_note(traceback.format_exc())
        return pickle.dumps((None, failure))


if __name__ == "__main__":
    _answer_calls()
