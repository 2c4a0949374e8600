"""Files that llama.cpp's converter and quantiser wrote give the logits of the models that they were made from."""

import gguf
import numpy as np
import pytest

from kobento.runners.base import RunnerOptions
from kobento.runners.cpu.operations import BY_ROW
from kobento.runners.cpu.ops.matmul import Embed
from kobento.runners.cpu.packing.repack import Layout, pack_all
from kobento.runners.gguf.settings import ARCHITECTURES
from kobento.runners.loading.plan import plan_load
from kobento.runners.native.entry_points import python_function
from kobento.runners.native.memory import Rows, Struct
from kobento.runners.selection import parity
from kobento.runners.selection.reference import hf_logits
from kobento.runners.selection.select import select_runner
from kobento.runners.selection.streamed import hf_model_of
from tests.gguf.stored import CASES, FILES, PROBE, QUANTISED
from tests.runners.test_families import among_others, cases, whole

ORIGINAL = np.load(FILES / "logits.npz")


def opened(name, weights="auto"):
    file = FILES / f"{name}.gguf" if name != "split" else min(FILES.glob("split-*"))
    return plan_load(file, RunnerOptions(weights, threads=2, kv_bytes=1 << 24, use_gpu=False))


def served(name, weights="auto"):
    choice = select_runner(plan := opened(name, weights), plan.context)
    assert choice.runner.name == "fused", choice.reason
    return choice


def error(name, weights):
    return parity.median_error(parity.runner_logits(served(name, weights).runner, PROBE), ORIGINAL[name])


def test_every_architecture_has_a_file():
    with_files = {opened(name).checkpoint.model_type for name in (*CASES, "bert", "nomic-bert")}
    assert with_files == {model_type for model_type, _ in ARCHITECTURES.values()}


@pytest.mark.parametrize("name", cases(CASES))
def test_a_converted_model_has_the_logits_of_its_original(name):
    logits = parity.runner_logits(served(name, "float32").runner, PROBE)
    assert parity.relative_error(logits, ORIGINAL[name]) < 1e-4
    assert error(name, "auto") < 0.03


@pytest.mark.parametrize("name", ["llama3", "gpt2", "gpt_neox", "gemma4", "granitemoe", "lfm2", "joined"])
def test_the_class_that_a_fallback_runs_has_them_too(name):
    model = hf_model_of(opened(name), streamed=False)
    assert not any(tensor.is_meta for tensor in (*model.parameters(), *model.buffers()))
    assert parity.relative_error(hf_logits(model, PROBE), ORIGINAL[name]) < 1e-4


@pytest.mark.parametrize("name", QUANTISED)
@pytest.mark.every_cpu
def test_a_quantised_model_has_the_logits_of_its_files_values_in_any_batch(name):
    runner = served(name).runner
    exact = hf_logits(hf_model_of(opened(name), streamed=True), PROBE)
    # A random delta layer magnifies any rounding. A tensor in the wrong order gives an error of about 1.
    kernels, quantising = {"k-quants": (0.04, 0.5), "blocks-of-32": (0.04, 0.3), "q8_0-hybrid": (0.15, 0.2)}.get(
        name, (0.04, 0.05)
    )
    assert parity.median_error(parity.runner_logits(runner, PROBE), exact) < kernels
    assert parity.median_error(exact, ORIGINAL[name]) < quantising
    assert np.array_equal(among_others(runner, PROBE, 0), whole(runner, PROBE))


def read_columns(matrix, target):
    op = Struct(Embed(matrix, Rows(target, target.shape[1]), np.arange(len(target)), accumulate=False))
    for row in range(len(target)):
        python_function(BY_ROW[Embed], release_gil=False)(op.address, None, row)


@pytest.mark.every_cpu
def test_the_packed_weights_are_the_files_own_up_to_the_rounding_of_their_scales():
    seen = set()
    for name in ("k-quants", "blocks-of-32", "f16"):
        plan = opened(name)
        source = plan.description.weights
        for weight, storage in plan.storage.items():
            seen.add(kind := source.tensors[weight.name].dtype)
            layout = Layout((weight,), storage)
            matrix = pack_all([layout], source, "float32", lambda *_: None)[layout]
            packed = np.zeros((weight.shape[0], layout.inputs), np.float32)
            read_columns(matrix, packed)
            stored = source[weight].astype(np.float32)
            worst = (np.abs(packed[:, : weight.shape[1]] - stored).max(1) / np.abs(stored).max(1)).max()
            assert worst < {"F16": 1e-9, "IQ4_NL": 4e-3, "Q2_K": 2e-2, "Q3_K": 6e-3}.get(kind, 6e-4), kind
    assert seen == {"F16", "IQ4_NL", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0", *(f"Q{bits}_K" for bits in range(2, 7))}


def test_it_takes_about_the_files_size():
    stored = sum(tensor.n_bytes for tensor in gguf.GGUFReader(FILES / "k-quants.gguf").tensors)
    assert stored <= opened("k-quants").weight_bytes() < 1.12 * stored


@pytest.mark.parametrize(
    ("name", "weights", "precision", "note"),
    [
        ("f32", "auto", "float32", ""),
        pytest.param("f16", "auto", "gguf", "", marks=pytest.mark.every_cpu),
        ("llama", "int4", "int4", ""),
        ("k-quants", "auto", "gguf", ""),
        ("k-quants", "int8", "gguf", "It is quantised already, so it stays Q4_K_M and not int8."),
        ("k-quants", "float32", "float32", "Its Q4_K_M weights are widened to float32"),
        ("blocks-of-32", "auto", "gguf", "Its IQ4_NL tensors are widened to bfloat16"),
    ],
)
def test_nothing_is_quantised_twice_or_widened_in_silence(name, weights, precision, note):
    notes = " ".join(opened(name, weights).notes)
    assert (served(name, weights).precision, bool(notes)) == (precision, bool(note))
    assert note in notes
