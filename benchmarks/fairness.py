"""Measures how long a short chat takes beside heavy work, and what that costs the heavy work."""

import json
import random
import statistics
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import httpx

from benchmarks.loads import PROMPT_OVERHEAD, SAMPLING, Endpoint, chat, long_prompt, story_prompts, user
from benchmarks.models import GRANITE, SMOLLM2
from benchmarks.report import print_table
from benchmarks.servers import CLIENT, ROOT, bentoml_serve, llama_server

Json = dict[str, Any]
Load = Callable[[random.Random], list[Json]]

PATIENCE = 10  # seconds; a heavy request's client hangs up after this long, unless it is timed to its end
ARRIVALS = (0.1, 0.3, 0.5, 0.7, 0.85)  # when a chat is sent, as shares of the heavy work's time alone


def _long_chat(rng: random.Random, tokens: int) -> Json:
    """Returns a request whose prompt has about this many tokens."""
    return {"messages": [user(long_prompt(rng, tokens - PROMPT_OVERHEAD))], "max_tokens": 1}


def _wide_schema(rng: random.Random) -> Json:
    names = [f"p{number}" for number in rng.sample(range(10_000), 7000)]
    schema = {"type": "object", "properties": {name: {} for name in names}, "required": names}
    response_format = {"type": "json_schema", "json_schema": {"name": "wide", "schema": schema}}
    return {"messages": [user("Fill it in.")], "response_format": response_format, "max_tokens": 4}


LOADS: dict[str, Load] = {
    "a prompt of 4,000 tokens": lambda rng: [_long_chat(rng, 4000)],
    "16 such prompts in one request": lambda rng: [
        {"prompt": [long_prompt(rng, 3990) for _ in range(16)], "max_tokens": 1}
    ],
    "four requests with `n: 16`": lambda rng: [
        {"messages": [user(prompt)], "n": 16, "max_tokens": 96} for prompt in story_prompts(rng, 4)
    ],
    "six schemas of 7,000 properties": lambda rng: [_wide_schema(rng) for _ in range(6)],
    "a body of 40,000 messages": lambda _: [{"messages": [user("a")] * 40_000}],
}


def _send(server: Endpoint, body: bytes, patience: float) -> str:
    """Posts the body, and returns the reply's status, or "hung up" if it takes more than `patience` seconds."""
    path = "completions" if body.startswith(b'{"prompt"') else "chat/completions"
    with suppress(httpx.ReadTimeout):
        url = f"http://127.0.0.1:{server.port}/v1/{path}"
        headers = {"content-type": "application/json"}
        return str(CLIENT.post(url, content=body, headers=headers, timeout=patience).status_code)
    return "hung up"


def _short_chat_seconds(server: Endpoint, rng: random.Random) -> float:
    began = time.perf_counter()
    chat(server, [user(*story_prompts(rng, 1))], 8)
    return time.perf_counter() - began


def _beside(
    server: Endpoint, bodies: list[Json], arrivals: list[float], short: Callable[[], float], patience: float
) -> tuple[float, list[float], set[str]]:
    """Sends the heavy `bodies` at once, and a short chat at each of the `arrivals`, which are in seconds.

    Returns the heavy work's seconds, those of each chat, and the ways in which the heavy requests ended.
    """

    def short_after(delay: float) -> float:
        time.sleep(delay)
        return short()

    encoded = [json.dumps(body | SAMPLING | server.extra).encode() for body in bodies]
    with ThreadPoolExecutor(len(bodies) + len(arrivals)) as pool:
        began = time.perf_counter()
        chats = [pool.submit(short_after, delay) for delay in arrivals]
        ends = set(pool.map(partial(_send, server, patience=patience), encoded))
        return time.perf_counter() - began, [each.result() for each in chats], ends


def _row(server: Endpoint, light: Endpoint, load: Load, rng: random.Random, to_the_end: bool) -> list[object]:
    """Returns the table's row for a heavy load on `server`, with short chats on `light`.

    Runs with and without a chat take turns. Long work is timed to its end only if `to_the_end`.
    """
    short = partial(_short_chat_seconds, light, rng)
    alone = statistics.median(short() for _ in range(9))
    patience = 600 if to_the_end else PATIENCE
    without, _, ends = _beside(server, load(rng), [], short, patience)
    chats = []
    costs = []
    is_long = without >= PATIENCE
    # Long work runs only once more, beside all the chats. Other work runs again for each chat.
    runs = [list(ARRIVALS)] if is_long else [[share] for share in ARRIVALS]
    for shares in runs:
        seconds, taken, _ = _beside(server, load(rng), [without * share for share in shares], short, patience)
        if not is_long:
            without = _beside(server, load(rng), [], short, patience)[0]
        chats += taken
        costs.append(seconds / without)
    times = [f"{statistics.median(chats) / alone:.1f}", f"{max(chats) / alone:.1f}"]
    cost = "" if "hung up" in ends else f"{statistics.median(costs):.2f}"
    return [alone * 1e3, *times, without, cost, ", ".join(sorted(ends))]


def _beside_unloading(light: Endpoint, unloaded: Endpoint, rng: random.Random) -> list[object]:
    """Returns the row for chats that follow each other until another model has been idle for long enough to go."""
    alone = statistics.median(_short_chat_seconds(light, rng) for _ in range(9))
    chat(unloaded, [user(long_prompt(rng))], 1)
    chats = []
    while CLIENT.get(f"http://127.0.0.1:{unloaded.port}/v1/models/{unloaded.extra['model']}").json()["loaded"]:
        chats.append(_short_chat_seconds(light, rng) / alone)
    return [alone * 1e3, f"{statistics.median(chats):.1f}", f"{max(chats):.1f}", "", "", ""]


def fairness(peers: Path) -> None:
    header = [
        "",
        "a chat alone, ms",
        "times that: median",
        "worst",
        "heavy work, s",
        "times that, with chats",
        "status",
    ]
    rng = random.Random(0)
    models = [
        {"name": "smollm2", "source": SMOLLM2},
        {"name": "julia", "source": str(ROOT / "demo/best_model.jld2")},
        {"name": "granite", "source": GRANITE},
    ]
    with tempfile.NamedTemporaryFile("w", suffix=".yaml") as settings:
        print(json.dumps({"models": models}), file=settings, flush=True)
        with bentoml_serve(KOBENTO_CONFIG=settings.name, KOBENTO_SPECULATION="false") as (port, _):
            ours = Endpoint("Kobento", port)
            rows = [[name, *_row(ours, ours, load, rng, to_the_end=True)] for name, load in LOADS.items()]
            julia = replace(ours, extra={"model": "julia"})
            row = _row(ours, julia, lambda rng: [_long_chat(rng, 7000)], rng, to_the_end=True)
            rows.append(["7,000 tokens on another model", *row])
        with bentoml_serve(KOBENTO_CONFIG=settings.name, KOBENTO_IDLE_SECONDS="4") as (port, _):
            light = Endpoint("Kobento", port)
            granite = Endpoint("Kobento", port, {"model": "granite"})
            rows.append(["a model that is being unloaded", *_beside_unloading(light, granite, rng)])
    print_table("Kobento, in bfloat16", header, rows)
    rows = []
    for name, load in LOADS.items():  # a new server each time: it may go on with work whose client has left
        with llama_server(peers, peers / "bf16.gguf", "--kv-unified -c 81920") as theirs:
            rows.append([name, *_row(theirs, theirs, load, rng, to_the_end=False)])
    print_table("llama-server, in BF16", header, rows)
