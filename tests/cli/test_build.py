"""What `kobento build` puts into the model store, and the flags that it shares with other commands."""

import json
import re
import shutil

import pytest
import torch
import typer

from kobento import LLM, cli
from kobento.cli.chat import printable
from kobento.cli.pinning import pin_models
from kobento.converters import hub, store
from kobento.converters.sources import folder_to_serve
from kobento.errors import ModelError
from kobento.settings import read_settings
from tests import adapters, tiny
from tests.server.process import settings_file


def scored(source, **keys):
    with LLM(source, **keys) as llm:
        return llm.score("A lunch in a box.")[0]


def pin(*sources, **settings):
    return pin_models(read_settings(sources=list(map(str, sources)), **settings))


@pytest.fixture
def base(tmp_path):
    return tiny.save(tmp_path / "base", dtype=torch.bfloat16)


def test_adapters_are_stored_as_adapters_beside_one_base(base, tmp_path, kobento):
    adapters.save(tmp_path / "a", base)
    adapters.save(tmp_path / "b", base, seed=1, added=["<rice>"])
    adapters.save(tmp_path / "whole", base, modules_to_save=["input_layernorm"])
    expected = [scored(tmp_path / name) for name in ("a", "b", "whole")]
    a, b, whole = models = pin(tmp_path / "a", tmp_path / "b", tmp_path / "whole")
    assert [model.precision for model in models] == ["bfloat16", "bfloat16", "float32"]
    kinds = sorted(entry.metadata["kind"] for _, entry in store.entries())
    assert kinds == ["adapter", "adapter", "merged adapter", "transformers"]
    assert (a.base, whole.base) == (b.base, None)
    assert {file.name for file in a.entry.folder.iterdir()} == {
        "adapter_config.json",
        "adapter_model.safetensors",
        "model.yaml",
    }
    assert pin("bento:a", base)[0].entry == a.entry
    assert len(list(store.entries())) == 4

    for name in ("a", "b", "whole", "base"):
        shutil.rmtree(tmp_path / name)
    assert [scored(f"bento:{name}") for name in ("a", "b", "whole")] == expected
    assert re.search("The adapter b:.* needs bento:base:", kobento("rm", "base", "a")[1])
    assert kobento("import", "bento:a", "--name", "merged")[0] == 0
    assert store.get("merged").metadata["kind"] == "merged adapter"
    assert kobento("rm", "base", "a", "b")[0] == 0


def test_a_stored_adapter_stands_in_for_a_hub_that_is_gone(base, tmp_path, monkeypatch):
    adapters.save(tmp_path / "a", base)
    monkeypatch.setattr(hub, "download", lambda *_, **__: tmp_path / "a")
    (model,) = pin("owner/a")

    def unreachable(*_, **__):
        raise hub.HubUnreachable("The Hub is gone.")

    monkeypatch.setattr(hub, "download", unreachable)
    found = folder_to_serve("owner/a", "a")
    assert (found.folder, found.base) == (model.entry.folder, model.base.folder)


def test_a_run_that_is_watched_gives_its_last_save(base, tmp_path):
    adapters.save(tmp_path / "run", base)
    adapters.save(tmp_path / "run/checkpoint-1", base, seed=1)
    for watch, folder in ((False, "run"), (True, "run/checkpoint-1")):
        stored = pin(tmp_path / "run", watch=watch)[0].entry.folder
        name = "adapter_model.safetensors"
        assert (stored / name).read_bytes() == (tmp_path / folder / name).read_bytes()


def test_a_build_refuses_what_a_server_would_but_needs_no_gpu(base):
    with pytest.raises(ModelError, match="not valid Jinja"):
        pin(base, overrides={"chat_template": "{% for %}"})
    assert pin(base, weights="float16", gpus=0)[0].precision == "float16"


def test_every_command_spells_a_models_flags_alike():
    commands = typer.main.get_command(cli.app).commands
    flags = {name: {flag for option in command.params for flag in option.opts} for name, command in commands.items()}
    shared = {"--weights", "-q", "--quantization", "--dtype", "--max-model-len", "--chat-template", "--base"}
    assert [name for name in ("serve", "run", "batch", "pull", "check", "build") if not shared <= flags[name]] == []
    assert flags["serve"] <= flags["build"]


def test_a_name_in_the_settings_is_found(base, tmp_path, kobento, monkeypatch):
    named = {"name": "mine", "aliases": ["ours"], "source": "./base", "weights": "float32", "context": 99}
    file = settings_file(tmp_path, [{"name": "other", "source": "./absent"}, named | {"defaults": {"max_tokens": 5}}])
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.stdin.isatty", lambda: True)
    with LLM(base, weights="float32") as llm:
        expected = llm.generate("Hi", temperature=0, max_tokens=5)[0].text
    assert kobento("run", "mine", "Hi", "--temperature", 0) == (0, printable(expected) + "\n")
    report = json.loads(kobento("check", "ours", "--json", "--dtype", "bfloat16")[1])
    assert (report["context"], report["dtype"]) == (99, "torch.bfloat16")

    settings = read_settings(config=file)
    (tmp_path / "other").mkdir()
    assert settings.model_called("other", {}).source == str(tmp_path / "other")
    file.write_text("another: tool")
    assert settings.model_called("owner/name", {}).source == "owner/name"
    assert "models.yaml" in kobento("run", "mine", "Hi")[1]
