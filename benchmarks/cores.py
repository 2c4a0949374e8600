"""Predicts the engine's speed on more cores than the machine has, with no limit from memory.

The model is loaded for each number of threads, so its steps and tasks are those of such a machine. One core runs them,
and task_times.py says how long the threads would have taken. All that happens outside the pool counts as serial.
"""

import random
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import numpy as np

from benchmarks.loads import SAMPLING
from benchmarks.models import SMOLLM2_360M, hub_folder, load
from benchmarks.report import print_table
from benchmarks.task_times import Delays, predicted_nanoseconds, task_times
from kobento.engine.jobs import Ended
from kobento.engine.models.model import Model
from kobento.engine.requests import Request
from kobento.runners.base import BLOCK_SIZE, Chunk, blocks_for
from kobento.runners.cpu.program import AssembledProgram
from kobento.runners.cpu.thread_pool import ThreadPool

CORES = (1, 2, 4, 8, 16)
ROUNDS = 3
DEPTH = 4000  # tokens
TIMED_STEPS = 4  # in each round
_ORDINARY_TOKENS = range(100, 1000)


class _Timing(NamedTuple):
    """What some steps of the engine took on one core."""

    outside: float  # milliseconds outside the pool, which are the engine's Python
    programs: list[list[list[int]]]  # [run of the pool, instruction, task]: nanoseconds


Timer = Callable[[Callable[[], None]], Any]  # times some steps of the engine


def _milliseconds(work: Callable[[], None]) -> float:
    began = time.perf_counter()
    work()
    return 1e3 * (time.perf_counter() - began)


def _by_task(steps: Callable[[], None]) -> _Timing:
    programs = []
    in_pool = 0.0

    def run_alone(_pool: ThreadPool, program: AssembledProgram, **_: Any) -> None:
        nonlocal in_pool
        in_pool += _milliseconds(lambda: programs.append(task_times(program)))

    with mock.patch.object(ThreadPool, "run", run_alone):
        whole = _milliseconds(steps)
    return _Timing(whole - in_pool, programs)


def _in_pool(timings: list[_Timing], threads: int, delays: Delays) -> float:
    """Returns the pool's predicted milliseconds.

    A task counts with its best time. Otherwise a pause of this one core would hold up all the predicted ones.
    """
    nanoseconds = 0.0
    for repeats in zip(*(timing.programs for timing in timings), strict=True):
        best = [np.min(instruction, axis=0).tolist() for instruction in zip(*repeats, strict=True)]
        nanoseconds += predicted_nanoseconds(best, threads, delays)
    return nanoseconds / 1e6


def _start(model: Model, prompts: list[Any], tokens: int) -> list[Any]:
    options = SAMPLING | {"max_tokens": tokens}
    jobs = [model.inputs.prepare(Request(prompts=[prompt], options=options)) for prompt in prompts]
    for job in jobs:
        model.core.add(job)
    return jobs


def _step_until(model: Model, jobs: list[Any], tokens: int) -> None:
    """Steps until every job has so many tokens."""
    while min(job.usage.completion_tokens for job in jobs) < tokens:
        model.core.step()
        if errors := [event for _, event in model.core.take_events() if isinstance(event, Ended) and event != Ended()]:
            raise SystemExit(f"A request failed: {errors[0]}")


def _prefill(model: Model, timer: Timer) -> list[Any]:
    jobs = _start(model, _prompts(count=1, length=1000), tokens=1)
    return [timer(partial(_step_until, model, jobs, 1))]


def _decoding(streams: int, depth: int, model: Model, timer: Timer) -> list[Any]:
    """Times some steps. The prompts are not computed, since a token costs the same whatever the keys are."""
    jobs = _start(model, _prompts(streams, depth), tokens=100)
    with mock.patch.object(ThreadPool, "run"), mock.patch.object(model.core, "sampler") as sampler:
        sampler.token.return_value = _ORDINARY_TOKENS[0]
        _step_until(model, jobs, 1)
    _step_until(model, jobs, 2)
    timings = [timer(partial(_step_until, model, jobs, 3 + step)) for step in range(TIMED_STEPS)]
    for job in jobs:
        model.core.end(job, Ended())
    return timings


def _prompts(count: int, length: int) -> list[list[int]]:
    return [random.Random(seed).choices(_ORDINARY_TOKENS, k=length) for seed in range(count)]


LOADS: dict[str, Callable[[Model, Timer], list[Any]]] = {
    "a prompt of 1,000 tokens": _prefill,
    "a step of 16 streams": partial(_decoding, 16, 70),
    f"a step of one stream at {DEPTH:,}": partial(_decoding, 1, DEPTH),
}


def _loaded(weights: str, threads: int) -> Model:
    """Returns the model, with real keys and values in the blocks that the loads will use."""
    model = load(hub_folder(SMOLLM2_360M), weights, threads=threads)
    runner = model.selected.runner
    runner.forward([Chunk(sequence_id=0, tokens=list(range(BLOCK_SIZE)), start=0, blocks=[0], outputs=1)])
    for block in range(1, 2 * blocks_for(DEPTH)):  # pages that were never written would all be one page of zeros
        runner.copy_block(0, block)
    return model


def _print_load(title: str, run: Callable[[Model, Timer], list[Any]], models: dict[int, Model], delays: Delays) -> None:
    measured: dict[int, list[float]] = {1: [], 2: []}
    by_task: dict[int, list[_Timing]] = {threads: [] for threads in models}
    for _ in range(ROUNDS):  # in turns, so that a noisy minute hits them all
        for threads, model in models.items():
            model.core.forget_prefixes()
            by_task[threads] += run(model, _by_task)
            if threads in measured:
                model.core.forget_prefixes()
                measured[threads] += run(model, _milliseconds)

    pool = {threads: _in_pool(timings, threads, delays) for threads, timings in by_task.items()}
    whole = {threads: pool[threads] + min(each.outside for each in timings) for threads, timings in by_task.items()}
    real = {threads: min(times) for threads, times in measured.items()}

    def cells(times: dict[int, float], threads: int) -> list[object]:
        if threads not in times:
            return ["", ""]
        return [times[threads], f"{times[1] / (threads * times[threads]):.0%}"]

    header = ["Cores"]
    for name in ("Predicted for the threads", "Predicted with the engine's Python", "Measured"):
        header += [f"{name}, ms", "Efficiency"]
    rows = [[threads, *cells(pool, threads), *cells(whole, threads), *cells(real, threads)] for threads in models]
    print_table(title, header, rows)


def predict(weights: str) -> None:
    delays = Delays.measure()
    models = {threads: _loaded(weights, threads) for threads in CORES}
    for name, run in LOADS.items():
        _print_load(f"SmolLM2-360M in {weights}: {name}", run, models, delays)
    print(f"\nWaking a helper takes {delays.waking / 1e3:.0f} µs, and a hand-over {delays.handing_over / 1e3:.2f} µs.")


def cores(_: Path) -> None:
    for weights in ("bfloat16", "int8"):
        predict(weights)
