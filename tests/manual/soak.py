"""Mixed requests on loopback, a third cancelled and a tenth invalid. Each ends once, and memory levels off.

usage: python -m tests.manual.soak [tiny|smollm2] [REQUESTS]; by default, both
"""

import asyncio
import contextlib
import random
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path
from typing import NamedTuple

import httpx

from benchmarks.models import SMOLLM2
from tests import tiny
from tests.server.process import Server, settings_file, until
from tests.support import DEMO, user

PARTS = 10  # memory is read after each
WARM_UP = 3  # of those
WORDS = "the nature of justice is a kind of good that all men seek".split()  # noqa: SIM905
KV_MEGABYTES = 256
BESIDE_MEGABYTES = 1024  # beside the weights and the KV cache, as docs/reliability.md has it


class Soak(NamedTuple):
    requests: int
    clients: int
    longest_prompt: int  # words, of one request in twenty
    longest_patience: float  # seconds until a client hangs up
    weight_megabytes: int


SOAKS = {"tiny": Soak(10_000, 24, 16, 0.1, 1), "smollm2": Soak(2_000, 12, 2_000, 1.0, 257)}


def distinct_schema(rng):
    kinds = [{"type": "string", "maxLength": rng.randint(5, 200)}, {"type": "integer"}, {"enum": rng.sample(WORDS, 3)}]
    properties = {f"field_{rng.getrandbits(24)}": rng.choice(kinds) for _ in range(rng.choice([2, 20, 200]))}
    return {"type": "object", "properties": properties, "required": list(properties)[::2]}


def make_request(number, soak, models):
    rng = random.Random(number)
    text = " ".join(rng.choices(WORDS, k=rng.randint(1, soak.longest_prompt if rng.random() < 0.05 else 16)))
    body = {"model": rng.choice(models), "max_tokens": rng.randint(1, 24), "seed": number}
    chat, stream = {"messages": [user(text)]}, {"stream": rng.random() < 0.5}
    path, fields = rng.choice(
        [
            ("/v1/chat/completions", chat | stream | {"n": rng.choice([1, 2])}),
            ("/v1/chat/completions", chat | {"guided_choice": ["yes", "no"], "logprobs": True}),
            ("/v1/chat/completions", chat | {"guided_json": distinct_schema(rng), "model": models[0]}),
            ("/v1/completions", stream | {"prompt": [text[:200]] * 2, "echo": True, "logprobs": 2}),
            ("/v1/responses", stream | {"input": text, "max_output_tokens": body["max_tokens"], "store": False}),
            ("/v1/messages", chat | stream),
            ("/generate", {"prompt": text}),
            ("/complete", {"prompt": text, "stop": ["e "]}),
            ("/api/generate/stream", {"prompt": text[:4096], "max_new_tokens": 8}),
        ]
    )
    kind = rng.choices(["cancelled", "invalid", "whole"], [1 / 3, 1 / 10, 17 / 30])[0]
    extra = {
        "invalid": {"top_p": rng.choice([7, "x"])},
        "cancelled": {"max_tokens": 500, "max_new_tokens": 500, "max_output_tokens": 500, "ignore_eos": True},
    }
    return kind, path, body | fields | extra.get(kind, {}), rng.uniform(0.1, 1) * soak.longest_patience


async def send_all(url, requests, clients, seen):
    async def client():
        async with httpx.AsyncClient(base_url=url, timeout=120) as http:
            for kind, path, body, patience in requests:
                status = "hung up"
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(patience if kind == "cancelled" else None):
                        reply = await http.post(path, json=body)
                        failed = reply.is_success and ('data: {"error"' in reply.text or "event: error" in reply.text)
                        status = "error event" if failed else reply.status_code
                seen[kind, status] += 1

    await asyncio.gather(*(client() for _ in range(clients)))


def holds(name, soak, folder):
    sources = {"llama": tiny.save(folder / "llama"), "julia": DEMO} if name == "tiny" else {name: SMOLLM2}
    settings = settings_file(folder, [{"name": model, "source": str(source)} for model, source in sources.items()])
    seen, resident, began = Counter(), [], time.monotonic()
    environment = {"KOBENTO_CONFIG": settings, "KOBENTO_KV_CACHE_MB": KV_MEGABYTES, "BENTOML_DO_NOT_TRACK": "true"}
    with Server(folder, **environment) as server:
        for part in range(PARTS):
            requests = (make_request(number, soak, list(sources)) for number in range(part, soak.requests, PARTS))
            asyncio.run(send_all(server.url, requests, soak.clients, seen))
            until(server.is_idle)  # no request is left, and every block is back
            resident.append(server.worker().memory_info().rss >> 20)
        ends = {
            outcome: int(server.metric("kobento_requests_total", outcome=outcome))
            for outcome in ("finished", "cancelled", "failed")
        }
        accepted, tracebacks = server.log.count(" model="), server.log.count("Traceback")
    bound = soak.weight_megabytes + KV_MEGABYTES + BESIDE_MEGABYTES
    print(f"{name}: {soak.requests:,} requests in {time.monotonic() - began:.0f} s: {dict(seen)}")
    print(f"The engine accepted {accepted:,} and ended {sum(ends.values()):,}: {ends}")
    print(f"Resident MB after each tenth: {resident}, of at most {bound}", flush=True)
    allowed = {("whole", 200), ("invalid", 400), ("invalid", 422), ("cancelled", "hung up"), ("cancelled", 200)}
    sound = seen.keys() <= allowed and accepted == sum(ends.values()) and not ends["failed"] and not tracebacks
    return sound and resident[-1] < resident[WARM_UP - 1] * 1.05 and max(resident) < bound


def main(name=None, requests=None):
    for each in [name] if name else SOAKS:
        with tempfile.TemporaryDirectory() as scratch:
            if not holds(each, SOAKS[each]._replace(requests=int(requests or SOAKS[each].requests)), Path(scratch)):
                sys.exit(1)


if __name__ == "__main__":
    main(*sys.argv[1:])
