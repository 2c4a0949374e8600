"""What emulated.py calls in the Arm process, which has neither torch nor pytest."""

import sys

from kobento.runners.base import RunnerOptions
from kobento.runners.cpu.runner import FusedRunner
from kobento.runners.loading.plan import plan_load
from kobento.runners.native import target

_runners = []


def compile_with(python):
    """Has this program start the children that compile, and returns the instruction set that was found here."""
    sys.executable = python
    return target.INSTRUCTION_SET


def open_runner(path, weights, threads):
    """Makes the runner that `forward` uses, and returns what a caller must know of it."""
    plan = plan_load(path, RunnerOptions(weights, threads, kv_bytes=1 << 22, use_gpu=False))
    _runners[:] = [FusedRunner(plan.description.config, plan, plan.context)]
    return {name: getattr(_runners[0], name) for name in ("block_count", "state_blocks", "rope_boundary", "limits")}


def forward(chunks):
    return _runners[0].forward(chunks)
