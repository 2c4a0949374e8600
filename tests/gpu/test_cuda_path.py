"""The GPU path. Without a GPU it runs on the CPU, in Triton's interpreter. It needs no BentoML and no network."""

import copy
import os
import subprocess
import sys
import weakref
from dataclasses import replace

import pytest
import torch

from kobento.engine.requests import Constraint, Request, Tools
from kobento.engine.sampler.device import DeviceSampler
from kobento.engine.sampler.host import HostSampler
from kobento.runners import parity, select
from kobento.runners.base import Chunk, RunnerOptions, UnsuitableRunner
from kobento.runners.hf import packed
from tests import tiny
from tests.runners.test_families import among_others, choose, tokens
from tests.support import ROOT, answer, ask, load, run, user

pytest.importorskip("triton", reason="Triton is for Linux only")

from kobento.runners.cuda.graphs import SIZES
from kobento.runners.cuda.runner import CudaRunner
from tests.gpu.models import torch_model

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
OPTIONS = RunnerOptions(kv_bytes=1 << 24, gpu_kv_fraction=0.01)
needs_cuda = [pytest.mark.cuda, pytest.mark.skipif(DEVICE == "cpu", reason="there is no GPU")]
NARROW = [torch.float16, pytest.param(torch.bfloat16, marks=needs_cuda)]  # the interpreter has no bfloat16


def build(family, *, fused, dtype=torch.float32, graphs=True, **changes):
    hf_model = tiny.model(family, **changes)
    hf_model.set_attn_implementation("eager")
    return hf_model, CudaRunner(torch_model(family, fused, dtype, **changes), 640, OPTIONS, DEVICE, graphs=graphs)


def error(runner, hf_model, ids, last):
    return parity.relative_error(
        parity.runner_logits(runner, ids, last), parity.hf_logits(hf_model, ids, last, widen=False)
    )


@pytest.mark.parametrize("family", tiny.DENSE)
def test_the_fused_decoder_matches_the_hf_class(family):
    hf_model, runner = build(family, fused=True)
    assert error(runner, hf_model, tokens(tiny.WINDOW + 11), 3) < 1e-4


@pytest.mark.parametrize("family", tiny.HYBRID | tiny.EXPERTS)
def test_it_leaves_hybrids_and_experts_to_transformers(family):
    with pytest.raises(UnsuitableRunner, match="no experts or recurrent layers on a GPU"):
        build(family, fused=True)


def test_the_fused_decoder_takes_longropes_frequencies_for_each_row():
    hf_model, runner = build("phi4-mini", fused=True)
    for length in (tiny.BOUNDARY, tiny.BOUNDARY + 1):
        assert error(runner, hf_model, tokens(length), 2) < 1e-4


@pytest.mark.parametrize("family", ["olmo", "gpt_neox", "phi3", "gemma2", "gemma4", "opt-350m", "gpt_oss"])
def test_triton_attention_in_a_hf_class(family):
    hf_model, runner = build(family, fused=False, graphs=False)
    reference = parity.hf_logits(hf_model, tokens(80), 80, widen=False)
    assert parity.relative_error(among_others(runner, tokens(80), 1), reference) < 1e-4


@pytest.mark.parametrize("dtype", NARROW, ids=str)
@pytest.mark.parametrize("fused", [False, True])
def test_sixteen_bits(dtype, fused):
    hf_model, runner = build("qwen3", fused=fused, dtype=dtype)
    assert error(runner, hf_model, tokens(19), 3) < parity.TOLERANCES[str(dtype).removeprefix("torch.")]


@pytest.mark.parametrize("fused", [False, True])
def test_decode_steps_of_every_size_with_padding_and_reused_blocks(fused):
    small = {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 1, "sliding_window": None}
    hf_model, runner = build("mistral", fused=fused, **small)
    if DEVICE == "cpu" and not fused:
        runner._kernel = packed.torch_attention  # quick enough for every count
    counts = range(SIZES[-1], 0, -1) if DEVICE == "cuda" or not fused else (1, 3, 9)
    prefix = tokens(16)
    runner.forward([Chunk(0, prefix, 0, [0], 0)])  # a padding row must not touch block 0
    for count in counts:
        texts = [tokens(2, seed=100 * count + index) for index in range(count)]
        for step in range(2):
            logits = runner.forward(
                [Chunk(i, [text[step]], 16 + step, [0, count - i], 1) for i, text in enumerate(texts)]
            )
        expected = hf_model(torch.tensor([prefix + text for text in texts])).logits[:, -1].detach().numpy()
        assert parity.relative_error(parity.on_host(logits), expected) < 1e-4


@pytest.mark.parametrize("fused", [False, True])
def test_a_dropped_runner_is_freed_without_a_collection(fused):
    hf_model, runner = build("llama", fused=fused)
    error(runner, hf_model, tokens(5), 2)
    dropped = weakref.ref(runner), weakref.ref(runner._model)
    del runner
    assert [reference() for reference in dropped] == [None, None]


def test_a_parked_runner_returns():
    hf_model, runner = build("llama", fused=True)
    before = error(runner, hf_model, tokens(5), 2)
    runner.park()
    assert ({t.device.type for t in runner._model._tensors.values()}, runner._pages, runner._stacks) == (
        {"cpu"},
        {},
        [],
    )
    assert error(runner, hf_model, tokens(5), 2) == before < 1e-4


def test_the_device_samples_what_the_host_samples_with_one_transfer_a_step(tmp_path, monkeypatch):
    model, hot = load(tiny.save(tmp_path, "olmo"), "float32"), {"temperature": 1.3, "max_tokens": 12}
    settings = [
        {"temperature": 0},
        {"top_k": 0, "top_p": 1},
        {"top_k": 5, "top_p": 0.7},
        {"top_k": 0, "top_p": 0.5, "min_p": 0.3},
        {"repetition_penalty": 1.8, "presence_penalty": 1, "frequency_penalty": 0.5, "top_k": 3},
        {"logit_bias": {tiny.EOS: 100, 9: 3}, "min_tokens": 4, "n": 2},
    ]
    requests = [ask("hi", seed=seed, **hot | options) for seed, options in enumerate(settings)]
    requests += [replace(requests[1], constraint=Constraint("regex", "[a-f]{3}[0-9]+", "regex"), logprobs=3)]
    requests += [Request([user("hi")], options=hot | {"seed": 1}, tools=Tools([{"name": "f"}], required=True))]
    requests += [Request(prompts=[tokens(30)], options=hot | {"seed": 1}, echo=True, logprobs=2)]
    forward, tolist, counts = model.core.runner.forward, torch.Tensor.tolist, {"steps": 0, "transfers": 0}

    def on_device(chunks):
        counts["steps"] += any(chunk.outputs for chunk in chunks)
        return torch.as_tensor(forward(chunks), device=DEVICE)

    def counted(tensor):
        counts["transfers"] += tensor.dtype == torch.float64
        return tolist(tensor)

    model.core.sampler, model.core.runner.forward = (
        HostSampler(model.inputs.vocab_size),
        lambda c: parity.on_host(forward(c)),
    )
    by_host = run(model, *requests)
    model.core.sampler, model.core.runner.forward = DeviceSampler(model.inputs.vocab_size), on_device
    monkeypatch.setattr(torch.Tensor, "tolist", counted)
    for ours, theirs in zip(run(model, *requests), by_host, strict=True):
        assert [(d.text, d.finish_reason) for d in ours[:-1]] == [(d.text, d.finish_reason) for d in theirs[:-1]]
        for a, b in zip(
            *([entry for d in events[:-1] for entry in d.logprobs] for events in (ours, theirs)), strict=True
        ):
            assert (a.token, a.logprob, dict(a.top)) == (
                b.token,
                pytest.approx(b.logprob, abs=1e-4),
                pytest.approx(dict(b.top), abs=1e-4),
            )
    assert counts["steps"] == counts["transfers"]


def test_running_out_of_memory_fails_a_request_and_a_broken_context_fails_the_engine(tmp_path, monkeypatch):
    model = load(tiny.save(tmp_path, "olmo"))

    def failing(error):
        def fail(*_):
            raise error

        return fail

    with monkeypatch.context() as patch:
        patch.setattr(model.core.runner, "forward", failing(torch.OutOfMemoryError()))
        assert run(model, ask("hi"))[0][-1].error
    assert isinstance(answer(model, ask("hi", max_tokens=2)), str)
    monkeypatch.setattr(model.core.runner, "forward", failing(RuntimeError("an illegal memory access")))
    monkeypatch.setattr(model.core.runner, "device", "cuda")
    monkeypatch.setattr(torch.cuda, "synchronize", failing(RuntimeError("the context is broken")))
    with pytest.raises(RuntimeError, match="context is broken"):
        run(model, ask("hi"))


def test_the_pool_is_a_fair_share_of_the_free_memory(monkeypatch):
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda: (600, 1000))
    assert [packed._kv_budget(RunnerOptions(gpu_kv_fraction=0.5, models=n), "cuda") for n in (1, 4)] == [300, 125]


@pytest.mark.parametrize("broken", [False, True])
def test_the_fastest_path_that_passes_the_check_is_taken(broken, tmp_path, monkeypatch):
    candidates = select._candidates

    def of_a_gpu(checkpoint, context):
        pretended = copy.copy(checkpoint)
        pretended.device = "cuda"
        for candidate in candidates(pretended, context):
            candidate.build.keywords["device"] = DEVICE
            yield candidate

    monkeypatch.setattr(select, "_candidates", of_a_gpu)
    if broken:
        monkeypatch.setattr("kobento.runners.cuda.runner.DecodeSteps", None)
    chosen = choose(tiny.save(tmp_path), OPTIONS)
    assert chosen.runner.name == ("packed+triton" if broken else "packed+triton+graphs+fused")
    assert ("not packed+triton+graphs, as TypeError" in chosen.reason) == broken


@pytest.mark.cuda
@pytest.mark.skipif(DEVICE == "cpu", reason="there is no GPU")
def test_a_model_goes_to_the_gpu_without_any_setting(tmp_path):
    model = load(tiny.save(tmp_path))
    assert (model.facts()["device"], model.facts()["dtype"]) == ("cuda", "torch.bfloat16")
    assert isinstance(model.core.sampler, DeviceSampler)
    request = ask("hi", seed=1, max_tokens=20)
    assert answer(model, request) == answer(model, request)


def test_the_kernels_compile_for_an_h100():
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", "tests.gpu.compile_for_sm90"]
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr[-3000:]
    assert set(done.stdout.split()) == {"_attend", "_add_and_normalize", "_rope_and_store_kv", "_activate"}
