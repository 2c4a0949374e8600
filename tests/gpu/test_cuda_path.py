"""The GPU path. Without a GPU it runs on the CPU, in Triton's interpreter. It needs no BentoML and no network."""

import os
import subprocess
import sys
import weakref
from collections import Counter
from dataclasses import replace

import pytest
import torch

from kobento.runners.base import Chunk, RunnerOptions, UnsuitableRunner
from kobento.runners.hf import packed
from kobento.runners.hf.device_batch import StepShape
from kobento.runners.loading.plan import plan_load
from kobento.runners.selection import parity, select
from kobento.runners.selection.reference import hf_logits
from tests import tiny
from tests.runners.test_families import among_others, choose, tokens
from tests.support import ROOT, TOLERANCES, answer, ask, load, run

pytest.importorskip("triton", reason="Triton is for Linux only")

from kobento.engine.generation.overlapping import OverlappingCore
from kobento.runners.cuda import cards
from kobento.runners.cuda.graphs import shapes_for
from kobento.runners.cuda.runner import CudaRunner, FusedCudaRunner
from tests.gpu.models import DEVICE, choose_as_on_a_gpu, torch_model
from tests.gpu.spies import launches

pytestmark = pytest.mark.slow

OPTIONS = RunnerOptions(kv_bytes=1 << 24, gpu_kv_fraction=0.01)
needs_cuda = [pytest.mark.cuda, pytest.mark.skipif(DEVICE == "cpu", reason="there is no GPU")]
NARROW = [torch.float16, pytest.param(torch.bfloat16, marks=needs_cuda)]  # the interpreter has no bfloat16


def build(family, *, fused, dtype=torch.float32, graphs=True, **changes):
    hf_model = tiny.model(family, **changes)
    hf_model.set_attn_implementation("eager")
    shape = FusedCudaRunner if fused else CudaRunner
    return hf_model, shape(torch_model(family, fused, dtype, **changes), 640, OPTIONS, DEVICE, graphs=graphs)


def error(runner, hf_model, ids, last):
    return parity.relative_error(parity.runner_logits(runner, ids, last), hf_logits(hf_model, ids, last, widen=False))


@pytest.mark.parametrize("family", tiny.DENSE)
def test_the_fused_decoder_matches_the_hf_class(family):
    hf_model, runner = build(family, fused=True)
    assert error(runner, hf_model, tokens(tiny.WINDOW + 11), 3) < 1e-4


@pytest.mark.parametrize("family", tiny.HYBRID | tiny.EXPERTS)
def test_it_leaves_hybrids_and_experts_to_transformers(family):
    with pytest.raises(UnsuitableRunner, match="no experts or recurrent layers on a GPU"):
        build(family, fused=True)


def test_the_fused_decoder_gates_whole_heads():
    hf_model, runner = build("lfm3", fused=True, layer_types=["sliding_attention", "full_attention", "full_attention"])
    assert error(runner, hf_model, tokens(tiny.WINDOW + 3), 2) < 1e-4


def test_the_fused_decoder_takes_longropes_frequencies_for_each_row():
    hf_model, runner = build("phi4-mini", fused=True)
    for length in (tiny.BOUNDARY, tiny.BOUNDARY + 1):
        assert error(runner, hf_model, tokens(length), 2) < 1e-4


@pytest.mark.parametrize("family", ["olmo", "gpt_neox", "phi3", "gemma2", "gemma4", "opt-350m", "gpt_oss"])
def test_triton_attention_in_a_hf_class(family):
    hf_model, runner = build(family, fused=False, graphs=False)
    reference = hf_logits(hf_model, tokens(80), 80, widen=False)
    assert parity.relative_error(among_others(runner, tokens(80), 1), reference) < 1e-4


@pytest.mark.parametrize("dtype", NARROW, ids=str)
@pytest.mark.parametrize("fused", [False, True])
def test_sixteen_bits(dtype, fused):
    hf_model, runner = build("qwen3", fused=fused, dtype=dtype)
    assert error(runner, hf_model, tokens(19), 3) < TOLERANCES[str(dtype).removeprefix("torch.")]


@pytest.mark.parametrize("fused", [False, True])
def test_decode_steps_of_every_size_with_padding_and_reused_blocks(fused):
    small = {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 1, "sliding_window": None}
    hf_model, runner = build("mistral", fused=fused, **small)
    if DEVICE == "cpu" and not fused:
        runner._kernel = packed.torch_attention  # quick enough for every count
    counts = range(runner.limits.sequences, 0, -1) if DEVICE == "cuda" or not fused else (1, 3, 9)
    prefix = tokens(16)
    runner.forward(
        [Chunk(sequence_id=0, tokens=prefix, start=0, blocks=[0], outputs=0)]
    )  # a padding row must not touch block 0
    for count in counts:
        texts = [tokens(2, seed=100 * count + index) for index in range(count)]
        for step in range(2):
            logits = runner.forward(
                [
                    Chunk(sequence_id=i, tokens=[text[step]], start=16 + step, blocks=[0, count - i], outputs=1)
                    for i, text in enumerate(texts)
                ]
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
    choose_as_on_a_gpu(monkeypatch)
    if broken:
        monkeypatch.setattr("kobento.runners.cuda.runner.Graphs", None)
    chosen = choose(tiny.save(tmp_path), OPTIONS)
    assert chosen.runner.name == ("packed+triton" if broken else "packed+triton+graphs+fused")
    assert ("not packed+triton+graphs, as TypeError" in chosen.reason) == broken


@pytest.mark.cuda
@pytest.mark.skipif(DEVICE == "cpu", reason="there is no GPU")
def test_a_model_goes_to_the_gpu_without_any_setting(tmp_path):
    model = load(tiny.save(tmp_path))
    assert (model.facts()["device"], model.facts()["dtype"]) == ("cuda", "torch.bfloat16")
    assert isinstance(model.core, OverlappingCore)
    request = ask("hi", seed=1, max_tokens=20)
    assert answer(model, request) == answer(model, request)


def test_the_kernels_compile_for_a_t4_an_a10_and_an_h100():
    """A T4 has no bfloat16."""
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", "tests.gpu.compile_kernels"]
    compilers = [
        subprocess.Popen([*command, *card.split()], cwd=ROOT, env=environment, stdout=subprocess.PIPE, text=True)
        for card in ("75 float16 float32", "86 bfloat16", "90 bfloat16")
    ]
    kernels = "_attend _merge _normalise _rope_and_store_kv _activate _multiply _shrink _expand _summarise _draw"
    for compiler, printed in [(compiler, compiler.communicate()[0]) for compiler in compilers]:
        assert (compiler.returncode, set(printed.split())) == (0, set(kernels.split()))


@pytest.mark.parametrize(("asked", "dtype"), [("auto", "float32"), ("float16", "float16")])
def test_a_card_without_bfloat16_takes_the_fastest_path(asked, dtype, tmp_path, monkeypatch):
    folder = tiny.save(tmp_path, dtype=torch.bfloat16)
    with monkeypatch.context() as t4:
        t4.setattr("kobento.runners.loading.plan._default_device", lambda _: "cuda")
        t4.setattr(torch.cuda, "is_bf16_supported", lambda including_emulation: including_emulation)
        plan = plan_load(folder, replace(OPTIONS, weights=asked))
    plan = replace(plan, device=DEVICE)
    choose_as_on_a_gpu(monkeypatch)
    chosen = select.select_runner(plan, 64)
    assert (chosen.runner.name, chosen.precision) == ("packed+triton+graphs+fused", dtype)


def test_a_card_has_limits_of_its_own(monkeypatch):
    def limits(gigabytes):
        monkeypatch.setattr(torch.cuda, "mem_get_info", lambda: (0, gigabytes << 30))
        return packed.limits_on("cuda")

    assert [(limits(size).tokens, limits(size).sequences) for size in (80, 15)] == [(4096, 256), (2048, 128)]
    shapes = shapes_for(limits(80))
    for step in (StepShape(256, 256, 256, 1), StepShape(37, 1, 1, 64), StepShape(1000, 256, 255 + 12, 64)):
        assert any(shape.holds(step) for shape in shapes)


@pytest.mark.parametrize("family", ["mistral", "gpt_oss"])
def test_a_long_context_is_split_over_the_card(family, monkeypatch):
    """One family has a window, and the other sinks. Some of the shares have no keys."""
    hf_model, runner = build(family, fused=family == "mistral", num_hidden_layers=2, sliding_window=100)
    ids = tokens(150)
    runner.forward([Chunk(sequence_id=0, tokens=ids[:-1], start=0, blocks=list(range(10)), outputs=0)])
    monkeypatch.setattr(cards, "card_of", lambda _: cards.Card(16, 64 << 10))
    with launches() as launched:
        logits = parity.on_host(
            runner.forward([Chunk(sequence_id=0, tokens=ids[-1:], start=149, blocks=list(range(10)), outputs=1)])
        )
    assert parity.relative_error(logits, hf_logits(hf_model, ids, 1, widen=False)) < 1e-4
    assert DEVICE == "cuda" or launched.count("_merge") == 2  # a graph's replay launches nothing from Python


def test_one_stream_takes_seven_launches_a_layer(monkeypatch):
    monkeypatch.setattr(cards, "card_of", lambda _: cards.Card(4, 64 << 10))

    def launched_by(layers):
        _, runner = build("llama", fused=True, graphs=False, num_hidden_layers=layers)
        runner.forward([Chunk(sequence_id=0, tokens=[5], start=0, blocks=[0], outputs=1)])
        with launches() as launched:
            runner.forward([Chunk(sequence_id=0, tokens=[5], start=1, blocks=[0], outputs=1)])
        return Counter(launched)

    assert launched_by(2) - launched_by(1) == {"_multiply": 4, "_rope_and_store_kv": 1, "_attend": 1, "_merge": 1}


def test_gemma_4s_per_layer_table_stays_on_the_host():
    hf_model, runner = build("gemma4", fused=True)
    assert error(runner, hf_model, tokens(3), 1) < 1e-4
    assert runner._model.config.embedding.per_layer.table.shape not in [
        t.shape for t in runner._model._tensors.values()
    ]
    assert (
        runner.submit(
            [Chunk(sequence_id=0, tokens=[0], start=3, blocks=[0], outputs=1)], torch.tensor([5], device=DEVICE)
        )
        is None
    )
