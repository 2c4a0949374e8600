"""Lays a list of operations out in memory, as the instructions that the thread pool runs."""

from itertools import groupby
from typing import Any, NamedTuple

import numpy as np

from kobento.runners.batch import Batch
from kobento.runners.cpu.operations import BY_ROW, IN_TASKS, RowByRow, entry_points_of, rows_in_a_task
from kobento.runners.native.entry_points import EntryPoint, caller, compile_now
from kobento.runners.native.language import kernel
from kobento.runners.native.memory import Ints, Struct, reader


class Instruction(NamedTuple):
    """An instruction is an operation that is cut into tasks. All of them end before the next instruction starts."""

    count_tasks: EntryPoint
    run_task: EntryPoint
    arguments: int  # their address
    over: int  # TOKENS, OUTPUTS or ROUTED: what its rows are


class Program(NamedTuple):
    """A program is the instructions of one step, with the batch that they read."""

    batch: int  # its address
    counts: Ints  # the batch's
    instructions: Ints  # their addresses
    length: int


_read_instruction = reader(Instruction)
read_program = reader(Program)
_count = caller(int, int, int, int)
_run = caller(None, int, int, int, int, int)


@kernel
def count_tasks(program: Program, index: int) -> int:
    """Returns how many tasks instruction `index` has in this step."""
    instruction = _read_instruction(program.instructions[index])
    return _count(instruction.count_tasks, instruction.arguments, program.batch, program.counts[instruction.over])


@kernel
def run_task(program: Program, index: int, task: int, thread: int) -> None:
    instruction = _read_instruction(program.instructions[index])
    _run(instruction.run_task, instruction.arguments, program.batch, program.counts[instruction.over], task, thread)


class AssembledProgram:
    """A Program at an address. It keeps the program, and all the memory that it points to, alive."""

    def __init__(self, operations: list[tuple[Any, int]], batch: Batch, threads: int = 1) -> None:
        """Lays the operations out. Any number of threads can run them, but their tasks are cut to suit `threads`."""
        compile_now(entry_point for kind in {type(op) for op, _ in operations} for entry_point in entry_points_of(kind))
        self._structs: list[Struct] = []
        self._batch = self._placed(batch)
        instructions = []
        for (goes_by_row, over), entries in groupby(operations, lambda entry: (type(entry[0]) in BY_ROW, entry[1])):
            neighbours = [op for op, _ in entries]
            if goes_by_row:
                neighbours = [self._row_by_row(neighbours, threads)]
            instructions += [self._instruction(op, over) for op in neighbours]
        self.address = self._placed(
            Program(self._batch, batch.counts, np.array(instructions, np.int64), len(instructions))
        )

    def _placed(self, fields: tuple[Any, ...]) -> int:
        """Lays a NamedTuple out in memory, and returns its address."""
        self._structs.append(Struct(fields))
        return self._structs[-1].address

    def _row_by_row(self, operations: list[Any], threads: int) -> RowByRow:
        table = [(int(BY_ROW[type(op)]), self._placed(op)) for op in operations]
        return RowByRow(np.array(table, np.int64), len(table), self._batch, rows_in_a_task(threads))

    def _instruction(self, op: Any, over: int) -> int:
        count, run = IN_TASKS[type(op)]
        return self._placed(Instruction(count, run, self._placed(op), over))
