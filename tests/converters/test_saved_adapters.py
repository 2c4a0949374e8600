"""Adapters as training tools save them, merged onto their bases."""

import json
import re

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from kobento.converters import bases, hub
from kobento.engine.errors import InvalidRequest
from kobento.engine.requests import Request
from kobento.runners.weights.names import adapter_name
from tests import tiny
from tests.converters.test_huggingface import assert_serves_like, trained
from tests.converters.test_saved_models import rename
from tests.support import edit_json, load, run

WEIGHTS = "adapter_model.safetensors"
MULTIMODAL = ["gemma3", "gemma4", "qwen3_5"]


def save_adapter(folder, base, shape=AutoModelForCausalLM, **lora):
    adapted = trained(shape.from_pretrained(base), **lora)
    adapted.save_pretrained(folder)
    return adapted


@pytest.fixture(scope="module")
def multimodal_base(tmp_path_factory):
    folders = {family: tmp_path_factory.mktemp(family) for family in MULTIMODAL}
    for family, folder in folders.items():
        tiny.multimodal(family).save_pretrained(folder)
        tiny.tokenizer().save_pretrained(folder)
    return folders


@pytest.mark.parametrize("with_tokenizer", [False, True])
def test_a_base_whose_tokenizer_has_a_token_that_its_embedding_lacks(with_tokenizer, imported, tmp_path):
    words = tiny.tokenizer(extra=["<image>"])
    adapted = save_adapter(
        tmp_path / "a", tiny.save(tmp_path / "base", "gemma3", words=words), target_modules=["q_proj"]
    )
    if with_tokenizer:
        words.save_pretrained(tmp_path / "a")
    folder, _ = imported(tmp_path / "a")
    assert_serves_like(folder, adapted)
    model = load(folder)
    assert run(model, Request(prompts=["an image"], options={"max_tokens": 2}))
    with pytest.raises(InvalidRequest, match="token id outside"):
        run(model, Request(prompts=["an <image>"]))


def test_but_a_token_that_the_adapter_added_needs_its_embedding(refused, tmp_path):
    base = tiny.save(tmp_path / "base", words=tiny.tokenizer(extra=["<image>"]))
    save_adapter(tmp_path / "a", base, target_modules=["q_proj"])
    tiny.tokenizer(extra=["<image>", "<new>"]).save_pretrained(tmp_path / "a")
    assert "save_embedding_layers" in refused(tmp_path / "a")


@pytest.mark.parametrize(
    "lora",
    [
        {"target_modules": "all-linear"},
        {
            "target_modules": r"model\.language_model\..*\.(q|down)_proj",
            "exclude_modules": r".*language_model\.layers\.0\.mlp.*",
            "rank_pattern": {"language_model.layers.1.mlp.down_proj": 2},
            "alpha_pattern": {r"^model\.language_model\.layers\.1\..*": 50},
        },
        {
            "target_modules": r".*language_model.*up_proj",
            "modules_to_save": ["language_model.embed_tokens", "lm_head", "multi_modal_projector", "merger"],
            "use_dora": True,
        },
        {"target_modules": r".*language_model.*up_proj", "trainable_token_indices": [5, 9]},
    ],
    ids=["all", "patterns", "saved", "tokens"],
)
@pytest.mark.parametrize("family", MULTIMODAL)
def test_a_lora_of_the_multimodal_class(family, lora, multimodal_base, imported, tmp_path):
    adapted = save_adapter(tmp_path, multimodal_base[family], AutoModelForImageTextToText, **lora)
    folder, _ = imported(tmp_path)
    assert_serves_like(folder, adapted)
    _, report = AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert not report["missing_keys"]


def test_a_base_that_is_served_as_its_multimodal_class(imported, tmp_path):
    sizes = {"hidden_size": 36, "num_hidden_layers": 2, "intermediate_size": 50, "vocab_size": tiny.VOCAB}
    whole = AutoModelForCausalLM.from_config(AutoConfig.for_model("gemma4_unified", text_config=sizes))
    tiny.scramble(whole).save_pretrained(tmp_path / "base")
    tiny.tokenizer().save_pretrained(tmp_path / "base")
    adapted = save_adapter(tmp_path / "a", tmp_path / "base", target_modules="all-linear")
    assert any("language_model" in key for key in load_file(tmp_path / "a" / WEIGHTS))
    assert_serves_like(imported(tmp_path / "a")[0], adapted)


def test_a_lora_in_the_layout_of_an_old_transformers(multimodal_base, imported, tmp_path):
    lora = {"target_modules": r".*language_model.*q_proj|lm_head", "alpha_pattern": {"lm_head": 30}}
    adapted = save_adapter(tmp_path, multimodal_base["gemma3"], AutoModelForImageTextToText, **lora)
    rename(tmp_path / WEIGHTS, lambda key: key.replace("model.language_model.", "language_model.model."))
    rename(tmp_path / WEIGHTS, lambda key: key.replace("lm_head", "language_model.lm_head"))
    edit_json(
        tmp_path / "adapter_config.json",
        target_modules=r"language_model\.(model\..*q_proj|lm_head)",
        alpha_pattern={"language_model.lm_head": 30},
    )
    assert_serves_like(imported(tmp_path)[0], adapted)


@pytest.mark.parametrize("family", MULTIMODAL)
def test_a_lora_of_the_text_class_on_a_multimodal_checkpoint(family, multimodal_base, imported, tmp_path):
    whole = tiny.multimodal(family)
    text = AutoModelForCausalLM.from_config(whole.config.text_config)
    text.model, text.lm_head = whole.model.language_model, whole.lm_head
    adapted = trained(text, target_modules=r"model\.layers\..*\.(q|up)_proj")
    adapted.save_pretrained(tmp_path)
    assert_serves_like(imported(tmp_path, "--base", multimodal_base[family])[0], adapted)


def test_gemma4s_projections_that_nothing_reads_are_left_out(multimodal_base, imported, tmp_path):
    lora = {"target_modules": r".*language_model.*[kv]_proj"}
    adapted = save_adapter(tmp_path, multimodal_base["gemma4"], AutoModelForImageTextToText, **lora)
    tensors = load_file(tmp_path / WEIGHTS)
    idle = {key.replace("layers.0", "layers.2"): tensor.clone() for key, tensor in tensors.items() if "layers.0" in key}
    assert idle.keys().isdisjoint(tensors)
    save_file(tensors | idle, tmp_path / WEIGHTS)
    assert_serves_like(imported(tmp_path)[0], adapted)


def test_a_multimodal_lora_that_does_not_fit_is_refused(multimodal_base, refused, tmp_path):
    base = multimodal_base["gemma3"]
    save_adapter(tmp_path / "eyes", base, AutoModelForImageTextToText, target_modules=r".*vision_tower.*q_proj")
    assert "no weights for the text model" in refused(tmp_path / "eyes")
    save_adapter(tmp_path / "a", base, AutoModelForImageTextToText, target_modules=r".*language_model.*q_proj")
    deep = tiny.save(tmp_path / "deep", "gemma3", num_hidden_layers=3, layer_types=["full_attention"] * 3)
    assert "is missing the weights" in refused(tmp_path / "a", "--base", deep)


@pytest.mark.parametrize(
    "wrap",
    [
        lambda key: f"_orig_mod.{key}",
        lambda key: f"module.pretrained_model.{key}",
        lambda key: key.replace("base_model.model.", "base_model.model._orig_mod."),
        lambda key: re.sub(r"(layers\.\d\.)", r"\1_fsdp_wrapped_module._checkpoint_wrapped_module.", key),
        lambda key: key.removeprefix("base_model.model."),
    ],
    ids=["compiled", "trl", "compiled-base", "fsdp", "bare"],
)
def test_an_adapter_with_a_wrappers_names(wrap, tiny_folder, imported, tmp_path):
    adapted = save_adapter(tmp_path, tiny_folder, target_modules=["q_proj"], modules_to_save=["norm"])
    rename(tmp_path / WEIGHTS, wrap)
    assert_serves_like(imported(tmp_path)[0], adapted)


def test_an_adapter_that_is_the_state_dict_of_pefts_model(tiny_folder, imported, tmp_path):
    lora = {"target_modules": ["q_proj", "embed_tokens"], "modules_to_save": ["lm_head"], "use_dora": True}
    adapted = save_adapter(tmp_path, tiny_folder, **lora)
    (tmp_path / WEIGHTS).unlink()
    torch.save(adapted.state_dict() | {"v_head.summary.weight": torch.ones(1, 36)}, tmp_path / "adapter_model.bin")
    assert_serves_like(imported(tmp_path)[0], adapted)


def test_an_adapter_on_a_base_with_a_wrappers_names(imported, tmp_path):
    adapted = save_adapter(tmp_path / "a", tiny.save(tmp_path / "base"), target_modules=["q_proj"])
    rename(tmp_path / "base" / "model.safetensors", lambda key: f"_orig_mod.{key}")
    folder, _ = imported(tmp_path / "a")
    assert_serves_like(folder, adapted)
    assert "model.norm.weight" in load_file(folder / "model.safetensors")


@pytest.mark.parametrize(
    ("key", "name"),
    [
        ("model.layers.0.mlp.up_proj.lora_B.default.bias", "model.layers.0.mlp.up_proj.lora_B.bias"),
        ("model.language_model.embed_tokens.lora_embedding_A.default", "model.embed_tokens.lora_embedding_A"),
        ("language_model.lm_head.modules_to_save.weight", "lm_head.weight"),
        ("model.language_model.language_model.language_model.norm.weight", "model.norm.weight"),
        ("lm_head.lora_A.reference.weight", "lm_head.lora_A.reference.weight"),
        ("lm_head.original_module.weight", None),
        ("model.language_model.visual.merger.linear_fc1.lora_A.weight", None),
        ("model.audio_tower.output_proj.lora_A.weight", None),
    ],
)
def test_the_name_of_a_key(key, name):
    assert adapter_name(f"base_model.model.{key}") == name


@pytest.mark.parametrize(
    ("named", "revision", "source", "noted"),
    [
        ("unsloth/Qwen3-0.6B-bnb-4bit", None, "unsloth/Qwen3-0.6B", True),
        ("unsloth/gemma-3-1b-it-unsloth-bnb-4bit", "abc123", "unsloth/gemma-3-1b-it", True),
        ("unsloth/Llama-3.2-1B-Instruct-FP8-Block", None, "unsloth/Llama-3.2-1B-Instruct", True),
        ("unsloth/llama-3-8b", "unsloth", "unsloth/llama-3-8b", False),
        ("someone/model-bnb-4bit", "abc123", "someone/model-bnb-4bit@abc123", False),
    ],
)
def test_the_base_that_an_adapter_names(named, revision, source, noted, tmp_path):
    (tmp_path / "adapter_config.json").write_text(json.dumps({"base_model_name_or_path": named, "revision": revision}))
    base = bases.base_of(tmp_path)
    assert (base.source, [named in note and source in note for note in base.notes]) == (source, [True] * noted)


def test_an_adapter_of_unsloths_quantised_copy(tiny_folder, imported, monkeypatch, tmp_path):
    adapted = save_adapter(tmp_path, tiny_folder, target_modules=["q_proj"])
    edit_json(tmp_path / "adapter_config.json", base_model_name_or_path="unsloth/tiny-unsloth-bnb-4bit")
    monkeypatch.setattr(hub, "download", lambda source, *_, **__: {"unsloth/tiny": tiny_folder}[source])
    assert_serves_like(imported(tmp_path)[0], adapted)


def test_any_other_quantised_base_is_named_as_the_cause(refused, tmp_path):
    save_adapter(tmp_path / "a", tiny.save(tmp_path / "base"), target_modules=["q_proj"])
    rename(tmp_path / "base" / "model.safetensors", lambda key: key.replace("proj.weight", "proj.qweight"))
    assert re.search("base can't be used.* AWQ or GPTQ .* --base", refused(tmp_path / "a"))
