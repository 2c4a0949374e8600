"""Races all-MiniLM-L6-v2 against llama-server over HTTP, and against sentence-transformers in a process."""

import http.client
import json
import os
import random
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.models import MINILM, THREADS
from benchmarks.report import Figures, in_turns, print_figures
from benchmarks.servers import ROOT, bentoml_serve, free_port, running
from kobento import LLM

PASSAGES = 1000
QUERIES = 100
PEER_SETTINGS = ("-fa on -ub 256 -b 256", "-fa on -ub 512 -b 512")  # with `-fa off` it is a quarter slower
_WORDS = [
    word for word in (ROOT / "kobento/check/mixed_text.txt").read_text().split() if word.isascii() and word.isalpha()
]

Embed = Callable[[list[str]], float]  # returns its seconds


def passages(seed: int, count: int = PASSAGES) -> list[str]:
    """Returns texts of 5 to 160 words, with as many under 28 as over it. None is past the model's limit."""
    rng = random.Random(seed)
    return [" ".join(rng.choices(_WORDS, k=round(5 * 32 ** rng.random()))) for _ in range(count)]


def embeddings(peers: Path) -> None:
    with ExitStack() as stack:
        contenders: dict[str, Embed] = {}
        for weights in ("float32", "int8"):
            port, _ = stack.enter_context(bentoml_serve(MODEL_ID=MINILM, KOBENTO_WEIGHTS=weights))
            contenders[f"Kobento {weights}"] = partial(_over_http, port)
        for kind in ("f32", "q8_0"):
            for flags in PEER_SETTINGS:
                port = stack.enter_context(_llama_server(peers, peers / f"minilm-{kind}.gguf", flags))
                contenders[f"llama-server {kind.upper()} {flags}"] = partial(_over_http, port)
        for backend in ("torch", "onnx"):
            contenders[f"sentence-transformers, {backend}"] = stack.enter_context(_in_a_process(peers, backend))
        for embed in contenders.values():
            embed(passages(-1, 32))
        figures = in_turns({name: partial(_one_round, embed) for name, embed in contenders.items()}, rounds=3)
    print_figures("all-MiniLM-L6-v2", figures)
    print_figures("How far quantising moves its vectors", _movements())


def _one_round(embed: Embed, number: int) -> Figures:
    queries = [" ".join(random.Random(f"{number} {index}").choices(_WORDS, k=7)) for index in range(QUERIES)]
    return {
        "passages, texts/s": PASSAGES / embed(passages(number)),
        "one query, ms": 1e3 * statistics.median(embed([query]) for query in queries),
    }


def _over_http(port: int, texts: list[str]) -> float:
    """Returns the seconds that a server takes to embed the texts. It answers in base64, as OpenAI's client asks."""
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=600)
    body = json.dumps({"input": texts, "encoding_format": "base64"})
    connection.connect()
    start = time.perf_counter()
    connection.request("POST", "/v1/embeddings", body, {"content-type": "application/json"})
    reply = json.loads(connection.getresponse().read())
    seconds = time.perf_counter() - start
    connection.close()
    if len(reply.get("data", ())) != len(texts):
        raise SystemExit(f"Port {port} answered {reply!s:.300}")
    return seconds


@contextmanager
def _llama_server(peers: Path, gguf: Path, flags: str) -> Iterator[int]:
    port = free_port()
    options = f"--embeddings -t {THREADS} -np 16 -c 8192 {flags} --host 127.0.0.1 --port {port}".split()
    command = [str(peers / "build/bin/llama-server"), "-m", str(gguf), *options]
    with running(command, f"http://127.0.0.1:{port}/health", environment={}):
        yield port


@contextmanager
def _in_a_process(peers: Path, backend: str) -> Iterator[Embed]:
    """Starts sentence-transformers in a process of its own, and yields a function that has it embed texts."""
    command = [sys.executable, str(ROOT / "benchmarks/sentence_peer.py"), str(peers / "minilm"), backend]
    environment = os.environ | {"PYTHONPATH": str(peers / backend), "PYTHONSAFEPATH": "1"}
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=environment, text=True) as peer:

        def embed(texts: list[str]) -> float:
            assert peer.stdin and peer.stdout
            print(json.dumps(texts), file=peer.stdin, flush=True)
            return float(peer.stdout.readline())

        yield embed


def _movements() -> dict[str, Figures]:
    """Returns how far int8 and int4 move the vectors from those of the model's own weights."""
    texts = passages(0)
    exact, *quantised = (
        np.array(LLM(MINILM, weights=weights, progress=False).embed(texts)) for weights in ("auto", "int8", "int4")
    )

    def nearest(vectors: np.ndarray) -> np.ndarray:
        return np.argsort(vectors @ vectors.T)[:, -2]  # the very nearest is the passage itself

    return {
        name: {
            "mean of 1 - cosine": float(1 - (vectors * exact).sum(axis=1).mean()),
            "largest": float(1 - (vectors * exact).sum(axis=1).min()),
            "same nearest passage, %": float(100 * (nearest(vectors) == nearest(exact)).mean()),
        }
        for name, vectors in zip(("int8", "int4"), quantised, strict=True)
    }
