"""`kobento.LLM`, as scripts, threads and notebooks use it."""

import json
import math
import re
import subprocess
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import kobento
from benchmarks.models import SMOLLM2
from kobento import LLM, progress
from kobento.runners.base import StepLimits
from tests import tiny
from tests.server.process import until
from tests.server.test_openai import Pet
from tests.support import DEMO, ROOT, user

SEEDED = {"seed": 5, "temperature": 1, "max_tokens": 12}
WEATHER = {"name": "weather", "parameters": {"properties": {"city": {"enum": ["Paris", "Oslo"]}}, "required": ["city"]}}


@pytest.fixture(scope="module")
def real():
    with LLM(SMOLLM2) as llm:
        yield llm


IN_FLIGHT = 2 * StepLimits().sequences


@pytest.fixture
def llm(tiny_folder):
    with LLM(tiny_folder) as small:
        yield small


def texts(completions):
    return [completion.text for completion in completions]


def steps_of(llm):
    """The sequences in each step from now on."""
    runner, steps = llm._engine.model.core.runner, []
    forward = runner.forward
    runner.forward = lambda chunks: steps.append(len(chunks)) or forward(chunks)
    return steps


def test_a_seed_gives_the_servers_text(real, server):
    prompts = ["Invent a town.", "Name a colour, and say why."]
    assert texts(real.generate(prompts, seed=5)) == [server.post("/generate", prompt=p, seed=5).text for p in prompts]
    chat = [{"role": "system", "content": "Be odd."}, user(prompts[0])]
    reply = server.post("/v1/chat/completions", messages=chat, n=2, **SEEDED).json()
    assert texts(real.chat(chat, n=2, **SEEDED)) == [choice["message"]["content"] for choice in reply["choices"]]
    reply = server.post("/v1/completions", prompt=prompts, top_p=0.9, **SEEDED).json()
    assert texts(real.generate(prompts, raw=True, **SEEDED)) == [choice["text"] for choice in reply["choices"]]


def test_a_stream_adds_up_to_the_whole_answer(real):
    pieces = list(real.stream("Invent a town.", **SEEDED))
    assert len(pieces) > 1
    assert ["".join(pieces)] == texts(real.generate("Invent a town.", **SEEDED))
    assert ["".join(real.stream([user("Hi")], **SEEDED))] == texts(real.chat([user("Hi")], **SEEDED))
    assert ["".join(real.stream("Once", raw=True, **SEEDED))] == texts(real.generate("Once", raw=True, **SEEDED))


def test_structured_output(real):
    pets = real.parse(Pet, ["Invent a pet.", [user("Invent another.")]], seed=1)
    assert [type(pet) for pet in pets] == [Pet, Pet]
    assert real.generate("Is the sky blue?", choices=["yes", "no"])[0].text in ("yes", "no")
    with pytest.raises(kobento.IncompleteAnswerError):
        real.parse(Pet, "Invent a pet.", max_tokens=2)


def test_a_tool_call_and_its_result_go_back_into_the_conversation(real):
    chat, tools = [user("What is the weather in Paris?")], [{"type": "function", "function": WEATHER}]
    (asked,) = real.chat(chat, tools=tools, tool_choice="required", parallel_tool_calls=False, temperature=0)
    (call,) = asked.tool_calls
    assert (asked.finish_reason, call.name, json.loads(call.arguments)) == ("tool_calls", "weather", {"city": "Paris"})
    chat += [asked.message(), {"role": "tool", "tool_call_id": call.id, "content": "It is 21 degrees and sunny."}]
    assert re.search("21|sunny", real.chat(chat, temperature=0, max_tokens=60)[0].text)


def test_scores_equal_a_forward_pass(llm):
    ids = tiny.tokenizer().encode("one two")
    wanted = tiny.model()(torch.tensor([ids])).logits[0].log_softmax(-1)[range(6), ids[1:]].tolist()
    (whole,), (tail,) = llm.score("one two"), llm.score([" two"], after="one", top_logprobs=2)
    assert [token.logprob for token in whole.tokens] == pytest.approx(wanted, abs=1e-4)
    assert whole.perplexity == pytest.approx(math.exp(-sum(wanted) / 6), rel=1e-4)
    assert ("".join(token.token for token in tail.tokens), len(tail.tokens[0].top)) == (" two", 2)
    assert tail.logprob == pytest.approx(sum(wanted[2:]), abs=1e-4)


def test_scores_rank_answers_where_a_token_spans_the_join(real):
    right, wrong = real.score(["Paris", "Berlin"], after="The capital of France is ")
    assert ([token.token for token in right.tokens], right.logprob > wrong.logprob) == ([" Paris"], True)


def test_a_long_list_is_batched_and_answered_in_order(llm):
    prompts, steps = [f"{'x' * (number % 7)} {number}" for number in range(2 * IN_FLIGHT + 9)], steps_of(llm)
    answers = llm.generate(prompts, raw=True, ignore_eos=True, logprobs=True, **SEEDED | {"max_tokens": 100})
    assert max(steps) == StepLimits().sequences
    assert {len(answer.logprobs) for answer in answers} == {100}
    for index in (0, IN_FLIGHT, -1):
        (alone,) = llm.generate(prompts[index], raw=True, ignore_eos=True, **SEEDED | {"max_tokens": 100})
        assert alone.text == answers[index].text
    assert llm.generate([]) == llm.chat([]) == llm.score([]) == []


def test_threads_share_one_model(llm):
    prompts = [f"prompt {number}" for number in range(12)]
    with ThreadPoolExecutor(12) as pool:
        apart = list(pool.map(lambda prompt: "".join(llm.stream(prompt, **SEEDED)), prompts))
    assert apart == texts(llm.generate(prompts, **SEEDED))


async def test_it_works_inside_a_running_event_loop(tiny_folder, llm):
    with LLM(tiny_folder) as inside:
        assert "".join(inside.stream("hi", **SEEDED)) == llm.generate("hi", **SEEDED)[0].text


def test_a_bad_input_is_named_before_any_work_is_done(llm):
    steps = steps_of(llm)
    with pytest.raises(kobento.BadRequestError, match=f"^Input {IN_FLIGHT + 5}: .*context length"):
        llm.generate(["a"] * (IN_FLIGHT + 5) + ["a" * 700])
    assert steps == []


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda llm: llm.generate("a", max_new_tokens=3), TypeError, "Did you mean 'max_tokens'"),
        (lambda llm: llm.generate("a", temperature=9), kobento.BadRequestError, "^temperature must be"),
        (lambda llm: llm.generate(["a", [user("b")]]), kobento.BadRequestError, "^Input 1: A prompt must be a string"),
        (lambda llm: llm.chat([{"role": "king"}]), kobento.BadRequestError, "messages.0.role"),
        (lambda llm: llm.chat("a"), kobento.BadRequestError, "messages"),
        (lambda llm: llm.generate("\ud800"), kobento.BadRequestError, "lone surrogate"),
        (lambda llm: llm.generate("a", raw=True, functions=[WEATHER]), kobento.BadRequestError, "need a chat"),
        (lambda llm: llm.generate("a", regex="("), kobento.BadRequestError, "^regex can't be enforced"),
        (lambda llm: list(llm.stream("a", n=2)), kobento.BadRequestError, "one answer"),
        (lambda llm: llm.score("a"), kobento.BadRequestError, "no token to score"),
        (lambda _: LLM("./absent"), kobento.ModelError, "doesn't exist"),
        (lambda _: LLM(DEMO, max_model_len=8), kobento.SettingsError, "Did you mean 'context'"),
        (lambda _: LLM(DEMO, weights="fp8"), kobento.SettingsError, "^weights: "),
    ],
)
def test_a_mistake_is_named(call, error, words, llm):
    with pytest.raises(error, match=words):
        call(llm)


def test_the_keys_of_a_settings_file_apply(tiny_folder):
    with LLM(tiny_folder, weights="int8", context=40, name="mine", defaults={"ignore_eos": True}) as llm:
        (answer,) = llm.generate("0123456789", raw=True)
        assert (answer.model, answer.usage.total_tokens, llm._engine.model.facts()["dtype"]) == (
            "mine",
            40,
            "torch.int8",
        )


def test_leaving_a_stream_stops_its_work(llm):
    core, stream = llm._engine.model.core, llm.stream("a", raw=True, max_tokens=600, n=1, logit_bias={70: 100})
    permits, forward = threading.Semaphore(1), core.runner.forward
    core.runner.forward = lambda chunks: permits.acquire() and forward(chunks)
    next(stream)
    stream.close()
    permits.release(2)
    until(lambda: not core.busy)
    assert core.scheduler.pool.available == core.scheduler.pool.count


def test_closing_frees_threads_and_memory_and_fails_what_is_left(tiny_folder, monkeypatch):
    monkeypatch.setattr("kobento.settings.allowed_cores", lambda: 5)
    before = set(threading.enumerate())
    llm = LLM(tiny_folder, threads=5)
    runner = weakref.ref(llm._engine.model.selected.runner)
    with pytest.raises(kobento.BadRequestError) as kept:  # as a notebook keeps its last traceback
        llm.generate("a" * 700)
    streams = [llm.stream("a", raw=True, max_tokens=600, logit_bias={70: 100}) for _ in range(2)]
    permits, forward = threading.Semaphore(1), runner().forward
    runner().forward = lambda chunks, forward=forward: (permits.acquire(timeout=0.05), forward(chunks))[1]
    del forward
    next(streams[0])
    assert len(set(threading.enumerate()) - before) == 5
    llm.close()
    assert (set(threading.enumerate()) - before, runner(), kept.value.status) == (set(), None, 400)
    for use in (*(lambda s=s: list(s) for s in streams), lambda: llm.generate("a"), lambda: llm.score("ab")):
        with pytest.raises(kobento.KobentoError, match="has been closed"):
            use()
    llm.close()


def test_only_long_work_shows_a_bar(llm, tiny_folder, capsys, monkeypatch):
    for seconds, model, shown in ((600, llm, False), (0, llm, True), (0, LLM(tiny_folder, progress=False), False)):
        monkeypatch.setattr(progress, "SHOWN_AFTER_SECONDS", seconds)
        capsys.readouterr()
        model.generate(["a", "b"], max_tokens=1)
        assert ("2/2" in capsys.readouterr().err) == shown


def test_a_script_imports_no_web_framework_and_leaves_its_process_as_it_was(tiny_folder, tmp_path):
    script = """
import sys, kobento, transformers
before = list(sys.path), transformers.logging.get_verbosity()
for source in sys.argv[1:]:
    print(kobento.LLM(source).generate("the", max_tokens=3, ignore_eos=True)[0].usage.completion_tokens)
assert before == (sys.path, transformers.logging.get_verbosity())
print({"bentoml", "fastapi", "starlette", "gradio", "uvicorn", "aiohttp"} & sys.modules.keys())
"""
    output = subprocess.check_output([sys.executable, "-c", script, tiny_folder, DEMO], cwd=tmp_path, text=True)
    assert output.split() == ["3", "3", "set()"]


def test_the_manuals_examples_run(real, monkeypatch, capsys):
    monkeypatch.setattr(kobento, "LLM", lambda *_, **__: real, raising=False)
    monkeypatch.setattr(real, "close", lambda: None)
    pages = (ROOT / "README.md").read_text() + (ROOT / "docs" / "library.md").read_text()
    examples, names = [code for code in re.findall(r"```python\n(.*?)```", pages, re.DOTALL) if "llm." in code], {}
    assert len(examples) >= 5
    for code in examples:
        exec(code, names)
        assert capsys.readouterr().out.strip()


FORKING = """
import os, signal, sys, threading
from kobento import LLM, KobentoError
from kobento.engine.models.loading import FolderLoader

llm = LLM(sys.argv[1], threads=2, progress=False)
ask = lambda model: model.generate("hi", max_tokens=8, ignore_eos=True, seed=1)[0].text
expected = ask(llm)

def in_child(work):
    if not (child := os.fork()):
        signal.alarm(60)
        try:
            print(work(), flush=True)
        except KobentoError as error:
            print("forked" in str(error) and "refused", flush=True)
        llm.close()
        os._exit(0)
    assert os.waitpid(child, 0)[1] == 0

in_child(lambda: ask(llm) == expected)

def while_a_thread_is_in(owner, name, call, work):
    function, inside, go_on = getattr(owner, name), threading.Event(), threading.Event()
    setattr(owner, name, lambda *a, **k: (inside.set(), go_on.wait(), function(*a, **k))[-1])
    (thread := threading.Thread(target=call)).start()
    inside.wait()
    in_child(work)
    go_on.set()
    thread.join()
    setattr(owner, name, function)

while_a_thread_is_in(llm._engine.model.processor, "prepare", lambda: ask(llm), lambda: ask(llm))
while_a_thread_is_in(FolderLoader, "open", lambda: LLM(sys.argv[1]), lambda: LLM(sys.argv[1]))
runner, go_on = llm._engine.model.core.runner, threading.Semaphore(1)
forward = runner.forward
runner.forward = lambda chunks: go_on.acquire() and forward(chunks)
stream = llm.stream("hi", max_tokens=8, regex="[a-z]{8}")
first = next(stream)
in_child(lambda: ask(llm))
in_child(lambda: "".join(stream))
in_child(lambda: ask(LLM(sys.argv[1], threads=2, progress=False)) == expected)
go_on.release(100)
print(len(first + "".join(stream)), ask(llm) == expected)
"""


@pytest.mark.parametrize("family", ["llama", "olmo"], ids=["fused", "packed"])
def test_after_a_fork_an_idle_model_works_and_a_busy_one_raises(family, tmp_path):
    folder = tiny.save(tmp_path, family, intermediate_size=4096)  # so that torch uses its threads
    done = subprocess.run(
        [sys.executable, "-c", FORKING, folder], cwd=ROOT, capture_output=True, text=True, timeout=400
    )
    assert done.stdout.split() == ["True", *["refused"] * 4, "True", "8", "True"], done.stderr
