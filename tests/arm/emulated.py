"""The first two laws on emulated Arm CPUs. `make arm-test` runs this file.

Emulation is slow, so the Arm process only chooses its instruction set, packs the weights, links the kernels and runs
them. This machine's own Python compiles them for it, and computes the references.
"""

import os
import shlex
import subprocess
import sys

import numpy as np
import pytest
import torch

from kobento.runners.cpu.ops.attention import STRETCH
from kobento.runners.native.target import OVERRIDE
from kobento.runners.processes import Child
from kobento.runners.selection import parity
from kobento.runners.selection.reference import hf_logits
from kobento.runners.selection.streamed import hf_model_of
from tests import tiny
from tests.gguf.stored import PROBE
from tests.gguf.test_families import opened
from tests.runners.test_families import PRECISIONS, all_experts, among_others, fused, tokens, whole
from tests.support import ROOT, TOLERANCES

# qemu's CPUs, and the instruction set that each must get: one has no dot instruction, one has sdot, and one bfdot too.
CPUS = {"cortex-a72": "neon", "neoverse-n1": "neon-dot", "max": "neon-bf16"}


class ArmProcess(Child):
    def __init__(self, cpu):
        command = [ROOT / ".venv-arm/python", "-m", "kobento.runners.processes"]
        environment = os.environ | {"QEMU_CPU": cpu}
        self._process = subprocess.Popen(
            command, cwd=ROOT, env=environment, stdin=subprocess.PIPE, stdout=subprocess.PIPE
        )


class ArmRunner:
    """Stands for a fused runner in the Arm process, until the next one is made."""

    def __init__(self, arm, path, weights, threads):
        self._arm = arm
        vars(self).update(arm.call("tests.arm.guest:open_runner", path, weights, threads))

    def forward(self, chunks):
        return self._arm.call("tests.arm.guest:forward", chunks)

    def release(self, sequence_id):
        pass


@pytest.fixture(scope="module", params=CPUS)
def arm(request, tmp_path_factory):
    instruction_set = CPUS[request.param]
    compiler = tmp_path_factory.mktemp("arm") / "python"
    command = ["env", "-u", "PYTHONHOME", f"PYTHONPATH={ROOT}", f"{OVERRIDE}={instruction_set}", sys.executable]
    compiler.write_text(f'#!/bin/sh\nexec {shlex.join(command)} "$@"\n')
    compiler.chmod(0o755)
    process = ArmProcess(request.param)
    try:
        assert process.call("tests.arm.guest:compile_with", str(compiler)) == instruction_set
        yield process
    finally:
        process.end()


def the_same_in_any_batch(arm, path, weights, ids):
    """Returns the logits of every position, once they have proved the same bits in pieces and on other threads."""
    alone = whole(ArmRunner(arm, path, weights, threads=1), ids)
    assert np.array_equal(among_others(ArmRunner(arm, path, weights, threads=3), ids, seed=0), alone)
    return alone


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("family", ["llama-biased", "qwen3_5", "qwen3_moe"], ids=["dense", "hybrid", "experts"])
def test_a_model_matches_transformers_and_is_the_same_bits_in_any_batch(arm, family, precision, tmp_path):
    ids, changes = tokens(70), all_experts(family)
    dtype = torch.float32 if precision == "float32" else torch.bfloat16
    logits = the_same_in_any_batch(arm, tiny.save(tmp_path, family, dtype=dtype, **changes), precision, ids)
    reference = hf_logits(tiny.model(family, **changes).to(dtype), ids, len(ids))
    measure = parity.median_error if precision == "int4" else parity.relative_error
    assert measure(logits, reference) < TOLERANCES[precision]
    if precision in ("int8", "int4"):  # those tolerances are wide, since most of the error is in the weights
        here = whole(fused(family, precision, **changes), ids)
        assert np.linalg.norm(logits - here) < 0.05 * np.linalg.norm(here)


@pytest.mark.parametrize("name", ["k-quants", "blocks-of-32", "f16"])
def test_so_does_a_gguf_file_of_every_type(arm, name):
    plan = opened(name)
    logits = the_same_in_any_batch(arm, plan.path, "auto", PROBE)
    assert parity.median_error(logits, hf_logits(hf_model_of(plan, streamed=True), PROBE, len(PROBE))) < 0.04


def test_attention_carries_on_past_a_stretch_of_keys(arm, tmp_path):
    ids = tokens(STRETCH + 20)
    runner = ArmRunner(arm, tiny.save(tmp_path, dtype=torch.bfloat16), "bfloat16", threads=2)
    logits = parity.runner_logits(runner, ids, 30, stride=7)
    assert parity.relative_error(logits, hf_logits(tiny.model().bfloat16(), ids, 30)) < 0.03
