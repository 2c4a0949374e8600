"""Sampling on the device, steps that overlap, adapters and pooling, through the engine."""

import random
from dataclasses import replace

import numpy as np
import pytest
import torch
from transformers import AutoConfig, AutoModel, AutoModelForSequenceClassification

from kobento.engine.generation.core import GeneratingCore
from kobento.engine.generation.sampler.host import HostSampler
from kobento.engine.generation.sampler.logits import RowSampler
from kobento.engine.jobs import Ended
from kobento.engine.models.model import load_model
from kobento.engine.requests import Constraint, PoolingRequest, Request, SamplingParams, Tools
from kobento.engine.specs import ModelSpec
from kobento.runners.adapter import Adapter
from kobento.runners.base import AdapterFolders, Chunk, RunnerOptions
from kobento.runners.loading.plan import plan_load
from kobento.runners.selection import parity
from kobento.runners.selection.reference import hf_logits
from tests import tiny
from tests.pooling import folders
from tests.runners.test_families import tokens
from tests.support import ask, drain, load, run, user

pytest.importorskip("triton", reason="Triton is for Linux only")

from kobento.engine.generation.overlapping import OverlappingCore
from kobento.runners.cuda.draw import Draw, draw
from kobento.runners.hf.attention import torch_attention
from tests.gpu.models import DEVICE, choose_as_on_a_gpu
from tests.gpu.spies import host_reads

pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("ignore::UserWarning", "ignore::RuntimeWarning"),  # peft's, and padding's NaN
]

SMALL = {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 1}
HOT = {"temperature": 1.3, "max_tokens": 8}


def drawn(logits, *rows):
    return draw(torch.tensor(logits, device=DEVICE), torch.tensor(rows, dtype=torch.float32, device=DEVICE)).tolist()


@pytest.mark.parametrize("seed", range(60))
def test_the_kernel_draws_the_hosts_token(seed):
    choices = [1, 38, 1001, 9000], [0.05, 0.7, 2.0], [0, 1, 5, 100], [0.0, 0.3, 0.9, 1.0], [0.0, 0.0, 0.05, 1.0], [0, 1]
    size, temperature, top_k, top_p, min_p, ties = map(random.Random(seed).choice, choices)
    rng = np.random.default_rng(seed)
    logits, chance = rng.normal(0, 3, size + 5).astype(np.float32), rng.random()
    logits = logits.round() if ties else logits
    logits[1 : size // 2] = -np.inf if seed % 2 else logits[1 : size // 2]
    sampling = SamplingParams(temperature=temperature, top_k=top_k, top_p=top_p, min_p=min_p)
    expected = RowSampler(size).sample(logits[:size], sampling, chance), logits[:size].argmax()
    rows = Draw(size, temperature, top_k * (top_k < size), top_p, min_p, chance), Draw(size, 0, 0, 1, 0, 0)
    assert tuple(drawn(np.stack([logits] * 2), *rows)) == expected


def test_only_a_row_that_is_not_finite_fails():
    logits = np.zeros((4, 100), np.float32)
    logits[0, 70], logits[1, 3], logits[2], logits[3, 99] = np.nan, np.inf, -np.inf, np.nan
    assert drawn(logits, *[Draw(99, 1, 5, 0.9, 0, 1)] * 4) == [-1, -1, -1, 98]


@pytest.fixture(autouse=True)
def on_a_gpu(monkeypatch):
    choose_as_on_a_gpu(monkeypatch)


def quickened(model):
    """The interpreter takes long over attention, which has tests of its own."""
    assert model.selected.runner.name == "packed+triton+graphs+fused"
    if DEVICE == "cpu":
        model.selected.runner._kernel = torch_attention
    return model


def without_overlap(model, *requests):
    """Sampled on the host, a step at a time."""
    runner = model.core.runner
    core = GeneratingCore(runner, HostSampler(model.inputs.vocab_size))
    core._forward = lambda chunks: parity.on_host(runner.forward(chunks))
    return run(replace(model, base=replace(model.base, core=core)), *requests)


def assert_same(ours, theirs):
    assert ours[-1] == theirs[-1] == Ended()
    ours, theirs = (sorted(events[:-1], key=lambda delta: delta.choice) for events in (ours, theirs))
    assert [(d.text, d.finish_reason) for d in ours] == [(d.text, d.finish_reason) for d in theirs]
    for a, b in zip(*([entry for d in deltas for entry in d.logprobs] for deltas in (ours, theirs)), strict=True):
        assert (a.token, a.logprob) == (b.token, pytest.approx(b.logprob, abs=1e-4))
        assert dict(a.top) == pytest.approx(dict(b.top), abs=1e-4)


def test_the_device_samples_what_the_host_samples(tmp_path):
    model = quickened(load(tiny.save(tmp_path, **SMALL), "float32"))
    options = [
        {"temperature": 0},
        {"top_k": 0, "top_p": 1, "max_tokens": 3},
        {"repetition_penalty": 1.8, "presence_penalty": 1, "frequency_penalty": 0.5, "top_k": 3},
        {"logit_bias": {tiny.EOS: 100, 9: 3}, "min_tokens": 4, "n": 2},
    ]
    requests = [ask("hi", seed=seed, **HOT | each) for seed, each in enumerate(options)]
    requests += [replace(requests[2], constraint=Constraint("regex", "[a-f]{3}[0-9]+", "regex"), logprobs=3)]
    requests += [Request(prompts=[tokens(14)], options=HOT | {"seed": 1}, echo=True, logprobs=2)]
    requests += [Request([user("hi")], options=HOT | {"seed": 1}, tools=Tools([{"name": "f"}], required=True))]
    runner = model.core.runner
    runner._shapes = [shape for shape in runner._shapes if shape.group_size == 1]  # padded prompts take long here
    assert isinstance(model.core, OverlappingCore)
    for ours, theirs in zip(run(model, *requests), without_overlap(model, *requests), strict=True):
        assert_same(ours, theirs)


def test_a_step_is_submitted_before_the_last_ones_only_transfer_is_read(tmp_path):
    model = load(tiny.save(tmp_path, **SMALL), "float32")
    options = {"max_tokens": 4, "repetition_penalty": 1.2, "min_tokens": 4, "seed": 0}
    request = Request(prompts=[[7, 8]], options=options, logprobs=1, constraint=Constraint("regex", "[a-z]+", "regex"))
    runner, submit = model.core.runner, model.core.runner.submit
    with host_reads() as events:
        runner.submit = lambda *step: events.append("submit") or submit(*step)
        assert run(model, request)[0][-1] == Ended()
    assert events == ["submit", "tolist"] * 3 + ["tolist"]

    with host_reads() as events:  # the spy does notice another
        bool(torch.ones(1, device=DEVICE)), torch.ones(2)[torch.ones(2) > 0]
    assert events == ["__bool__", "__getitem__"]


@pytest.mark.parametrize("family", ["llama", "phi4-mini"])
def test_overlap_survives_arrivals_hang_ups_preemption_and_a_rope_boundary(tmp_path, family):
    shape = SMALL if family == "llama" else {"num_hidden_layers": 1}
    roomy = quickened(load(folder := tiny.save(tmp_path, family, **shape), "float32"))
    model = quickened(load(folder, "float32", kv_bytes=roomy.selected.runner.kv_bytes_per_token * 16 * 5))
    lengths = (tiny.BOUNDARY - 2, 14, 13, 3)
    requests = [Request(prompts=[tokens(n, n)], options=HOT | {"seed": n, "ignore_eos": True}) for n in lengths]
    jobs = list(map(model.processor.prepare, requests))
    for job in jobs:
        model.core.add(job)
        model.core.step()
    model.core.step()
    model.core.end(jobs[1], Ended(cancelled=True))
    events = drain(model)
    assert model.core.scheduler.pool.available == model.core.scheduler.pool.count == 5
    assert events[jobs.pop(1)][-1].cancelled
    for job, theirs in zip(jobs, without_overlap(roomy, requests[0], *requests[2:]), strict=True):
        assert_same(events[job], theirs)


def test_a_juliagpt_slides_and_keeps_its_head_bias(tmp_path):
    from safetensors.numpy import save_file

    folder = tiny.save(tmp_path, "gpt2", num_hidden_layers=1, max_position_embeddings=6, juliagpt={"lowercase": False})
    save_file({"bias": np.linspace(-3, 3, tiny.VOCAB, dtype=np.float32)}, folder / "head_bias.safetensors")
    model, request = quickened(load(folder)), Request(prompts=[[7, 8, 9]], options={"max_tokens": 6, "seed": 1})
    assert_same(run(model, request)[0], without_overlap(model, request)[0])


def with_adapters(tmp_path, family, settings, **shape):
    """The base, and for each adapter its model and peft's."""
    adapters = pytest.importorskip("tests.adapters", reason="it needs peft")
    base = load(folder := tiny.save(tmp_path / "base", family, **shape), "float32")
    pairs = []
    for seed, lora in enumerate(settings):
        reference = adapters.save(own := tmp_path / str(seed), folder, seed, **lora)
        files = tuple(own.glob("tokenizer*"))
        adapter = Adapter(AdapterFolders(own, folder, files), base.plan)
        pairs.append((load_model(base.plan, ModelSpec("adapter", ""), adapter, [base.base]), reference))
    return quickened(base), pairs


@pytest.mark.parametrize("family", ["llama-biased", "gemma4", "gpt2", "granite", "phi3"])
def test_adapters_share_a_step_with_their_base_and_equal_peft(tmp_path, family):
    ends = ["wte" if family == "gpt2" else "embed_tokens", "lm_head"]
    settings = [{"use_dora": True, "r": 17}, {"target_modules": ends}]
    if family != "gemma4":  # whose per-layer table would have to grow too
        settings += [
            {"added": ["<rice>"], "modules_to_save": ends, "bias": "all" if family == "llama-biased" else "none"}
        ]
    base, pairs = with_adapters(tmp_path, family, settings, **{} if family == "gemma4" else {"num_hidden_layers": 1})
    pairs.insert(1, (base, tiny.model(family, **{} if family == "gemma4" else {"num_hidden_layers": 1})))
    texts = [[9, model.inputs.vocab_size - 1, 200] for model, _ in pairs]
    runner = base.selected.runner
    runner._shapes = [shape for shape in runner._shapes if shape.group_size == 1]
    for start, stop in ((0, 2), (2, 3)):
        attached = (model.inputs.adapter for model, _ in pairs)
        chunks = [
            Chunk(sequence_id=i, tokens=texts[i][start:stop], start=start, blocks=[i], outputs=1, adapter=each)
            for i, each in enumerate(attached)
        ]
        for row, text, (model, reference) in zip(parity.on_host(runner.forward(chunks)), texts, pairs, strict=True):
            assert model.core is base.core
            expected = hf_logits(reference, text[:stop], 1, widen=False)
            assert parity.relative_error(row[: expected.shape[1]], expected) < 1e-4


@pytest.mark.parametrize("lora", [{}, {"added": ["<rice>"], "modules_to_save": ["embed_tokens", "lm_head"]}], ids=str)
def test_an_adapter_generates_what_it_does_without_overlap(tmp_path, lora):
    _, [(model, _)] = with_adapters(tmp_path, "llama", [lora], **SMALL)
    favourite = {model.inputs.vocab_size - 1: 5}
    request = Request(prompts=[[7, 8]], options={"max_tokens": 4, "seed": 1, "logit_bias": favourite}, logprobs=2)
    assert_same(run(model, request)[0], without_overlap(model, request)[0])


@pytest.mark.parametrize("family", ["modernbert", "mpnet"])
def test_an_encoder_whose_attention_the_kernel_lacks_is_left_to_transformers(tmp_path, family):
    selected = load(folders.transformer(tmp_path, family), "float32").selected
    assert selected.runner.name == "plain"
    assert "no relative bias and no window that looks both ways" in selected.reason


@pytest.mark.parametrize(
    ("family", "labels"),
    [("bert", 0), ("bert", 3), ("xlm-roberta", 1), ("qwen3", 3), ("nomic_bert", 0), ("distilbert", 3)],
)
def test_encoders_and_score_heads_give_the_vectors_of_the_cpu(tmp_path, monkeypatch, family, labels):
    sizes = {"hidden_size": 36, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 50}
    sizes |= {"vocab_size": tiny.VOCAB, "pad_token_id": tiny.PAD, "num_labels": labels or 2}
    sizes |= {"hidden_dim": 50} if family == "distilbert" else {}
    config = tiny.config(family, **sizes) if family in tiny.DENSE else AutoConfig.for_model(family, **sizes)
    shape = AutoModelForSequenceClassification if labels else AutoModel
    tiny.scramble(shape.from_config(config)).save_pretrained(tmp_path)
    words = tiny.tokenizer()
    words.model_input_names = ["input_ids", *["token_type_ids"] * (family == "bert")]
    words.save_pretrained(tmp_path)

    def vectors(model):
        job = model.processor.prepare(PoolingRequest(model.kind, [("a<pad>b", "c" * 20), "de"]))
        model.core.add(job)
        return model.selected.runner.name, np.array([delta.vector for delta in drain(model)[job][:-1]])

    name, ours = vectors(load(tmp_path, "float32"))
    monkeypatch.undo()
    on_cpu = vectors(load_model(plan_load(tmp_path, RunnerOptions(use_gpu=False)), ModelSpec("cpu", "")))
    assert (name, on_cpu[0]) == ("packed+triton+graphs+fused", "fused")
    assert np.abs(ours - on_cpu[1]).max() < 1e-4
