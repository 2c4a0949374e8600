"""Measures a warm start, beside the last release's and llama-server's.

The figures are the time to a first answer, and the memory that is then held.
"""

import socket
import tempfile
import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from pathlib import Path
from typing import Any

import psutil

from benchmarks.loads import Endpoint
from benchmarks.models import SMOLLM2
from benchmarks.report import Figures, in_turns, print_figures
from benchmarks.servers import ROOT, kobento, llama_server


def _measure(server: AbstractContextManager[Endpoint], weight_bytes: int) -> Figures:
    """Starts the server, and returns its time to a first answer and the memory that it holds beside its weights.

    Memory is the proportional set size, so that pages which its processes share count once.
    """
    began = time.perf_counter()
    with server:
        seconds = time.perf_counter() - began
        processes = psutil.Process().children(recursive=True)
        sizes = [process.memory_full_info().pss for process in processes]
    return {
        "seconds": seconds,
        "MB beside the weights": (sum(sizes) - weight_bytes) / 2**20,
        "in its largest process": (max(sizes) - weight_bytes) / 2**20,
    }


def start(peers: Path) -> None:
    gguf = peers / "bf16.gguf"
    weight_bytes = gguf.stat().st_size

    def ours(_: Any, checkout: Path = ROOT, **environment: str) -> Figures:
        return _measure(kobento(SMOLLM2, "bfloat16", checkout, **environment), weight_bytes)

    with socket.create_server(("127.0.0.1", 0)) as silent:  # it accepts, and never answers
        contenders: dict[str, Callable[[int], Figures]] = {
            "Kobento": ours,
            "Kobento, with a Hub that hangs": partial(ours, HF_ENDPOINT=f"http://127.0.0.1:{silent.getsockname()[1]}"),
            "The last release": partial(ours, checkout=peers / "release"),
            "llama-server": lambda _: _measure(llama_server(peers, gguf, "-fa on -np 1 -c 8192"), weight_bytes),
        }
        results = in_turns(contenders, rounds=5)
    with tempfile.TemporaryDirectory() as empty:
        results["Kobento, the very first time"] = ours(0, XDG_CACHE_HOME=empty)
    print_figures("From nothing to a 16-token answer of SmolLM2-135M in bfloat16", results)
