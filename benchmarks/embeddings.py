"""Races embedding models against llama-server over HTTP, and against sentence-transformers in a process."""

import base64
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
LARGER_PEER_SETTINGS = "-fa on -ub 256 -b 256 --pooling mean"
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
            contenders[f"sentence-transformers, {backend}"] = stack.enter_context(
                _in_a_process(peers, peers / "minilm", backend)
            )
        for embed in contenders.values():
            embed(passages(-1, 32))
        figures = in_turns({name: partial(_one_round, embed) for name, embed in contenders.items()}, rounds=3)
    print_figures("all-MiniLM-L6-v2", figures)
    print_figures("How far quantising moves its vectors", _movements())


def encoders(peers: Path) -> None:
    """Races ModernBERT-base and nomic's shape. Each contender embeds the passages once, which takes long enough."""
    for name, title in (("modernbert", "ModernBERT-base"), ("nomic", "Random weights in nomic-embed-text's shape")):
        _race_once(title, peers, peers / name, peers / f"{name}-q8_0.gguf", passages(0))


def _race_once(title: str, peers: Path, folder: Path, gguf: Path, texts: list[str]) -> None:
    """Prints each contender's speed on the texts, and how far the quantised ones move their vectors."""
    seconds = {}
    vectors = {}
    warm_up = passages(-1, 8)
    with ExitStack() as stack:
        ports = {}
        for weights in ("float32", "int8"):
            server = bentoml_serve(MODEL_ID=str(folder), KOBENTO_WEIGHTS=weights)
            ports[f"Kobento {weights}"], _ = stack.enter_context(server)
        ports["llama-server Q8_0"] = stack.enter_context(_llama_server(peers, gguf, LARGER_PEER_SETTINGS))
        in_a_process = stack.enter_context(_in_a_process(peers, folder, "torch"))
        in_a_process(warm_up)
        for port in ports.values():
            _over_http(port, warm_up)
        seconds["sentence-transformers"] = in_a_process(texts)
        for name, port in ports.items():
            seconds[name], vectors[name] = _timed_vectors(port, texts)
    print_figures(title, {name: {"passages, texts/s": len(texts) / taken} for name, taken in seconds.items()})
    exact = vectors.pop("Kobento float32")
    print_figures("How far quantising moves its vectors", {name: _movement(exact, vectors[name]) for name in vectors})


def _one_round(embed: Embed, number: int) -> Figures:
    queries = [" ".join(random.Random(f"{number} {index}").choices(_WORDS, k=7)) for index in range(QUERIES)]
    return {
        "passages, texts/s": PASSAGES / embed(passages(number)),
        "one query, ms": 1e3 * statistics.median(embed([query]) for query in queries),
    }


def _over_http(port: int, texts: list[str]) -> float:
    seconds, _ = _timed_vectors(port, texts)
    return seconds


def _timed_vectors(port: int, texts: list[str]) -> tuple[float, np.ndarray]:
    """Returns the seconds that a server takes, and its vectors. It answers in base64, as OpenAI's client asks."""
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
    return seconds, np.array([np.frombuffer(base64.b64decode(item["embedding"]), np.float32) for item in reply["data"]])


@contextmanager
def _llama_server(peers: Path, gguf: Path, flags: str) -> Iterator[int]:
    port = free_port()
    options = f"--embeddings -t {THREADS} -np 16 -c 8192 {flags} --host 127.0.0.1 --port {port}".split()
    command = [str(peers / "build/bin/llama-server"), "-m", str(gguf), *options]
    with running(command, f"http://127.0.0.1:{port}/health", environment={}):
        yield port


@contextmanager
def _in_a_process(peers: Path, folder: Path, backend: str) -> Iterator[Embed]:
    """Starts sentence-transformers in a process of its own, and yields a function that has it embed texts."""
    command = [sys.executable, str(ROOT / "benchmarks/sentence_peer.py"), str(folder), backend]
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
    return {name: _movement(exact, vectors) for name, vectors in zip(("int8", "int4"), quantised, strict=True)}


def _movement(exact: np.ndarray, moved: np.ndarray) -> Figures:
    exact, moved = (vectors / np.linalg.norm(vectors, axis=1, keepdims=True) for vectors in (exact, moved))
    cosines = (moved * exact).sum(axis=1)

    def nearest(vectors: np.ndarray) -> np.ndarray:
        return np.argsort(vectors @ vectors.T)[:, -2]  # the very nearest is the passage itself

    return {
        "mean of 1 - cosine": float(1 - cosines.mean()),
        "largest": float(1 - cosines.min()),
        "same nearest passage, %": float(100 * (nearest(moved) == nearest(exact)).mean()),
    }
