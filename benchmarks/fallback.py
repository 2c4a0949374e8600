"""Measures the runners that go through transformers: with a core taken away, and on a prompt in bfloat16."""

import os
import random
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from pathlib import Path

from benchmarks.loads import PROMPT_OVERHEAD, Endpoint, chat, long_prompt, throughput, user
from benchmarks.models import save_random_for_chat
from benchmarks.report import Figures, in_turns, print_figures
from benchmarks.servers import ROOT, kobento


@contextmanager
def _one_core_taken() -> Iterator[None]:
    """Keeps one of our cores busy with another process."""
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as busy:
        os.sched_setaffinity(busy.pid, [min(os.sched_getaffinity(0))])
        try:
            yield
        finally:
            busy.kill()


def _measure(server: Endpoint, number: int) -> Figures:
    rng = random.Random(number)
    speeds = []
    for neighbour in (nullcontext(), _one_core_taken()):
        with neighbour:
            speeds.append(throughput(server, rng, clients=1, tokens=16))
    return {
        "solo, tokens/s": speeds[0],
        "with a core taken": speeds[1],
        "share kept": speeds[1] / speeds[0],
        "prefill of 250, ms": 1e3 * chat(server, [user(long_prompt(rng, 250 - PROMPT_OVERHEAD))], 1).arrivals[0],
    }


def fallback(peers: Path) -> None:
    contenders = (("bfloat16", ROOT), ("float32", ROOT), ("bfloat16", peers / "release"))
    with tempfile.TemporaryDirectory() as scratch, ExitStack() as stack:
        folder = str(save_random_for_chat("OLMo 135M", Path(scratch)))
        servers = [stack.enter_context(kobento(folder, weights, checkout)) for weights, checkout in contenders]
        figures = in_turns({server.name: partial(_measure, server) for server in servers}, rounds=3)
        print_figures("A random OLMo 135M", figures)
