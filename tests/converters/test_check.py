"""`kobento check`, on models that are each broken in one way."""

import json

import pytest
import torch
from safetensors.torch import save_file

from benchmarks.models import SMOLLM2
from kobento.runners.cpu.runner import FusedRunner
from kobento.runners.selection.parity import PROBE_TOKENS
from tests import tiny
from tests.engine.test_prompts import NO_SYSTEM
from tests.support import DEMO


@pytest.fixture
def check(kobento):
    def run(source):
        status, printed = kobento("check", source, "--json")
        report = json.loads(printed)
        assert status == (not report["ok"])
        return report, {f["check"]: (f["status"], f["message"]) for f in report["findings"] if f["status"] != "ok"}

    return run


def test_a_real_model_is_sound(check):
    report, findings = check(SMOLLM2)
    assert (report["ok"], findings) == (True, {})
    assert (report["architecture"], report["context"], report["runner"]) == ("llama", 8192, "fused")
    assert (report["parameters"], report["weights_mb"]) == (134_515_008, 256.6)
    assert "Paris" in report["sample"]
    assert report["tokens_per_second"] > 0


def test_the_table_for_a_checkpoint_which_stays_out_of_the_store(kobento, store_root):
    status, printed = kobento("check", DEMO)
    assert (status, list(store_root.iterdir())) == (0, [])
    assert "No problem found" in printed


@pytest.mark.parametrize(
    ("changes", "name", "status", "words"),
    [
        ({"eos_token_id": tiny.EOS}, "turn end", "problem", "<end> (id 4), which no config lists"),
        ({"words": tiny.tokenizer("<bos><bos>" + tiny.TEMPLATE)}, "BOS", "problem", "doubled"),
        ({"words": tiny.tokenizer("<bos>" + tiny.TEMPLATE, adds_bos=True)}, "BOS", "warning", "doubled if"),
        ({"words": tiny.tokenizer(adds_bos=True)}, "BOS", "problem", "missing"),
        ({"family": "gemma"}, "BOS", "problem", "Gemma needs one"),
        ({"words": tiny.tokenizer(None)}, "chat template", "warning", "no chat template"),
        ({"words": tiny.tokenizer(NO_SYSTEM)}, "chat template", "warning", "refuses or drops a system message"),
        ({"words": tiny.tokenizer(extra=["<new>"])}, "vocabulary", "warning", "261 rows, so a prompt with <new>"),
        ({"vocab_size": 2000}, "vocabulary", "problem", "trained with"),
    ],
)
def test_each_finding(changes, name, status, words, check, tmp_path):
    report, findings = check(tiny.save(tmp_path, **changes))
    assert list(findings) == [name]
    assert (findings[name][0], report["ok"]) == (status, status == "warning")
    assert words in findings[name][1]


def test_missing_weights(check, tmp_path):
    save_file({"model.norm.weight": torch.ones(36)}, tiny.save(tmp_path) / "model.safetensors", {"format": "pt"})
    assert "missing the weights" in check(tmp_path)[1]["load"][1]


@pytest.mark.parametrize(("dtype", "status"), [(torch.float16, "problem"), (torch.float32, "warning")])
def test_float16_overflow(dtype, status, check, tmp_path):
    model = tiny.model()
    model.model.layers[0].post_attention_layernorm.weight.data *= 1000
    model.to(dtype).save_pretrained(tiny.save(tmp_path))
    assert check(tmp_path)[1]["float16"][0] == status


def test_served_logits_that_differ(check, tmp_path, monkeypatch):
    forward = FusedRunner.forward
    monkeypatch.setattr(FusedRunner, "forward", lambda self, c: forward(self, c) + (c[0].start > PROBE_TOKENS))
    assert check(tiny.save(tmp_path))[1]["logits"][0] == "problem"


def test_it_tells_what_quantising_costs(kobento, tmp_path):
    folder = tiny.save(tmp_path / "m", hidden_size=192, intermediate_size=384)
    (data := tmp_path / "data.jsonl").write_text(json.dumps({"text": "a" * 99}))
    int8, int4, own = (
        json.loads(kobento("check", folder, "--json", "--weights", *flags)[1])["quantising"]
        for flags in (["int8"], ["int4"], ["int4", "--data", data])
    )
    assert 0 < 10 * int8["kl_divergence"] < int4["kl_divergence"] < 0.1
    assert 0.4 < int4["top_token_agreement"] < int8["top_token_agreement"] < 1
    assert int4["weights_mb"] < int8["weights_mb"] < int4["unquantised_weights_mb"] / 3
    assert int4["tokens_per_second"] and int4["unquantised_tokens_per_second"]
    assert (int4["tokens"], own["tokens"]) == (4096, 100)
    assert "KL divergence from float32, over 4,096 tokens" in kobento("check", folder, "--weights", "int8")[1]
    assert "quantising" not in json.loads(kobento("check", folder, "--json")[1])
