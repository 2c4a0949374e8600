"""A fault in Kobento's own code is never taken for a model that needs a slower runner."""

import contextlib
import os
import pkgutil
from types import SimpleNamespace

import pytest

from kobento.errors import ModelError
from kobento.runners.cpu import runner
from kobento.runners.cpu.operations import BY_ROW
from kobento.runners.cpu.ops.rowwise import Select
from kobento.runners.hf import packed
from kobento.runners.models.families import FAMILIES
from kobento.runners.native.entry_points import EntryPoint
from kobento.runners.selection import findings, reference
from tests import kernels, tiny
from tests.runners.test_families import choose


def faulty(*_, **__):
    raise AttributeError("a slip")


@pytest.fixture
def reference_in_this_process(monkeypatch):
    child = SimpleNamespace(call=lambda name, *arguments: pkgutil.resolve_name(name)(*arguments))
    monkeypatch.setattr(findings, "child_process", lambda: contextlib.nullcontext(child))


def test_a_fault_in_the_fused_runner_ends_the_load(tiny_folder, monkeypatch, caplog):
    monkeypatch.setattr(runner, "ThreadPool", faulty)
    with pytest.raises(ModelError, match=r"Kobento failed to start its fused runner.*a slip"):
        choose(tiny_folder)
    assert "in faulty" in caplog.text


def test_so_does_a_kernel_that_fails_to_compile(tiny_folder, monkeypatch):
    monkeypatch.setitem(BY_ROW, Select, EntryPoint(kernels.allocate))
    with pytest.raises(ModelError, match="Kobento failed to start its fused runner"):
        choose(tiny_folder)


def test_so_does_a_fault_in_computing_the_reference(tiny_folder, reference_in_this_process, monkeypatch):
    monkeypatch.setattr(reference, "probe_tokens", faulty)
    with pytest.raises(ModelError, match=r"Kobento failed to compute .*a slip"):
        choose(tiny_folder)


def test_a_file_that_is_cut_short_is_no_fault_of_ours(tmp_path, reference_in_this_process, monkeypatch):
    monkeypatch.setattr(reference, "LARGEST_COPY", -1)  # so that Kobento reads the weights, as for a large model
    file = tiny.save(tmp_path) / "model.safetensors"
    os.truncate(file, file.stat().st_size - 10)
    with pytest.raises(ModelError, match=r"^model\.safetensors ends before"):
        choose(tmp_path)


def test_a_reader_that_fails_on_files_that_transformers_takes_is_not_silent(tiny_folder, monkeypatch, caplog):
    monkeypatch.setitem(FAMILIES, "llama", faulty)
    assert choose(tiny_folder).runner.name == "packed"
    assert "a slip" in caplog.text


def test_nor_is_a_failure_around_the_code_of_a_transformers_class(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(packed, "PackedRunner", faulty)
    assert choose(tiny.save(tmp_path, "olmo")).runner.name == "plain"
    assert "in faulty" in caplog.text
