"""Several models in one engine: loading, unloading, the queue and the deadlines."""

import asyncio
import gc
import shutil
import threading
import weakref
from collections import Counter
from pathlib import Path

import pytest

from kobento.engine.errors import (
    DeadlineExceeded,
    GenerationFailed,
    ModelUnavailable,
    Overloaded,
    ShuttingDown,
    UnknownModel,
)
from kobento.engine.models.loading import FolderLoader, Located
from kobento.engine.models.memory import MemoryBudget, Size
from kobento.engine.requests import Constraint, Request
from kobento.engine.serving.async_engine import AsyncEngine, Policy
from kobento.engine.serving.causes import public_cause
from kobento.engine.serving.generation import Deadlines
from kobento.engine.specs import ModelSpec
from kobento.errors import ModelError
from kobento.runners.base import BLOCK_SIZE, RunnerOptions
from kobento.runners.cpu.ops.matmul import Matmul
from kobento.runners.loading.plan import plan_load
from kobento.runners.selection import select
from tests import tiny
from tests.support import user

OPTIONS = RunnerOptions(threads=2, kv_bytes=1 << 24)
UNLIMITED = MemoryBudget()


def engine_of(folder, other=None, fetch=lambda spec, **_: Path(spec.source), budget=UNLIMITED, **policy):
    specs = [ModelSpec("a", str(folder)), ModelSpec("b", str(other or folder), aliases=("bee",), routes=("/generate",))]
    return AsyncEngine(specs, FolderLoader(fetch, lambda spec: "generation", OPTIONS, budget), Policy(**policy))


def request(model=None, tokens=4):
    return Request([user("hi")], model, {"max_tokens": tokens, "ignore_eos": True})


async def finish(engine, model=None):
    generation = await engine.submit(request(model))
    assert (await generation.answers())[0].finish_reason == "length"
    await asyncio.sleep(0)
    return generation


def loaded(engine):
    return [served.spec.name for served in engine.models if served.model]


def gate(engine, served=0):
    """Each of the model's steps needs a release of the returned semaphore."""
    runner, permits = engine.models[served].model.core.runner, threading.Semaphore(0)
    forward = runner.forward
    runner.forward = lambda chunks: permits.acquire() and forward(chunks)
    return permits


@pytest.mark.parametrize(
    ("error", "told"),
    [
        (ModelError("/home/a b/runs/best has no config.json."), "best has no config.json."),
        (OSError("Can't open '/root/.cache/hub/blobs/f1'"), "OSError: Can't open 'f1'"),
        (ModelError("a/b failed (403 for 'https://me:pw@cdn.example/f?sign=1')."), "a/b failed (403 for '[hidden]')."),
        (ValueError("Illegal header value b'Bearer abc'"), "ValueError: Illegal header value b'[hidden]'"),
        (ValueError(f"hf_{'x' * 34} has expired"), "ValueError: [hidden] has expired"),
    ],
)
def test_a_client_is_told_why_a_load_failed_with_no_path_or_secret(error, told):
    assert public_cause(error, ModelSpec("best", "/home/a b/runs/best")) == told


def test_a_request_finds_its_model(tiny_folder):
    engine = engine_of(tiny_folder)
    asked = [(None, None), ("default", "/v1/chat"), ("bee", None), (None, "/generate"), ("a", "/generate")]
    assert [engine.find(*pair).spec.name for pair in asked] == ["a", "a", "b", "b", "a"]
    with pytest.raises(UnknownModel, match="This server has: a, b"):
        engine.find("c")
    del engine.models[1]
    assert engine.find("anything").spec.name == "a"


async def test_an_unknown_name_reaches_a_model_only_if_no_other_is_of_its_kind():
    kinds = {"a": "embedding", "b": "generation", "c": "embedding", "d": "reranking"}
    loader = FolderLoader(None, lambda spec: kinds[spec.name], OPTIONS, UNLIMITED)
    engine = AsyncEngine([ModelSpec(name, name) for name in kinds], loader, Policy())
    asked = [("generation", "other"), ("reranking", "other"), ("classification", "other"), ("reranking", "a")]
    assert [(await engine.choose(*pair)).spec.name for pair in asked] == ["b", "d", "d", "a"]
    with pytest.raises(UnknownModel, match="This server has: a, b, c, d"):
        await engine.choose("embedding", "other")


async def test_a_load_that_fails_or_hangs_touches_only_its_own_requests(tiny_folder):
    go_on, attempts = threading.Event(), []

    def fetch(spec, **_):
        if spec.name == "b" and attempts.append(1) is None and len(attempts) == 1:
            go_on.wait()
            raise ModelError("The download broke off at /secret/path.")
        return tiny_folder

    engine = engine_of(tiny_folder, fetch=fetch)
    waiting = [asyncio.create_task(finish(engine, "b")) for _ in range(3)]
    await finish(engine, "a")
    go_on.set()
    for error in await asyncio.gather(*waiting, return_exceptions=True):
        assert isinstance(error, ModelUnavailable)
        assert str(error) == "The model 'b' can't be loaded. The download broke off at path."
    await finish(engine, "b")
    assert len(attempts) == 2


async def eventually(condition):
    async with asyncio.timeout(30):
        while not condition():  # noqa: ASYNC110
            await asyncio.sleep(0.02)


@pytest.fixture
def no_collections(monkeypatch):
    """A full one holds up every thread."""
    monkeypatch.delattr(gc, "collect")
    gc.disable()
    yield
    gc.enable()


@pytest.mark.usefixtures("no_collections")
@pytest.mark.parametrize("family", ["llama", "olmo", "mamba"], ids=["fused", "packed", "plain"])
async def test_an_idle_model_is_unloaded_freed_and_loaded_again(family, tmp_path, monkeypatch):
    parts, load_hf_model = [], select._load_hf_model

    def watched(*arguments, **options):
        """Those that only served a check count too."""
        hf_model = load_hf_model(*arguments, **options)
        parts.extend(map(weakref.ref, hf_model.parameters()))
        return hf_model

    monkeypatch.setattr(select, "_load_hf_model", watched)
    engine = engine_of(tiny.save(tmp_path, family), idle_seconds=0.05)
    await finish(engine)
    assert bool(parts) == (family != "llama")  # the fused runner is checked in another process
    model = engine.models[0].model
    parts += map(weakref.ref, [model.core.runner, model.inputs.tokenizer])
    if family == "llama":
        parts += [weakref.ref(op.matrix.words) for op, _ in model.core.runner.operations if isinstance(op, Matmul)]
    del model
    await eventually(lambda: not loaded(engine) and not any(part() is not None for part in parts))
    await finish(engine)
    assert engine.models[0].model


async def test_the_budget_evicts_a_model_but_never_under_a_request(tiny_folder, tmp_path):
    room = plan_load(tiny_folder, OPTIONS).weight_bytes() * 3 // 2
    engine = engine_of(
        tiny_folder, shutil.copytree(tiny_folder, tmp_path / "b"), budget=MemoryBudget(weights=room), idle_seconds=0.01
    )
    async with engine.using(engine.models[0]):
        permits, running = gate(engine), await engine.submit(request("a"))
    second = asyncio.create_task(finish(engine, "b"))
    await asyncio.sleep(0.5)
    assert loaded(engine) == ["a"]
    assert not second.done()
    permits.release(10)
    assert (await running.answers())[0].finish_reason == "length"
    await second
    assert "a" not in loaded(engine)


def three_models(tiny_folder, tmp_path):
    """Models a and b don't fit together, and the small one fits beside either."""
    folders = {"a": tiny_folder, "b": shutil.copytree(tiny_folder, tmp_path / "b")}
    folders["small"] = tiny.save(tmp_path / "small", "gpt2-odd")
    room = sum(plan_load(folders[name], OPTIONS).weight_bytes() for name in ("a", "small"))
    loader = FolderLoader(
        lambda spec, **_: Path(spec.source), lambda spec: "generation", OPTIONS, MemoryBudget(weights=room)
    )
    return AsyncEngine([ModelSpec(name, str(path)) for name, path in folders.items()], loader, Policy())


async def test_a_busy_model_drains_for_one_that_needs_its_room_and_one_that_fits_goes_ahead(tiny_folder, tmp_path):
    engine = three_models(tiny_folder, tmp_path)
    await engine.start()
    permits, running = gate(engine), await engine.submit(request("a"))
    large = asyncio.create_task(finish(engine, "b"))
    await eventually(lambda: engine.models[0].draining)
    late = asyncio.create_task(finish(engine, "a"))
    await finish(engine, "small")
    assert (loaded(engine), len(engine.generations), large.done()) == (["a", "small"], 1, False)
    permits.release(10)
    assert (await running.answers())[0].finish_reason == "length"
    await late
    assert (large.done(), loaded(engine)) == (True, ["a", "small"])


async def test_models_that_are_never_idle_take_turns_within_the_budget(tiny_folder, tmp_path):
    engine, answered = three_models(tiny_folder, tmp_path), Counter()

    async def client(name):
        while min(answered[other] for other in ("a", "b", "small")) < 8:
            await finish(engine, name)
            answered[name] += 1
            assert not {"a", "b"} <= set(loaded(engine))

    async with asyncio.timeout(120):
        await asyncio.gather(*map(client, ["a", "a", "a", "b", "b", "b", "small"]), engine.reload(engine.models[2]))
    assert [(served.users, served.waiting, served.draining) for served in engine.models] == [(0, 0, False)] * 3


async def test_a_model_stops_draining_when_nobody_waits_for_its_room(tiny_folder, tmp_path):
    engine = three_models(tiny_folder, tmp_path)
    async with engine.using(engine.models[0]) as model:
        leaving = asyncio.create_task(finish(engine, "b"))
        await eventually(lambda: engine.models[0].draining)
        leaving.cancel()
        await finish(engine, "a")
        assert engine.models[0].model is model


async def test_the_weights_and_the_kv_caches_of_all_loaded_models_stay_within_one_budget(tiny_folder, tmp_path):
    def held(served):
        runner = served.model.core.runner
        return served.model.plan.weight_bytes() + runner.block_count * BLOCK_SIZE * runner.kv_bytes_per_token

    plan = plan_load(tiny_folder, OPTIONS)
    total = 8 * (plan.weight_bytes() + select.kv_demand(plan, plan.context).one_context)
    specs = [ModelSpec(name, str(shutil.copytree(tiny_folder, tmp_path / name))) for name in "abcdefghij"]
    loader = FolderLoader(lambda spec, **_: Path(spec.source), lambda _: "generation", OPTIONS, MemoryBudget(total))
    engine = AsyncEngine(specs, loader, Policy())
    for served in engine.models:
        await finish(engine, served.spec.name)
        assert served.model.processor.context == served.model.plan.context
        assert sum(held(other) for other in engine.models if other.model) <= total
    assert 2 < len(loaded(engine)) < len(specs)
    before = held(served)
    await engine.reload(served)
    assert before <= held(served) < total


async def test_weights_that_models_share_count_once(tiny_folder):
    engine = engine_of(tiny_folder, budget=MemoryBudget(weights=plan_load(tiny_folder, OPTIONS).weight_bytes()))
    await finish(engine, "a")
    await finish(engine, "b")
    assert loaded(engine) == ["a", "b"]


async def test_a_model_that_cannot_fit_is_refused_with_both_sizes(tiny_folder):
    engine = engine_of(tiny_folder, budget=MemoryBudget(weights=2**20))
    plan = plan_load(tiny_folder, OPTIONS)
    engine._residency._loader.locate = lambda spec, **_: Located(plan, None, {plan.identity: Size(5 * 2**20)})
    with pytest.raises(ModelUnavailable, match="need 5 MB of a memory budget of 1 MB"):
        await finish(engine)


async def test_the_queue_is_bounded_and_cancelling_frees_a_place(tiny_folder):
    engine = engine_of(tiny_folder)
    await engine.start()
    permits = gate(engine)
    held = [await engine.submit(request(tokens=500)) for _ in range(Policy.max_requests)]
    with pytest.raises(Overloaded):
        await engine.submit(request())
    for generation in held:
        generation.cancel()
    permits.release(100)
    assert all(end.cancelled for end in await asyncio.gather(*(generation.ended for generation in held)))
    await finish(engine)
    pool = engine.models[0].model.core.scheduler.pool
    assert (pool.available, engine.generations, len(held) >= 256) == (pool.count, {}, True)


@pytest.mark.parametrize(
    ("deadlines", "words"), [(Deadlines(waiting=0.5), "waited"), (Deadlines(generating=0.2), "took")]
)
async def test_waiting_and_generating_each_have_a_deadline(deadlines, words, tiny_folder):
    engine = engine_of(tiny_folder, deadlines=deadlines)
    await engine.start()
    permits, generation = gate(engine), await engine.submit(request(tokens=500))
    permits.release(2) if words == "took" else None
    await asyncio.sleep(0.8)
    permits.release(1000)
    with pytest.raises(DeadlineExceeded, match=words):
        await generation.answers()
    await finish(engine)


async def test_a_fault_in_the_engine_itself_ends_its_requests_and_fails_readiness(tiny_folder):
    engine = engine_of(tiny_folder)
    assert not engine.ready
    await engine.start()
    assert engine.ready
    engine.models[0].model.core.scheduler.schedule = None
    with pytest.raises(GenerationFailed):
        await finish(engine)
    assert not engine.ready


async def test_a_model_answers_in_the_middle_of_anothers_step(tiny_folder, tmp_path):
    engine = engine_of(tiny_folder, shutil.copytree(tiny_folder, tmp_path / "b"))
    await engine.start()
    permits, stuck = gate(engine), await engine.submit(request("a"))
    await finish(engine, "b")
    first, second = (served.model.core for served in engine.models)
    assert first.runner.thread_pool is not second.runner.thread_pool
    permits.release(10)
    assert (await stuck.answers())[0].finish_reason == "length"


@pytest.mark.parametrize("prompts", [200, 2], ids=["large", "small with a grammar"])
async def test_slow_requests_hold_up_no_quick_one_and_stop_when_their_clients_leave(prompts, tiny_folder):
    engine = engine_of(tiny_folder)
    await engine.start()
    prompter, go_on, encoded = engine.models[0].model.inputs.prompter, threading.Event(), []
    encode = prompter.encode_text
    prompter.encode_text = lambda text: (ids := encode(text), encoded.append(text), go_on.wait(), ids)[-1]
    large = Request(prompts=["a" * 200] * prompts, constraint=Constraint("regex", "a", "regex"))
    waiting = [asyncio.create_task(engine.submit(large)) for _ in range(40)]
    await eventually(lambda: encoded)
    await finish(engine)
    for task in waiting:
        task.cancel()
    await asyncio.wait(waiting)
    go_on.set()
    for lane in engine.preparer._lanes.values():
        lane.shutdown()
    assert (len(encoded), engine.models[0].users) == (2 if prompts == 2 else 1, 0)


async def test_draining_refuses_new_work_and_in_the_end_fails_the_rest(tiny_folder):
    go_on = threading.Event()
    engine = engine_of(tiny_folder, fetch=lambda spec, **_: (spec.name == "a" or go_on.wait()) and tiny_folder)
    await engine.start()
    permits, running = gate(engine), await engine.submit(request(tokens=500))
    loading = asyncio.create_task(engine.submit(request("b")))
    patient = asyncio.create_task(engine.drain(None))
    await asyncio.sleep(0.2)
    with pytest.raises(ShuttingDown):
        await engine.submit(request())
    assert (engine.ready, engine.healthy, patient.done(), loading.done()) == (False, True, False, False)
    hasty = asyncio.create_task(engine.drain(0))
    with pytest.raises(ShuttingDown):
        await loading
    permits.release(10)
    with pytest.raises(ShuttingDown):
        await running.answers()
    await asyncio.gather(patient, hasty)
    go_on.set()
    await engine.models[1].loading
