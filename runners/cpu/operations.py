"""Has the decorators with which an operation declares its kernel and its tasks.

An operation is a NamedTuple of its arguments, and a kernel that takes those first. The kernel's decorator says how the
work is cut into tasks, which any thread can run in any order.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from kobento.runners.batch import Batch
from kobento.runners.native.entry_points import EntryPoint, caller, signature_of
from kobento.runners.native.language import Function
from kobento.runners.native.memory import Ints

# These size the tasks of the operations that go row by row.
MOST_ROWS_IN_A_TASK = 8
ROWS_FOR_ALL_THREADS = 16  # a step of so many rows has a task for every thread


class TaskKernels(NamedTuple):
    count_tasks: EntryPoint
    run_task: EntryPoint


# These have the entry points of every operation, by the type of its arguments.
IN_TASKS: dict[type, TaskKernels] = {}
BY_ROW: dict[type, EntryPoint] = {}


def in_tasks(count: Callable[[Any, Batch, int], int]) -> Callable[[Function], Function]:
    """Declares `run(op, batch, rows, task, thread)`, which has `count(op, batch, rows)` tasks in a step.

    Tasks should be numbered in the order of their rows, so that a thread meets the same rows in every operation.
    """

    def declare(run: Function) -> Function:
        IN_TASKS[_arguments_of(run)] = TaskKernels(EntryPoint(count), EntryPoint(run))
        return run

    return declare


def by_row(run: Function) -> Function:
    """Declares `run(op, batch, row)`. Neighbours of this kind share their tasks, with no waiting between them."""
    BY_ROW[_arguments_of(run)] = EntryPoint(run)
    return run


def _arguments_of(run: Callable[..., Any]) -> type:
    _, parameters = signature_of(run)
    return parameters[0]


class RowByRow(NamedTuple):
    """Takes each row through a run of `by_row` operations."""

    operations: Ints  # [length, 2]: the addresses of each one's kernel and of its arguments
    length: int
    batch: int  # its address
    rows_in_a_task: int


def rows_in_a_task(threads: int) -> int:
    return max(1, min(MOST_ROWS_IN_A_TASK, ROWS_FOR_ALL_THREADS // threads))


_run_row = caller(None, int, int, int)


def count_row_tasks(op: RowByRow, batch: Batch, rows: int) -> int:
    return -(-rows // op.rows_in_a_task)


@in_tasks(count_row_tasks)
def row_by_row(op: RowByRow, batch: Batch, rows: int, task: int, thread: int) -> None:
    for row in range(task * op.rows_in_a_task, min((task + 1) * op.rows_in_a_task, rows)):
        for i in range(op.length):
            _run_row(op.operations[2 * i], op.operations[2 * i + 1], op.batch, row)


def entry_points_of(kind: type) -> list[EntryPoint]:
    """Returns what must be compiled for an operation of this type to run."""
    if kind in BY_ROW:
        return [BY_ROW[kind], *IN_TASKS[RowByRow]]
    return list(IN_TASKS[kind])
