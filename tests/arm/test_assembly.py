"""Emulation says nothing of speed, and hides Arm's weaker ordering of memory. So these tests read the machine code."""

import re
from collections import Counter

import pytest

from kobento.runners.cpu.packing.repack import entry_points_for
from kobento.runners.cpu.thread_pool import TAKE_PART
from kobento.runners.cpu.tiles.gridded import gridded_tile
from kobento.runners.cpu.tiles.tile import BFLOAT16, FLOAT16, FLOAT32, INT8, INT16, tile_for
from kobento.runners.gguf.blocks import CODINGS
from kobento.runners.models.storage import INT4_CODINGS
from kobento.runners.native.entry_points import EntryPoint
from kobento.runners.native.target import OVERRIDE
from kobento.runners.processes import Child
from tests.runners.test_kernels import python

pytestmark = pytest.mark.slow

# int4's tile is named, because this machine would choose another if it has no dot instruction.
IN_GROUPS = [
    *(EntryPoint(gridded_tile, bits) for bits in INT4_CODINGS),
    *dict.fromkeys(entry_points_for(coding)[-1] for coding in CODINGS),
]
TILES = [
    ("neon-dot", tile_for(INT8), "sdot"),
    ("neon-dot", tile_for(INT16), "smlal"),
    *[("neon-dot", tile_for(format), "fmla") for format in (FLOAT32, BFLOAT16, FLOAT16)],
    *[("neon-dot", tile, "sdot") for tile in IN_GROUPS],
    ("neon-bf16", tile_for(BFLOAT16), "bfdot"),
    ("neon", tile_for(INT8), "smull"),
    ("neon", IN_GROUPS[0], "smull"),
]


@pytest.fixture(scope="module")
def assembly():
    children = {}

    def compiled(instruction_set, entry_point):
        child = children.setdefault(instruction_set, Child())
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv(OVERRIDE, instruction_set)
            return child.call("kobento.runners.native.compiler:assembly", entry_point)

    yield compiled
    for child in children.values():
        child.end()


def mnemonics(text):
    return Counter(re.findall(r"^\t([a-z]\S*)", text, re.MULTILINE))


def inner_loops(text, dot):
    """Returns the loops with this instruction that branch nowhere but back to their own start."""
    loops = re.findall(r"^(\.?LBB\w+):((?:(?!\n\.?LBB).)*?\s\1)$", text, re.MULTILINE | re.DOTALL)
    return [body for _, body in loops if mnemonics(body)[dot]]


@pytest.mark.parametrize(("instruction_set", "tile", "dot"), TILES, ids=lambda value: getattr(value, "name", value))
def test_a_tiles_inner_loops_spill_nothing_and_multiply_by_lanes(assembly, instruction_set, tile, dot):
    loops = inner_loops(assembly(instruction_set, tile), dot)
    assert loops
    for loop in loops:
        assert not re.search("Spill|Reload", loop), loop
        if dot != "smull":  # which has no form for a lane of bytes
            assert len(re.findall(rf"\t{dot}\t.*\[\d\]", loop)) == mnemonics(loop)[dot], loop


def test_most_of_a_full_int8_tiles_instructions_are_dots(assembly):
    loops = inner_loops(assembly("neon-dot", tile_for(INT8)), "sdot")
    full = max(map(mnemonics, loops), key=lambda counts: counts["sdot"])
    assert (len(loops), full["sdot"]) == (8, 64)  # a loop for each height
    assert full["sdot"] >= 0.6 * full.total(), full


@pytest.mark.parametrize(
    ("instruction_set", "updates"), [("neon", {"ldaxr", "stlxr"}), ("neon-dot", {"casal", "ldaddal"})]
)
def test_the_thread_pools_atomics_acquire_and_release(assembly, instruction_set, updates):
    atomics = {name for name in mnemonics(assembly(instruction_set, TAKE_PART)) if re.match(r"ld[ax]|st[lx]|cas", name)}
    assert atomics == {"ldar", "stlr", *updates}


def test_the_kernels_compile_for_macos():
    script = """
from unittest.mock import patch
with patch("llvmlite.binding.get_process_triple", lambda: "arm64-apple-darwin23.0.0"):
    import kobento.runners.native.target
from kobento.runners.cpu.thread_pool import TAKE_PART
from kobento.runners.cpu.tiles.tile import INT8, tile_for
from kobento.runners.native.compiler import object_file
print(*{object_file(each)[:8].hex() for each in (TAKE_PART, tile_for(INT8))})
"""
    assert python("-c", script, **{OVERRIDE: "neon-bf16"}).strip() == "cffaedfe0c000001"  # Mach-O, for arm64
