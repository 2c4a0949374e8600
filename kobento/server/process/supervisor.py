"""Ties a worker's life to that of BentoML's supervisor, which would restart a failing worker for ever."""

import atexit
import ctypes
import os
import signal
import sys

_SUPERVISOR = "_KOBENTO_SUPERVISOR_PID"
_PR_SET_PDEATHSIG = 1


def listen_for_failure() -> None:
    """In the supervisor, before it starts the workers."""

    def give_up(*_: object) -> None:
        atexit.register(os._exit, 1)  # an orderly stop would otherwise exit with 0
        signal.raise_signal(signal.SIGTERM)

    os.environ[_SUPERVISOR] = str(os.getpid())
    signal.signal(signal.SIGUSR1, give_up)


def report_failure() -> None:
    """Stops the whole server, with status 1."""
    if _SUPERVISOR in os.environ:
        os.kill(int(os.environ[_SUPERVISOR]), signal.SIGUSR1)


def follow() -> None:
    """A worker would go on serving after its supervisor is killed."""
    if sys.platform == "linux" and _SUPERVISOR in os.environ:
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGTERM)
