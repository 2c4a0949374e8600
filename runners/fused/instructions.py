"""A program in memory, and how each of its instructions splits into tasks that any thread can run."""

from typing import Any, NamedTuple

import numpy as np

from runners.fused.attention import Attend, Remember, attend, remember
from runners.fused.batch import QUERY_GROUPS, Batch
from runners.fused.matmul import Embed, Matmul, embed, matmul
from runners.fused.rowwise import (
    Activate,
    Angles,
    Normalize,
    Rotate,
    Select,
    activate,
    angles,
    normalize,
    rotate,
    select,
)
from runners.native.jit import kernel
from runners.native.memory import Ints, Struct, reader

_OPERATIONS = (Matmul, Attend, Embed, Normalize, Angles, Rotate, Remember, Activate, Select)
_MATMUL, _ATTEND, _EMBED, _NORMALIZE, _ANGLES, _ROTATE, _REMEMBER, _ACTIVATE, _SELECT = range(len(_OPERATIONS))
_matmul, _attend, _embed, _normalize, _angles, _rotate, _remember, _activate, _select = map(reader, _OPERATIONS)

MATMUL_ROWS = 64  # a task's inputs stay in the L2 cache while the weights stream past
ROWWISE_ROWS = 8


class Instruction(NamedTuple):
    """There is a task for each of `parts` in each run of `rows_per_task` rows."""

    kind: int
    operation: int  # its address
    over: int  # TOKENS, OUTPUTS or QUERY_GROUPS: what its rows are
    rows_per_task: int
    parts: int


class Program(NamedTuple):
    batch: Batch
    instructions: Ints  # their addresses
    length: int


_instruction, read_program = reader(Instruction), reader(Program)


class AssembledProgram:
    """Keeps a program, and all the memory that it points to, alive."""

    def __init__(self, operations: list[tuple[Any, int]], batch: Batch) -> None:
        self._operations = [Struct(operation) for operation, _ in operations]
        self._instructions = [
            Struct(_instruction_for(struct, over))
            for struct, (_, over) in zip(self._operations, operations, strict=True)
        ]
        addresses = np.array([instruction.address for instruction in self._instructions], np.int64)
        self._program = Struct(Program(batch, addresses, len(addresses)))
        self.address = self._program.address


def _instruction_for(struct: Struct, over: int) -> Instruction:
    operation = struct.fields
    kind = _OPERATIONS.index(type(operation))
    if isinstance(operation, Matmul):
        return Instruction(kind, struct.address, over, MATMUL_ROWS, operation.parts)
    if isinstance(operation, Attend):
        return Instruction(kind, struct.address, QUERY_GROUPS, 1, operation.cache.heads)
    return Instruction(kind, struct.address, over, ROWWISE_ROWS, 1)


@kernel
def count_tasks(program: Program, index: int) -> int:
    _, _, over, rows_per_task, parts = _instruction(program.instructions[index])
    return (program.batch.counts[over] + rows_per_task - 1) // rows_per_task * parts


@kernel
def run_task(program: Program, index: int, task: int, thread: int) -> None:
    kind, address, over, rows_per_task, parts = _instruction(program.instructions[index])
    batch, first, part = program.batch, task // parts * rows_per_task, task % parts
    stop = min(first + rows_per_task, batch.counts[over])
    if kind == _MATMUL:
        matmul(_matmul(address), first, stop, part)
        return
    for row in range(first, stop):
        if kind == _ATTEND:
            attend(_attend(address), batch, row, part, thread)
        elif kind == _EMBED:
            embed(_embed(address), batch, row)
        elif kind == _NORMALIZE:
            normalize(_normalize(address), row)
        elif kind == _ANGLES:
            angles(_angles(address), batch, row)
        elif kind == _ROTATE:
            rotate(_rotate(address), row)
        elif kind == _REMEMBER:
            remember(_remember(address), batch, row)
        elif kind == _ACTIVATE:
            activate(_activate(address), row)
        elif kind == _SELECT:
            select(_select(address), batch, row)
