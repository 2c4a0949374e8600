"""The commands that people know from vLLM and Ollama."""

import io
import os
import re
import subprocess
import sys

import bentoml
import httpx
import httpx2
import pytest
import torch
from huggingface_hub.errors import RepositoryNotFoundError
from safetensors.torch import save_file
from transformers import WhisperConfig, WhisperForConditionalGeneration

from benchmarks.models import SMOLLM2
from benchmarks.servers import free_port
from kobento import LLM
from kobento.converters import hub, store
from kobento.version import __version__
from tests import tiny
from tests.server.process import Server, settings_file
from tests.support import DEMO, edit_json, user

PYTHON_M = (sys.executable, "-m", "kobento")


@pytest.fixture
def serve(kobento, monkeypatch):
    """Returns the environment that the server would boot with, or the refusal."""

    def run(*arguments):
        booted = []
        monkeypatch.setattr(os, "chdir", lambda _: None)
        monkeypatch.setattr(os, "execve", lambda _python, _command, environment: booted.append(environment))
        status, message = kobento("serve", *arguments, "--port", free_port())
        assert bool(status) != bool(booted)
        return booted[0] if booted else message

    return run


def test_python_m(tmp_path):
    assert subprocess.check_output([*PYTHON_M, "--version"], cwd=tmp_path, text=True) == f"kobento {__version__}\n"


def test_vllms_flags_come_before_the_settings_file(kobento, tiny_folder, tmp_path, monkeypatch):
    first = {"name": "a", "source": str(tiny_folder), "weights": "float32", "context": 600}
    settings_file(tmp_path, [first, {"name": "b", "source": str(DEMO)}]).rename(tmp_path / "mine.yaml")
    (tmp_path / "chat.jinja").write_text("Q: {{ messages[0].content }}", encoding="utf-8-sig")
    flags = ["--config", "mine.yaml", "--max-model-len", "0.1k", "--api-key", "sesame", "--chat-template", "chat.jinja"]
    flags += ["--dtype", "bfloat16", "--quantization", "int8", "--served-model-name", "x", "--served-model-name", "y"]
    with Server(tmp_path, [*PYTHON_M, "serve", *flags], cwd=tmp_path, MODEL_ID="other/model") as server:
        assert httpx.get(f"{server.url}/v1/models").status_code == 401
        assert not any("sesame" in " ".join(process.cmdline()) for process in server.processes())
        server.http.headers["authorization"] = "Bearer sesame"
        tokens = server.post("/tokenize", model="y", messages=[user("hi")]).json()["tokens"]
        assert tokens == tiny.tokenizer().encode("Q: hi")
        monkeypatch.setenv("KOBENTO_API_KEY", "sesame")
        _, *loaded = kobento("ps", "--url", server.url)[1].splitlines()
        assert [row.split() for row in loaded] == [["x", "fused", "cpu", "int8", "100"]]
    assert "No Kobento answers" in kobento("ps", "--url", f"http://127.0.0.1:{free_port()}")[1]


def test_remote_code_needs_its_flag(serve, tmp_path):
    classes = {"AutoConfig": "custom.Config", "AutoModelForCausalLM": "custom.Model"}
    edit_json(tiny.save(tmp_path) / "config.json", model_type="own", auto_map=classes)
    (tmp_path / "custom.py").write_text(
        "from transformers import LlamaConfig, LlamaForCausalLM\nclass Config(LlamaConfig):\n    model_type = 'own'\n"
        "class Model(LlamaForCausalLM):\n    config_class = Config\n"
    )
    assert "--trust-remote-code" in serve(tmp_path)
    assert serve(tmp_path, "--trust-remote-code")["KOBENTO_OVERRIDES"] == '{"trust_remote_code": true}'


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["llama3.2:1b"], "Ollama tag.*Hugging Face id as OWNER/NAME"),
        (["llama3.2"], "Ollama name.*Hugging Face id as OWNER/NAME"),
        (["https://huggingface.co/owner/name/tree/main"], "Hub id alone: owner/name.$"),
        (["hf.co/owner/name:Q4_K_M"], "Hub id alone: owner/name:Q4_K_M.$"),
        (["owner/absent"], "no repo on the Hub"),
        (["bento:absent"], "not in the model store"),
        ([DEMO, "./absent"], "absent doesn't exist"),
        ([DEMO, "--dtype", "half"], "for GPUs"),
        ([DEMO, "--chat-template", "absent.jinja"], "absent.jinja can't be read"),
        ([DEMO, "--chat-template", "{% for %}"], "not valid Jinja"),
        ([DEMO, "--max-model-len", "1"], "at least 2"),
        ([DEMO, "--api-key", ""], "leave the server open"),
        ([DEMO, "--api-key", "\n"], "leave the server open"),
        ([DEMO, "--config", "models.yaml"], "either SOURCE or --config"),
    ],
)
def test_what_cannot_be_served_is_refused_before_the_server_boots(arguments, words, serve, monkeypatch):
    def absent(*_, **__):
        response = httpx2.Response(404, request=httpx2.Request("GET", "http://127.0.0.1"))
        raise RepositoryNotFoundError("404", response=response)

    monkeypatch.setattr(hub, "list_repo_tree", absent)
    monkeypatch.setenv("KOBENTO_GPUS", "0")
    assert re.search(words, serve(*arguments))


def test_so_is_a_broken_folder(serve, tmp_path, monkeypatch):
    weights = tiny.save(tmp_path / "a") / "model.safetensors"
    save_file({"model.norm.weight": torch.ones(36)}, weights, {"format": "pt"})
    assert "missing the weights" in serve(tmp_path / "a")
    edit_json(tiny.save(tmp_path / "b") / "config.json", model_type="t5", architectures=["T5Model"])
    assert "T5Model, is no causal language model" in serve(tmp_path / "b")
    monkeypatch.setenv("KOBENTO_MEMORY_MB", "100")
    assert "257 MB of a memory budget of 100 MB" in serve(SMOLLM2)


def test_so_is_a_model_whose_decoder_would_load_without_its_encoder(serve, tmp_path):
    sizes = {"d_model": 12, "encoder_layers": 1, "decoder_layers": 1, "encoder_ffn_dim": 8, "decoder_ffn_dim": 8}
    WhisperForConditionalGeneration(WhisperConfig(**sizes)).save_pretrained(tmp_path / "whisper")
    tiny.tokenizer().save_pretrained(tmp_path / "whisper")
    assert "it has an encoder and a decoder" in serve(tmp_path / "whisper")


def test_a_settings_files_other_models_need_not_be_there(serve, tmp_path):
    file = settings_file(tmp_path, [{"name": "a", "source": str(DEMO)}, {"name": "b", "source": "./absent"}])
    assert serve("--config", file)["KOBENTO_CONFIG"] == str(file)


def test_run_answers_a_prompt_with_piped_text(kobento, tiny_folder, monkeypatch):
    monkeypatch.setattr("sys.stdin", io.StringIO("some text"))
    status, printed = kobento("run", SMOLLM2, "Repeat", "this:", "--seed", 1, "--max-tokens", 9, "--system", "Obey.")
    with LLM(SMOLLM2) as llm:
        chat = [{"role": "system", "content": "Obey."}, user("Repeat this:\n\nsome text")]
        assert (status, printed) == (0, llm.chat(chat, seed=1, max_tokens=9)[0].text + "\n")


def test_run_remembers_the_conversation_until_it_is_cleared(kobento, monkeypatch):
    typed = ["My name is Ada.", "x " * 9000, "What is my name?", "/clear", "What is my name?", "/bye", "Say Ada."]
    monkeypatch.setattr("sys.stdin", io.StringIO("\n".join(typed)))
    status, printed = kobento("run", SMOLLM2, "--temperature", 0, "--max-tokens", 12)
    assert (status, ["Ada" in answer for answer in printed.splitlines()[1:]]) == (0, [True, False])


def test_pull_list_and_rm(kobento, imported, store_root):
    assert "demo is ready" in kobento("pull", DEMO)[1]
    assert kobento("pull", SMOLLM2)[0] == 0
    rows = {row.split()[0].rpartition(":")[0] or row.split()[0]: row for row in kobento("list")[1].splitlines() if row}
    assert re.search(r"juliagpt +\d\.\d MB", rows["bento:demo"])
    assert re.search(r"downloaded +2\d\d\.\d MB", rows[SMOLLM2])
    assert "hf cache rm model/" in kobento("rm", SMOLLM2)[1]

    older, newer = imported(DEMO)[0], imported(DEMO, "--activation", "relu")[0]
    assert f"Give it as bento:m:{older.name}" in kobento("pull", f"m:{older.name}")[1]
    for refused in (["m"], ["demo", "absent"], ["../models"], ["*"], ["m:../demo"]):
        assert (kobento("rm", *refused)[0], len(bentoml.models.list())) == (1, 3)
    assert kobento("rm", f"bento:m:{newer.name}") == (0, f"Removed m:{newer.name}\n")
    assert store.get("m").folder == older
    assert bentoml.models.get("m").tag.version == older.name
    os.truncate(imported(DEMO, "--activation", "relu")[0] / "model.yaml", 10)
    assert kobento("rm", "m", "demo", "--all")[0] == 0
    assert list(store_root.iterdir()) == []


def test_rm_leaves_another_programs_entry(kobento):
    with bentoml.models.create("theirs"):
        pass
    assert (kobento("rm", "theirs")[0], len(bentoml.models.list())) == (1, 1)
