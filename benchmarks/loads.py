"""These are the loads that servers are raced on, over the OpenAI chat API.

The client is light, since it shares their cores.
"""

import http.client
import json
import random
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from itertools import cycle
from typing import Any

WORDS = """harbour winter letter garden engine market river doctor bridge forest window teacher
island village mirror candle station soldier library mountain kitchen painter storm clock""".split()  # noqa: SIM905

PROMPT_OVERHEAD = 35  # about how many more tokens than words a long prompt has, once it is in a chat

UNITS = {"solo": "tokens/s", "crowd": "tokens/s", "prefill": "ms", "follow-up": "ms"}
SAMPLING = {"temperature": 0.7, "top_p": 0.9, "top_k": 40, "min_p": 0, "ignore_eos": True}


@dataclass(frozen=True)
class Endpoint:
    """A server on loopback, with the name that it has in tables."""

    name: str
    port: int
    extra: dict[str, Any] = field(default_factory=dict)  # added to every request


@dataclass
class Reply:
    text: str
    tokens: int  # by the server's own count
    prompt_tokens: int
    arrivals: list[float]  # seconds from the request to each piece of text or thinking


def user(text: str) -> dict[str, Any]:
    return {"role": "user", "content": text}


def chat(endpoint: Endpoint, messages: list[dict[str, Any]], tokens: int) -> Reply:
    """Streams an answer of this many tokens. Its events are parsed only afterwards, so as not to slow the server."""
    body = {"model": "default", "messages": messages, "max_tokens": tokens, **SAMPLING, **endpoint.extra}
    body |= {"stream": True, "stream_options": {"include_usage": True}}
    connection = http.client.HTTPConnection("127.0.0.1", endpoint.port, timeout=1800)
    start = time.perf_counter()
    connection.request("POST", "/v1/chat/completions", json.dumps(body), {"content-type": "application/json"})
    response = connection.getresponse()
    if response.status != 200:
        raise SystemExit(f"{endpoint.name}: HTTP {response.status} {response.read(200)!r}")
    lines = [(time.perf_counter() - start, line) for line in response if line.startswith(b"data: {")]
    connection.close()
    chunks = [(arrival, json.loads(line.removeprefix(b"data: "))) for arrival, line in lines]
    deltas = [(arrival, choice["delta"]) for arrival, chunk in chunks for choice in chunk["choices"]]
    arrivals = [arrival for arrival, delta in deltas if delta.get("content") or delta.get("reasoning_content")]
    text = "".join(delta.get("content") or "" for _, delta in deltas)
    last_arrival, last_chunk = chunks[-1]
    usage = last_chunk["usage"]
    return Reply(text, usage["completion_tokens"], usage["prompt_tokens"], arrivals or [last_arrival])


def story_prompts(rng: random.Random, count: int) -> list[str]:
    return [f"A {' and a '.join(rng.sample(WORDS, 3))}: write a long story." for _ in range(count)]


def long_prompt(rng: random.Random, words: int = 960) -> str:
    return " ".join(rng.choices(WORDS, k=words)) + "\nDescribe this list."


def throughput(endpoint: Endpoint | list[Endpoint], rng: random.Random, clients: int, tokens: int) -> float:
    """Returns the total tokens per second of clients that chat at once. They are dealt out over the endpoints."""
    endpoints = cycle(endpoint if isinstance(endpoint, list) else [endpoint])
    prompts = story_prompts(rng, clients)
    start = time.perf_counter()
    with ThreadPoolExecutor(clients) as pool:
        replies = list(pool.map(lambda server, prompt: chat(server, [user(prompt)], tokens), endpoints, prompts))
    return sum(reply.tokens for reply in replies) / (time.perf_counter() - start)


def one_round(endpoint: Endpoint, seed: int) -> dict[str, float]:
    """Returns a figure for each of the loads in UNITS."""
    rng = random.Random(seed)
    solo = throughput(endpoint, rng, clients=1, tokens=128)
    crowd = throughput(endpoint, rng, clients=16, tokens=64)
    turns = [user(long_prompt(rng))]
    reply = chat(endpoint, turns, 8)
    turns += [{"role": "assistant", "content": reply.text}, user("Now say it again, more briefly.")]
    follow_up = chat(endpoint, turns, 8)
    return {"solo": solo, "crowd": crowd, "prefill": reply.arrivals[0] * 1e3, "follow-up": follow_up.arrivals[0] * 1e3}


def long_prefill(endpoint: Endpoint, seed: int) -> dict[str, float]:
    prompt = long_prompt(random.Random(seed), words=7960)
    return {"8,000 tokens, s": chat(endpoint, [user(prompt)], 1).arrivals[0]}


def lead(load: str, ours: float, theirs: float) -> float:
    """Returns how many times better `ours` is than `theirs`, whether the load's figure is a speed or a time."""
    return ours / theirs if UNITS[load] == "tokens/s" else theirs / ours


def best(load: str, figures: list[float]) -> float:
    """Returns the highest of a load's speeds, or the lowest of its times."""
    return max(figures) if UNITS[load] == "tokens/s" else min(figures)
