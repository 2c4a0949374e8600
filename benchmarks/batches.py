"""Measures `kobento batch`: its speed beside the same requests over HTTP, and its memory as the file grows."""

import json
import random
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any
from urllib.request import Request, urlopen

import psutil

from benchmarks.loads import SAMPLING, story_prompts, user
from benchmarks.models import SMOLLM2, hub_folder, save_random
from benchmarks.report import Figures, in_turns, print_figures
from benchmarks.servers import bentoml_serve
from kobento.runners.base import StepLimits

REQUESTS = 192
CHAT = "/v1/chat/completions"


def _run_batch(folder: Path, url: str, bodies: list[dict[str, Any]]) -> Figures:
    """Runs `kobento batch` on a file of these bodies, and returns its time and its peak memory."""
    with tempfile.TemporaryDirectory() as scratch:
        lines = (json.dumps({"custom_id": str(i), "url": url, "body": body}) for i, body in enumerate(bodies))
        Path(scratch, "in").write_text("\n".join(lines))
        command = [sys.executable, "-m", "kobento", "batch", str(folder), "-i", "in", "-o", "out"]
        began = time.perf_counter()
        process = psutil.Popen(command, cwd=scratch, stderr=subprocess.DEVNULL)
        peak = 0
        while process.poll() is None:
            peak = max(peak, process.memory_info().rss)
            time.sleep(0.05)
        seconds = time.perf_counter() - began
        assert Path(scratch, "out").read_text().count('"status_code": 200') == len(bodies)
    return {"seconds": seconds, "peak MB": peak / 2**20}


def _chats(number: int) -> list[dict[str, Any]]:
    prompts = story_prompts(random.Random(number), REQUESTS)
    return [{"messages": [user(prompt)], "max_tokens": 32, **SAMPLING} for prompt in prompts]


def _from_a_file(folder: Path, number: int) -> Figures:
    """Times the chats as a batch. The time that the command takes to start is that of a batch of one token."""
    start = _run_batch(folder, CHAT, [{"messages": [user("Hi")], "max_tokens": 1}])["seconds"]
    whole = _run_batch(folder, CHAT, _chats(number))["seconds"]
    return {"seconds with the start": whole, "seconds without it": whole - start}


def _over_http(folder: Path, number: int) -> Figures:
    began = time.perf_counter()
    with bentoml_serve(MODEL_ID=str(folder)) as (port, _), ThreadPoolExecutor(2 * StepLimits.sequences) as pool:

        def post(body: dict[str, Any]) -> None:
            """Posts on a connection of its own: httpx's pool, shared by this many threads, can leave a reply unread."""
            url = f"http://127.0.0.1:{port}{CHAT}"
            request = Request(url, json.dumps(body).encode(), {"Content-Type": "application/json"})
            with urlopen(request, timeout=600) as reply:
                reply.read()

        post({"messages": [user("Hi")], "max_tokens": 1})
        ready = time.perf_counter()
        list(pool.map(post, _chats(number)))
        ended = time.perf_counter()
    return {"seconds with the start": ended - began, "seconds without it": ended - ready}


def batch(_: Path) -> None:
    folder = hub_folder(SMOLLM2)
    contenders = {"kobento batch": partial(_from_a_file, folder), "over HTTP": partial(_over_http, folder)}
    print_figures(f"{REQUESTS} chats of 32 tokens", in_turns(contenders, rounds=2))
    with tempfile.TemporaryDirectory() as scratch:
        tiny = save_random("tiny", Path(scratch))
        growth = {}
        for count in (1, 10_000, 100_000):  # the first run also checks the model, with torch
            bodies = [{"prompt": random.Random(i).choices(range(512), k=24), "max_tokens": 4} for i in range(count)]
            growth[f"{count:,} lines"] = _run_batch(tiny, "/v1/completions", bodies)
    print_figures("A tiny model", growth)
