import json
import shutil
import subprocess
import sys
from types import SimpleNamespace

import httpx2
import pytest
import torch
from huggingface_hub.errors import GatedRepoError
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.models import SMOLLM2, hub_folder
from kobento.converters import downloads, hub, layout
from kobento.converters.conversion import ImportOptions
from kobento.converters.sources import find, folder_to_serve
from kobento.runners.selection import parity
from kobento.runners.selection.reference import hf_logits
from tests import tiny
from tests.adapters import trained
from tests.hub import listing
from tests.support import DEMO, ROOT, ask, drain, edit_json, load, run


def assert_serves_like(folder, reference, tokens=(5, 9, 200, 31)):
    served = parity.runner_logits(load(folder).selected.runner, list(tokens))
    assert parity.relative_error(served, hf_logits(reference.eval(), list(tokens), widen=False)) < 1e-4


def test_a_hub_id_with_a_revision(imported):
    folder, printed = imported(SMOLLM2, "--revision", "main")
    assert "LlamaForCausalLM with 134,515,008 parameters" in printed
    assert not (folder / "README.md").exists()


def test_only_the_needed_files_are_fetched():
    tokenizer = ["merges.txt", "tokenizer.json"]
    clutter = ["README.md", "onnx/model.onnx", "onnx/config.json", "pytorch_model.bin", "training_args.bin", "code.py"]
    assert layout.needed_files(["config.json", "model.safetensors", *tokenizer, *clutter], False) == [
        *("config.json", "model.safetensors", *tokenizer)
    ]
    julia = ["best_model.jld2", "vocab.json"]
    assert layout.needed_files([*julia, "final_model.jld2", "config.json", "data/train.txt"], False) == julia


def test_a_sharded_folder(imported, refused, tmp_path):
    tiny.model().save_pretrained(tmp_path / "m", max_shard_size="30KB")
    tiny.tokenizer().save_pretrained(tmp_path / "m")
    shard = sorted((tmp_path / "m").glob("model-*"))[1]
    shard.rename(tmp_path / "shard")
    assert f"{shard.name} are missing" in refused(tmp_path / "m")
    (tmp_path / "shard").rename(shard)
    assert_serves_like(imported(tmp_path / "m")[0], tiny.model())


@pytest.mark.slow
def test_a_real_adapter_with_added_tokens_and_a_saved_head_matches_peft(imported, refused, tmp_path):
    torch.manual_seed(0)
    base, tokenizer = (
        AutoModelForCausalLM.from_pretrained(SMOLLM2, dtype=torch.float32),
        AutoTokenizer.from_pretrained(SMOLLM2),
    )
    tokenizer.add_tokens(["<bento>", "<rice>"])
    base.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    adapted = trained(base, target_modules=["q_proj", "down_proj"], modules_to_save=["lm_head"])
    adapted.save_pretrained(tmp_path, save_embedding_layers=True)
    tokenizer.save_pretrained(tmp_path)
    edit_json(tmp_path / "adapter_config.json", base_model_name_or_path="/content/drive/base")
    assert "--base" in refused(tmp_path)
    assert_serves_like(
        imported(tmp_path, "--base", SMOLLM2)[0], adapted, tokenizer.encode("A <bento> of <rice>, please")
    )


@pytest.mark.parametrize(
    "lora",
    [
        {"target_modules": "all-linear"},
        {"target_modules": ["q_proj"], "use_dora": True},
        {"target_modules": ["v_proj", "lm_head"]},
        {"target_modules": ["v_proj", "embed_tokens"]},
        {"target_modules": ["v_proj"], "modules_to_save": ["embed_tokens", "lm_head"]},
    ],
    ids=str,
)
def test_an_adapter_on_a_tied_base_can_be_merged(lora, tiny_folder, tmp_path):
    adapted = trained(AutoModelForCausalLM.from_pretrained(tiny_folder), **lora)
    adapted.save_pretrained(tmp_path)
    assert_serves_like(folder_to_serve(str(tmp_path), "m", merge=True), adapted)


def test_an_adapter_that_does_not_fit_is_refused(tiny_folder, refused, tmp_path):
    trained(AutoModelForCausalLM.from_pretrained(tiny_folder), target_modules=["q_proj"]).save_pretrained(
        tmp_path / "a"
    )
    assert "has no place" in refused(tmp_path / "a", "--base", tiny.save(tmp_path / "shallow", num_hidden_layers=1))
    assert "is missing" in refused(tmp_path / "a", "--base", tiny.save(tmp_path / "deep", num_hidden_layers=3))
    assert "doesn't fit" in refused(tmp_path / "a", "--base", tiny.save(tmp_path / "wide", hidden_size=48))
    tiny.tokenizer(extra=["<new>"]).save_pretrained(tmp_path / "a")
    assert "save_embedding_layers" in refused(tmp_path / "a")


def test_a_trainer_folder_gives_its_newest_checkpoint(tiny_folder, imported, refused, tmp_path):
    tiny.model("qwen3").save_pretrained(tmp_path / "checkpoint-900")
    tiny.model("llama").save_pretrained(tmp_path / "checkpoint-1000")
    (tmp_path / "checkpoint-1000" / "optimizer.pt").write_bytes(b"large")
    (tmp_path / "checkpoint-1100").mkdir()
    assert "--tokenizer" in refused(tmp_path)
    folder, printed = imported(tmp_path, "--tokenizer", tiny_folder)
    assert "Took the newest, checkpoint-1000" in printed
    assert not (folder / "optimizer.pt").exists()
    assert_serves_like(folder, tiny.model("llama"))


@pytest.mark.parametrize(
    ("spoil", "reason"),
    [
        (lambda tensors: tensors.pop("model.norm.weight"), "missing the weights model.norm.weight"),
        (lambda tensors: tensors.update({"model.norm.weight": torch.ones(5)}), "has the shape (5,)"),
        (lambda tensors: tensors["model.norm.weight"].fill_(torch.inf), "model.norm.weight holds NaN or Inf"),
    ],
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_bad_weights_are_fatal(spoil, reason, dtype, refused, tmp_path):
    tensors = load_file(tiny.save(tmp_path / "m", dtype=dtype) / "model.safetensors")
    tensors = {name: tensor.clone() for name, tensor in tensors.items()}
    spoil(tensors)
    save_file(tensors, tmp_path / "m" / "model.safetensors", {"format": "pt"})
    assert reason in refused(tmp_path / "m")


@pytest.mark.parametrize(
    ("content", "reason"), [(None, "cut off"), (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull")]
)
def test_weights_that_were_not_fetched_whole(content, reason, refused, tmp_path):
    file = tiny.save(tmp_path) / "model.safetensors"
    file.write_bytes(content or file.read_bytes()[:-9])
    assert reason in refused(tmp_path)


class Payload:
    def __init__(self, marker):
        self.marker = marker

    def __reduce__(self):
        return open, (str(self.marker), "w")


def test_pickles_load_only_as_plain_tensors(imported, refused, tmp_path):
    (tiny.save(tmp_path) / "model.safetensors").unlink()
    torch.save(tiny.model().state_dict() | {"x": Payload(tmp_path / "ran")}, tmp_path / "pytorch_model.bin")
    assert "more than plain tensors" in refused(tmp_path)
    assert not (tmp_path / "ran").exists()
    torch.save(tiny.model().state_dict(), tmp_path / "pytorch_model.bin")
    assert_serves_like(imported(tmp_path)[0], tiny.model())


def test_remote_code_runs_only_when_it_is_trusted(imported, refused, tmp_path):
    classes = {"AutoConfig": "custom.Config", "AutoModelForCausalLM": "custom.Model"}
    edit_json(tiny.save(tmp_path) / "config.json", model_type="custom", auto_map=classes)
    (tmp_path / "custom.py").write_text(
        f"from transformers import LlamaConfig, LlamaForCausalLM\nopen({str(tmp_path / 'ran')!r}, 'w').close()\n"
        "class Config(LlamaConfig):\n    model_type = 'custom'\n"
        "class Model(LlamaForCausalLM):\n    config_class = Config\n"
    )
    assert "--trust-remote-code" in refused(tmp_path)
    assert not (tmp_path / "ran").exists()
    assert (imported(tmp_path, "--trust-remote-code")[0] / "custom.py").exists()
    assert (tmp_path / "ran").exists()


def test_a_gated_repo(refused, monkeypatch):
    def gated(*_, **__):
        raise GatedRepoError("401", response=httpx2.Response(401, request=httpx2.Request("GET", "http://127.0.0.1")))

    monkeypatch.setattr(hub, "list_repo_tree", lambda *_, **__: listing(["config.json", "model.safetensors"]))
    monkeypatch.setattr(hub, "model_info", lambda *_, **__: SimpleNamespace(sha="0" * 40))
    monkeypatch.setattr(downloads, "hf_hub_download", gated)
    assert "is gated. Accept its terms on huggingface.co, and" in (message := refused("someone/gated"))
    assert "HF_TOKEN" in message


def test_a_cached_repo_is_served_without_the_hub(monkeypatch):
    def unreachable(*_, **__):
        raise httpx2.ConnectError("no network")

    folder = hub_folder(SMOLLM2)
    monkeypatch.setattr(hub, "list_repo_tree", unreachable)
    monkeypatch.setattr(hub, "model_info", unreachable)
    assert folder_to_serve(SMOLLM2, "m") == find(SMOLLM2, ImportOptions()).in_place == folder


@pytest.mark.parametrize("change", ["none", "a new commit", "a file that is not cached"])
def test_a_cached_repo_is_fetched_again_if_the_hub_has_more(change, monkeypatch):
    folder, asked = hub_folder(SMOLLM2), []
    names = ["config.json", "model.safetensors", "tokenizer.json", *["chat_template.json"] * ("file" in change)]
    siblings = [SimpleNamespace(rfilename=name) for name in names]
    newest = SimpleNamespace(sha="0" * 40 if "commit" in change else folder.name, siblings=siblings)
    monkeypatch.setattr(hub, "model_info", lambda *_, **__: newest)
    monkeypatch.setattr(hub, "list_repo_tree", lambda *_, **__: asked.append(1) or listing(names[:3]))
    folder_to_serve(SMOLLM2, "m")
    assert bool(asked) == (change != "none")


def test_a_juliagpt_repo_is_imported_once_and_then_found_in_the_store(monkeypatch, tmp_path, store_root):
    shutil.copytree(DEMO.parent, tmp_path / "repo")
    with monkeypatch.context() as patch:
        patch.setattr(hub, "download", lambda *_, **__: tmp_path / "repo")
        folder = folder_to_serve("someone/julia", "philosophy")
    monkeypatch.setattr(hub, "list_repo_tree", None)
    assert folder_to_serve("someone/julia", "philosophy") == folder
    assert folder.parent == store_root / "philosophy"
    assert json.loads((folder / "config.json").read_text())["n_layer"] == 3


def test_importing_a_folder_never_holds_its_weights_in_memory(tmp_path):
    script = """
import resource, sys
from transformers import LlamaForCausalLM
import kobento.runners.hf.loading
from kobento.cli.models import ImportOptions, import_model
before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
import_model(sys.argv[1], "m", ImportOptions())
print((resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) * 1024)
"""
    done = subprocess.run(
        [sys.executable, "-c", script, hub_folder(SMOLLM2)], cwd=ROOT, capture_output=True, check=True
    )
    assert int(done.stdout.split()[-1]) < (hub_folder(SMOLLM2) / "model.safetensors").stat().st_size / 2


def test_two_merged_adapters_of_one_base_never_share_a_cache(tiny_folder, tmp_path):
    folders, request = [], ask("a prompt that is longer than a block or two", temperature=0, max_tokens=8)
    for seed, name in enumerate("ab"):
        adapted = trained(AutoModelForCausalLM.from_pretrained(tiny_folder), seed, target_modules="all-linear")
        adapted.save_pretrained(tmp_path / "adapter")  # the same place, as when it is trained again
        folders.append(folder_to_serve(str(tmp_path / "adapter"), name, merge=True))
    first, second = map(load, folders)
    run(first, request)
    job = second.inputs.prepare(request)
    second.core.add(job)
    assert drain(second)[job] == run(load(folders[1]), request)[0]
    assert (job.usage.cached_tokens, folders[0] != folders[1]) == (0, True)
