"""10,000 mixed requests over two models on loopback: a third cancelled, and a tenth invalid."""

import asyncio
import contextlib
import random
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import httpx

from tests import tiny
from tests.server.process import Server, settings_file, until
from tests.support import DEMO, user

REQUESTS, WARM_UP, CLIENTS, DEADLINE_SECONDS = 10_000, 3_000, 24, 1200
WORDS = "the nature of justice is a kind of good that all men seek".split()  # noqa: SIM905


def make_request(number):
    rng = random.Random(number)
    text = " ".join(rng.choices(WORDS, k=rng.randint(1, 16)))
    body = {"model": rng.choice(["llama", "julia"]), "max_tokens": rng.randint(1, 24), "seed": number}
    path, fields = rng.choice(
        [
            ("/v1/chat/completions", {"messages": [user(text)], "n": rng.choice([1, 2]), "stream": rng.random() < 0.5}),
            ("/v1/chat/completions", {"messages": [user(text)], "guided_choice": ["yes", "no"], "logprobs": True}),
            ("/v1/completions", {"prompt": [text, text], "echo": True, "logprobs": 2, "stream": rng.random() < 0.5}),
            ("/generate", {"prompt": text}),
            ("/complete", {"prompt": text, "stop": ["e "]}),
            ("/api/generate/stream", {"prompt": text, "max_new_tokens": 8}),
        ]
    )
    kind = rng.choices(["cancelled", "invalid", "whole"], [1 / 3, 1 / 10, 17 / 30])[0]
    extra = {
        "invalid": {"top_p": rng.choice([7, "x"])},
        "cancelled": {"max_tokens": 500, "max_new_tokens": 500, "ignore_eos": True},
    }
    return kind, path, body | fields | extra.get(kind, {}), rng.uniform(0.01, 0.1)


async def send_all(url, numbers, seen):
    async def client():
        async with httpx.AsyncClient(base_url=url, timeout=120) as http:
            for number in numbers:
                kind, path, body, patience = make_request(number)
                status = "hung up"
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(patience if kind == "cancelled" else None):
                        reply = await http.post(path, json=body)
                        status = (
                            "error event" if reply.is_success and 'data: {"error"' in reply.text else reply.status_code
                        )
                seen[kind, status] += 1

    async with asyncio.timeout(DEADLINE_SECONDS):
        await asyncio.gather(*(client() for _ in range(CLIENTS)))


def main(folder):
    models = [{"name": "llama", "source": str(tiny.save(folder / "llama"))}, {"name": "julia", "source": str(DEMO)}]
    seen, resident, began = Counter(), [], time.monotonic()
    with Server(folder, KOBENTO_CONFIG=settings_file(folder, models), BENTOML_DO_NOT_TRACK="true") as server:
        for numbers in (range(WARM_UP), range(WARM_UP, REQUESTS)):
            asyncio.run(send_all(server.url, iter(numbers), seen))
            until(server.is_idle)  # no request is left, and every block is back
            resident.append(server.worker().memory_info().rss / 2**20)
        ends = {
            outcome: int(server.metric("kobento_requests_total", outcome=outcome))
            for outcome in ("finished", "cancelled", "failed")
        }
        accepted, tracebacks = server.log.count(" model="), server.log.count("Traceback")
    print(f"{REQUESTS:,} requests in {time.monotonic() - began:.0f} s: {dict(seen)}")
    print(f"The engine accepted {accepted:,} and ended {sum(ends.values()):,}: {ends}")
    print(f"Resident memory: {resident[0]:.0f} MB after {WARM_UP:,}, then {resident[1] / resident[0] - 1:+.1%}")
    allowed = {("whole", 200), ("invalid", 400), ("invalid", 422), ("cancelled", "hung up"), ("cancelled", 200)}
    sound = seen.keys() <= allowed and accepted == sum(ends.values()) and not ends["failed"] and not tracebacks
    return 0 if sound and resident[1] < resident[0] * 1.05 else 1


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        sys.exit(main(Path(scratch)))
