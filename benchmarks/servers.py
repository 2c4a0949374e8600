"""Starts the servers of a benchmark on loopback, and stops them."""

import contextlib
import os
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import httpx

from benchmarks.loads import Endpoint, chat, user

ROOT = Path(__file__).parents[1]
START_SECONDS = 600
CLIENT = httpx.Client(timeout=START_SECONDS)


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


@contextlib.contextmanager
def running(
    command: list[str], ready_url: str, environment: dict[str, str], cwd: Path = ROOT
) -> Iterator[subprocess.Popen[bytes]]:
    """Starts a server, yields its process once `ready_url` answers, and stops it afterwards."""
    with tempfile.TemporaryFile() as log:
        process = subprocess.Popen(command, cwd=cwd, env=os.environ | environment, stdout=log, stderr=log)
        try:
            deadline = time.monotonic() + START_SECONDS
            while not _answers(ready_url):
                if process.poll() is not None or time.monotonic() > deadline:
                    log.seek(0)
                    raise SystemExit(f"{command[0]} didn't start:\n{log.read()[-2000:].decode(errors='replace')}")
                time.sleep(0.05)
            yield process
        finally:
            process.terminate()
            process.wait()


def _answers(url: str) -> bool:
    try:
        return CLIENT.get(url).is_success
    except httpx.TransportError:
        return False


@contextlib.contextmanager
def bentoml_serve(
    service: str = ".", checkout: Path = ROOT, /, **environment: str
) -> Iterator[tuple[int, subprocess.Popen[bytes]]]:
    """Runs `bentoml serve`, and yields its port and its process once its worker answers.

    A request that comes before the model is loaded waits for it.
    """
    port = free_port()
    command = [sys.executable, "-m", "bentoml", "serve", service, "--host", "127.0.0.1", "--port", str(port)]
    with tempfile.TemporaryDirectory() as home:
        private = {"BENTOML_HOME": home, "BENTOML_DO_NOT_TRACK": "true", "GRADIO_ANALYTICS_ENABLED": "False"}
        private["PYTHONDONTWRITEBYTECODE"] = ""  # an installed package has its bytecode
        with running(command, f"http://127.0.0.1:{port}/livez", private | environment, checkout) as process:
            yield port, process


@contextlib.contextmanager
def kobento(source: str, weights: str, checkout: Path = ROOT, /, **environment: str) -> Iterator[Endpoint]:
    """Yields a Kobento server that has answered once. Any checkout but this one is taken to be the last release."""
    name = "Kobento" if checkout == ROOT else "The last release"
    with bentoml_serve(".", checkout, MODEL_ID=source, KOBENTO_WEIGHTS=weights, **environment) as (port, _):
        yield _warmed(Endpoint(f"{name} {weights}", port))


@contextlib.contextmanager
def llama_server(peers: Path, gguf: Path, flags: str, **environment: str) -> Iterator[Endpoint]:
    """Yields a llama-server that has answered once."""
    port = free_port()
    threads = len(os.sched_getaffinity(0))
    options = f"-t {threads} -np 16 -c 32768 --swa-full {flags} --host 127.0.0.1 --port {port}".split()
    command = [str(peers / "build/bin/llama-server"), "-m", str(gguf), *options]
    with running(command, f"http://127.0.0.1:{port}/health", environment):
        yield _warmed(Endpoint(f"llama-server {gguf.stem.upper()} {flags}", port))


def _warmed(endpoint: Endpoint) -> Endpoint:
    chat(endpoint, [user("Warm up.")], 16)
    return endpoint
