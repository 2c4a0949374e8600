"""Runs in a network namespace of its own: starts the container twice, and streams from it."""

import subprocess
import sys
import time

import bentoml
import psutil

subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
entrypoint = ["/home/bentoml/bento/env/docker/entrypoint.sh", "serve", "--host", "127.0.0.1", "--port", "3000"]

for start in ("first start, which compiles", "second start"):
    began, container = time.monotonic(), psutil.Popen(["buildah", "run", sys.argv[1], "--", *entrypoint])
    try:
        with bentoml.SyncHTTPClient("http://127.0.0.1:3000", server_ready_timeout=300) as client:
            print(f"Ready after {time.monotonic() - began:.0f} s ({start})")
            for card in client.list_models():
                pieces = list(client.generate("The nature of", model=card["id"], max_tokens=24, ignore_eos=True))
                print(f"{card['id']}: {''.join(pieces)!r}")
                assert "".join(pieces).strip()
            assert [card["runner"] for card in client.list_models()] == ["fused", "fused"]
    finally:
        processes = [*container.children(recursive=True), container]  # ending buildah would leave the worker running
        for process in processes:
            process.kill()
        psutil.wait_procs(processes, timeout=10)
