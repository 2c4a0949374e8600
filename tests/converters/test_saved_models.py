"""Whole models, tokenizers and output folders as training tools save them."""

import io
import json
import os
import re
import subprocess
import sys

import pytest
import sentencepiece
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from kobento.converters import hub, layout
from kobento.converters.huggingface import find_parts
from kobento.errors import ModelError
from kobento.runners.files import file_names
from kobento.runners.hf.loading import load_hf_model
from tests import tiny
from tests.converters.test_huggingface import assert_serves_like, trained
from tests.hub import listing
from tests.support import ROOT, answer, ask, edit_json, load

WEIGHTS = "model.safetensors"


def rewrite(file, change):
    save_file(change({key: tensor.clone() for key, tensor in load_file(file).items()}), file, {"format": "pt"})


def rename(file, new_key):
    rewrite(file, lambda tensors: {new_key(key): tensor for key, tensor in tensors.items()})


WRAPPERS = {
    "compiled": lambda key: f"_orig_mod.{key}",
    "ddp": lambda key: f"module._orig_mod.{key}",
    "lightning": lambda key: f"_forward_module.{key}",
    "trl": lambda key: f"pretrained_model.{key}",
    "fsdp": lambda key: "_fsdp_wrapped_module." + re.sub(r"(\.\d\.)", r"\1_checkpoint_wrapped_module._orig_mod.", key),
    "peft": lambda key: "base_model.model." + key.replace("q_proj.", "q_proj.base_layer."),
}


@pytest.mark.parametrize(
    ("family", "runner", "wrapper"),
    [
        *(("llama", "fused", wrapper) for wrapper in WRAPPERS),
        *(("gpt2", "fused", "compiled"), ("gpt_neox", "fused", "ddp"), ("granite4", "fused", "fsdp")),
        *(
            ("qwen2_moe", "fused", "fsdp"),
            ("lfm2", "fused", "trl"),
            ("olmoe", "packed", "fsdp"),
            ("mamba", "plain", "trl"),
        ),
    ],
)
def test_a_model_with_a_wrappers_names(family, runner, wrapper, imported, tmp_path):
    rename(tiny.save(tmp_path, family) / WEIGHTS, WRAPPERS[wrapper])
    rewrite(tmp_path / WEIGHTS, lambda tensors: tensors | {"v_head.summary.weight": torch.ones(1, 36)})
    folder, printed = imported(tmp_path)
    assert "doesn't use" not in printed
    assert load(folder).selected.runner.name == runner
    assert_serves_like(folder, tiny.model(family))


def test_shards_and_pickles_with_a_wrappers_names(imported, tmp_path):
    (tiny.save(tmp_path / "pickle") / WEIGHTS).unlink()
    wrapped = {f"_orig_mod.{key}": tensor.clone() for key, tensor in tiny.model().state_dict().items()}
    torch.save(wrapped, tmp_path / "pickle" / "pytorch_model.bin")
    tiny.model().save_pretrained(tmp_path / "shards", state_dict=wrapped, max_shard_size="30KB")
    for form in ("pickle", "shards"):
        assert_serves_like(imported(tmp_path / form, "--tokenizer", tmp_path / "pickle")[0], tiny.model())


@pytest.mark.parametrize("family", ["gemma3", "gemma4", "qwen3_5"])
def test_a_multimodal_model_whose_names_repeat_a_level(family, imported, tmp_path):
    tiny.multimodal(family).save_pretrained(tmp_path, save_original_format=False)
    tiny.tokenizer().save_pretrained(tmp_path)
    rename(tmp_path / WEIGHTS, lambda key: "_orig_mod." + key.replace("language_model.", "language_model." * 3))
    assert_serves_like(imported(tmp_path)[0], tiny.multimodal(family))


@pytest.mark.parametrize("level", [".base_layer.", "."])
def test_a_lora_among_whole_weights_is_never_dropped(level, refused, tmp_path):
    state = trained(tiny.model(), target_modules=["q_proj"]).state_dict()
    rewrite(tiny.save(tmp_path) / WEIGHTS, lambda _: {key: tensor.clone() for key, tensor in state.items()})
    rename(tmp_path / WEIGHTS, lambda key: key.replace(".base_layer.", level))
    assert "merge_and_unload" in refused(tmp_path)
    with pytest.raises(ModelError, match="merge_and_unload"):
        load(tmp_path)


def codes(weight, dtype, packing=1):
    return torch.zeros(len(weight), weight.shape[1] // packing, dtype=dtype)


def quantise(folder, stored_as, **settings):
    """Each projection is stored as the tensors that `stored_as` makes of its weight."""

    def change(tensors):
        for key in [key for key in tensors if key.endswith("proj.weight")]:
            parts = stored_as(tensors.pop(key))
            tensors |= {key.removesuffix("weight") + part: tensor.clone() for part, tensor in parts.items()}
        return tensors

    rewrite(folder / WEIGHTS, change)
    edit_json(folder / "config.json", **settings)
    return folder


SCALE = torch.ones(1)
QUANTISED = [
    (
        "bitsandbytes",
        {"quant_method": "bitsandbytes", "load_in_4bit": True},
        lambda w: {"weight": codes(w, torch.uint8, 2).reshape(-1, 1), "weight.absmax": SCALE},
    ),
    ("bitsandbytes", None, lambda w: {"weight": codes(w, torch.int8), "SCB": SCALE}),
    ("AWQ", {"quant_method": "awq", "bits": 4}, lambda w: {"qweight": codes(w, torch.int32, 8), "scales": SCALE}),
    ("GPTQ", {"quant_method": "gptq", "bits": 4}, lambda w: {"qweight": codes(w, torch.int32, 8), "g_idx": SCALE}),
    ("MLX", {"group_size": 64, "bits": 4}, lambda w: {"weight": codes(w, torch.uint32, 8), "scales": SCALE}),
    ("MLX", None, lambda w: {"weight": codes(w, torch.uint32, 8), "scales": SCALE, "biases": SCALE}),
    ("EXL2", {"quant_method": "exl2"}, lambda w: {"q_weight": codes(w, torch.int32, 8)}),
    ("HQQ", {"quant_method": "hqq"}, lambda w: {"W_q": codes(w, torch.uint8, 2)}),
    (
        "compressed-tensors",
        {"quant_method": "compressed-tensors"},
        lambda w: {"weight": codes(w, torch.int8), "weight_scale": SCALE},
    ),
    ("modelopt", {"quant_method": "modelopt"}, lambda w: {"weight": w.to(torch.float8_e4m3fn), "weight_scale": SCALE}),
]


@pytest.mark.parametrize(("form", "settings", "stored_as"), QUANTISED, ids=[row[0] for row in QUANTISED])
def test_a_quantised_format_is_named(form, settings, stored_as, refused, tmp_path):
    quantise(tiny.save(tmp_path), stored_as, **{"quantization_config": settings} if settings else {})
    message = f"in the {form} format.* full-precision"
    assert re.search(message, refused(tmp_path))
    with pytest.raises(ModelError, match=message):
        load(tmp_path)


def test_a_format_that_transformers_widens_still_loads(tmp_path):
    quantise(
        tiny.save(tmp_path),
        lambda w: {"weight": (w * 8).to(torch.float8_e4m3fn), "weight_scale_inv": torch.full((len(w) // 2, 1), 1 / 8)},
        quantization_config={"quant_method": "fp8", "weight_block_size": [2, 128]},
    )
    served, original = (
        m.model.layers[0].mlp.up_proj.weight for m in (load_hf_model(tmp_path, "float32"), tiny.model())
    )
    assert torch.allclose(served.float(), original, rtol=0.07, atol=1e-3)


def test_mlxs_unquantised_weights_are_refused_only_if_their_layout_differs(imported, refused, tmp_path):
    for family in ("llama", "lfm2"):
        tensors = load_file(tiny.save(tmp_path / family, family) / WEIGHTS)
        moved = {key: (t.transpose(1, 2) if t.dim() == 3 else t).contiguous().clone() for key, t in tensors.items()}
        save_file(moved, tmp_path / family / WEIGHTS, {"format": "mlx"})
    assert "MLX's layout" in refused(tmp_path / "lfm2")
    assert_serves_like(imported(tmp_path / "llama")[0], tiny.model())


def test_a_config_that_still_calls_merged_weights_quantised(refused, tmp_path):
    edit_json(tiny.save(tmp_path) / "config.json", quantization_config=QUANTISED[0][1])
    assert "Take its `quantization_config` out" in refused(tmp_path)


@pytest.mark.parametrize(
    ("files", "words"),
    [
        (["adapter_config.json", "0000100_adapters.safetensors", "adapters.safetensors"], "MLX adapter.*mlx_lm.fuse"),
        (["config.json", "weights.00.safetensors"], "MLX's format"),
        (["config.json", "gptq_model-4bit-128g.safetensors"], "GPTQ"),
        (["config.json", "output.safetensors"], "EXL2"),
        (["config.json", "qmodel.pt"], "HQQ"),
        (["checkpoint-5/pytorch_model_fsdp_0/__0_0.distcp"], "FSDP.*merge-weights"),
        (["checkpoint-5/global_step5/mp_rank_00_model_states.pt"], "DeepSpeed.*zero_to_fp32"),
    ],
)
def test_a_format_with_files_of_its_own_is_named_before_any_download(files, words, refused, monkeypatch, tmp_path):
    for name in files:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text("{}")
    monkeypatch.setattr(hub, "list_repo_tree", lambda *_, **__: listing(files))
    assert re.search(words, refused(tmp_path))
    assert re.search(words, refused("someone/fine-tune"))


_AS_IT_IS = {"byte_fallback": True, "normalization_rule_name": "identity", "remove_extra_whitespaces": False}
SENTENCEPIECE = {
    "llama": _AS_IT_IS | {"model_type": "bpe", "split_digits": True},
    "gemma": _AS_IT_IS | {"model_type": "bpe", "add_dummy_prefix": False, "user_defined_symbols": ["<turn>", "  "]},
    "unigram": {},
}


def save_with_sentencepiece(folder, style):
    tiny.model(vocab_size=400).save_pretrained(folder)
    lines, proto = (ROOT / "README.md").read_text().splitlines(), io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(lines), model_writer=proto, vocab_size=400, minloglevel=2, **SENTENCEPIECE[style]
    )
    (folder / "tokenizer.model").write_bytes(proto.getvalue())
    return sentencepiece.SentencePieceProcessor(model_proto=proto.getvalue())


@pytest.mark.parametrize("settings", [None, {"tokenizer_class": "LlamaTokenizer", "add_bos_token": True}], ids=str)
@pytest.mark.parametrize("style", SENTENCEPIECE)
def test_a_folder_with_only_a_sentencepiece_model(style, settings, imported, tmp_path):
    reference = save_with_sentencepiece(tmp_path, style)
    if settings:
        (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings))
    model = load(imported(tmp_path)[0])
    for text in ("Serve a model", " a space", "  two  spaces ", "def f():\n    return 12\n", "日本 ﬁ é", "a<turn> b"):
        assert model.inputs.prompter.encode_text(text, True) == reference.encode(text, add_bos=bool(settings))
    assert (
        answer(model, ask("Yes?", max_tokens=8, temperature=0, logit_bias={reference.piece_to_id("e"): 100})) == "e" * 8
    )


def test_a_sentencepiece_model_that_was_not_fetched(refused, tmp_path):
    tiny.model().save_pretrained(tmp_path)
    (tmp_path / "tokenizer.model").write_text("version https://git-lfs.github.com/spec/v1\n")
    assert "git lfs pull" in refused(tmp_path)


def test_an_adapter_with_only_a_sentencepiece_model(imported, tmp_path):
    save_with_sentencepiece(tmp_path / "base", "llama")
    adapted = trained(AutoModelForCausalLM.from_pretrained(tmp_path / "base"), target_modules=["q_proj"])
    adapted.save_pretrained(tmp_path / "a")
    assert_serves_like(imported(tmp_path / "a")[0], adapted)


def test_such_a_tokenizer_and_a_wrappers_names_are_read_without_torch(tmp_path):
    save_with_sentencepiece(tmp_path, "llama")
    rename(tmp_path / WEIGHTS, WRAPPERS["compiled"])
    script = """
import pathlib, sys
from kobento.runners.base import RunnerOptions
from kobento.runners.loading.plan import plan_load
from kobento.runners.loading.tokenizers import tokenizer_of
plan = plan_load(pathlib.Path(sys.argv[1]), RunnerOptions("auto", 1, 1 << 20, use_gpu=False))
assert plan.description and len(tokenizer_of(plan)) == 400 and "torch" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script, tmp_path], cwd=ROOT, check=True)


def save_at(folder, time, finished=True):
    """As Trainer saves a checkpoint, at this time."""
    os.utime(tiny.save(folder) / WEIGHTS, (time, time))
    if finished:
        (folder / layout.TRAINER_STATE).write_text("{}")
        os.utime(folder / layout.TRAINER_STATE, (time + 1, time + 1))
    return folder


def test_the_weights_that_were_saved_last(tmp_path):
    def taken():
        return [find_parts(tmp_path, False, last_saved).folder for last_saved in (False, True)]

    old = save_at(tmp_path / "checkpoint-900", 100)
    assert taken() == [old, old]
    new = save_at(tmp_path / "checkpoint-10", 200)
    assert taken() == [old, new]
    save_at(tmp_path, 150, finished=False)
    assert taken() == [tmp_path, new]
    assert find_parts(tmp_path, False, True).notes == ("Took checkpoint-10, whose weights were saved last.",)
    save_at(tmp_path, 300, finished=False)
    assert taken() == [tmp_path, tmp_path]


@pytest.mark.parametrize("last_saved", [False, True])
def test_a_checkpoint_that_is_still_being_written_is_passed_over(last_saved, tmp_path):
    done = save_at(tmp_path / "checkpoint-10", 100)
    later = save_at(tmp_path / "checkpoint-20", 200, finished=False)
    assert find_parts(tmp_path, False, last_saved).folder == done
    assert f"checkpoint-10/{WEIGHTS}" in layout.needed_files(file_names.names_in(tmp_path), False)
    save_at(later, 200)
    assert find_parts(tmp_path, False, last_saved).folder == later


def test_so_is_one_that_a_second_run_is_writing_over(tmp_path):
    stale = save_at(tmp_path / "checkpoint-20", 100)
    done = save_at(tmp_path / "checkpoint-10", 200)
    save_at(stale, 300, finished=False)
    assert find_parts(tmp_path, False, True).folder == done
