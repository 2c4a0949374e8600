"""The slow work of a first load: the processes that do it, and what the cache or a Bento keeps of it."""

import os
import shutil
import signal
import subprocess
import sys
import threading
from dataclasses import replace
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch

from benchmarks.memory import anonymous_megabytes, peak_of
from benchmarks.models import SMOLLM2, hub_folder
from benchmarks.starting import in_a_box
from kobento.bundle import PACKAGE
from kobento.engine.models import loading
from kobento.engine.models.memory import MemoryBudget
from kobento.engine.specs import ModelSpec
from kobento.errors import ModelError
from kobento.runners.base import RunnerOptions
from kobento.runners.cpu import ahead
from kobento.runners.cpu.packing import repack
from kobento.runners.cpu.runner import FusedRunner
from kobento.runners.loading import model_cache
from kobento.runners.loading.plan import plan_load
from kobento.runners.native import code_cache, entry_points, target
from kobento.runners.native.entry_points import EntryPoint
from kobento.runners.native.logits import FORBID
from kobento.runners.processes import child_process
from kobento.runners.selection import findings, first_load
from kobento.runners.selection.select import select_runner
from tests import kernels, tiny
from tests.runners.test_families import tokens, whole
from tests.server.process import until

OPTIONS = RunnerOptions(threads=2, kv_bytes=1 << 24, use_gpu=False)


def python(script, *arguments, cwd=None, **environment):
    command = [sys.executable, "-c", script, *map(str, arguments)]
    done = subprocess.run(command, cwd=cwd, env=os.environ | environment, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr[-3000:]
    return done.stdout


@pytest.mark.slow
def test_a_first_start_compiles_only_its_formats_and_keeps_no_compiler_and_no_torch(tmp_path):
    script = """
import sys, psutil, kobento
print(kobento.LLM(sys.argv[1]).generate("the", max_tokens=2, ignore_eos=True)[0].finish_reason)
print([name for name in ("torch", "numba") if name in sys.modules])
print(psutil.wait_procs(psutil.Process().children(), timeout=60)[1])
"""
    folder = tiny.save(tmp_path / "m")
    assert python(script, folder, XDG_CACHE_HOME=str(tmp_path)).split() == ["length", "[]", "[]"]
    compiled = [file.name.partition("-")[0] for file in tmp_path.glob("kobento/kernels/*/*.o")]
    assert [name for name in compiled if "tile" in name] == ["vector_tile"]  # float32, for weights and keys alike
    assert {"matmul", "attend"} < set(compiled)
    assert {"route", "delta_rule", "shrink", "quantise"}.isdisjoint(compiled)


@pytest.mark.slow
def test_smollm2_starts_from_nothing_and_fills_its_cache_within_one_gigabyte():
    figures = in_a_box(SMOLLM2, 1024)
    assert figures["positions in the KV cache"] >= 8192
    assert figures["its peak, MB"] < 700
    assert figures["with the weights, MB"] < 1024


def test_only_an_edit_to_the_code_that_a_kernel_can_use_compiles_it_again(tmp_path):
    shutil.copytree(PACKAGE, tmp_path / "kobento", ignore=shutil.ignore_patterns("__pycache__"))
    script = """
from pathlib import Path
from kobento.runners.native.code_cache import file_in
for name in ("rowwise", "matmul"):
    print(file_in(Path(), name, f"kobento.runners.cpu.ops.{name}").name)
"""

    def files_after(file, old, new):
        source = tmp_path / "kobento" / "runners" / file
        assert old in source.read_text()
        source.write_text(source.read_text().replace(old, new, 1))
        return np.array(python(script, cwd=tmp_path, PYTHONPATH="", PYTHONDONTWRITEBYTECODE="1").split())

    first = files_after("native/simd.py", "import math", "import math")
    assert list(files_after("native/simd.py", "import math", "# A comment.\n\nimport math") == first) == [True, True]
    assert list(files_after("cpu/ops/rowwise.py", "Applies RoPE", "Turns by RoPE") == first) == [True, True]
    second = files_after("cpu/ops/activations.py", "0.044715", "0.044716")
    assert list(second == first) == [True, False]
    assert list(files_after("native/simd.py", "355 / 512", "354 / 512") == second) == [False, False]


def test_a_kernel_is_compiled_after_a_ctrl_c_and_for_this_processs_instruction_set(monkeypatch):
    def interrupted(*_):
        raise KeyboardInterrupt

    compilations = entry_points._Compilations()
    monkeypatch.setattr(code_cache, "read", interrupted)
    with pytest.raises(KeyboardInterrupt):
        compilations.start([FORBID], threads=1)
    monkeypatch.setattr(code_cache, "read", lambda *_: None)
    monkeypatch.setenv(target.OVERRIDE, "one that a child would fail on")
    (file,) = compilations.start([FORBID], threads=1)
    assert entry_points.SYMBOL.encode() in file.result(timeout=120)


def test_a_kernel_is_not_compiled_from_another_version_than_the_one_that_runs(monkeypatch):
    monkeypatch.setattr(code_cache, "_library_versions", lambda: ("before an upgrade",))
    with pytest.raises(ModelError, match="upgraded since this process started"):
        int(EntryPoint(kernels.doubled))


def test_a_child_ends_in_the_middle_of_a_call_if_its_parent_is_killed():
    script = "from kobento.runners.processes import Child\nchild = Child()\n"
    script += "print(child.call('os:getpid'), flush=True)\nchild.call('time:sleep', 600)"
    with subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE) as parent:
        child = psutil.Process(int(parent.stdout.readline()))
        parent.kill()
    until(lambda: not child.is_running() or child.status() == psutil.STATUS_ZOMBIE)


def test_a_box_of_one_gigabyte_has_one_child_at_a_time_even_if_two_threads_ask_first():
    script = """
import threading, time
from kobento import machine
machine.usable_megabytes = lambda: time.sleep(0.1) or 1024
from kobento.runners.native.entry_points import EntryPoint
from kobento.runners.processes import child_process
events = []
def use_a_child():
    with child_process():
        events.append("in")
        time.sleep(0.1)
        events.append("out")
threads = [threading.Thread(target=use_a_child) for _ in range(2)]
for step in ("start", "join"):
    for thread in threads:
        getattr(thread, step)()
print(*events)
"""
    assert python(script).split() == ["in", "out", "in", "out"]


def test_a_child_that_is_killed_gives_an_error_and_the_next_call_has_another():
    with child_process() as child:
        first = child.call("os:getpid")
        with pytest.raises(ModelError, match="ended with status -9"):
            child.call("os:kill", first, signal.SIGKILL)
        assert child.call("builtins:print", "no reply") is None
        second = child.call("os:getpid")
    assert (first != second, psutil.pid_exists(second)) == (True, False)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_the_reference_leaves_the_weights_on_disk(dtype, tiny_folder):
    """As stored, they take 257 MB. transformers maps them, and Kobento streams them if they must be widened."""
    examine = "kobento.runners.selection.reference:examine"
    with child_process() as child:
        child.call(examine, tiny_folder, dtype, False, 2)
        process = psutil.Process(child.call("os:getpid"))
        before = anonymous_megabytes(process)
        with peak_of(process) as peak:
            assert child.call(examine, hub_folder(SMOLLM2), dtype, False, 2).references
    assert peak.megabytes - before < 130


def test_a_slow_fetch_starts_the_compiling_and_a_quick_one_does_not(tiny_folder, monkeypatch):
    started, asked = threading.Event(), []
    monkeypatch.setattr(entry_points, "start_compiling", lambda kernels: asked.append(kernels) or started.set())

    def locate(fetch):
        loading.FolderLoader(fetch, lambda _: "generation", OPTIONS, MemoryBudget()).locate(ModelSpec("m", "m"))

    locate(lambda *_, **__: tiny_folder)
    assert asked == []
    monkeypatch.setattr(loading, "SLOW_FETCH_SECONDS", 0)
    locate(lambda *_, **__: started.wait(60) and tiny_folder)
    assert asked == [ahead.for_most_models()]


def test_the_thread_that_starts_it_imports_no_transformers():
    """A thread that waits for another to import transformers gets a module without its classes."""
    script = """
import sys, threading
from kobento.engine.models import loading
from kobento.runners.native import entry_points
from kobento.settings import Settings
started = threading.Event()
entry_points.start_compiling = lambda _: started.set()
loading.SLOW_FETCH_SECONDS = 0
with Settings(gpus=0).loader()._compiling_if_slow():
    print(started.wait(60), "transformers" in sys.modules)
"""
    assert python(script).split() == ["True", "False"]


@pytest.fixture
def in_a_bento(tmp_path, monkeypatch):
    """Prepares a model as a build does, and returns a copy of it, for which nothing slow may be done any more."""

    def prepare(family, weights):
        folder = tiny.save(tmp_path / "built", family, dtype=torch.bfloat16)
        plan = plan_load(folder, replace(OPTIONS, weights=weights))
        expected = whole(select_runner(plan, 64).runner, tokens(20))
        first_load.write_prepared(plan, tmp_path / "prepared")
        monkeypatch.setattr(model_cache, "PREPARED", tmp_path / "prepared")
        return Path(shutil.copytree(folder, tmp_path / "copy")), expected

    return prepare


@pytest.mark.parametrize(
    ("family", "weights"), [("llama", "auto"), ("gpt2-odd", "int8"), ("gemma4", "int4"), ("qwen3_5_moe", "int4")]
)
def test_a_bentos_model_needs_neither_transformers_nor_quantising(family, weights, in_a_bento, monkeypatch):
    folder, expected = in_a_bento(family, weights)
    monkeypatch.setattr(findings, "child_process", None)
    monkeypatch.setattr(repack, "rotated_weights", None)
    choice = select_runner(plan_load(folder, replace(OPTIONS, weights=weights)), 64)
    assert choice.runner.name == "fused", choice.reason
    assert np.array_equal(whole(choice.runner, tokens(20)), expected)


def test_a_bentos_runner_is_still_checked_and_other_weights_get_nothing_of_it(in_a_bento, monkeypatch):
    folder, expected = in_a_bento("llama", "int8")
    options = replace(OPTIONS, weights="int8")
    with monkeypatch.context() as patch:
        forward = FusedRunner.forward
        patch.setattr(FusedRunner, "forward", lambda self, chunks: forward(self, chunks) + 10)
        assert "not fused, as its logits differ" in select_runner(plan_load(folder, options), 64).reason
    retrained = tiny.model("llama").bfloat16()
    retrained.model.layers[0].mlp.down_proj.weight.data *= -3
    retrained.save_pretrained(folder)
    runner = select_runner(plan_load(folder, options), 64).runner
    assert (runner.name, np.allclose(whole(runner, tokens(20)), expected)) == ("fused", False)


@pytest.mark.slow
@pytest.mark.parametrize("weights", ["int8", "int4"])
def test_a_bentos_quantised_weights_serve_another_instruction_set(weights, in_a_bento, tmp_path):
    folder, _ = in_a_bento("llama", weights)
    script = """
import pathlib, sys, kobento.bundle
kobento.bundle.PREPARED = pathlib.Path(sys.argv[1])
from kobento.runners.base import RunnerOptions
from kobento.runners.cpu.packing import repack
from kobento.runners.loading.plan import plan_load
from kobento.runners.selection.select import select_runner
repack.rotated_weights = None
print(select_runner(plan_load(pathlib.Path(sys.argv[2]), RunnerOptions(sys.argv[3], use_gpu=False)), 64).runner.name)
"""
    assert python(script, tmp_path / "prepared", folder, weights, **{target.OVERRIDE: "portable"}).strip() == "fused"
