"""The threads that run a program.

An instruction's tasks are dealt out in order, a share to each thread. So in a prefill a thread mostly meets the same
rows each time, and they stay in its core's cache. No thread waits for another, only for tasks: one that has done its
share takes from the others', and the one that finishes the last task opens the next instruction. So when the event loop
takes a core, the threads that still have one do its work.

Between steps the helpers block on a pipe, in compiled code, so that they use no CPU when idle and never
queue for the GIL. To wake one takes a system call, so the first few that wake share the waking of the rest.
"""

import os
import threading
import weakref
from typing import NamedTuple

import numpy as np

from kobento.operating_system import keep_to_fast_cores
from kobento.runners.cpu.program import AssembledProgram, Program, count_tasks, read_program, run_task
from kobento.runners.native.amx import configure_registers
from kobento.runners.native.entry_points import EntryPoint, compile_now, python_function
from kobento.runners.native.language import kernel
from kobento.runners.native.memory import Ints, Struct
from kobento.runners.native.threads import (
    atomic_load,
    atomic_store,
    atomic_subtract,
    await_ring,
    compare_and_swap,
    nap,
    ring,
    spin,
)

_NO_PROGRAM = 0
_DISMISSED = -1
_TASK_BITS = 32
RINGS_FOR_A_THREAD = 4  # the most helpers that one thread wakes
_APART = 16  # words between counters, so that no two share a cache line, or a pair of lines
_SPINS_BEFORE_NAP = 2000  # some tens of microseconds: a longer wait means that a task's thread has lost its core


class TaskBoard(NamedTuple):
    """The counters through which a pool's threads share out the tasks of the current instruction."""

    shares: Ints  # [thread * _APART]: instruction << _TASK_BITS | unclaimed tasks
    unfinished: Ints  # tasks of that instruction
    unwoken: Ints  # how many helpers nobody has yet rung for in this step, or less than 0
    program: Ints  # its address while a step is running, else _NO_PROGRAM or _DISMISSED
    threads: int
    bell_out: int  # the end of the pipe on which the helpers wait
    bell_in: int  # the end that is written to wake them


@kernel
def _open(board: TaskBoard, program: Program, start: int, thread: int) -> None:
    """Deals out the tasks of the next instruction from `start` on that has several, or else ends the step.

    An empty share is never written: the instruction could be over by then, and the share another's.
    """
    for index in range(start, program.length):
        tasks = count_tasks(program, index)
        if tasks == 1:  # quicker done than handed over
            run_task(program, index, 0, thread)
        elif tasks:
            atomic_store(board.unfinished, tasks)
            for other in range(thread + 1, thread + 1 + board.threads):
                owner = other % board.threads
                count = tasks * (owner + 1) // board.threads - tasks * owner // board.threads
                if count:
                    atomic_store(board.shares[owner * _APART :], (index << _TASK_BITS) | count)
            return
    atomic_store(board.program, _NO_PROGRAM)


@kernel
def _work(board: TaskBoard, owner: int, thread: int) -> bool:
    """Runs all of the thread's own share, or one task of another's. Returns whether there was any."""
    share = board.shares[owner * _APART :]
    done = 0
    index = 0
    while owner == thread or not done:
        entry = atomic_load(share)
        unclaimed = entry & ((1 << _TASK_BITS) - 1)
        if not unclaimed:
            break
        if compare_and_swap(share, entry, entry - 1):  # which proves that the step is still running
            program = read_program(board.program[0])
            index = entry >> _TASK_BITS
            done = done + 1
            run_task(program, index, count_tasks(program, index) * (owner + 1) // board.threads - unclaimed, thread)
    if done and atomic_subtract(board.unfinished, done) == 0:
        _open(board, read_program(board.program[0]), index + 1, thread)
    return done > 0


@kernel
def _wake_others(board: TaskBoard) -> None:
    """Rings for some of the helpers that are still asleep, unless the step is over."""
    for _ in range(RINGS_FOR_A_THREAD):
        if atomic_load(board.program) == _NO_PROGRAM or atomic_subtract(board.unwoken, 1) < 0:
            return
        ring(board.bell_in)


def _take_part(board: TaskBoard, thread: int) -> None:
    """Runs tasks as one of the pool's threads.

    Thread 0 starts a step and returns at its end. The helpers return when they are dismissed.
    """
    misses = 0  # how many shares in a row had no task left
    configure_registers()
    if thread == 0:
        _open(board, read_program(board.program[0]), 0, thread)
        atomic_store(board.unwoken, board.threads - 1)
        _wake_others(board)
    while True:
        program = atomic_load(board.program)
        if program == _DISMISSED:
            return
        if program == _NO_PROGRAM:
            if thread == 0:
                return
            await_ring(board.bell_out)
            _wake_others(board)
            misses = 0
        elif _work(board, (thread + misses) % board.threads, thread):
            misses = 0
        else:
            misses += 1
            if misses % board.threads == 0:
                if misses < _SPINS_BEFORE_NAP * board.threads:
                    spin()
                else:
                    nap()


TAKE_PART = EntryPoint(_take_part)


class ThreadPool:
    """The threads of one runner, so that no model waits for another's step. Its helpers end when it is dropped."""

    def __init__(self, threads: int) -> None:
        self.threads = threads
        compile_now([TAKE_PART])  # here, and not on a helper or the compute thread
        self._start()

    def _start(self) -> None:
        threads = self.threads
        counters = np.zeros((3 + threads, _APART), np.int64)
        self._process = os.getpid()
        self._program = counters[0]
        bell_out, bell_in = os.pipe()
        self._board = Struct(
            TaskBoard(
                shares=counters[3:],
                unfinished=counters[1],
                unwoken=counters[2],
                program=self._program,
                threads=threads,
                bell_out=bell_out,
                bell_in=bell_in,
            )
        )
        helpers = [
            threading.Thread(target=_help, args=(self._board, thread), name=f"kobento-helper-{thread}", daemon=True)
            for thread in range(1, threads)
        ]
        for helper in helpers:
            helper.start()
        finaliser = weakref.finalize(self, _dismiss, self._board, helpers)
        finaliser.atexit = False  # at exit, a step may still be running

    def run(self, program: AssembledProgram, release_gil: bool = True) -> None:
        """Runs one step of the program, with the caller as thread 0.

        A very short step should keep the GIL, since the wait to get it back could be far longer.
        """
        if self._process != os.getpid():  # a fork has left the helpers behind, and their pipe is the parent's
            self._start()
        self._program[0] = program.address
        python_function(TAKE_PART, release_gil=release_gil)(self._board.address, 0)


def _help(board: Struct, thread: int) -> None:
    keep_to_fast_cores(TaskBoard(*board.fields).threads)
    python_function(TAKE_PART, release_gil=True)(board.address, thread)


def _dismiss(board: Struct, helpers: list[threading.Thread]) -> None:
    """Ends the helper threads, and closes their pipe."""
    fields = TaskBoard(*board.fields)
    fields.program[0] = _DISMISSED
    os.write(fields.bell_in, bytes(len(helpers)))
    for helper in helpers:
        helper.join()
    os.close(fields.bell_in)
    os.close(fields.bell_out)
