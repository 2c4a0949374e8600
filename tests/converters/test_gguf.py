"""A GGUF file as a SOURCE, and the files that are refused."""

import json
import random
import shutil
import subprocess
import sys
import threading

import gguf
import pytest
import torch

from kobento import LLM
from kobento.converters import hub, layout
from kobento.converters.conversion import ImportOptions
from kobento.converters.sources import folder_to_serve
from kobento.engine.models.model import load_model
from kobento.engine.specs import ModelSpec
from kobento.errors import ModelError
from kobento.runners.adapter import Adapter
from kobento.runners.base import RunnerOptions
from kobento.runners.loading.plan import plan_load
from kobento.runners.loading.tokenizers import tokenizer_of
from kobento.runners.selection import parity
from kobento.runners.selection.reference import hf_logits
from tests import adapters, tiny
from tests.gguf import published
from tests.gguf.stored import FILES, PROBE
from tests.hub import mock_hub
from tests.support import ROOT

LLAMA = FILES / "llama.gguf"


def answer(source):
    with LLM(str(source)) as llm:
        return llm.generate("Hello", max_tokens=8, temperature=0)[0].text


def rewritten(target, without=(), **changes):
    """A key's dots are written as two underscores."""
    keys = {key.replace("__", "."): value for key, value in changes.items()}
    return published.rewrite(target, "llama", keys, dict.fromkeys(without))


def test_a_file_any_of_its_parts_its_folder_and_its_import_are_one_model(imported, tmp_path):
    parts = [shutil.copy(part, tmp_path) for part in sorted(FILES.glob("split-*"))]
    folder, printed = imported(parts[1])
    assert "llama with" in printed and "in BF16" in printed
    assert len(list(folder.glob("split-*.gguf"))) == 3
    blob = shutil.copy(LLAMA, tmp_path / "sha256-0123")  # as Ollama keeps it
    assert len({answer(source) for source in (LLAMA, parts[2], tmp_path, "bento:m", blob)}) == 1


def test_the_files_sampling_settings_and_stop_tokens_count(tmp_path):
    file = rewritten(tmp_path / "m.gguf", general__sampling__temp=0.3, tokenizer__ggml__eot_token_id=tiny.START)
    plan = plan_load(file, RunnerOptions())
    stated = {"temperature": 0.3, "eos_token_id": [tiny.EOS, tiny.START], "suppress_tokens": []}
    assert plan.checkpoint.gguf.generation == stated
    greedy = rewritten(tmp_path / "greedy.gguf", general__sampling__top_k=1)
    with LLM(str(greedy)) as llm:
        assert llm.generate("Hello", max_tokens=8)[0].text == answer(LLAMA)


def test_only_the_chosen_quantisation_is_downloaded(tmp_path):
    (repo := tmp_path / "repo").mkdir()
    for name, source in {"m-Q4_K_M": "k-quants", "m-Q8_0": "q8_0-gpt2", "m-F16": "f16", "mmproj-m-Q8_0": "f32"}.items():
        shutil.copy(FILES / f"{source}.gguf", repo / f"{name}.gguf")

    def downloaded(source, url, **more):
        environment = {"HF_ENDPOINT": url, "HF_HOME": str(tmp_path / "hf"), "BENTOML_HOME": str(tmp_path / "home")}
        command = [sys.executable, "-m", "kobento", "import", source]
        done = subprocess.run(command, env=environment | more, cwd=ROOT, capture_output=True, text=True)
        return done.stdout + done.stderr, sorted(file.name for file in tmp_path.glob("hf/hub/*/snapshots/*/*"))

    with mock_hub(repo, threading.Event()) as url:
        printed, files = downloaded("any/model:q8_0", url)
        assert "gpt2 with" in printed and "bento:any-model-q8_0" in printed and files == ["m-Q8_0.gguf"]
        assert downloaded("any/model", url)[1] == ["m-Q4_K_M.gguf", "m-Q8_0.gguf"]
        assert (
            "None of its GGUF files is Q5_K_M. It has m-F16, m-Q4_K_M, m-Q8_0."
            in downloaded("any/model:Q5_K_M", url)[0]
        )
    assert "already in the store" in downloaded("any/model:Q8_0", url, HF_HUB_OFFLINE="1")[0]
    assert "can't be downloaded" in downloaded("any/model:F16", url, HF_HUB_OFFLINE="1")[0]


def test_a_repo_with_neither_usual_quantisation_gives_its_first_model(imported, monkeypatch, tmp_path):
    for name, source in {"m-Q5_0": "blocks-of-32", "m-Q6_K": "k-quants"}.items():
        shutil.copy(FILES / f"{source}.gguf", tmp_path / f"{name}.gguf")
    monkeypatch.setattr(hub, "download", lambda *_, **__: tmp_path)  # the cache may have both from earlier loads
    assert [file.name for file in imported("any/model")[0].glob("*.gguf")] == ["m-Q5_0.gguf"]


@pytest.mark.parametrize(
    ("names", "quantisation", "chosen"),
    [
        ("m-BF16.gguf m-F16.gguf", "f16", "m-F16.gguf"),
        ("m.Q2_K.gguf m.Q2_K_L.gguf m.IQ2_K.gguf", "Q2_K", "m.Q2_K.gguf"),
        ("m_q4_0.gguf m_iq4_0.gguf", "Q4_0", "m_q4_0.gguf"),
        ("m-Q4_K_XL.gguf m-UD-Q4_K_XL.gguf", "UD-Q4_K_XL", "m-UD-Q4_K_XL.gguf"),
        ("m-Q8_0.gguf mmproj-F16.gguf imatrix.gguf", "", "m-Q8_0.gguf"),
        ("m-Q4_0.gguf Q8_0/m-Q8_0-00001-of-00001.gguf", "Q8_0", "Q8_0/m-Q8_0-00001-of-00001.gguf"),
        ("m-E2B_q4_0-it.gguf m-E2B-it-mmproj.gguf", "Q4_0", "m-E2B_q4_0-it.gguf"),
        ("m-v2_q4_0-it.gguf m-v2_q8_0-it.gguf", "", "m-v2_q8_0-it.gguf"),
        ("m-Q4_0-imat.gguf m-Q4_0.gguf m-Q4_0_4_8.gguf", "Q4_0", "m-Q4_0.gguf"),
        ("m-Q4_K_XL.gguf m-UD-Q4_K_XL.gguf", "Q4_K_XL", "m-Q4_K_XL.gguf"),
        ("m-BF16.gguf m-Q2_K.gguf m-Q8_0.gguf", "", "m-Q8_0.gguf"),
        ("imatrix_m.gguf m-Q5_K_M.gguf m-Q6_K.gguf", "", "m-Q5_K_M.gguf"),
        ("MTP/m-MTP-Q8_0.gguf MTP/m-Q8_0.gguf m-Q8_0.gguf", "Q8_0", "m-Q8_0.gguf"),
        ("MTP/m-Q8_0-MTP.gguf m-UD-Q4_K_XL.gguf", "", "m-UD-Q4_K_XL.gguf"),
        ("dflash-m-Q8_0.gguf eagle3-m-Q8_0.gguf m-mtp-Q8_0.gguf n-Q8_0.gguf", "", "n-Q8_0.gguf"),
        ("m-MTP-Q8_0.gguf m-Q2_K.gguf", "", "m-MTP-Q8_0.gguf"),
        ("model.safetensors m-Q4_K_M.gguf", "", "model.safetensors"),
        ("model.safetensors m-Q4_K_M.gguf", "Q4_K_M", "m-Q4_K_M.gguf"),
    ],
)
def test_which_file_of_a_repo_is_meant(names, quantisation, chosen):
    assert layout.needed_files(names.split(), False, quantisation) == [chosen]


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"general__architecture": "rwkv7"}, "its architecture 'rwkv7' is none of gemma, "),
        ({"general__architecture": "clip"}, "is a vision projector"),
        ({"general__type": "adapter"}, "is an adapter"),
        ({"tokenizer__ggml__pre": "viking"}, "its pre-tokenizer 'viking' is unknown"),
        ({"tokenizer__ggml__model": "t5"}, "its tokenizer is of the kind 't5'"),
        ({"llama__expert_count": 8}, "it is a Mixtral"),
        ({"llama__attention__scale": 0.5}, "Kobento lacks its setting llama.attention.scale = 0.5"),
        ({"llama__attention__sliding_window": 8}, "its setting llama.attention.sliding_window = 8"),
        ({"llama__rope__scaling__attn_factor": 2.0}, "its setting llama.rope.scaling.attn_factor = 2.0"),
        ({"llama__next_years_idea": True}, "its setting llama.next_years_idea = True"),
        ({"prism__hadamard__version": 1}, "its weights are stored rotated"),
        ({"general__architecture": "gptoss"}, "is in Ollama's own layout, and can't be served, as its architecture"),
        ({"tokenizer__ggml__pre": "default", "tokenizer__ggml__eos_token_ids": [1]}, "is in Ollama's own layout"),
        ({"llama__block_count": 1 << 30}, "tensors for 1073741824 layers"),
        ({"llama__embedding_length": 48}, "has the shape (261, 36)"),
        ({"without": ["blk.1.ffn_up.weight"]}, "it has no tensor model.layers.1.mlp.up_proj.weight"),
    ],
)
def test_what_cant_be_served_is_refused_by_name(changes, reason, refused, tmp_path):
    assert reason in refused(rewritten(tmp_path / "m.gguf", **changes))


def test_files_that_are_not_whole(refused, tmp_path):
    content = LLAMA.read_bytes()
    for length in (0, 6, 30, 3000, len(content) - 100):
        (tmp_path / "m.gguf").write_bytes(content[:length])
        assert "cut off" in refused(tmp_path / "m.gguf")
    (tmp_path / "m.gguf").write_bytes(content[:-64] + b"\xff" * 64)
    assert "holds NaN or Inf" in refused(tmp_path / "m.gguf")
    (tmp_path / "m.gguf").write_text("<!doctype html>")
    assert "can't be read as a GGUF file" in refused(tmp_path / "m.gguf")
    first = min(FILES.glob("split-*"))
    assert "split-00002-of-00003.gguf is missing" in refused(shutil.copy(first, tmp_path))
    assert "is one of 3 parts" in refused(shutil.copy(first, tmp_path / "m.gguf"))
    assert "The folder has several GGUF models: m, split." in refused(tmp_path)


@pytest.mark.parametrize("name", ["joined", "gemma4", "k-quants", "phi4-mini"])
def test_a_damaged_header_gives_a_model_or_a_refusal(name, tmp_path):
    content = (FILES / f"{name}.gguf").read_bytes()
    header = gguf.GGUFReader(FILES / f"{name}.gguf").data_offset
    rng, refusals = random.Random(0), 0
    for _ in range(250):
        damaged = bytearray(content)
        damaged[rng.choice([rng.randrange(1500), rng.randrange(header)])] = rng.choice(
            [0, 1, 127, 255, rng.randrange(256)]
        )
        (tmp_path / "m.gguf").write_bytes(damaged)
        try:
            plan = plan_load(tmp_path / "m.gguf", RunnerOptions())
            assert plan.weight_bytes() and tokenizer_of(plan)
        except ModelError:
            refusals += 1
    assert 50 < refusals < 250


def test_check_takes_a_gguf_file(kobento):
    report = json.loads(kobento("check", FILES / "k-quants.gguf", "--weights", "int4", "--json")[1])
    findings = {finding["check"]: finding for finding in report["findings"]}
    assert (report["runner"], report["dtype"], findings["logits"]["status"]) == ("fused", "gguf.Q4_K_M", "ok")
    assert "quantised already" in findings["quantising"]["message"]


def test_an_adapter_shares_a_gguf_base_and_is_never_merged_into_it(refused, kobento, tmp_path):
    base = tiny.save(tmp_path / "base", dtype=torch.bfloat16)
    adapted = adapters.save(tmp_path / "tuned", base, use_dora=True)
    spec = ModelSpec("tuned", str(tmp_path / "tuned"), base=str(LLAMA))
    folders = folder_to_serve(spec.source, spec.name, ImportOptions(base=spec.base))
    plan = plan_load(folders.base, RunnerOptions("float32"))
    model = load_model(plan, spec, Adapter(folders, plan))
    logits = parity.runner_logits(model.selected.runner, PROBE, adapter=model.inputs.adapter)
    assert parity.relative_error(logits, hf_logits(adapted, PROBE)) < 1e-4
    assert "can't be merged into a GGUF file" in refused(spec.source, "--base", LLAMA)
    assert "It shares its base's weights" in kobento("check", spec.source, "--base", LLAMA, "--json")[1]
