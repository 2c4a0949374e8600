"""An operation whose tasks wait for each other, so that each needs a thread. A child process imports this file."""

from typing import NamedTuple

from kobento.runners.batch import Batch
from kobento.runners.native.memory import Ints
from kobento.runners.native.threads import atomic_load, atomic_subtract, nap

PATIENCE = 200_000  # naps, which is ten seconds or more


class Meet(NamedTuple):
    tasks: int
    absent: Ints  # how many have not begun
    met: Ints  # [thread]: 1 if it has seen all the others


def count_meeting_tasks(op: Meet, batch: Batch, rows: int) -> int:
    return op.tasks


def meet(op: Meet, batch: Batch, rows: int, task: int, thread: int) -> None:
    atomic_subtract(op.absent, 1)
    for _ in range(PATIENCE):
        if atomic_load(op.absent) == 0:
            op.met[thread] = 1
            return
        nap()
