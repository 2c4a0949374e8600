"""Chooses the instruction set for which the kernels are compiled.

Machine code is made for a set of features and never for one CPU, so an image can carry it to any CPU that has them.
"""

import ctypes
import os
from typing import NamedTuple

from llvmlite import binding

OVERRIDE = "_KOBENTO_INSTRUCTION_SET"  # names the set to use in place of the best one that this CPU has


class InstructionSet(NamedTuple):
    level: str  # the generic CPU for which LLVM orders the instructions
    features: frozenset[str]


_V2 = frozenset({"cx16", "popcnt", "sahf", "sse3", "ssse3", "sse4.1", "sse4.2"})
_V3 = _V2 | {"avx", "avx2", "bmi", "bmi2", "f16c", "fma", "lzcnt", "movbe", "xsave"}
_V4 = _V3 | {"avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl"}
_DOTS = {"avx512vnni", "avx512bf16"}
AMD = "sse4a"  # only AMD's CPUs have this feature, and they prefer another kind of prefetch

# A CPU gets the first of these whose features it has.
INSTRUCTION_SETS = {
    "amx": InstructionSet("x86-64-v4", _V4 | _DOTS | {"amx-tile", "amx-int8", "amx-bf16"}),
    "avx512-bf16-amd": InstructionSet("x86-64-v4", _V4 | _DOTS | {AMD}),
    "avx512-bf16": InstructionSet("x86-64-v4", _V4 | _DOTS),
    "avx512-vnni": InstructionSet("x86-64-v4", _V4 | {"avx512vnni"}),
    "avx512": InstructionSet("x86-64-v4", _V4),
    "avx2-amd": InstructionSet("x86-64-v3", _V3 | {AMD}),
    "avx2": InstructionSet("x86-64-v3", _V3),
    "sse4": InstructionSet("x86-64-v2", _V2),
    "portable": InstructionSet("generic", frozenset()),
}

# Linux lets a process use AMX only once it has asked: arch_prctl(ARCH_REQ_XCOMP_PERM, XFEATURE_XTILEDATA).
_ASK_FOR_AMX = 158, 0x1023, 18


def _host_features() -> frozenset[str]:
    """Returns the features of this CPU that this process may use."""
    features = {name for name, is_there in binding.get_host_cpu_features().items() if is_there}
    if "amx-tile" in features and ctypes.CDLL(None).syscall(*_ASK_FOR_AMX) != 0:
        features.remove("amx-tile")
    return frozenset(features)


TRIPLE: str = binding.get_process_triple()
HOST_NAME: str = binding.get_host_cpu_name()
HOST_FEATURES = _host_features()

_RUNNABLE = [name for name, candidate in INSTRUCTION_SETS.items() if candidate.features <= HOST_FEATURES]
INSTRUCTION_SET = os.environ.get(OVERRIDE) or _RUNNABLE[0]
FEATURES = INSTRUCTION_SETS[INSTRUCTION_SET].features
