"""A program in memory, and how each of its instructions splits into tasks that any thread can run."""

from itertools import groupby
from typing import Any, NamedTuple

import numpy as np

from kobento.runners.batch import QUERY_GROUPS, Batch
from kobento.runners.cpu.activations import Activate, activate
from kobento.runners.cpu.attention import Attend, StoreKV, attend, store_kv
from kobento.runners.cpu.encoding import Encode, encode
from kobento.runners.cpu.hadamard import Hadamard, hadamard
from kobento.runners.cpu.lora import SHRINK_ROWS, Amend, Shrink, amend, shrink
from kobento.runners.cpu.matmul import Embed, Matmul, count_parts, embed, matmul
from kobento.runners.cpu.quantizing import Quantize, quantize
from kobento.runners.cpu.rowwise import Angles, Normalize, Rope, Select, angles, normalize, rope, select
from kobento.runners.native.jit import kernel
from kobento.runners.native.memory import Ints, Struct, reader

_ALONE = (Matmul, Attend, Shrink)  # each is an instruction of its own
_OPERATIONS = (*_ALONE, Embed, Amend, Normalize, Encode, Hadamard, Quantize, Angles, Rope, StoreKV, Activate, Select)
_KINDS = range(len(_OPERATIONS))
_READ = [reader(operation) for operation in _OPERATIONS]
_MATMUL, _ATTEND, _SHRINK = _KINDS[:3]
_matmul, _attend, _shrink = _READ[:3]
_EMBED, _AMEND, _NORMALIZE, _ENCODE, _HADAMARD, _QUANTIZE, _ANGLES, _ROPE, _STORE_KV, _ACTIVATE, _SELECT = _KINDS[3:]
_embed, _amend, _normalize, _encode, _hadamard, _quantize, _angles, _rope, _store_kv, _activate, _select = _READ[3:]

ROWWISE_ROWS = 8


class Instruction(NamedTuple):
    """One of _ALONE, or a run of row-wise operations, which need no barrier between them."""

    operations: Ints  # [length, 2]: the kind and the address of each
    length: int
    over: int  # TOKENS, OUTPUTS or QUERY_GROUPS: what its rows are


class Program(NamedTuple):
    batch: Batch
    instructions: Ints  # their addresses
    length: int


_instruction = reader(Instruction)
read_program = reader(Program)


class AssembledProgram:
    """Keeps a program, and all the memory that it points to, alive."""

    def __init__(self, operations: list[tuple[Any, int]], batch: Batch) -> None:
        self._operations = [(Struct(operation), over) for operation, over in operations]
        self._instructions = [
            Struct(_instruction_for([struct for struct, _ in run], over))
            for (_, over), run in groupby(self._operations, _barrier)
        ]
        addresses = np.array([instruction.address for instruction in self._instructions], np.int64)
        self._program = Struct(Program(batch, addresses, len(addresses)))
        self.address = self._program.address


def _barrier(entry: tuple[Struct, int]) -> tuple[Struct | None, int]:
    """Neighbours for which this is equal share an instruction."""
    struct, over = entry
    return struct if isinstance(struct.fields, _ALONE) else None, over


def _instruction_for(run: list[Struct], over: int) -> Instruction:
    table = np.array([(_OPERATIONS.index(type(struct.fields)), struct.address) for struct in run], np.int64)
    return Instruction(table, len(run), QUERY_GROUPS if isinstance(run[0].fields, Attend) else over)


@kernel
def count_tasks(program: Program, index: int) -> int:
    operations, _, over = _instruction(program.instructions[index])
    rows = program.batch.counts[over]
    if operations[0] == _MATMUL:
        return count_parts(_matmul(operations[1]), rows)
    if operations[0] == _ATTEND:
        return rows * _attend(operations[1]).cache.heads
    return -(-rows // (SHRINK_ROWS if operations[0] == _SHRINK else ROWWISE_ROWS))


@kernel
def run_task(program: Program, index: int, task: int, thread: int) -> None:
    """Tasks are numbered in the order of their rows, and a matmul's band by band."""
    operations, length, over = _instruction(program.instructions[index])
    batch = program.batch
    rows = program.batch.counts[over]
    if operations[0] == _MATMUL:
        matmul(_matmul(operations[1]), rows, task)
    elif operations[0] == _ATTEND:
        op = _attend(operations[1])
        attend(op, batch, task // op.cache.heads, task % op.cache.heads, thread)
    elif operations[0] == _SHRINK:
        shrink(_shrink(operations[1]), rows, task)
    else:
        for row in range(task * ROWWISE_ROWS, min((task + 1) * ROWWISE_ROWS, rows)):
            for i in range(length):
                _run_rowwise(operations[2 * i], operations[2 * i + 1], batch, row)


@kernel
def _run_rowwise(kind: int, address: int, batch: Batch, row: int) -> None:
    if kind == _EMBED:
        embed(_embed(address), batch, row)
    elif kind == _AMEND:
        amend(_amend(address), row)
    elif kind == _NORMALIZE:
        normalize(_normalize(address), row)
    elif kind == _ENCODE:
        encode(_encode(address), row)
    elif kind == _HADAMARD:
        hadamard(_hadamard(address), row)
    elif kind == _QUANTIZE:
        quantize(_quantize(address), row)
    elif kind == _ANGLES:
        angles(_angles(address), batch, row)
    elif kind == _ROPE:
        rope(_rope(address), row)
    elif kind == _STORE_KV:
        store_kv(_store_kv(address), batch, row)
    elif kind == _ACTIVATE:
        activate(_activate(address), row)
    elif kind == _SELECT:
        select(_select(address), batch, row)
