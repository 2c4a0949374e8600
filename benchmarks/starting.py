"""Measures how long a server takes to give its first answer, and how much memory it needs then and under load."""

import os
import random
import socket
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from functools import partial
from pathlib import Path

import psutil

from benchmarks.loads import Endpoint, chat, long_prompt, user
from benchmarks.memory import anonymous_megabytes, peak_of, told_of_a_limit
from benchmarks.models import SMOLLM2, SMOLLM2_360M, hub_folder
from benchmarks.report import Figures, in_turns, print_figures
from benchmarks.servers import CLIENT, ROOT, kobento, llama_server

_CLIENTS = 16
_PROMPT_WORDS = 900


def _measure(server: AbstractContextManager[Endpoint]) -> Figures:
    """Starts the server, and returns its time to a first answer, and its anonymous memory on the way and then."""
    this = psutil.Process()
    own = anonymous_megabytes(this)
    began = time.perf_counter()
    with peak_of(this) as peak, server:
        seconds = time.perf_counter() - began
        kept = anonymous_megabytes(this)
    return {"seconds": seconds, "peak, MB": max(peak.megabytes, kept) - own, "kept, MB": kept - own}


def _start_of(checkout: Path, caches: str, _: int, **environment: str) -> Figures:
    """Measures a start of the default model. It is a first start if this checkout has no folder in `caches` yet."""
    folders = {"XDG_CACHE_HOME": f"{caches}/{checkout.name}", "HF_HOME": _hf_home()}
    return _measure(kobento(SMOLLM2_360M, "auto", checkout, **folders, **environment))


def start(peers: Path) -> None:
    """Measures a first start of the default model, which is downloaded already, and then warm ones."""
    hub_folder(SMOLLM2_360M)
    with tempfile.TemporaryDirectory() as caches, socket.create_server(("127.0.0.1", 0)) as silent:
        ours = partial(_start_of, ROOT, caches)
        first = {"Kobento, with an empty cache folder": ours(0)}
        hub_that_hangs = f"http://127.0.0.1:{silent.getsockname()[1]}"  # it accepts, and never answers
        contenders: dict[str, Callable[[int], Figures]] = {
            "Kobento, later": ours,
            "Kobento, later, with a Hub that hangs": partial(ours, HF_ENDPOINT=hub_that_hangs),
            "llama-server": lambda _: _measure(llama_server(peers, peers / "360m-bf16.gguf", "-np 1 -c 8192")),
        }
        print_figures("A start of SmolLM2-360M, up to a 16-token answer", first | in_turns(contenders, rounds=5))


def release_start(peers: Path) -> None:
    """Measures the same starts beside those of the last release."""
    hub_folder(SMOLLM2_360M)
    with tempfile.TemporaryDirectory() as caches:
        contenders = {
            "Kobento": partial(_start_of, ROOT, caches),
            "The last release": partial(_start_of, peers / "release", caches),
        }
        print_figures("A first start of SmolLM2-360M, up to a 16-token answer", in_turns(contenders, rounds=1))
        print_figures("A warm start", in_turns(contenders, rounds=5))


def _hf_home() -> str:
    """Returns where the downloaded models are, which would otherwise move with XDG_CACHE_HOME."""
    return os.environ.get("HF_HOME") or f"{os.environ.get('XDG_CACHE_HOME') or Path.home() / '.cache'}/huggingface"


def in_a_box(source: str, megabytes: int) -> Figures:
    """Starts a server from nothing with default settings, tells it of a limit, and overfills its KV cache."""
    this = psutil.Process()
    own = anonymous_megabytes(this)
    with tempfile.TemporaryDirectory() as scratch:
        environment = told_of_a_limit(Path(scratch), megabytes, ROOT)
        environment |= {"XDG_CACHE_HOME": scratch, "HF_HOME": _hf_home()}
        began = time.perf_counter()
        with peak_of(this) as peak, kobento(source, "auto", **environment) as endpoint:
            figures = {"first start, s": time.perf_counter() - began, "its peak, MB": peak.megabytes - own}
            positions = _cached_positions(endpoint)
            rng = random.Random(0)
            prompts = [long_prompt(rng, _PROMPT_WORDS) for _ in range(int(1.3 * positions / _PROMPT_WORDS))]
            with ThreadPoolExecutor(_CLIENTS) as pool:
                replies = list(pool.map(lambda prompt: chat(endpoint, [user(prompt)], 16), prompts))
            assert all(reply.tokens == 16 for reply in replies)
            weights = sum(file.stat().st_size for file in Path(scratch, "kobento", "weights").iterdir()) / 2**20
    return figures | {
        "positions in the KV cache": positions,
        "peak with that full, MB": peak.megabytes - own,
        "with the weights, MB": peak.megabytes - own + weights,
    }


def _cached_positions(endpoint: Endpoint) -> float:
    metrics = CLIENT.get(f"http://127.0.0.1:{endpoint.port}/metrics").text
    (line,) = (line for line in metrics.splitlines() if line.startswith("kobento_kv_blocks_total"))
    return 16 * float(line.split()[-1])


def small_boxes(_: Path) -> None:
    results = {"SmolLM2-135M in 1 GB": in_a_box(SMOLLM2, 1024), "SmolLM2-360M in 2 GB": in_a_box(SMOLLM2_360M, 2048)}
    print_figures("With default settings and an empty cache folder", results)
