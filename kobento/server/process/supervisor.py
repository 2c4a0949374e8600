"""This module ties a worker's life to that of BentoML's supervisor, which would restart a failing worker for ever."""

import atexit
import os
import signal

from kobento.operating_system import end_with_parent

_PID_VARIABLE = "_KOBENTO_SUPERVISOR_PID"


def listen_for_failure() -> None:
    """Makes the supervisor stop when a worker reports a failure. Call it there, before the workers start."""

    def give_up(*_: object) -> None:
        atexit.register(os._exit, 1)  # an orderly stop would otherwise exit with 0
        signal.raise_signal(signal.SIGTERM)

    os.environ[_PID_VARIABLE] = str(os.getpid())
    signal.signal(signal.SIGUSR1, give_up)


def report_failure() -> None:
    """Stops the whole server, with status 1."""
    if _PID_VARIABLE in os.environ:
        os.kill(int(os.environ[_PID_VARIABLE]), signal.SIGUSR1)


def follow() -> None:
    """Makes this worker stop when its supervisor dies. It would otherwise go on serving."""
    if _PID_VARIABLE in os.environ:
        end_with_parent()
