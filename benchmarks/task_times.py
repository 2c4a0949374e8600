"""Times each task of a program on one core, and works out from those times what a pool of threads would need."""

import heapq
import statistics
import time
from typing import NamedTuple

import numpy as np
from llvmlite import ir

from kobento.runners.base import StepLimits
from kobento.runners.batch import TOKENS, Batch, BatchBuffer
from kobento.runners.cpu.operations import in_tasks
from kobento.runners.cpu.program import AssembledProgram, Program, count_tasks, run_task
from kobento.runners.cpu.thread_pool import RINGS_FOR_A_THREAD, ThreadPool
from kobento.runners.native.amx import configure_registers
from kobento.runners.native.entry_points import EntryPoint, python_function
from kobento.runners.native.language import call, primitive, stack_room
from kobento.runners.native.memory import I32, I64, Ints

_MOST_NUMBERS = 1 << 22  # that the timing of one step writes


@primitive(int)
def _nanoseconds(builder: ir.IRBuilder) -> ir.Value:
    room = stack_room(builder, ir.ArrayType(I64, 2))
    call(builder, "clock_gettime", I32, I32(time.CLOCK_MONOTONIC), room)
    seconds, nanoseconds = (builder.extract_value(builder.load(room), field) for field in range(2))
    return builder.add(builder.mul(seconds, I64(10**9)), nanoseconds)


def _time_tasks(program: Program, numbers: Ints, room: int) -> int:
    """Runs a step. Writes each instruction's count of tasks and then their nanoseconds, and returns how many it wrote.

    It stops and returns -1 if they don't fit.
    """
    configure_registers()
    written = 0
    before = _nanoseconds()
    for index in range(program.length):
        tasks = count_tasks(program, index)
        if written + 1 + tasks > room:
            return -1
        numbers[written] = tasks
        for task in range(tasks):
            count_tasks(program, index)  # as the pool does for each task that it takes
            run_task(program, index, task, 0)
            now = _nanoseconds()
            numbers[written + 1 + task] = now - before
            before = now
        written += 1 + tasks
    return written


def task_times(program: AssembledProgram) -> list[list[int]]:
    """Runs a step on the calling thread. Returns the nanoseconds of each task, for each instruction that has any."""
    room = np.empty(_MOST_NUMBERS, np.int64)
    written = python_function(EntryPoint(_time_tasks), release_gil=True)(program.address, room.ctypes.data, len(room))
    if written < 0:
        raise SystemExit("A step has too many tasks to time.")
    numbers = iter(room[:written].tolist())
    return [[next(numbers) for _ in range(tasks)] for tasks in numbers if tasks]


class Wait(NamedTuple):
    """An operation of two tasks that only wait."""

    nanoseconds: int


def count_waits(op: Wait, batch: Batch, rows: int) -> int:
    return 2


@in_tasks(count_waits)
def wait(op: Wait, batch: Batch, rows: int, task: int, thread: int) -> None:
    end = _nanoseconds() + op.nanoseconds
    while _nanoseconds() < end:
        pass


class Delays(NamedTuple):
    """The nanoseconds that a real pool of two threads loses."""

    waking: float  # from a step's start until the helper works
    handing_over: float  # from the end of one instruction to the start of the next

    @classmethod
    def measure(cls) -> "Delays":
        pool = ThreadPool(2)
        batch = BatchBuffer(StepLimits(), vocab_size=1, context=1, block_count=1).batch

        def lost(instructions: int, nanoseconds: int) -> float:
            program = AssembledProgram([(Wait(nanoseconds), TOKENS)] * instructions, batch)
            times = []
            for _ in range(31):
                time.sleep(0.0005)  # the helper falls asleep, as it does between two steps
                began = time.perf_counter_ns()
                pool.run(program)
                times.append(time.perf_counter_ns() - began)
            return statistics.median(times) / instructions - nanoseconds

        return cls(waking=lost(1, 1_000_000), handing_over=lost(1000, 5000))


def predicted_nanoseconds(instructions: list[list[int]], threads: int, delays: Delays) -> float:
    """Returns when a pool would end the step, if each task took as long as it did alone.

    Each round of waking is taken to last as long as with two threads, and a hand-over to grow with the threads.
    """
    awake_at = [0.0]
    while len(awake_at) < threads:
        waker = (len(awake_at) - 1) // RINGS_FOR_A_THREAD
        awake_at.append(awake_at[waker] + delays.waking)
    now = 0.0
    for tasks in instructions:
        if len(tasks) == 1 or threads == 1:
            now += sum(tasks)
        else:
            now = _end_of(tasks, [max(now, awake) for awake in awake_at]) + delays.handing_over * threads / 2
    return now


def _end_of(tasks: list[int], starts: list[float]) -> float:
    """Returns when an instruction ends. As in the pool, a thread does its share, and then takes from the next ones."""
    threads = len(starts)
    cuts = [len(tasks) * owner // threads for owner in range(threads + 1)]
    upcoming = cuts[:-1]
    free = sorted((start, thread) for thread, start in enumerate(starts))
    end = 0.0
    for _ in tasks:
        now, thread = free[0]
        owner = thread
        while upcoming[owner] == cuts[owner + 1]:
            owner = (owner + 1) % threads
        now += tasks[upcoming[owner]]
        upcoming[owner] += 1
        end = max(end, now)
        heapq.heapreplace(free, (now, thread))
    return end
