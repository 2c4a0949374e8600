"""The table of instruction sets. All that the kernels know of a CPU comes from its entry here.

Machine code is made for a set of features and never for one CPU, so an image can carry it to any CPU that has them.
"""

from typing import NamedTuple

X86, ARM = "x86_64", "aarch64"
AMD = "sse4a"  # only AMD's CPUs have this feature, and they prefer another kind of prefetch


class Vectors(NamedTuple):
    """A tile keeps `tile_rows` x 2 vectors of sums in registers, beside its weights and inputs."""

    lanes: int  # of 32 bits
    registers: int
    tile_rows: int


class Dots(NamedTuple):
    """For each format, the instruction that adds the products in a lane's word to that lane's sum.

    x86's are assembly, and neon.py has Arm's. Where there is none, narrow.py and the tiles use plainer instructions.
    """

    float32: str = ""
    bfloat16: str = ""
    int16: str = ""
    int8: str = ""
    signed_weights: bool = False  # whether `int8` takes signed weights; its inputs are always signed


class InstructionSet(NamedTuple):
    architecture: str | None  # None suits any
    level: str  # the generic CPU for which LLVM orders the instructions
    features: frozenset[str]  # by LLVM's names
    vectors: Vectors
    dots: Dots


_V2 = frozenset({"cx16", "popcnt", "sahf", "sse3", "ssse3", "sse4.1", "sse4.2"})
_V3 = _V2 | {"avx", "avx2", "bmi", "bmi2", "f16c", "fma", "lzcnt", "movbe", "xsave"}
_V4 = _V3 | {"avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl"}
_V4_DOTS = _V4 | {"avx512vnni", "avx512bf16"}
_V8 = frozenset({"neon"})
_V8_DOTS = _V8 | {"dotprod", "lse"}  # LSE has the atomic operations as single instructions

_ZMM = Vectors(lanes=16, registers=32, tile_rows=8)
_YMM = Vectors(lanes=8, registers=16, tile_rows=6)
_XMM = Vectors(lanes=4, registers=16, tile_rows=4)
_NEON = Vectors(lanes=4, registers=32, tile_rows=8)

_FMA = Dots(float32="vfmadd231ps")
_VNNI = _FMA._replace(int16="vpdpwssd", int8="vpdpbusd")
_VNNI_BF16 = _VNNI._replace(bfloat16="vdpbf16ps")
_AVX_VNNI = _FMA._replace(int16="{vex} vpdpwssd", int8="{vex} vpdpbusd")  # without the prefix they are AVX-512's
_SMULL = Dots(float32="fmla", int16="smlal", int8="smull", signed_weights=True)
_SDOT = _SMULL._replace(int8="sdot")
_SDOT_BF16 = _SDOT._replace(bfloat16="bfdot")

# A CPU gets the first of these whose features it has.
INSTRUCTION_SETS = {
    "amx": InstructionSet(X86, "x86-64-v4", _V4_DOTS | {"amx-tile", "amx-int8", "amx-bf16"}, _ZMM, _VNNI_BF16),
    "avx512-bf16-amd": InstructionSet(X86, "x86-64-v4", _V4_DOTS | {AMD}, _ZMM, _VNNI_BF16),
    "avx512-bf16": InstructionSet(X86, "x86-64-v4", _V4_DOTS, _ZMM, _VNNI_BF16),
    "avx512-vnni": InstructionSet(X86, "x86-64-v4", _V4 | {"avx512vnni"}, _ZMM, _VNNI),
    "avx512": InstructionSet(X86, "x86-64-v4", _V4, _ZMM, _FMA),
    "avx-vnni": InstructionSet(X86, "x86-64-v3", _V3 | {"avxvnni"}, _YMM, _AVX_VNNI),
    "avx2-amd": InstructionSet(X86, "x86-64-v3", _V3 | {AMD}, _YMM, _FMA),
    "avx2": InstructionSet(X86, "x86-64-v3", _V3, _YMM, _FMA),
    "sse4": InstructionSet(X86, "x86-64-v2", _V2, _XMM, Dots()),
    "neon-bf16": InstructionSet(ARM, "generic", _V8_DOTS | {"bf16"}, _NEON, _SDOT_BF16),
    "neon-dot": InstructionSet(ARM, "generic", _V8_DOTS, _NEON, _SDOT),
    "neon": InstructionSet(ARM, "generic", _V8, _NEON, _SMULL),
    "portable": InstructionSet(None, "generic", frozenset(), _XMM, Dots()),
}


def best_for(features: frozenset[str]) -> str:
    """Returns the name of the best instruction set for a CPU that has these features."""
    return next(name for name, candidate in INSTRUCTION_SETS.items() if candidate.features <= features)
