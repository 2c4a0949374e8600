"""The threads that run a program.

No thread waits for another, only for tasks: each claims the current instruction's next task, and the one
that finishes the last opens the next instruction. So when the event loop takes a core, the threads that
still have one do its share. Between steps the helpers block on a pipe, in compiled code, so that they use
no CPU when idle and never queue for the GIL.
"""

import functools
import os
import threading
from typing import NamedTuple

import numpy as np

from runners.fused.instructions import AssembledProgram, Program, count_tasks, read_program, run_task
from runners.native.jit import entry_point, kernel
from runners.native.memory import Ints, Struct, reader
from runners.native.threads import (
    atomic_decrement,
    atomic_load,
    atomic_store,
    await_ring,
    compare_and_swap,
    nap,
    ring,
    spin,
)

_IDLE = -1
_TASK_BITS = 32
_SPINS_BEFORE_NAP = 2000  # some tens of microseconds: a longer wait means that a task's thread has lost its core


class Board(NamedTuple):
    cursor: Ints  # instruction << _TASK_BITS | unclaimed tasks, or _IDLE
    unfinished: Ints  # tasks of that instruction
    program: Ints  # its address. Read only after a claim, which proves that the step is still running.
    helpers: int
    bell_out: int
    bell_in: int


_read_board = reader(Board)


@kernel
def _open(board: Board, program: Program, start: int) -> None:
    for index in range(start, program.length):
        tasks = count_tasks(program, index)
        if tasks:
            atomic_store(board.unfinished, tasks)
            atomic_store(board.cursor, index << _TASK_BITS | tasks)
            return
    atomic_store(board.cursor, _IDLE)


@entry_point(release_gil=True)
def _take_part(board_address: int, thread: int) -> None:
    """Thread 0 starts a step and returns at its end. The helpers never return."""
    board = _read_board(board_address)
    if thread == 0:
        _open(board, read_program(board.program[0]), 0)
        for _ in range(board.helpers):
            ring(board.bell_in)
    spins = 0
    while True:
        cursor = atomic_load(board.cursor)
        index, unclaimed = cursor >> _TASK_BITS, cursor & (1 << _TASK_BITS) - 1
        if cursor == _IDLE:
            if thread == 0:
                return
            await_ring(board.bell_out)
        elif unclaimed == 0:
            spins += 1
            spin() if spins < _SPINS_BEFORE_NAP else nap()
        elif compare_and_swap(board.cursor, cursor, cursor - 1):
            spins, program = 0, read_program(board.program[0])
            run_task(program, index, unclaimed - 1, thread)
            if atomic_decrement(board.unfinished) == 0:
                _open(board, program, index + 1)


class Team:
    def __init__(self, threads: int) -> None:
        cursor, unfinished, self._program = np.full((3, 16), _IDLE, np.int64)  # on cache lines of their own
        self._board = Struct(Board(cursor, unfinished, self._program, threads - 1, *os.pipe()))
        self._lock = threading.Lock()  # a model that is loading is checked while another one serves
        compile_kernels()
        for thread in range(1, threads):
            threading.Thread(target=self._help, args=(thread,), name=f"kobento-helper-{thread}", daemon=True).start()

    def _help(self, thread: int) -> None:
        _take_part(self._board.address, thread)

    def run(self, program: AssembledProgram) -> None:
        with self._lock:
            self._program[0] = program.address
            _take_part(self._board.address, 0)


def compile_kernels() -> None:
    _take_part.compile("(int64, int64)")  # type: ignore[attr-defined]


@functools.cache
def team_of(threads: int) -> Team:
    """Models take turns on the CPU, so they share their threads."""
    return Team(threads)
