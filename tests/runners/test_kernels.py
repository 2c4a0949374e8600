"""Every instruction set, the kernels' bounds, and their cache."""

import ctypes
import mmap
import os
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest

from kobento.runners import batch
from kobento.runners.base import (
    Chunk,
    StepLimits,
    blocks_for,
)
from kobento.runners.cpu import buffers, builder, kv_pool, precompile
from kobento.runners.cpu.ops.experts import ExpertMatmul
from kobento.runners.native import target
from kobento.runners.native.instruction_sets import AMD, INSTRUCTION_SETS, X86
from kobento.runners.native.memory import Rows
from tests import tiny
from tests.runners.test_families import PRECISIONS, fused, state
from tests.support import ROOT


def python(*arguments, **environment):
    done = subprocess.run(
        [sys.executable, *arguments],
        cwd=ROOT,
        env=os.environ | environment,
        capture_output=True,
        text=True,
        check=False,
    )
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
    return done.stdout + done.stderr


# The others differ from one of these only in their prefetches, or in having one kind of dot instruction and not two.
@pytest.mark.parametrize("name", ["portable", "avx2", "avx-vnni", "avx512", "avx512-bf16", "amx"])
@pytest.mark.slow
def test_each_x86_instruction_set_runs_or_at_least_compiles(name, tmp_path):
    features = INSTRUCTION_SETS[name].features
    if target.HOST_ARCHITECTURE != X86:
        pytest.skip("this is no x86 machine")
    if features == target.FEATURES - {AMD}:
        pytest.skip("the other tests run on this instruction set")
    cpu = {target.OVERRIDE: name}
    if features <= target.HOST_FEATURES:
        files = [file for file in (ROOT / "tests").rglob("test_*.py") if "mark.every_cpu" in file.read_text()]
        assert " passed" in python("-m", "pytest", "-q", "-p", "no:cacheprovider", "-m", "every_cpu", *files, **cpu)
    else:
        python("-m", "kobento.runners.cpu.precompile", tmp_path, name)
        assert len(list((tmp_path / "kernels" / name).iterdir())) == len(precompile.all_entry_points())


def fenced(count, at_end, dtype=np.float32):
    """Zeros with an unreadable page right after them, or right before."""
    size = count * np.dtype(dtype).itemsize
    inner = -(-size // mmap.PAGESIZE) * mmap.PAGESIZE
    memory = np.frombuffer(mmap.mmap(-1, inner + 2 * mmap.PAGESIZE), np.uint8)
    for offset in (0, mmap.PAGESIZE + inner):
        assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(memory.ctypes.data + offset), mmap.PAGESIZE, 0) == 0
    start = mmap.PAGESIZE + (inner - size if at_end else 0)
    return memory[start : start + size].view(dtype)


@pytest.mark.parametrize("at_end", [True, False])
@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize(
    "family", ["gpt2-odd", "mistral", "gemma4", "opt-350m", "phi4-mini", "olmo2", "lfm2", "qwen3_5_moe"]
)
def test_the_kernels_stay_inside_their_buffers(family, precision, at_end, monkeypatch):
    """A stray access ends the test run with a segmentation fault."""

    copies = {}  # an array that two operations share has one, and the originals stay alive

    def moved(array):
        if id(array) not in copies:
            copy = fenced(array.size, at_end, array.dtype).reshape(array.shape)
            copy[...] = array
            copies[id(array)] = copies[id(copy)] = copy, array
        return copies[id(array)][0]

    def all_moved(fields):
        """Buffers are fenced already, and other operations point into them."""
        if isinstance(fields, ExpertMatmul):  # the other experts' matrices follow the first
            return fields._replace(
                first=all_moved(fields.first)._replace(matrix=fields.first.matrix), groups=moved(fields.groups)
            )
        if isinstance(fields, Rows) or not isinstance(fields, tuple | np.ndarray):
            return fields
        return moved(fields) if isinstance(fields, np.ndarray) else type(fields)(*map(all_moved, fields))

    operations, make_batch, context = builder.Builder.operations, batch.Batch, 299
    monkeypatch.setattr(builder.Builder, "operations", lambda *a: [(all_moved(op), on) for op, on in operations(*a)])
    monkeypatch.setattr(batch, "Batch", lambda **columns: make_batch(**{k: moved(v) for k, v in columns.items()}))
    for module in (buffers, kv_pool):
        monkeypatch.setattr(module, "aligned_floats", lambda count: fenced(count, at_end))
    runner = fused(family, precision, threads=3, kv_bytes=1 << 30, max_position_embeddings=context)

    top, last = tiny.VOCAB - 1, list(range(runner.block_count - runner.state_blocks))[-blocks_for(context) :]
    steps = [
        [Chunk(sequence_id=0, tokens=[top] * StepLimits.tokens, start=0, blocks=last, outputs=StepLimits.outputs)],
        [
            Chunk(
                sequence_id=0,
                tokens=[0] * (context - StepLimits.tokens),
                start=StepLimits.tokens,
                blocks=last,
                outputs=1,
            )
        ],
        [
            Chunk(
                sequence_id=0,
                tokens=[top] * StepLimits.tokens,
                start=context - StepLimits.tokens,
                blocks=last,
                outputs=0,
            )
        ],
        [Chunk(sequence_id=0, tokens=[top], start=context - 1, blocks=last, outputs=1, past_rope_boundary=True)],
        [Chunk(sequence_id=i, tokens=[i] * 4, start=0, blocks=[i], outputs=2) for i in range(StepLimits.sequences)],
    ]
    for chunks in steps:
        chunks = [replace(chunk, state=state(runner, chunk.sequence_id)) for chunk in chunks]
        assert np.isfinite(runner.forward(chunks)).all()


@pytest.mark.slow
def test_a_damaged_or_unwritable_cache_costs_only_a_compilation(tmp_path):
    script = (
        "import logging, numpy as np; logging.basicConfig(level='INFO')\n"
        "from kobento.runners.native.logits import forbid\n"
    )
    script += "row = np.zeros(2, 'f4'); forbid(row, np.arange(2, dtype='u1')); print(row.tolist())"

    def compiles(cache):
        output = python("-c", script, XDG_CACHE_HOME=str(cache))
        assert "[-inf, 0.0]" in output
        return "Compiling the kernels" in output

    assert [compiles(tmp_path), compiles(tmp_path)] == [True, False]
    (code,) = tmp_path.rglob("*.o")
    os.truncate(code, 40)
    assert [compiles(tmp_path), compiles(tmp_path)] == [True, False]
    sound = code.read_bytes()
    start = sound.index(b"\x7fELF") + 64  # where the machine code is, which no parser looks at
    code.write_bytes(sound[:start] + bytes(256) + sound[start + 256 :])
    assert [compiles(tmp_path), compiles(tmp_path)] == [True, False]
    (tmp_path / "a file").touch()
    assert compiles(tmp_path / "a file")
    script = f"import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (0, 0))\n{script}"  # as on a full disk
    assert [compiles(tmp_path / "full"), compiles(tmp_path / "full")] == [True, True]
