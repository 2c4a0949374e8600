"""How long a short chat takes beside heavy work, and what that costs the heavy work."""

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

from benchmarks.loads import SAMPLING, Endpoint, chat, long_prompt, story_prompts, user
from benchmarks.models import GRANITE, SMOLLM2
from benchmarks.report import print_table
from benchmarks.servers import CLIENT, ROOT, bentoml_serve, llama_server

Json = dict[str, Any]
Load = Callable[[random.Random], list[Json]]

PATIENCE = 10  # seconds; a heavy request's client hangs up after this long, unless it is timed to its end
ARRIVALS = (0.1, 0.3, 0.5, 0.7, 0.85)  # when a chat is sent, as shares of the heavy work's time alone


def _long(rng: random.Random, tokens: int) -> Json:
    return {"messages": [user(long_prompt(rng, tokens - 35))], "max_tokens": 1}


def _wide_schema(rng: random.Random) -> Json:
    names = [f"p{number}" for number in rng.sample(range(10_000), 7000)]
    schema = {"type": "object", "properties": {name: {} for name in names}, "required": names}
    wanted = {"type": "json_schema", "json_schema": {"name": "wide", "schema": schema}}
    return {"messages": [user("Fill it in.")], "response_format": wanted, "max_tokens": 4}


LOADS: dict[str, Load] = {
    "a prompt of 4,000 tokens": lambda rng: [_long(rng, 4000)],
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
    path = "completions" if body.startswith(b'{"prompt"') else "chat/completions"
    with suppress(httpx.ReadTimeout):
        url, headers = f"http://127.0.0.1:{server.port}/v1/{path}", {"content-type": "application/json"}
        return str(CLIENT.post(url, content=body, headers=headers, timeout=patience).status_code)
    return "hung up"


def _short(server: Endpoint, rng: random.Random) -> float:
    began = time.perf_counter()
    chat(server, [user(*story_prompts(rng, 1))], 8)
    return time.perf_counter() - began


def _beside(
    server: Endpoint, bodies: list[Json], arrivals: list[float], short: Callable[[], float], patience: float
) -> tuple[float, list[float], set[str]]:
    """The heavy work's seconds, those of a chat that is sent at each of the `arrivals`, and how the work ended."""
    encoded = [json.dumps(body | SAMPLING | server.extra).encode() for body in bodies]
    with ThreadPoolExecutor(len(bodies) + len(arrivals)) as pool:
        began = time.perf_counter()
        chats = [pool.submit(lambda delay: time.sleep(delay) or short(), delay) for delay in arrivals]  # type: ignore[func-returns-value]
        ends = set(pool.map(partial(_send, server, patience=patience), encoded))
        return time.perf_counter() - began, [each.result() for each in chats], ends


def _row(server: Endpoint, light: Endpoint, load: Load, rng: random.Random, to_the_end: bool) -> list[object]:
    """Runs with and without a chat take turns. Long work is timed to its end only if `to_the_end`."""
    short = partial(_short, light, rng)
    alone = statistics.median(short() for _ in range(9))
    patience = 600 if to_the_end else PATIENCE
    without, _, ends = _beside(server, load(rng), [], short, patience)
    chats, costs = [], []
    is_past_rope_boundary = without >= PATIENCE
    for shares in [ARRIVALS] if is_past_rope_boundary else [[share] for share in ARRIVALS]:
        seconds, taken, _ = _beside(server, load(rng), [without * share for share in shares], short, patience)
        if not is_past_rope_boundary:
            without = _beside(server, load(rng), [], short, patience)[0]
        chats += taken
        costs.append(seconds / without)
    times = [f"{statistics.median(chats) / alone:.1f}", f"{max(chats) / alone:.1f}"]
    cost = "" if "hung up" in ends else f"{statistics.median(costs):.2f}"
    return [alone * 1e3, *times, without, cost, ", ".join(sorted(ends))]


def _beside_unloading(light: Endpoint, unloaded: Endpoint, rng: random.Random) -> list[object]:
    """Chats follow each other until the other model has been idle for long enough, and is gone."""
    alone = statistics.median(_short(light, rng) for _ in range(9))
    chat(unloaded, [user(long_prompt(rng))], 1)
    chats = []
    while CLIENT.get(f"http://127.0.0.1:{unloaded.port}/v1/models/{unloaded.extra['model']}").json()["loaded"]:
        chats.append(_short(light, rng) / alone)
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
    models = [{"name": "smollm2", "source": SMOLLM2}, {"name": "julia", "source": str(ROOT / "demo/best_model.jld2")}]
    models.append({"name": "granite", "source": GRANITE})
    with tempfile.NamedTemporaryFile("w", suffix=".yaml") as settings:
        print(json.dumps({"models": models}), file=settings, flush=True)
        with bentoml_serve(KOBENTO_CONFIG=settings.name, KOBENTO_SPECULATION="false") as (port, _):
            ours = Endpoint("Kobento", port)
            rows = [[name, *_row(ours, ours, load, rng, True)] for name, load in LOADS.items()]
            julia = replace(ours, extra={"model": "julia"})
            rows.append(
                ["7,000 tokens on another model", *_row(ours, julia, lambda rng: [_long(rng, 7000)], rng, True)]
            )
        with bentoml_serve(KOBENTO_CONFIG=settings.name, KOBENTO_IDLE_SECONDS="4") as (port, _):
            light, granite = Endpoint("Kobento", port), Endpoint("Kobento", port, {"model": "granite"})
            rows.append(["a model that is being unloaded", *_beside_unloading(light, granite, rng)])
    print_table("Kobento, in bfloat16", header, rows)
    rows = []
    for name, load in LOADS.items():  # a new server each time: it may go on with work whose client has left
        with llama_server(peers, peers / "bf16.gguf", "--kv-unified -c 81920") as theirs:
            rows.append([name, *_row(theirs, theirs, load, rng, False)])
    print_table("llama-server, in BF16", header, rows)
