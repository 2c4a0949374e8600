"""Races Kobento against llama-server and against its last release, over HTTP."""

import os
import subprocess
import sys
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from benchmarks.loads import UNITS, best, lead, long_prefill, one_round
from benchmarks.models import GRANITE, HYBRIDS, SMOLLM2, SMOLLM2_1_7B, SMOLLM2_360M, SMOLLM3, hub_folder
from benchmarks.report import Figures, in_turns, print_figures, print_table, times
from benchmarks.servers import ROOT, kobento, llama_server
from kobento.runners.native.target import OVERRIDE

SAME_FILE = "auto"  # Kobento serves the peer's own file
# The type of the peer's file, and the weights that Kobento races it with.
INT8 = {"q8_0": ["int8"]}
PAIRS = {"bf16": ["bfloat16"]} | INT8
INT4 = {"q4_0": ["int4"], "q4_k_m": ["int4", SAME_FILE]}
PEER_SETTINGS = ("-fa on", "-fa off")  # which is faster depends on the load; the peer is given its best


def race(
    peers: Path,
    title: str,
    source: str,
    *,
    prefix: str = "",
    rounds: int,
    pairs: dict[str, list[str]] = PAIRS,
    environment: dict[str, str] | None = None,
) -> None:
    """Prints each contender's figures, and how many times better Kobento is.

    `prefix` begins the names of the model's GGUF files, and both servers get the `environment`.
    Speculation is off, because it has a section of its own.
    """
    environment = environment or {}
    rows: list[list[object]] = []
    for kind, precisions in pairs.items():
        gguf = peers / f"{prefix}{kind}.gguf"
        with ExitStack() as servers:
            sources = {weights: str(gguf) if weights == SAME_FILE else source for weights in precisions}
            settings = environment | {"KOBENTO_SPECULATION": "false"}
            ours = [servers.enter_context(kobento(sources[weights], weights, **settings)) for weights in precisions]
            theirs = [servers.enter_context(llama_server(peers, gguf, flags, **environment)) for flags in PEER_SETTINGS]
            figures = in_turns({server.name: partial(one_round, server) for server in (*ours, *theirs)}, rounds)
        peers_best = {load: best(load, [figures[peer.name][load] for peer in theirs]) for load in UNITS}
        rows.append([f"llama-server {kind.upper()}", *peers_best.values()])
        for weights, server in zip(precisions, ours, strict=True):
            measured = figures[server.name]
            rows.append(["Kobento, on the same file" if weights == SAME_FILE else server.name, *measured.values()])
            rows.append(["Times better", *(times(lead(load, measured[load], peers_best[load])) for load in UNITS)])
    print_table(title, ["", *(f"{load}, {unit}" for load, unit in UNITS.items())], rows)


def smollm2(peers: Path) -> None:
    race(peers, "SmolLM2-135M-Instruct", SMOLLM2, rounds=5)


def release(peers: Path) -> None:
    """Races this checkout against the last release, since no change may make a load slower.

    The KV cache is small, so that neither is still touching new pages.
    """
    same = {"KOBENTO_SPECULATION": "false", "KOBENTO_KV_CACHE_MB": "128"}
    folder = str(hub_folder(SMOLLM2))
    leads: dict[str, Figures] = {}
    for (weights,) in PAIRS.values():
        with (
            kobento(folder, weights, **same) as ours,
            kobento(folder, weights, peers / "release", **same) as theirs,
        ):
            figures = in_turns({server.name: partial(one_round, server) for server in (ours, theirs)}, rounds=15)
        print_figures(f"SmolLM2-135M-Instruct in {weights}", figures)
        leads[weights] = {load: lead(load, figures[ours.name][load], figures[theirs.name][load]) for load in UNITS}
    print_figures("Times better than the last release", leads)


def avx2(peers: Path) -> None:
    """Races with both servers held to AVX2, and then runs the `steps` and `accuracy` sections in that way."""
    ours = {OVERRIDE: "avx2"}
    theirs = {"LD_LIBRARY_PATH": str(peers / "build-avx2/bin")}
    race(peers, "SmolLM2-135M-Instruct, both with AVX2 alone", SMOLLM2, rounds=3, environment=ours | theirs)
    in_process = [sys.executable, "-m", "benchmarks", str(peers), "steps", "accuracy"]
    subprocess.run(in_process, cwd=ROOT, env=os.environ | ours, check=True)


def granite(peers: Path) -> None:
    race(peers, "granite-4.0-350m", GRANITE, prefix="granite-", rounds=5, pairs=INT8)


def billions(peers: Path) -> None:
    race(peers, "SmolLM2-1.7B-Instruct", SMOLLM2_1_7B, prefix="1.7b-", rounds=3, pairs=INT8)
    race(peers, "SmolLM3-3B", SMOLLM3, prefix="3b-", rounds=1, pairs=INT8)


def four_bits(peers: Path) -> None:
    race(peers, "SmolLM2-135M-Instruct", SMOLLM2, rounds=3, pairs=INT4)
    race(peers, "SmolLM2-1.7B-Instruct", SMOLLM2_1_7B, prefix="1.7b-", rounds=1, pairs=INT4)


def prompts_at_4_bits(peers: Path) -> None:
    """Runs the part of `four_bits` in which the lead is thinnest. The lower ratio is the one that counts."""
    pairs = {"q4_0": ["int4"], "q4_k_m": ["int4"]}
    race(peers, "SmolLM2-1.7B-Instruct", SMOLLM2_1_7B, prefix="1.7b-", rounds=3, pairs=pairs)


def gemma_file(peers: Path) -> None:
    """Races a published file of Gemma 3 270M, if the peers' folder has one."""
    file = peers / "gemma-270m-q4_k_m.gguf"
    if not file.exists():
        print(f"\nTo race Gemma 3 270M, save a Q4_K_M file of it as {file}.")
        return
    race(peers, "Gemma 3 270M", str(file), prefix="gemma-270m-", rounds=3, pairs={"q4_k_m": [SAME_FILE]})


def long_prompts(peers: Path) -> None:
    """Measures the time to the first token after 8,000, beside the last release. Most of it is attention's."""
    folder = str(hub_folder(SMOLLM2))
    for (weights,) in PAIRS.values():
        with ExitStack() as stack:
            contenders = [kobento(folder, weights), kobento(folder, weights, peers / "release")]
            servers = list(map(stack.enter_context, contenders))
            figures = in_turns({server.name: partial(long_prefill, server) for server in servers}, rounds=3)
        print_figures(f"SmolLM2-135M-Instruct in {weights}", figures)


def hybrids(peers: Path) -> None:
    for shape in HYBRIDS:
        race(peers, f"A random {shape}", str(peers / shape), prefix=f"{shape}-", rounds=3, pairs=INT8)


def larger(peers: Path) -> None:
    race(peers, "SmolLM2-360M-Instruct", SMOLLM2_360M, prefix="360m-", rounds=3)
    race(peers, "A random Gemma 3 270M", str(peers / "gemma"), prefix="gemma-", rounds=3)
