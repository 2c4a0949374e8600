"""Law 8: an answer comes from one version of a model's files, whatever happens to them meanwhile."""

import os
import shutil
import threading
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from kobento import LLM
from kobento.converters import huggingface, store
from kobento.errors import ModelError
from kobento.runners.cpu.packing import repack
from kobento.runners.files import versions
from kobento.runners.selection import findings, select
from kobento.runners.weights.source import read_pickle
from tests import adapters, tiny
from tests.gguf.stored import FILES
from tests.pooling.folders import embedder

WEIGHTS = "model.safetensors"


def behaviour(llm):
    if llm._engine.model.kind == "embedding":
        return llm.embed("A bento is a lunch.")[0]
    return [token.logprob for token in llm.score("A bento is a lunch.")[0].tokens]


def of_a_fresh_load(source):
    with LLM(source) as llm:
        return behaviour(llm)


def retrained(file, to):
    """A file of the same size, with other weights."""
    save_file({name: tensor * 1.25 for name, tensor in load_file(file).items()}, to, {"format": "pt"})
    return to


def as_pickle(folder):
    torch.save(load_file(folder / WEIGHTS), folder / "pytorch_model.bin")
    (folder / WEIGHTS).unlink()
    return folder


def with_adapter(folder):
    adapters.save(folder / "adapter", tiny.save(folder / "base"))
    return folder / "adapter"


SOURCES = {
    "fused": tiny.save,
    "Gemma 4": lambda folder: tiny.save(folder, "gemma4"),
    "Gemma 4 as GGUF": lambda folder: shutil.copy(FILES / "q8_0-gemma4.gguf", folder),
    "packed": lambda folder: tiny.save(folder, "olmo"),
    "packed from a pickle": lambda folder: as_pickle(tiny.save(folder, "olmo")),
    "plain": lambda folder: tiny.save(folder, "mamba"),
    "adapter": with_adapter,
    "embedder": embedder,
}


@pytest.mark.parametrize(("kind", "cache_mb"), [*((kind, 1000) for kind in SOURCES), ("Gemma 4", 0)])
def test_a_loaded_model_depends_on_none_of_its_files(kind, cache_mb, tmp_path, monkeypatch):
    monkeypatch.setenv("KOBENTO_CACHE_MB", str(cache_mb))
    source = SOURCES[kind](tmp_path)
    expected = of_a_fresh_load(source)
    with LLM(source) as llm:
        assert str(tmp_path) not in Path("/proc/self/maps").read_text()
        for file in filter(Path.is_file, tmp_path.rglob("*")):
            os.truncate(file, 0)
        assert behaviour(llm) == expected


def after_its_first_call(monkeypatch, module, name, action):
    function, actions = getattr(module, name), [action]

    def interrupted(*arguments, **options):
        result = function(*arguments, **options)
        if actions:
            actions.pop()()
        return result

    monkeypatch.setattr(module, name, interrupted)


def slowly(new, file):
    os.truncate(file, 100)
    threading.Timer(0.2, shutil.copyfile, [new, file]).start()


@pytest.mark.parametrize("save", [shutil.copyfile, os.replace, slowly], ids=["in place", "by rename", "slowly"])
@pytest.mark.parametrize(
    ("family", "stage"),
    [("llama", (repack, "_pack")), ("llama", (findings, "_ask_transformers")), ("olmo", (select, "_load_hf_model"))],
    ids=["packing", "checking", "packed runner"],
)
def test_a_load_that_meets_a_save_is_made_again(family, stage, save, tmp_path, monkeypatch):
    folder = tiny.save(tmp_path / "m", family)
    other = shutil.copytree(folder, tmp_path / "other")
    new = retrained(folder / WEIGHTS, other / WEIGHTS)
    expected = of_a_fresh_load(other)
    after_its_first_call(monkeypatch, *stage, lambda: save(new, folder / WEIGHTS))
    with LLM(folder) as llm:
        assert behaviour(llm) == expected
        assert llm._engine.model.facts()["runner"] == ("fused" if family == "llama" else "packed")
    assert of_a_fresh_load(folder) == expected  # so nothing mixed was kept in the cache folder


def test_a_load_that_begins_in_the_middle_of_a_save_waits_for_its_end(tmp_path):
    expected = of_a_fresh_load(other := tiny.save(tmp_path / "other"))
    folder = shutil.copytree(other, tmp_path / "m")
    slowly(other / WEIGHTS, folder / WEIGHTS)
    assert of_a_fresh_load(folder) == expected


def test_an_adapter_that_is_saved_while_its_base_loads_is_read_again(tmp_path, monkeypatch):
    adapter = with_adapter(tmp_path)
    new = retrained(adapter / "adapter_model.safetensors", tmp_path / "new")
    after_its_first_call(monkeypatch, repack, "_pack", lambda: new.replace(adapter / "adapter_model.safetensors"))
    assert of_a_fresh_load(adapter) == of_a_fresh_load(adapter)


def test_an_import_that_meets_a_save_stores_one_version_under_its_own_hash(tmp_path, monkeypatch, imported):
    folder = tiny.save(tmp_path / "m")
    new = retrained(folder / WEIGHTS, tmp_path / "new")
    after_its_first_call(monkeypatch, huggingface, "digest_of", lambda: shutil.copyfile(new, folder / WEIGHTS))
    entry, _ = imported(folder)
    assert (entry / WEIGHTS).read_bytes() == new.read_bytes()
    assert [stored for stored, _ in store.entries()] == [entry] == [imported(folder)[0]]


@pytest.mark.parametrize(("file", "loads"), [("train.log", True), ("trainer_state.json", True), (WEIGHTS, False)])
def test_only_the_models_own_files_count_and_a_load_gives_up_in_the_end(file, loads, tmp_path, monkeypatch):
    folder, pack = tiny.save(tmp_path), repack._pack
    monkeypatch.setattr(versions, "ATTEMPTS", 2)
    monkeypatch.setattr(repack, "_pack", lambda *arguments: (folder / file).touch() or pack(*arguments))
    if loads:
        assert of_a_fresh_load(folder)
    else:
        with pytest.raises(ModelError, match="keep changing"):
            LLM(folder)


@pytest.mark.parametrize("archive", [True, False])
def test_a_pickles_views_are_read_as_torch_reads_them(archive, tmp_path):
    whole = torch.arange(60.0).reshape(6, 10)
    views = {"whole": whole, "rows": whole[2:], "turned": whole.T, "gaps": whole[1::2, 3:7], "one": whole[4, 4]}
    torch.save(views | {"half": whole.half()}, tmp_path / "w.bin", _use_new_zipfile_serialization=archive)
    tensors = read_pickle(tmp_path / "w.bin")
    for name, expected in torch.load(tmp_path / "w.bin").items():
        assert np.array_equal(tensors[name].read(), expected.numpy()), name
