"""Guessing with a 4-bit copy: it changes no answer, guesses well, and gives way to everything else."""

import asyncio
import gc
import shutil
import subprocess
import sys
import threading
import weakref
from dataclasses import replace

import numpy as np
import pytest

from kobento.engine.generation.core import GeneratingCore
from kobento.engine.generation.drafters.gain import Costs
from kobento.engine.generation.sampler.host import HostSampler
from kobento.engine.models.loading import FolderLoader
from kobento.engine.models.memory import MemoryBudget
from kobento.engine.requests import Constraint, Request
from kobento.engine.specs import ModelSpec
from kobento.runners.base import CACHE_HOME, AdapterFolders
from kobento.runners.cpu.drafting import copy, quantising, shortlist
from kobento.runners.files.cache import Cache
from kobento.runners.loading.plan import plan_load
from tests import adapters, tiny
from tests.engine.test_engine import OPTIONS, engine_of, finish, loaded
from tests.engine.test_scheduler import CONTEXT, VOCAB, FakeRunner, expected, job_for
from tests.engine.test_scheduler import finish as finish_core
from tests.server.process import until
from tests.support import ask, drain, edit_json, load, user

LONG = {"max_tokens": 60, "ignore_eos": True, "seed": 5}


@pytest.fixture(autouse=True)
def any_model_gets_its_copy_at_once(monkeypatch):
    monkeypatch.setattr(copy, "SMALLEST_MODEL_BYTES", 0)
    monkeypatch.setattr(copy, "_START_SECONDS", 0)


@pytest.fixture
def three_guesses(monkeypatch):
    """A tiny model's copy is no faster than the model, so the clock must not decide."""
    asked = iter(range(1, 10**9))
    monkeypatch.setattr(Costs, "is_worth_a_pass", lambda self, tokens, rows: rows > 0 and next(asked) % 4 > 0)


def with_copy(model):
    model.base.draft_copy.make()
    model.base.draft_copy.wait()
    assert model.base.draft_copy.guesser
    return model


def opened(folder, adapter=None, budget=None, **options):
    found = AdapterFolders(adapter, folder) if adapter else folder
    loader = FolderLoader(lambda *_, **__: found, None, replace(OPTIONS, **options), budget or MemoryBudget())
    return loader.open(ModelSpec("test", str(folder)))


def outcome(model, requests, speculate):
    """Returns the deltas of each request by choice, and how many guesses were made and kept."""
    model.core.forget_prefixes()
    model.core._speculate = speculate
    jobs = [model.inputs.prepare(replace(request, logprobs=3)) for request in requests]
    for job in jobs:
        model.core.add(job)
    events = drain(model)
    assert all(events[job][-1].error is None for job in jobs)
    assert model.core.scheduler.pool.available == model.core.scheduler.pool.count
    deltas = [sorted(events[job][:-1], key=lambda delta: delta.choice) for job in jobs]
    return deltas, sum(job.guesses_made for job in jobs), sum(job.guesses_kept for job in jobs)


def share_kept(model, *requests):
    """Checks that guessing changes no token and no log-probability, and returns the share of guesses that was kept."""
    plain, made, _ = outcome(model, requests, speculate=False)
    assert made == 0
    guessed, made, kept = outcome(model, requests, speculate=True)
    assert guessed == plain
    assert made >= 5
    return kept / made


@pytest.mark.parametrize(
    ("family", "weights"),
    [
        ("llama", "float32"),
        ("llama", "bfloat16"),
        ("gpt2", "float32"),
        ("gemma4", "float32"),
        ("qwen2_moe", "float32"),
        ("lfm2", "float32"),
        ("qwen3_5", "float32"),
        ("qwen3_5", "bfloat16"),
    ],
)
def test_guesses_change_no_bit_and_many_are_right(family, weights, tmp_path, three_guesses):
    model = with_copy(load(tiny.save(tmp_path, family), weights))
    greedy, sampled = ask("Hello", temperature=0, **LONG), ask("A longer question", temperature=1, top_k=4, **LONG)
    shares = [share_kept(model, *requests) for requests in ([greedy], [sampled], [greedy, sampled])]
    assert 0.15 < np.mean(shares) < 1  # by chance, less than 0.01 would be


def test_a_state_that_ends_among_guesses_serves_the_next_turn(tmp_path, three_guesses):
    model = with_copy(load(tiny.save(tmp_path, "qwen3_5")))
    for length in range(30, 36):
        job = model.inputs.prepare(ask("Hello", temperature=0, **LONG))
        choice = job.unfinished[0]
        model.core.add(job)
        take = choice._take

        def ending(token, ranking, delta, choice=choice, take=take, length=length):
            take(token, ranking, delta)
            delta.finish_reason = "stop" if len(choice.generated) == length else None

        choice._take = ending
        drain(model)
        request = Request(prompts=[[*choice.sequence.tokens, 9]], options={"temperature": 0, "max_tokens": 2})
        model.core.add(warm := model.inputs.prepare(replace(request, logprobs=3)))
        assert drain(model)[warm][:-1] == outcome(model, [request], speculate=False)[0][0]
        assert warm.usage.cached_tokens >= 32
        model.core._speculate = True


@pytest.mark.parametrize(
    "asked",
    [
        ask("Hello", temperature=0, frequency_penalty=2, logit_bias=dict.fromkeys(range(20, 40), 30), **LONG),
        ask("Hello", temperature=0, repetition_penalty=10, **LONG),
        Request(
            [user("Hello")], options=LONG | {"temperature": 1}, constraint=Constraint("regex", "(a[bc]d){15}", "x")
        ),
    ],
)
def test_the_copy_follows_penalties_and_grammars(asked, tiny_folder, three_guesses):
    assert share_kept(with_copy(load(tiny_folder)), asked) > 0.35


def test_the_copy_guesses_no_token_that_the_model_suppresses(tmp_path, three_guesses):
    edit_json(tiny.save(tmp_path) / "generation_config.json", suppress_tokens=[20])
    asked = ask("Hello", temperature=0, repetition_penalty=10, logit_bias={20: 100}, **LONG)
    assert share_kept(with_copy(load(tmp_path)), asked) > 0.35


@pytest.mark.parametrize("weights", ["float32", "bfloat16"])
def test_the_copy_applies_the_adapter(weights, tiny_folder, tmp_path, three_guesses):
    adapters.save(tmp_path, tiny_folder, by=0.3)
    model = with_copy(opened(tiny_folder, tmp_path, weights=weights))
    request = ask("Hello", temperature=0, repetition_penalty=10, **LONG)
    assert model.processor.adapter
    assert share_kept(model, request) > 0.35
    model.base.draft_copy.guesser._takes_adapters = False
    assert share_kept(model, request) < 0.15


def test_the_head_takes_the_usual_tokens_and_those_of_the_text_until_too_many_are_new():
    listed = shortlist.Shortlist(250_000, head_share=0.6)
    assert listed.strips.mean() < 0.25
    tokens = [*range(100), 200_000]
    listed.follow(tokens)
    assert listed.strips.mean() < 0.25
    assert listed.strips[[0, 200_000 * len(listed.strips) // 250_000, -1]].all()
    listed.follow(tokens := [*tokens, *range(100_000, 130_000, 1000)])
    assert listed.strips.all()
    listed.follow([*tokens, *range(100)])
    assert listed.strips.mean() < 0.25


def test_a_short_head_changes_no_answer(tiny_folder, three_guesses, monkeypatch):
    for name, value in {"FIRST_TOKENS": 48, "LAST_TOKENS": 16, "_MISSES_FOR_A_SAVING": 1000}.items():
        monkeypatch.setattr(shortlist, name, value)
    model = with_copy(load(tiny_folder))
    assert share_kept(model, ask("Hello", temperature=0, **LONG)) > 0.15


def test_wrong_guesses_soon_stop_and_right_ones_come_back(tiny_folder, monkeypatch):
    record_pass, record_step = Costs.record_pass, Costs.record_step
    monkeypatch.setattr(Costs, "record_pass", lambda self, _: record_pass(self, 0.3))
    monkeypatch.setattr(Costs, "record_step", lambda self, rows, tokens, _: record_step(self, rows, tokens, 1))
    model = with_copy(load(tiny_folder))
    guesser = model.base.draft_copy.guesser
    request = ask("Hello", temperature=0, frequency_penalty=2, max_tokens=400, ignore_eos=True)
    with monkeypatch.context() as patch:
        patch.setattr(guesser, "forward", lambda chunks, forward=guesser.forward: np.roll(forward(chunks), 7, axis=1))
        assert outcome(model, [request], speculate=True)[1] < 50
        assert outcome(model, [request], speculate=True)[1] < 20
    assert outcome(model, [request], speculate=True)[2] > 100


def test_the_copy_guesses_neither_in_a_crowd_nor_beside_a_prompt(tiny_folder, three_guesses, monkeypatch):
    model, passes = with_copy(load(tiny_folder)), []
    guesser = model.base.draft_copy.guesser
    monkeypatch.setattr(guesser, "forward", lambda chunks, forward=guesser.forward: passes.append(1) or forward(chunks))
    outcome(model, [ask("Hello", n=3, **LONG)], speculate=True)
    assert not passes
    model.core.add(model.inputs.prepare(ask("Hello", temperature=0, **LONG)))
    for _ in range(3):
        model.core.step()
    assert passes
    passes.clear()
    model.core.add(prompt := model.inputs.prepare(Request(prompts=[[9] * 500], options={"max_tokens": 1})))
    while prompt.unfinished:
        model.core.step()
    assert not passes


def test_a_copy_that_fails_is_dropped_and_fails_no_request(tiny_folder, three_guesses):
    model = with_copy(load(tiny_folder))
    model.base.draft_copy.guesser.forward = lambda chunks: 1 / 0
    request = ask("Hello", **LONG)
    assert outcome(model, [request], speculate=True)[0] == outcome(model, [request], speculate=False)[0]
    model.base.draft_copy.make()
    model.base.draft_copy.wait()
    assert model.base.draft_copy.guesser is None


def test_a_wrong_guess_that_gives_a_nan_fails_no_request():
    class Spoiled(FakeRunner):
        def forward(self, chunks):
            return super().forward(chunks) * (np.nan if chunks[0].guesses else 1)

    core = GeneratingCore(Spoiled(40), HostSampler(VOCAB))
    core.add(job := job_for([1, 2, 3], 60))
    *deltas, (_, end) = finish_core(core)
    assert end.error is None
    assert job.guesses_made
    assert [int(delta.text) for _, delta in deltas] == expected([1, 2, 3], 60, CONTEXT)


def test_the_copy_is_made_without_the_models_files(tiny_folder, tmp_path, three_guesses):
    model = load(shutil.copytree(tiny_folder, tmp_path / "model"))
    shutil.rmtree(tmp_path / "model")
    assert share_kept(with_copy(model), ask("Hello", temperature=0, **LONG)) > 0.35


def test_the_cache_folder_keeps_the_copy_unless_something_would_have_to_go(tiny_folder, tmp_path, monkeypatch):
    def files():
        return set((tmp_path / "weights").iterdir())

    roomy = Cache(tmp_path, 1 << 30)
    opened(tiny_folder, cache=roomy, speculate=False)
    without_the_copy = files()
    with_copy(opened(tiny_folder, cache=Cache(tmp_path, roomy.size() + 1000)))
    assert files() == without_the_copy
    with_copy(opened(tiny_folder, cache=roomy))
    assert len(files() - without_the_copy) == 1
    monkeypatch.delattr(quantising, "fitted")
    with_copy(opened(tiny_folder, cache=roomy))


def test_which_models_get_no_copy(tiny_folder, monkeypatch):
    assert opened(tiny_folder, weights="int8").base.draft_copy is None
    assert opened(tiny_folder, speculate=False).base.draft_copy is None
    cramped = opened(tiny_folder, budget=MemoryBudget(weights=plan_load(tiny_folder, OPTIONS).weight_bytes() + 100))
    roomy = opened(tiny_folder)
    for model in (cramped, roomy):
        model.base.draft_copy.wait()
    assert (bool(cramped.base.draft_copy.guesser), bool(roomy.base.draft_copy.guesser)) == (False, True)
    monkeypatch.undo()
    assert opened(tiny_folder).base.draft_copy is None


@pytest.mark.anyio
async def test_the_copy_goes_before_any_model_and_comes_back(tiny_folder, tmp_path):
    room = 2 * plan_load(tiny_folder, OPTIONS).weight_bytes() + 100
    engine = engine_of(tiny_folder, shutil.copytree(tiny_folder, tmp_path / "b"), budget=MemoryBudget(weights=room))
    await finish(engine, "a")
    first = engine.models[0].model.base.draft_copy
    await asyncio.to_thread(first.wait)
    guesser = weakref.ref(first.guesser)
    await finish(engine, "b")
    assert loaded(engine) == ["a", "b"]
    assert guesser() is None
    engine._residency.unload_if_idle(engine.models[1])
    await asyncio.to_thread(first.wait)
    assert first.guesser


def test_a_model_that_is_dropped_stops_making_its_copy(tiny_folder, monkeypatch):
    monkeypatch.setattr(copy, "_START_SECONDS", 600)
    before = set(threading.enumerate())
    gc.disable()
    try:
        model = opened(tiny_folder)
        (thread,) = (thread for thread in set(threading.enumerate()) - before if thread.name == "kobento-copier")
        del model
        thread.join(60)
        assert not thread.is_alive()
    finally:
        gc.enable()


EXITS_MEANWHILE = """
import os, sys, threading
from kobento import LLM
from kobento.runners.cpu.drafting import copy, quantising

copy.SMALLEST_MODEL_BYTES = copy._START_SECONDS = 0
began, read, parent = threading.Event(), quantising.HeldWeights.read, os.getpid()

def for_ever(*arguments):
    while os.getpid() == parent:
        read(*arguments)
        began.set()
    return read(*arguments)

quantising.HeldWeights.read = for_ever
llm = LLM(sys.argv[1])
began.wait()
text = llm.generate("Hello", seed=1, max_tokens=8)[0].text
if not os.fork():
    same = llm.generate("Hello", seed=1, max_tokens=8)[0].text == text
    own = llm._engine.model.base.draft_copy
    own.wait()
    os._exit(0 if same and own.guesser else 1)
assert os.wait()[1] == 0
"""


def test_a_program_forks_and_exits_cleanly_while_a_copy_is_being_made(tiny_folder, tmp_path):
    folder = shutil.copytree(tiny_folder, tmp_path / "model")
    opened(folder, cache=Cache(CACHE_HOME, 1 << 40), speculate=False)  # which spares the program the check
    ended = subprocess.run([sys.executable, "-c", EXITS_MEANWHILE, folder], capture_output=True, text=True, timeout=120)
    assert (ended.returncode, ended.stderr) == (0, "")


def test_the_metrics_count_guesses(server):
    before = [server.metric(f"kobento_guesses_{name}_total") for name in ("made", "kept")]
    body = {"prompt": "one two three four five " * 4, "max_tokens": 20, "temperature": 0}
    assert server.post("/v1/completions", **body).is_success
    until(server.is_idle)
    made, kept = (server.metric(f"kobento_guesses_{name}_total") for name in ("made", "kept"))
    assert made - before[0] >= kept - before[1] >= 8
