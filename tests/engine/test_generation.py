"""Whole answers, from real and tiny models."""

import gc
import re
import weakref
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AutoModelForCausalLM

from benchmarks.models import GRANITE, SMOLLM2, hub_folder
from kobento.engine.errors import ContextExceeded, GenerationFailed, InvalidRequest
from kobento.engine.jobs import Ended
from kobento.engine.requests import Constraint, Request
from kobento.runners.base import BLOCK_SIZE
from kobento.runners.cpu.drawing import SharedDrawer
from kobento.runners.hf import widening
from kobento.runners.hf.loading import load_hf_model
from kobento.runners.models.families import FAMILIES
from kobento.runners.selection import parity
from kobento.runners.selection.reference import hf_logits
from tests import tiny
from tests.support import TOLERANCES, answer, ask, drain, edit_json, load, run, text_of, user, whole

STORY = {"temperature": 1, "max_tokens": 24, "ignore_eos": True}


def generated(model, request):
    job = model.inputs.prepare(request)
    choice = job.unfinished[0]
    model.core.add(job)
    assert drain(model)[job][-1] == Ended()
    return choice.generated


@pytest.mark.parametrize("repo", [SMOLLM2, "distilbert/distilgpt2"])
def test_float32_greedy_text_equals_generate(repo):
    model = load(hub_folder(repo), "float32")
    hf_model = AutoModelForCausalLM.from_pretrained(hub_folder(repo), dtype=torch.float32)
    assert model.selected.runner.name == "fused"
    for text in ("What is a bento?", "List three rivers, and say where each one is."):
        ids = model.inputs.prompter.encode(ask(text))
        wanted = hf_model.generate(torch.tensor([ids]), do_sample=False, max_new_tokens=32)[0, len(ids) :]
        got = answer(model, Request(prompts=[ids], options={"temperature": 0, "max_tokens": 32}))
        assert got == model.inputs.tokenizer.decode(wanted, skip_special_tokens=True)


@pytest.mark.parametrize("family", tiny.PLAIN)
def test_the_plain_runner_interleaves_and_equals_generate(family, tmp_path):
    model, hf_model = load(tiny.save(tmp_path, family)), tiny.model(family)
    prompts = [list(range(10, 10 + length)) for length in (3, 40)] + [[7] * 300]
    options = {"temperature": 0, "max_tokens": 6, "ignore_eos": True}
    job = model.inputs.prepare(Request(prompts=prompts, options=options))
    choices = list(job.unfinished)
    model.core.add(job)
    drain(model)
    for prompt, choice in zip(prompts, choices, strict=True):
        wanted = hf_model.generate(torch.tensor([prompt]), do_sample=False, max_new_tokens=6, eos_token_id=None)
        assert choice.generated == wanted[0, len(prompt) :].tolist()


def test_a_seed_gives_the_same_text_alone_in_a_crowd_and_from_the_cache(smollm2):
    request = ask("Invent a town, and tell me about its harbour and its people.", seed=7, **STORY)
    alone = answer(smollm2, request)
    others = [ask(f"Count to {number}. " * number, **STORY) for number in range(1, 8)]
    assert text_of(run(smollm2, *others[:4], request, *others[4:])[4]) == alone
    assert answer(smollm2, ask(request.messages[0]["content"], seed=8, **STORY)) != alone


def test_a_crowd_that_is_drawn_for_on_all_threads_gets_the_texts_that_each_gets_alone(smollm2, monkeypatch):
    settings = [
        {"temperature": 0},
        {"top_k": 40, "top_p": 0.9},
        {"top_p": 0.8},
        {"min_p": 0.1, "temperature": 1.7},
        {"repetition_penalty": 1.5, "frequency_penalty": 1.0},
        {"logit_bias": {500: 15}},
        {"ignore_eos": False, "min_tokens": 4, "logit_bias": {2: 100}},  # its end token
        {},
    ]
    options = [STORY | {"max_tokens": 6, "seed": seed} | own for seed, own in enumerate(settings)]
    requests = [Request(prompts=["The"], options=own) for own in options]
    requests.append(replace(requests[4], logprobs=2))
    tokens, shared = SharedDrawer.tokens, []
    monkeypatch.setattr(SharedDrawer, "tokens", lambda self, draws: shared.append(len(draws)) or tokens(self, draws))
    alone = [whole(run(smollm2, request)[0]) for request in requests]
    assert not shared
    assert [whole(events) for events in run(smollm2, *requests)] == alone
    assert max(shared) == len(settings)


@pytest.mark.parametrize("family", ["gemma3", "gemma4", "mistral", "phi3", "starcoder2"])
def test_a_cached_prefix_scores_like_a_cold_one_past_the_window(family, tmp_path):
    model, hf_model = load(tiny.save(tmp_path, family)), tiny.model(family)
    long = list(range(20, 60))
    for prompt, cached in ((long, 0), (long, 39), (long[:20] + [9] * 20, 20), (long[:7], 6), (long[:9], 8)):
        job = model.inputs.prepare(Request(prompts=[prompt], options={"max_tokens": 1}, logprobs=5))
        model.core.add(job)
        sequence = job.unfinished[0].sequence
        top = [logprob for _, logprob in drain(model)[job][0].logprobs[0].top]
        assert sequence.reused == cached
        assert top == pytest.approx(
            hf_model(torch.tensor([prompt])).logits[0, -1].log_softmax(0).topk(5)[0].tolist(), abs=1e-4
        )


@pytest.mark.parametrize("family", ["llama", "olmo", "mamba", "lfm2", "qwen3_5_moe"])
def test_prompt_logprobs_match_a_forward_pass_also_when_cached(family, tmp_path):
    model, prompt = load(tiny.save(tmp_path, family)), [5 + 7 * i % 250 for i in range(150)]
    wanted = tiny.model(family)(torch.tensor([prompt])).logits[0].log_softmax(-1)[range(149), prompt[1:]].tolist()
    for _ in range(2):
        ((echo, _),) = run(model, Request(prompts=[prompt], options={"max_tokens": 0}, echo=True, logprobs=1))
        assert [entry.logprob for entry in echo.logprobs] == [None, *(pytest.approx(x, abs=1e-4) for x in wanted)]


@pytest.mark.parametrize("thinks", [False, True])
def test_an_answer_that_is_resumed_at_any_token_equals_an_uncut_one(thinks, tmp_path):
    opening = "{% if add_generation_prompt %}<think>\n{% endif %}" * thinks
    model = load(tiny.save(tmp_path, words=tiny.tokenizer(tiny.TEMPLATE + opening)))
    penalties = {"repetition_penalty": 1.3, "frequency_penalty": 0.5, "presence_penalty": -1}
    request = replace(ask("Hi", temperature=0.9, seed=1, max_tokens=24, ignore_eos=True, **penalties), logprobs=0)
    uncut = whole(run(model, request)[0])
    ids = [drawn.id for drawn in uncut.logprobs]
    assert uncut.reasoning if thinks else uncut.text
    for cut in range(1, 24):
        rest = replace(request, answer_so_far=ids[:cut], options=request.options | {"max_tokens": 24 - cut})
        assert whole(run(model, rest)[0]) == replace(uncut, logprobs=uncut.logprobs[cut:])
    with pytest.raises(InvalidRequest, match="token id outside"):
        model.inputs.prepare(replace(request, answer_so_far=[tiny.VOCAB]))


def test_preemptions_for_want_of_blocks_change_no_text(tiny_folder):
    requests = [ask("x" * (10 + seed), seed=seed, **STORY | {"max_tokens": 60}) for seed in range(6)]
    roomy = load(tiny_folder)  # a token's bytes depend on the CPU, as heads are padded to its vectors
    cramped = load(tiny_folder, kv_bytes=8 * BLOCK_SIZE * roomy.core.runner.kv_bytes_per_token)
    assert cramped.core.runner.block_count == 8
    assert list(map(text_of, run(cramped, *requests))) == [answer(roomy, request) for request in requests]


def test_speculation_saves_steps_and_changes_no_text(smollm2, monkeypatch):
    passage = "The old ferry left the harbour at dawn, carrying letters, lamps and two sleepy goats to the island."
    request = Request(prompts=[f"{passage}\n{passage}\nThe old ferry"], options={"seed": 1, "max_tokens": 40})
    steps, forward = [], smollm2.core.runner.forward
    monkeypatch.setattr(smollm2.core.runner, "forward", lambda chunks: steps.append(1) or forward(chunks))
    guessed, guessed_steps = generated(smollm2, request), len(steps)
    monkeypatch.setattr(smollm2.core, "_speculate", False)
    assert generated(smollm2, request) == guessed
    assert guessed_steps < len(guessed) * 0.7


@pytest.mark.parametrize(
    ("file", "change"),
    [
        ("config.json", {"eos_token_id": 50}),
        ("generation_config.json", {"eos_token_id": [1, 50]}),
        ("tokenizer_config.json", {"eos_token": "N"}),
    ],
)
def test_a_turn_end_id_stops_from_whichever_file_lists_it(file, change, tmp_path):
    edit_json(tiny.save(tmp_path) / file, **change)
    model = load(tmp_path)
    assert model.inputs.tokenizer.convert_tokens_to_ids("N") == 50
    for token in (50, tiny.EOS, tiny.END):
        delta, _ = run(model, ask("hi", logit_bias={token: 100}))[0]
        assert (delta.text, delta.finish_reason) == ("", "stop")


def test_min_tokens_stop_token_ids_and_ignore_eos(tiny_model):
    assert len(generated(tiny_model, ask("hi", logit_bias={tiny.EOS: 100}, min_tokens=3))) == 4
    assert generated(tiny_model, ask("hi", logit_bias={77: 100}, stop_token_ids=(77,))) == [77]
    assert generated(tiny_model, ask("hi", logit_bias={tiny.EOS: 100}, ignore_eos=True, max_tokens=3)) == [tiny.EOS] * 3


def test_suppressed_tokens_are_left_out_as_by_transformers_unless_a_grammar_needs_them(tiny_model, tmp_path):
    prompt = [9, 40, 77]
    greedy = Request(prompts=[prompt], options={"temperature": 0, "max_tokens": 6, "ignore_eos": True})
    suppressed = [*generated(tiny_model, greedy), *tiny_model.inputs.tokenize("N", add_special_tokens=False)]
    edit_json(tiny.save(tmp_path) / "generation_config.json", suppress_tokens=[*suppressed, 10**6])
    theirs = AutoModelForCausalLM.from_pretrained(tmp_path)
    expected = theirs.generate(torch.tensor([prompt]), max_new_tokens=6, do_sample=False, eos_token_id=None)
    model = load(tmp_path)
    assert generated(model, greedy) == expected[0, len(prompt) :].tolist()
    assert set(generated(model, greedy)).isdisjoint(suppressed)
    assert answer(model, replace(ask("hi"), constraint=Constraint("regex", "N", "regex"))) == "N"


def test_padding_ids_are_never_sampled(tmp_path):
    model = load(tiny.save(tmp_path, "qwen3", vocab_size=tiny.VOCAB + 64))
    assert (
        max(generated(model, ask("hi", temperature=2, top_k=0, top_p=1, max_tokens=300, ignore_eos=True))) < tiny.VOCAB
    )


def test_the_context_ends_an_answer_and_refuses_a_longer_prompt(tiny_folder):
    model = load(tiny_folder, context=40)
    assert len(generated(model, Request(prompts=[[9] * 35], options=STORY))) == 5
    with pytest.raises(ContextExceeded, match="is 40 tokens, but the prompt has 41"):
        model.inputs.prepare(Request(prompts=[[9] * 41]))


def test_defaults_come_from_the_settings_then_the_route_then_the_generation_config(tmp_path):
    edit_json(tiny.save(tmp_path) / "generation_config.json", temperature=0.1, top_p=0.2, top_k=3, do_sample=True)
    model = load(tmp_path, defaults={"temperature": 1.5, "min_p": 0.5})
    request = Request([user("hi")], options={"min_p": 0.25}, route_defaults={"temperature": 0.7, "top_p": 0.9})
    sampling = model.inputs.prepare(request).sampling
    assert (sampling.min_p, sampling.temperature, sampling.top_p, sampling.top_k) == (0.25, 1.5, 0.9, 3)


@pytest.mark.parametrize("fault", ["exception", "nan", "parser"])
def test_one_requests_failure_is_not_its_neighbours(fault, tiny_model, monkeypatch):
    innocent = ask("a fine day", seed=1, **STORY)
    alone, forward = answer(tiny_model, innocent), tiny_model.core.runner.forward
    jobs = [tiny_model.inputs.prepare(request) for request in (ask("doomed", **STORY), innocent)]
    doomed = jobs[0].unfinished[0]

    def faulty(chunks):
        logits = forward(chunks)
        if chunks[0].sequence_id == doomed.sequence.id and len(doomed.generated) >= 3:
            if fault == "exception":
                raise RuntimeError("/secret/path")
            if fault == "nan":
                logits[0, 5] = np.nan
            doomed._parser = None
        return logits

    monkeypatch.setattr(tiny_model.core.runner, "forward", faulty)
    for job in jobs:
        tiny_model.core.add(job)
    events, pool = drain(tiny_model), tiny_model.core.scheduler.pool
    assert isinstance(events[jobs[0]][-1].error, GenerationFailed)
    assert "secret" not in str(events[jobs[0]][-1].error)
    assert text_of(events[jobs[1]]) == alone == answer(tiny_model, innocent)
    assert pool.available == pool.count


@pytest.mark.parametrize("family", ["olmo", "mamba"])
def test_a_parked_model_returns_on_demand(family, tmp_path):
    model, request = load(tiny.save(tmp_path, family)), ask("a prompt of more than one block", seed=1, **STORY)
    before = answer(model, request)
    model.core.runner.device = "cuda"  # one on a CPU stays as it is
    model.core.park()
    model.core.runner.device = "cpu"
    assert answer(model, request) == before


def test_an_ended_job_is_not_kept(tiny_model):
    job = tiny_model.inputs.prepare(ask("hi", **STORY))
    tiny_model.core.add(job)
    drain(tiny_model)
    reference = weakref.ref(job)
    del job
    gc.collect()
    assert reference() is None


def test_many_distinct_prompts_stay_within_a_small_cache(tmp_path):
    model = load(tiny.save(tmp_path, "gemma4"), kv_bytes=400_000)
    pool = model.core.scheduler.pool
    for number in range(500):
        model.core.add(job := model.inputs.prepare(ask(f"{number} and then some more words", max_tokens=3)))
        model.core.step()
        if number % 2:
            model.core.end(job, Ended(cancelled=True))
    drain(model)
    assert pool.count * BLOCK_SIZE * model.selected.runner.kv_bytes_per_token <= 400_000
    assert len(pool._by_content) == len(pool._sorted) <= pool.available == pool.count


@pytest.mark.slow
def test_real_granite_is_fused_and_equals_generate():
    model, hf_model = load(hub_folder(GRANITE), "float32"), load_hf_model(hub_folder(GRANITE), "float32")
    ids = model.inputs.prompter.encode(ask("Name three rivers."))
    wanted = hf_model.generate(torch.tensor([ids]), do_sample=False, max_new_tokens=16)[0, len(ids) :].tolist()
    assert model.selected.runner.name == "fused"
    assert generated(model, Request(prompts=[ids], options={"temperature": 0, "max_tokens": 16})) == wanted


@pytest.mark.parametrize("runner", ["fused", "plain"])
def test_an_answer_crosses_longropes_boundary_as_whole_forward_passes_do(runner, tmp_path, monkeypatch):
    if runner == "plain":
        monkeypatch.delitem(FAMILIES, "phi3")
    model, hf_model = load(tiny.save(tmp_path, "phi4-mini")), tiny.model("phi4-mini")
    assert model.selected.runner.name == runner
    stem, options = [5, 6, 7, 8] * 20, {"temperature": 0, "max_tokens": 12, "ignore_eos": True}
    prompts = [stem[:length] for length in (tiny.BOUNDARY - 6, tiny.BOUNDARY + 9, 20, tiny.BOUNDARY)]
    requests = [Request(prompts=[prompt], options=options, logprobs=0) for prompt in prompts]
    one_by_one = [run(model, request)[0] for request in requests]  # each finds the others' prefixes in the cache
    assert run(model, *requests) == one_by_one
    for prompt, events in zip(prompts, one_by_one, strict=True):
        for delta in events[:-1]:
            best = hf_model(torch.tensor([prompt])).logits[0, -1].log_softmax(0).max(0)
            assert delta.logprobs[0].logprob == pytest.approx(best.values.item(), abs=1e-4)
            prompt = [*prompt, best.indices.item()]


@pytest.mark.parametrize("family", ["olmo", "olmoe", "lfm2"])
def test_the_fallback_multiplies_no_prompt_in_emulated_bfloat16(family, tmp_path, monkeypatch):
    class Spy(TorchDispatchMode):
        def __torch_dispatch__(self, function, _, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            one_row = torch.is_tensor(result) and result.shape[:-1].numel() == 1  # the head, which waits for memory
            if re.search(r"mm$|matmul|linear|conv|attention", function.overloadpacket.__name__) and not one_row:
                dtypes.update(value.dtype for value in args if torch.is_tensor(value) and value.is_floating_point())
            return result

    monkeypatch.setattr(widening, "HAS_BFLOAT16", False)
    monkeypatch.delitem(FAMILIES, "lfm2")
    model, dtypes = load(tiny.save(tmp_path, family, dtype=torch.bfloat16)), set()
    with Spy():
        rows = parity.runner_logits(model.selected.runner, list(range(5, 205)), 1)
    assert (model.selected.precision, dtypes) == ("bfloat16", {torch.float32})
    reference = hf_logits(tiny.model(family).bfloat16().float(), list(range(5, 205)), 1)
    assert parity.relative_error(rows, reference) < TOLERANCES["bfloat16"]
