"""The time from nothing to a first answer."""

import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.loads import Endpoint, chat, user
from benchmarks.models import SMOLLM2, hub_folder
from benchmarks.report import Figures, in_turns, print_figures
from benchmarks.servers import CLIENT, ROOT, bentoml_serve


def start(_: Path) -> None:
    folder = str(hub_folder(SMOLLM2))

    def script(_: int) -> Figures:
        began = time.perf_counter()
        command = [sys.executable, "-m", "benchmarks.plain_script", folder]
        with subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as run:
            assert run.stdout and run.stdout.readline()
            return {"until it listens": 0.0, "in all": time.perf_counter() - began}

    def plain_service(_: int) -> Figures:
        began = time.perf_counter()
        with bentoml_serve("benchmarks.plain_service:Plain") as (port, _process):
            serving = time.perf_counter() - began
            CLIENT.post(f"http://127.0.0.1:{port}/answer", json={"folder": folder}).raise_for_status()
            return {"until it listens": serving, "in all": time.perf_counter() - began}

    def kobento(_: int, **environment: str) -> Figures:
        began = time.perf_counter()
        with bentoml_serve(MODEL_ID=folder, **environment) as (port, _process):
            serving = time.perf_counter() - began
            chat(Endpoint("Kobento", port), [user("Warm up.")], 16)
            return {"until it listens": serving, "in all": time.perf_counter() - began}

    contenders = {"a transformers script": script, "that script in BentoML": plain_service, "Kobento": kobento}
    results = in_turns(contenders, rounds=7)
    with tempfile.TemporaryDirectory() as empty:
        results["Kobento, the very first time"] = kobento(0, XDG_CACHE_HOME=empty)
    least = results["a transformers script"]["in all"]
    print_figures(
        "From nothing to a 16-token answer, in seconds",
        {name: seconds | {"times the script": seconds["in all"] / least} for name, seconds in results.items()},
    )
