"""Compiles every kernel for the common instruction sets, while an image is built. Its containers then compile nothing.

usage: python -m kobento.runners.cpu.precompile FOLDER [INSTRUCTION_SET ...]
"""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from kobento.runners.cpu import ahead
from kobento.runners.cpu.drafting.builder import BODY_CODING, HEAD_CODING
from kobento.runners.cpu.operations import BY_ROW, IN_TASKS, entry_points_of
from kobento.runners.cpu.packing.repack import entry_points_for
from kobento.runners.cpu.tiles.grouped import UNIT
from kobento.runners.cpu.tiles.tile import INT16, tile_for
from kobento.runners.gguf.blocks import CODINGS
from kobento.runners.models.storage import INT4_CODINGS
from kobento.runners.native import code_cache, target
from kobento.runners.native.entry_points import EntryPoint
from kobento.runners.native.instruction_sets import INSTRUCTION_SETS
from kobento.runners.processes import most_at_once
from kobento.runners.weights.groups import Coding, Storage

_RARE = {"sse4"}  # a server that is so old compiles its kernels when it starts


def all_entry_points() -> list[EntryPoint]:
    """Returns the entry points of every operation and every format."""
    of_adapters = Coding(bits=8, group=UNIT)
    storages: list[Storage] = ["float32", "bfloat16", "float16", "int8", *INT4_CODINGS.values(), *CODINGS, of_adapters]
    storages += [BODY_CODING, HEAD_CODING]
    entry_points = [*ahead.for_most_models(), tile_for(INT16)]
    for kind in (*BY_ROW, *IN_TASKS):
        entry_points += entry_points_of(kind)
    for storage in storages:
        entry_points += entry_points_for(storage)
    return list(dict.fromkeys(entry_points))


def _common_instruction_sets() -> list[str]:
    """Returns the instruction sets of the servers that have this machine's architecture."""
    names = [name for name, candidate in INSTRUCTION_SETS.items() if candidate.architecture == target.HOST_ARCHITECTURE]
    return [name for name in names if name not in _RARE] or [target.INSTRUCTION_SET]


def _compile_here(folder: Path) -> None:
    from kobento.runners.native.compiler import object_file

    for entry_point in all_entry_points():
        code_cache.write(entry_point.name, entry_point.function.__module__, object_file(entry_point), folder)


def main(folder: Path, names: list[str]) -> None:
    """Compiles the kernels into `folder`, for the named instruction sets or else for the common ones.

    The kernels' constants are set when they are imported, so each instruction set needs a process of its own.
    """
    if names == [os.environ.get(target.OVERRIDE)]:
        _compile_here(folder)
        return

    def compile_in_a_process(name: str) -> None:
        command = [sys.executable, "-m", __spec__.name, str(folder), name]
        subprocess.run(command, env=os.environ | {target.OVERRIDE: name}, check=True)

    with ThreadPoolExecutor(most_at_once()) as pool:
        list(pool.map(compile_in_a_process, names or _common_instruction_sets()))


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2:])
