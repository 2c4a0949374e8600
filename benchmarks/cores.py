"""Predicts the engine's speed on more cores than the machine has, with no limit from memory.

The model is loaded for each number of threads, so its steps and tasks are those of such a machine. One core runs them,
and task_times.py says how long the threads would have taken. All that happens outside the pool counts as it was timed.
"""

import random
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

from benchmarks.loads import SAMPLING, long_prompt
from benchmarks.models import SMOLLM2_360M, hub_folder, load
from benchmarks.report import Figures, in_turns, print_figures, print_table
from benchmarks.task_times import Delays, predicted_nanoseconds, task_times
from kobento.engine.jobs import Ended
from kobento.engine.models.model import Model
from kobento.engine.requests import Request
from kobento.runners.base import BLOCK_SIZE, Chunk, blocks_for
from kobento.runners.cpu.program import AssembledProgram
from kobento.runners.cpu.thread_pool import ThreadPool

PREDICTED_CORES = (2, 4, 8, 16)
DEPTH = 4000  # tokens
TIMED_STEPS = 5

Timer = Callable[[Callable[[], None]], float]  # returns the milliseconds of some steps of the engine


def _measured(steps: Callable[[], None]) -> float:
    began = time.perf_counter()
    steps()
    return 1e3 * (time.perf_counter() - began)


def _predicted(threads: int, delays: Delays, steps: Callable[[], None]) -> float:
    programs = []
    in_pool = 0.0

    def run_alone(_pool: ThreadPool, program: AssembledProgram, **_: Any) -> None:
        nonlocal in_pool
        in_pool += _measured(lambda: programs.append(task_times(program)))

    with mock.patch.object(ThreadPool, "run", run_alone):
        whole = _measured(steps)
    return whole - in_pool + sum(predicted_nanoseconds(times, threads, delays) for times in programs) / 1e6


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


def _prefill(model: Model, timer: Timer, rng: random.Random) -> float:
    jobs = _start(model, [long_prompt(rng, words=1000)], tokens=1)
    return timer(partial(_step_until, model, jobs, 1))


def _decoding(model: Model, timer: Timer, prompts: list[Any]) -> float:
    """Returns the time of a step. The prompts are not computed, since a token costs the same whatever the keys are."""
    jobs = _start(model, prompts, tokens=100)
    with mock.patch.object(ThreadPool, "run"), mock.patch.object(model.core, "sampler") as sampler:
        sampler.token.return_value = 100
        _step_until(model, jobs, 1)
    _step_until(model, jobs, 2)
    times = sorted(timer(partial(_step_until, model, jobs, 3 + step)) for step in range(TIMED_STEPS))
    for job in jobs:
        model.core.end(job, Ended())
    return times[TIMED_STEPS // 2]


def _loads(model: Model, timer: Timer, number: int) -> Figures:
    rng = random.Random(number)
    model.core.forget_prefixes()
    return {
        "prefill": _prefill(model, timer, rng),
        "crowd": _decoding(model, timer, [rng.choices(range(100, 1000), k=70) for _ in range(16)]),
        "one long stream": _decoding(model, timer, [rng.choices(range(100, 1000), k=DEPTH)]),
    }


def _loaded(weights: str, threads: int) -> Model:
    """Returns the model, with real keys and values in the blocks that the loads will use."""
    model = load(hub_folder(SMOLLM2_360M), weights, threads=threads)
    runner = model.selected.runner
    runner.forward([Chunk(sequence_id=0, tokens=list(range(BLOCK_SIZE)), start=0, blocks=[0], outputs=1)])
    for block in range(1, 2 * blocks_for(DEPTH)):  # pages that were never written would all be one page of zeros
        runner.copy_block(0, block)
    return model


def predict(weights: str, rounds: int = 3) -> None:
    delays = Delays.measure()
    models = {threads: _loaded(weights, threads) for threads in (1, *PREDICTED_CORES)}
    timers: dict[str, tuple[int, Timer]] = {"1 core, measured": (1, _measured), "2 cores, measured": (2, _measured)}
    for threads in PREDICTED_CORES:
        timers[f"{threads} cores, predicted"] = (threads, partial(_predicted, threads, delays))
    contenders = {name: partial(_loads, models[threads], timer) for name, (threads, timer) in timers.items()}
    results = in_turns(contenders, rounds)
    title = f"SmolLM2-360M in {weights}: ms for a prompt of 1,000 tokens, a step of 16 streams, and one after {DEPTH:,}"
    print_figures(title, results)

    alone = results.pop("1 core, measured")
    rows = []
    for name, figures in results.items():
        threads, _ = timers[name]
        rows.append([name, *(f"{alone[key] / (threads * figures[key]):.0%}" for key in alone)])
    print_table("Efficiency: the speed, as a share of one core's times the cores", ["", *alone], rows)
    print(f"\nWaking a helper takes {delays.waking / 1e3:.0f} µs, and a hand-over {delays.handing_over / 1e3:.2f} µs.")


def cores(_: Path) -> None:
    for weights in ("bfloat16", "int8"):
        predict(weights)
