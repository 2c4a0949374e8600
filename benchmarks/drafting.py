"""Measures what guessing with a 4-bit copy gains, against no speculation and against llama-server."""

import random
import time
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import harmonic_mean
from typing import Any
from unittest.mock import patch

import numpy as np

from benchmarks.loads import Endpoint, chat, story_prompts, user
from benchmarks.models import GRANITE, SMOLLM2_1_7B, SMOLLM2_360M, hub_folder, load, seconds_for
from benchmarks.report import Figures, in_turns, print_figures
from benchmarks.servers import kobento, llama_server
from kobento.engine.generation.drafters.lookup import PromptLookup
from kobento.engine.models.model import Model
from kobento.engine.requests import Request
from kobento.runners.cpu.drafting.guesser import Guesser

QUESTIONS = {
    "prose": "Write a short story about a lighthouse keeper who finds a letter.",
    "code": "Write a Python class for an LRU cache, with docstrings.",
    "JSON": "Give a JSON array of five European cities, each with its name, country, population and a description.",
}
DRAWS: dict[str, dict[str, Any]] = {
    "greedy": {"temperature": 0},
    "sampled": {"temperature": 0.7, "top_p": 0.9, "top_k": 40},
}
CASES = [(kind, draw) for kind in QUESTIONS for draw in DRAWS]
TOKENS = 128
PLAIN_TOKENS = 24  # without guesses, a model's speed doesn't depend on the text
PEER_DRAFT = "--spec-type draft-simple --spec-draft-n-max 4 --spec-draft-p-min 0"


def _with_its_copy(repo: str, weights: str) -> Model:
    model = load(hub_folder(repo), weights, speculate=True)
    assert model.base.draft_copy
    model.base.draft_copy.make()
    model.base.draft_copy.wait()
    return model


def _answer(model: Model, question: str, tokens: int, **options: Any) -> tuple[list[int], float]:
    """Returns an answer's tokens, and how many came in a second from its first one on."""
    job = model.inputs.prepare(Request([user(question)], options={"max_tokens": tokens, **options}))
    (choice,) = job.unfinished
    model.core.add(job)
    while model.core.busy:
        model.core.step()
        model.core.take_events()
    assert job.first_token
    return choice.generated, (len(choice.generated) - 1) / (job.last_token - job.first_token)


def _gains(repo: str, weights: str, rounds: int) -> Figures:
    """Returns how many times faster each case is with speculation, and all of them together."""
    guessing, plain = _with_its_copy(repo, weights), load(hub_folder(repo), weights)
    for model in (guessing, plain):
        _answer(model, "Tell me about rivers.", 8)

    def one_round(seed: int) -> Figures:
        gains = {}
        for kind, draw in CASES:
            start, slow = _answer(plain, QUESTIONS[kind], PLAIN_TOKENS, seed=seed, **DRAWS[draw])
            whole, fast = _answer(guessing, QUESTIONS[kind], TOKENS, seed=seed, **DRAWS[draw])
            assert whole[: len(start)] == start
            gains[f"{kind}, {draw}"] = fast / slow
        return gains | {"all": harmonic_mean(gains.values())}

    return in_turns({repo: one_round}, rounds)[repo]


def _print_gains(rows: list[tuple[str, str]], rounds: int) -> None:
    gains = {f"{Path(repo).name}, {weights}": _gains(repo, weights, rounds) for repo, weights in rows}
    print_figures("One stream: times faster than with no speculation", gains)


def drafting(_: Path) -> None:
    _print_gains([(SMOLLM2_360M, "bfloat16"), (GRANITE, "bfloat16")], rounds=3)


def drafting_float32(_: Path) -> None:
    _print_gains([(SMOLLM2_360M, "float32"), (GRANITE, "float32")], rounds=1)


def drafting_billions(_: Path) -> None:
    _print_gains([(SMOLLM2_1_7B, "bfloat16"), (SMOLLM2_1_7B, "float32")], rounds=1)


def drafting_worst_cases(_: Path) -> None:
    """Measures where guessing can only cost: when every guess of both drafters is spoilt, and with 16 clients."""
    models = {"on": _with_its_copy(SMOLLM2_360M, "bfloat16"), "off": load(hub_folder(SMOLLM2_360M), "bfloat16")}
    forward, look_up = Guesser.forward, PromptLookup.draft

    def wrong_logits(guesser: Guesser, chunks: Any) -> Any:
        return np.roll(forward(guesser, chunks), 1, axis=1)

    def wrong_lookups(lookup: PromptLookup, rooms: Any) -> Any:
        drafts = look_up(lookup, rooms)
        for guesses in drafts.values():
            guesses[:] = [guess ^ 1 for guess in guesses]
        return drafts

    def speeds(model: Model, number: int) -> Figures:
        with patch.object(Guesser, "forward", wrong_logits), patch.object(PromptLookup, "draft", wrong_lookups):
            _, alone = _answer(model, QUESTIONS["prose"], 64, seed=number, ignore_eos=True, **DRAWS["sampled"])
        crowd = 16 * 24 / seconds_for(model, story_prompts(random.Random(number), 16), 24)
        return {"all guesses wrong, tokens/s": alone, "16 clients, tokens/s": crowd}

    figures = in_turns({name: partial(speeds, model) for name, model in models.items()}, rounds=7)
    figures["on, as a share of off"] = {key: speed / figures["off"][key] for key, speed in figures["on"].items()}
    print_figures("SmolLM2-360M-Instruct in bfloat16, where speculation can't help", figures)


def drafting_race(peers: Path) -> None:
    """Races Granite in bfloat16 against llama-server's Q8_0, and against llama-server with Q4_0 as its draft model."""
    _with_its_copy(GRANITE, "bfloat16")  # so that the server finds the copy in the cache folder
    draft = f"-np 1 -c 4096 -md {peers / 'granite-q4_0.gguf'} {PEER_DRAFT}"

    def speeds(server: Endpoint, seed: int) -> Figures:
        figures = {}
        for kind, draw in CASES:
            asked = replace(server, extra={"seed": seed, "ignore_eos": False, **DRAWS[draw]})
            reply = chat(asked, [user(QUESTIONS[kind])], TOKENS)
            figures[f"{kind}, {draw}"] = (reply.tokens - 1) / (reply.arrivals[-1] - reply.arrivals[0])
        return figures | {"all": harmonic_mean(figures.values())}

    with ExitStack() as stack:
        servers = {"Kobento bfloat16": stack.enter_context(kobento(str(hub_folder(GRANITE)), "bfloat16"))}
        for name, kind, flags in [
            ("Q8_0 -fa on", "q8_0", "-fa on"),
            ("Q8_0 -fa off", "q8_0", "-fa off"),
            ("BF16 with a Q4_0 draft", "bf16", draft),
            ("Q8_0 with a Q4_0 draft", "q8_0", draft),
        ]:
            peer = llama_server(peers, peers / f"granite-{kind}.gguf", flags)
            servers[f"llama-server {name}"] = stack.enter_context(peer)
        time.sleep(2)  # Kobento takes its copy up a second after its start
        figures = in_turns({name: partial(speeds, server) for name, server in servers.items()}, rounds=1)
    ours = figures["Kobento bfloat16"]["all"]
    with_leads = {name: row | {"Kobento's lead": ours / row["all"]} for name, row in figures.items()}
    print_figures("granite-4.0-350m, one stream, tokens/s", with_leads)
