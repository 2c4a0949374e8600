"""Runs in a network namespace of its own: starts the container twice, and streams from it."""

import subprocess
import sys
import time

import bentoml
import httpx
import psutil

subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
entrypoint = ["/home/bentoml/bento/env/docker/entrypoint.sh", "serve", "--host", "127.0.0.1", "--port", "3000"]
URL = "http://127.0.0.1:3000"
PRECISIONS = {"base": "torch.int4", "legal": "torch.int4", "sales": "torch.int4", "julia": "torch.float32"}
GREEDY = {"temperature": 0, "max_tokens": 24, "ignore_eos": True}
PROBER = httpx.Client(timeout=300)
logprobs_by_start = []


def is_ready():
    try:
        return PROBER.get(f"{URL}/readyz").is_success
    except httpx.TransportError:
        return False


for start in ("first start", "second start"):
    began, container = time.monotonic(), psutil.Popen(["buildah", "run", sys.argv[1], "--", *entrypoint])
    try:
        while not is_ready():
            assert container.poll() is None
            time.sleep(0.05)
        with bentoml.SyncHTTPClient(URL, timeout=300) as client:
            print(f"Ready after {time.monotonic() - began:.1f} s ({start})")
            logprobs = {}
            for name in PRECISIONS:
                text = "".join(client.generate("The nature of", model=name, **GREEDY))
                print(f"{name}: {text!r}")
                assert text.strip()
                body = GREEDY | {"model": name, "prompt": "The nature of", "logprobs": 0}
                reply = httpx.post(f"{URL}/v1/completions", json=body, timeout=300).json()
                logprobs[name] = reply["choices"][0]["logprobs"]["token_logprobs"]
            assert logprobs["base"] != logprobs["legal"] != logprobs["sales"] != logprobs["base"]
            logprobs_by_start.append(logprobs)
            cards = client.list_models()
            assert {card["id"]: card["dtype"] for card in cards} == PRECISIONS
            assert {card["runner"] for card in cards} == {"fused"}
    finally:
        processes = [*container.children(recursive=True), container]  # ending buildah would leave the worker running
        for process in processes:
            process.kill()
        psutil.wait_procs(processes, timeout=10)

assert logprobs_by_start[0] == logprobs_by_start[1]
cached = subprocess.check_output(["buildah", "run", sys.argv[1], "--", "ls", "/home/bentoml/.cache/kobento"], text=True)
assert cached.split() == ["notes", "packing.lock", "weights"], "it compiled a kernel"
