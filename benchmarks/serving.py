"""Measures what features cost, and how the server grows with its load."""

import random
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import pairwise
from pathlib import Path

import psutil

from benchmarks.loads import PROMPT_OVERHEAD, Endpoint, chat, long_prompt, throughput, user
from benchmarks.models import SMOLLM2
from benchmarks.report import Figures, in_turns, print_figures, print_table
from benchmarks.servers import bentoml_serve, kobento

_ITEM = {
    "type": "object",
    "properties": {"who": {"type": "string"}, "age": {"type": "integer"}},
    "required": ["who", "age"],
}
# It asks for too much to finish, so that every load generates the same number of tokens.
_SCHEMA = {"type": "json_schema", "json_schema": {"schema": {"type": "array", "items": _ITEM, "minItems": 50}}}
FEATURES = {
    "neither": {},
    "a JSON schema": {"response_format": _SCHEMA},
    "top_logprobs: 5": {"logprobs": True, "top_logprobs": 5},
}


def features(_: Path) -> None:
    with kobento(SMOLLM2, "bfloat16") as server:

        def crowd(name: str, number: int) -> Figures:
            endpoint = Endpoint(name, server.port, FEATURES[name])  # type: ignore[arg-type]
            return {"tokens/s": throughput(endpoint, random.Random(f"{name} {number}"), clients=16, tokens=64)}

        results = in_turns({name: partial(crowd, name) for name in FEATURES}, rounds=9)
    baseline = results["neither"]["tokens/s"]
    shares = {name: figures | {"share": figures["tokens/s"] / baseline} for name, figures in results.items()}
    print_figures("16 clients with a feature", shares)


def growth(_: Path) -> None:
    for weights in ("bfloat16", "int8"):
        _grow(weights)


def _grow(weights: str) -> None:
    """Puts one load after another on a server, and prints its speed and its memory after each."""
    rng = random.Random(0)
    rows = []
    with bentoml_serve(MODEL_ID=SMOLLM2, KOBENTO_WEIGHTS=weights) as (port, process):
        server = Endpoint("Kobento", port)
        worker = psutil.Process(process.pid).children()[-1]

        def note(what: str, figure: str) -> None:
            rows.append((what, figure, worker.memory_info().rss / 2**20))

        def cpu_seconds() -> float:
            times = worker.cpu_times()
            return times.user + times.system

        chat(server, [user("Warm up.")], 16)
        busy = cpu_seconds()
        time.sleep(5)
        note("idle for 5 s", f"{cpu_seconds() - busy:.2f} s of CPU")
        for clients in (16, 160):
            note(f"{clients} clients", f"{throughput(server, rng, clients, 64):.0f} tokens/s")
        for words in (960, 7900):
            seconds = chat(server, [user(long_prompt(rng, words))], 1).arrivals[0]
            note(f"a prompt of {words + PROMPT_OVERHEAD:,} tokens", f"first token in {seconds:.2f} s")
        with ThreadPoolExecutor() as pool:
            stream = pool.submit(chat, server, [user("Write a long story.")], 200)
            time.sleep(0.3)
            prefill = chat(server, [user(long_prompt(rng, 3960))], 1).arrivals[0]
            pause = max(later - earlier for earlier, later in pairwise(stream.result().arrivals))
        note(
            "a stream beside a 4,000-token prefill",
            f"longest pause {pause:.2f} s, {pause / prefill:.0%} of the prefill",
        )
    print_table(f"Growth, in {weights}", ["", "", "resident MB afterwards"], rows)
