"""A program in memory, and how each of its instructions splits into tasks that any thread can run."""

from itertools import groupby
from typing import Any, NamedTuple

import numpy as np

from kobento.runners.batch import CHUNKS, QUERY_GROUPS, Batch
from kobento.runners.cpu.ops.activations import Activate, activate
from kobento.runners.cpu.ops.attention import Attend, attend
from kobento.runners.cpu.ops.encoding import Encode, encode
from kobento.runners.cpu.ops.experts import Combine, ExpertMatmul, Route, combine, expert_matmul, route
from kobento.runners.cpu.ops.hadamard import Hadamard, hadamard
from kobento.runners.cpu.ops.kv_pages import StoreKV, store_kv
from kobento.runners.cpu.ops.lora import SHRINK_ROWS, Amend, Shrink, amend, shrink
from kobento.runners.cpu.ops.matmul import Embed, Matmul, count_parts, embed, matmul
from kobento.runners.cpu.ops.recurrence import Convolve, DeltaRule, convolve, delta_rule
from kobento.runners.cpu.ops.rowwise import Angles, Normalize, Rope, Select, angles, normalize, rope, select
from kobento.runners.cpu.tiles.grouped import QuantiseGroups, quantise_groups
from kobento.runners.cpu.tiles.quantising import Quantise, quantise
from kobento.runners.native.jit import kernel
from kobento.runners.native.memory import Ints, Struct, reader

_ALONE = (Matmul, ExpertMatmul, Attend, Convolve, DeltaRule, Route, Shrink)  # each is an instruction of its own
_ON_INPUTS = (Embed, Amend, Encode, Hadamard, Quantise, QuantiseGroups, Select)
_IN_LAYERS = (Normalize, Angles, Rope, StoreKV, Activate, Combine)
_OPERATIONS = (*_ALONE, *_ON_INPUTS, *_IN_LAYERS)
_MATMUL, _EXPERT_MATMUL, _ATTEND, _CONVOLVE, _DELTA_RULE, _ROUTE, _SHRINK = map(_OPERATIONS.index, _ALONE)
_matmul, _expert_matmul, _attend, _convolve, _delta_rule, _route, _shrink = map(reader, _ALONE)
_EMBED, _AMEND, _ENCODE, _HADAMARD, _QUANTISE, _QUANTISE_GROUPS, _SELECT = map(_OPERATIONS.index, _ON_INPUTS)
_embed, _amend, _encode, _hadamard, _quantise, _quantise_groups, _select = map(reader, _ON_INPUTS)
_NORMALIZE, _ANGLES, _ROPE, _STORE_KV, _ACTIVATE, _COMBINE = map(_OPERATIONS.index, _IN_LAYERS)
_normalize, _angles, _rope, _store_kv, _activate, _combine = map(reader, _IN_LAYERS)

ROWWISE_ROWS = 8


class Instruction(NamedTuple):
    """One of _ALONE, or a run of row-wise operations, which need no barrier between them."""

    operations: Ints  # [length, 2]: the kind and the address of each
    length: int
    over: int  # TOKENS, OUTPUTS or ROUTED: what its rows are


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
    return Instruction(table, len(run), over)


@kernel
def count_tasks(program: Program, index: int) -> int:
    operations, _, over = _instruction(program.instructions[index])
    kind, address = operations[0], operations[1]
    counts = program.batch.counts
    if kind == _MATMUL:
        return count_parts(_matmul(address), counts[over])
    if kind == _EXPERT_MATMUL:
        return _expert_matmul(address).groups[0] * _expert_matmul(address).first.parts
    if kind == _ATTEND:
        return counts[QUERY_GROUPS] * _attend(address).cache.heads
    if kind == _CONVOLVE:
        return counts[CHUNKS] * _convolve(address).state.pieces
    if kind == _DELTA_RULE:
        return counts[CHUNKS] * _delta_rule(address).state.pieces
    if kind == _ROUTE:
        return 1
    return -(-counts[over] // (SHRINK_ROWS if kind == _SHRINK else ROWWISE_ROWS))


@kernel
def run_task(program: Program, index: int, task: int, thread: int) -> None:
    """Tasks are numbered in the order of their rows, and a matmul's band by band."""
    operations, length, over = _instruction(program.instructions[index])
    kind, address = operations[0], operations[1]
    batch = program.batch
    rows = batch.counts[over]
    if kind == _MATMUL:
        matmul(_matmul(address), rows, task)
    elif kind == _EXPERT_MATMUL:
        expert_matmul(_expert_matmul(address), task)
    elif kind == _ATTEND:
        group, head = divmod(task, _attend(address).cache.heads)
        attend(_attend(address), batch, group, head, thread)
    elif kind == _CONVOLVE:
        chunk, piece = divmod(task, _convolve(address).state.pieces)
        convolve(_convolve(address), batch, chunk, piece)
    elif kind == _DELTA_RULE:
        chunk, head = divmod(task, _delta_rule(address).state.pieces)
        delta_rule(_delta_rule(address), batch, chunk, head, thread)
    elif kind == _ROUTE:
        route(_route(address), batch, rows)
    elif kind == _SHRINK:
        shrink(_shrink(address), rows, task)
    else:
        for row in range(task * ROWWISE_ROWS, min((task + 1) * ROWWISE_ROWS, rows)):
            for i in range(length):
                _run_rowwise(operations[2 * i], operations[2 * i + 1], batch, row)


@kernel
def _run_rowwise(kind: int, address: int, batch: Batch, row: int) -> None:
    if kind == _EMBED:
        embed(_embed(address), row)
    elif kind == _AMEND:
        amend(_amend(address), row)
    elif kind == _NORMALIZE:
        normalize(_normalize(address), row)
    elif kind == _ENCODE:
        encode(_encode(address), row)
    elif kind == _HADAMARD:
        hadamard(_hadamard(address), row)
    elif kind == _QUANTISE:
        quantise(_quantise(address), row)
    elif kind == _QUANTISE_GROUPS:
        quantise_groups(_quantise_groups(address), row)
    elif kind == _ANGLES:
        angles(_angles(address), batch, row)
    elif kind == _ROPE:
        rope(_rope(address), row)
    elif kind == _STORE_KV:
        store_kv(_store_kv(address), batch, row)
    elif kind == _ACTIVATE:
        activate(_activate(address), row)
    elif kind == _SELECT:
        select(_select(address), row)
    elif kind == _COMBINE:
        combine(_combine(address), row)
