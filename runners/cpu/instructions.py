"""Lays a program out in memory, and splits each of its instructions into tasks that any thread can run."""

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
from kobento.runners.cpu.ops.rowwise import Angles, Normalise, Rope, Select, angles, normalise, rope, select
from kobento.runners.cpu.tiles.grouped import QuantiseGroups, quantise_groups
from kobento.runners.cpu.tiles.quantising import Quantise, quantise
from kobento.runners.native.jit import kernel
from kobento.runners.native.memory import Ints, Struct, reader

_ALONE = (Matmul, ExpertMatmul, Attend, Convolve, DeltaRule, Route, Shrink)  # each is an instruction of its own
_ON_INPUTS = (Embed, Amend, Encode, Hadamard, Quantise, QuantiseGroups, Select)
_IN_LAYERS = (Normalise, Angles, Rope, StoreKV, Activate, Combine)
_OPERATIONS = (*_ALONE, *_ON_INPUTS, *_IN_LAYERS)

# An operation's kind is its place in _OPERATIONS.
_MATMUL = _OPERATIONS.index(Matmul)
_EXPERT_MATMUL = _OPERATIONS.index(ExpertMatmul)
_ATTEND = _OPERATIONS.index(Attend)
_CONVOLVE = _OPERATIONS.index(Convolve)
_DELTA_RULE = _OPERATIONS.index(DeltaRule)
_ROUTE = _OPERATIONS.index(Route)
_SHRINK = _OPERATIONS.index(Shrink)
_EMBED = _OPERATIONS.index(Embed)
_AMEND = _OPERATIONS.index(Amend)
_ENCODE = _OPERATIONS.index(Encode)
_HADAMARD = _OPERATIONS.index(Hadamard)
_QUANTISE = _OPERATIONS.index(Quantise)
_QUANTISE_GROUPS = _OPERATIONS.index(QuantiseGroups)
_SELECT = _OPERATIONS.index(Select)
_NORMALISE = _OPERATIONS.index(Normalise)
_ANGLES = _OPERATIONS.index(Angles)
_ROPE = _OPERATIONS.index(Rope)
_STORE_KV = _OPERATIONS.index(StoreKV)
_ACTIVATE = _OPERATIONS.index(Activate)
_COMBINE = _OPERATIONS.index(Combine)

# Each of these loads an operation from its address, in compiled code.
_read_matmul = reader(Matmul)
_read_expert_matmul = reader(ExpertMatmul)
_read_attend = reader(Attend)
_read_convolve = reader(Convolve)
_read_delta_rule = reader(DeltaRule)
_read_route = reader(Route)
_read_shrink = reader(Shrink)
_read_embed = reader(Embed)
_read_amend = reader(Amend)
_read_encode = reader(Encode)
_read_hadamard = reader(Hadamard)
_read_quantise = reader(Quantise)
_read_quantise_groups = reader(QuantiseGroups)
_read_select = reader(Select)
_read_normalise = reader(Normalise)
_read_angles = reader(Angles)
_read_rope = reader(Rope)
_read_store_kv = reader(StoreKV)
_read_activate = reader(Activate)
_read_combine = reader(Combine)

ROWWISE_ROWS = 8  # in a task


class Instruction(NamedTuple):
    """An instruction is one of _ALONE, or a run of row-wise operations, which need no barrier between them."""

    operations: Ints  # [length, 2]: the kind and the address of each
    length: int
    over: int  # TOKENS, OUTPUTS or ROUTED: what its rows are


class Program(NamedTuple):
    """A program is the instructions of one step, with the batch that they read."""

    batch: Batch
    instructions: Ints  # their addresses
    length: int


_read_instruction = reader(Instruction)
read_program = reader(Program)


class AssembledProgram:
    """A Program at an address. It keeps the program, and all the memory that it points to, alive."""

    def __init__(self, operations: list[tuple[Any, int]], batch: Batch) -> None:
        self._operations = [(Struct(operation), over) for operation, over in operations]
        self._instructions: list[Struct] = []
        for (_, over), run in groupby(self._operations, _grouping_key):
            structs = [struct for struct, _ in run]
            self._instructions.append(Struct(_instruction_for(structs, over)))
        addresses = np.array([instruction.address for instruction in self._instructions], np.int64)
        self._program = Struct(Program(batch, addresses, len(addresses)))
        self.address = self._program.address


def _grouping_key(entry: tuple[Struct, int]) -> tuple[Struct | None, int]:
    """Returns a key that is equal for the neighbouring operations that share an instruction."""
    struct, over = entry
    if isinstance(struct.fields, _ALONE):
        return struct, over
    return None, over


def _instruction_for(run: list[Struct], over: int) -> Instruction:
    table = np.array([(_OPERATIONS.index(type(struct.fields)), struct.address) for struct in run], np.int64)
    return Instruction(table, len(run), over)


@kernel
def count_tasks(program: Program, index: int) -> int:
    """Returns how many tasks instruction `index` has in this step."""
    operations, _, over = _read_instruction(program.instructions[index])
    kind = operations[0]
    address = operations[1]
    counts = program.batch.counts
    if kind == _MATMUL:
        return count_parts(_read_matmul(address), counts[over])
    if kind == _EXPERT_MATMUL:
        return _read_expert_matmul(address).groups[0] * _read_expert_matmul(address).first.parts
    if kind == _ATTEND:
        return counts[QUERY_GROUPS] * _read_attend(address).cache.heads
    if kind == _CONVOLVE:
        return counts[CHUNKS] * _read_convolve(address).state.pieces
    if kind == _DELTA_RULE:
        return counts[CHUNKS] * _read_delta_rule(address).state.pieces
    if kind == _ROUTE:
        return 1
    return -(-counts[over] // (SHRINK_ROWS if kind == _SHRINK else ROWWISE_ROWS))


@kernel
def run_task(program: Program, index: int, task: int, thread: int) -> None:
    """Runs one task of an instruction. Tasks are numbered in the order of their rows, and a matmul's band by band."""
    operations, length, over = _read_instruction(program.instructions[index])
    kind = operations[0]
    address = operations[1]
    batch = program.batch
    rows = batch.counts[over]
    if kind == _MATMUL:
        matmul(_read_matmul(address), rows, task)
    elif kind == _EXPERT_MATMUL:
        expert_matmul(_read_expert_matmul(address), task)
    elif kind == _ATTEND:
        group, head = divmod(task, _read_attend(address).cache.heads)
        attend(_read_attend(address), batch, group, head, thread)
    elif kind == _CONVOLVE:
        chunk, piece = divmod(task, _read_convolve(address).state.pieces)
        convolve(_read_convolve(address), batch, chunk, piece)
    elif kind == _DELTA_RULE:
        chunk, head = divmod(task, _read_delta_rule(address).state.pieces)
        delta_rule(_read_delta_rule(address), batch, chunk, head, thread)
    elif kind == _ROUTE:
        route(_read_route(address), batch, rows)
    elif kind == _SHRINK:
        shrink(_read_shrink(address), rows, task)
    else:
        for row in range(task * ROWWISE_ROWS, min((task + 1) * ROWWISE_ROWS, rows)):
            for i in range(length):
                _run_rowwise(operations[2 * i], operations[2 * i + 1], batch, row)


@kernel
def _run_rowwise(kind: int, address: int, batch: Batch, row: int) -> None:
    if kind == _EMBED:
        embed(_read_embed(address), row)
    elif kind == _AMEND:
        amend(_read_amend(address), row)
    elif kind == _NORMALISE:
        normalise(_read_normalise(address), row)
    elif kind == _ENCODE:
        encode(_read_encode(address), row)
    elif kind == _HADAMARD:
        hadamard(_read_hadamard(address), row)
    elif kind == _QUANTISE:
        quantise(_read_quantise(address), row)
    elif kind == _QUANTISE_GROUPS:
        quantise_groups(_read_quantise_groups(address), row)
    elif kind == _ANGLES:
        angles(_read_angles(address), batch, row)
    elif kind == _ROPE:
        rope(_read_rope(address), row)
    elif kind == _STORE_KV:
        store_kv(_read_store_kv(address), batch, row)
    elif kind == _ACTIVATE:
        activate(_read_activate(address), row)
    elif kind == _SELECT:
        select(_read_select(address), row)
    elif kind == _COMBINE:
        combine(_read_combine(address), row)
