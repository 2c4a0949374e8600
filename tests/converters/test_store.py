import errno
import json
import os
import re
import shutil
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import bentoml
import pytest

from kobento.converters import juliagpt, store
from kobento.converters.conversion import ImportOptions
from kobento.converters.sources import folder_to_serve
from kobento.errors import ModelError
from tests.converters.test_jld2 import assert_equals_flux, checkpoint
from tests.support import ROOT


@pytest.fixture
def source(tmp_path):
    return shutil.copytree(checkpoint("upstream").parent, tmp_path / "run") / "best_model.jld2"


def test_the_weights_the_vocabulary_and_the_options_each_make_a_version(source, imported, store_root):
    first, _ = imported(source)
    metadata = bentoml.models.get("m").info.metadata
    assert (metadata["format_version"], metadata["hash"][:16]) == (1, first.name)
    versions = {first, imported(source, "--activation", "relu")[0]}
    vocabulary = json.loads(source.with_name("vocab.json").read_text())
    source.with_name("vocab.json").write_text(json.dumps(vocabulary[::-1]))
    versions.add(imported(source)[0])
    shutil.copy(checkpoint("dense-bias"), source)
    versions.add(imported(source)[0])
    assert len(versions) == 4

    again, printed = imported(checkpoint("upstream"))
    assert (again, len(bentoml.models.list())) == (first, 4)
    assert "already in the store" in printed
    assert folder_to_serve("bento:m", "x") == folder_to_serve(f"bento:m:{first.name}", "x") == first


def test_serving_a_checkpoint_imports_it_once(source, monkeypatch):
    folder = folder_to_serve(str(source), "Mon modèle/v2")
    monkeypatch.setattr(juliagpt, "open_jld2", None)
    assert folder_to_serve(str(source), "another name") == folder


@pytest.mark.parametrize("victim", ["model.safetensors", "model.yaml"])
def test_a_half_copied_version_is_detected_and_mended(victim, source, imported, kobento):
    folder, _ = imported(source)
    os.truncate(folder / victim, 10)
    with pytest.raises(ModelError, match="Import it again"):
        folder_to_serve("bento:m", "m")
    assert "damaged" in kobento("list")[1]
    assert imported(source)[0] == folder
    assert_equals_flux(folder_to_serve("bento:m", "m"), "upstream")


@pytest.mark.parametrize("moves_allowed", [0, 1])
def test_an_import_that_is_killed_leaves_the_earlier_version_usable(moves_allowed, source, imported, store_root):
    earlier, _ = imported(source)
    script = f"""
import os, shutil, signal
from kobento.cli import main
move, left = shutil.move, iter(range({moves_allowed}))
shutil.move = lambda *paths: os.kill(os.getpid(), signal.SIGKILL) if next(left, None) is None else move(*paths)
main()
"""
    command = [sys.executable, "-c", script, "import", source, "--name", "m", "--activation", "relu"]
    done = subprocess.run(command, cwd=ROOT, env=os.environ | {"BENTOML_HOME": str(store_root.parent)}, check=False)
    assert done.returncode == -9
    assert folder_to_serve("bento:m", "m") == earlier
    assert all(entry for _, entry in store.entries())
    assert imported(source, "--activation", "relu")[0] != earlier
    assert not list((store_root.parent / "tmp").glob("*/"))


def test_an_import_that_is_suspended_holds_up_no_other(source, imported, monkeypatch):
    convert, suspended, go_on = juliagpt.convert, threading.Event(), threading.Event()

    def stalling(*arguments):
        if not suspended.is_set():
            suspended.set()
            go_on.wait(60)
        return convert(*arguments)

    monkeypatch.setattr(juliagpt, "convert", stalling)
    with ThreadPoolExecutor() as pool:
        first = pool.submit(folder_to_serve, str(source), "m")
        suspended.wait(60)
        folder, _ = imported(source)
        assert not first.done()
        go_on.set()
        assert first.result() == folder
    assert_equals_flux(folder, "upstream")


@pytest.mark.parametrize("use", ["none", "import", "serve", "name"])
def test_a_provisional_entry_goes_with_the_next_save_unless_something_else_uses_it(use, source, imported):
    followed = ImportOptions(provisional=True)
    own, _ = imported(checkpoint("float16"))
    first = folder_to_serve(str(source), "m", followed)
    if use == "import":
        imported(source)
    elif use != "none":
        folder_to_serve(str(source) if use == "serve" else f"bento:m:{first.name}", "m")
    shutil.copy(checkpoint("dense-bias"), source)
    second = folder_to_serve(str(source), "m", followed)
    assert {folder for folder, _ in store.entries()} == ({own, second} if use == "none" else {own, first, second})


def test_a_full_disk(source, refused, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(juliagpt, "write_json", full)
    assert "is full. Free some space" in refused(source)


def test_names_and_listing(source, kobento, monkeypatch):
    monkeypatch.setattr("kobento.cli.models._downloaded_repos", list)
    assert "No model is on disk" in kobento("list")[1]
    assert kobento("import", source, "--name", "../up")[0] == 1
    assert kobento("import", source)[0] == 0
    assert kobento("list")[1].splitlines()[1].split()[0].startswith("bento:run:")
    with pytest.raises(ModelError, match="not in the model store"):
        folder_to_serve("bento:absent", "m")


def test_an_entry_of_format_1_still_opens(store_root):
    """The stored entry must never be rewritten: it stands for what users have in their stores."""
    shutil.copytree(ROOT / "tests" / "stored" / "format-1", store_root, dirs_exist_ok=True)
    assert_equals_flux(folder_to_serve("bento:dense-bias", "m"), "dense-bias")


def test_an_entry_from_a_newer_release_is_refused(source, imported, kobento):
    description = imported(source)[0] / "model.yaml"
    description.write_text(description.read_text().replace("format_version: 1", "format_version: 2"))
    with pytest.raises(ModelError, match="newer Kobento"):
        folder_to_serve("bento:m", "m")
    assert re.search("bento:m:.* newer format .* upgrade Kobento", kobento("list")[1])
