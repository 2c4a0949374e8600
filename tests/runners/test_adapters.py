import logging
from dataclasses import replace

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from kobento.engine.specs import ModelSpec
from kobento.errors import ModelError
from kobento.runners.base import Chunk
from kobento.runners.selection import parity
from kobento.runners.selection.reference import hf_logits
from kobento.settings import read_settings
from tests import adapters, tiny
from tests.support import TOLERANCES, ask, drain, edit_json, run

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")  # peft's advice

NEW = ["<rice>", "<fish>"]
ENDS = ["embed_tokens", "lm_head"]
SETTINGS = {
    "some modules": {"target_modules": ["q_proj", "v_proj", "up_proj"]},
    "a regex": {"target_modules": r".*\.1\..*(k|down)_proj"},
    "one layer": {"target_modules": ["o_proj"], "layers_to_transform": [0]},
    "patterns": {"rank_pattern": {"k_proj": 1, r"0\.mlp\.up_proj": 37}, "alpha_pattern": {"^model.layers.1.*": 20}},
    "rsLoRA": {"use_rslora": True, "r": 17},
    "DoRA": {"use_dora": True},
    "a LoRA bias": {"lora_bias": True},
    "the head": {"target_modules": ["lm_head"]},
    "the embedding": {"target_modules": ["embed_tokens"], "saving": {"save_embedding_layers": False}},
    "DoRA on both ends": {"target_modules": ENDS, "use_dora": True},
    "tied LoRAs": {"target_modules": ["embed_tokens", "q_proj"], "ensure_weight_tying": True},
    "a saved head": {"modules_to_save": ["lm_head"]},
    "a saved embedding": {"modules_to_save": ["embed_tokens"]},
    "a saved embedding that stays tied": {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True},
    "added tokens": {"added": NEW},
    "added tokens, saved ends": {"added": NEW, "modules_to_save": ENDS},
    "added tokens, LoRA on the ends": {"added": NEW, "target_modules": ENDS},
    "added tokens, DoRA on the ends": {"added": NEW, "target_modules": ENDS, "use_dora": True},
    "trainable tokens": {"trainable_token_indices": [200, 9]},
    "added trainable tokens": {"added": NEW, "trainable_token_indices": {"embed_tokens": [tiny.VOCAB + 1, tiny.VOCAB]}},
}


@pytest.fixture
def opened():
    """Models from one loader, as a server's are."""
    loader = read_settings(CPU_THREADS=2, kv_cache_mb=16).model_copy(update={"cache_mb": 0}).loader()
    return lambda folder, **keys: loader.open(ModelSpec(folder.name, str(folder), **keys))


def probe(model):
    return [*parity.probe_tokens(tiny.VOCAB, 30), 9, 200, model.inputs.vocab_size - 1, model.inputs.vocab_size - 2]


def error_of(model, reference):
    served = parity.runner_logits(model.selected.runner, probe(model), adapter=model.inputs.adapter)
    return parity.relative_error(served, hf_logits(reference, probe(model), widen=False))


@pytest.mark.parametrize("tied", [True, False])
@pytest.mark.parametrize("name", SETTINGS)
def test_what_peft_writes_is_shared_and_equals_peft(name, tied, opened, tmp_path):
    base = tiny.save(tmp_path / "base", tie_word_embeddings=tied)
    reference = adapters.save(tmp_path / "adapter", base, **SETTINGS[name])
    model = opened(tmp_path / "adapter")
    assert model.inputs.adapter
    assert error_of(model, reference) < 1e-4


@pytest.mark.parametrize("family", tiny.FUSED)
def test_every_fused_family_shares(family, opened, tmp_path):
    base = tiny.save(tmp_path / "base", family)
    targets = (
        r".*self_attn\.._proj|.*shared_expert_gate" if family in ("qwen2_moe", "qwen3_moe", "mixtral") else "all-linear"
    )
    options = {"target_modules": targets, "use_dora": True, "modules_to_save": ["lm_head"]}
    reference = adapters.save(tmp_path / "adapter", base, **options)
    model = opened(tmp_path / "adapter")
    assert model.inputs.adapter
    assert error_of(model, reference) < 1e-4


@pytest.mark.parametrize("family", ["qwen3_moe", "granitemoe"])
def test_a_lora_on_the_experts_is_merged(family, opened, tmp_path):
    """For Qwen's, peft takes "all-linear" to mean them too."""
    targets = {"target_parameters": ["experts.gate_up_proj", "experts.down_proj"]} if family == "granitemoe" else {}
    reference = adapters.save(tmp_path / "adapter", tiny.save(tmp_path / "base", family), **targets)
    model = opened(tmp_path / "adapter")
    assert (model.inputs.adapter, model.selected.runner.name) == (None, "fused")
    assert error_of(model, reference) < 1e-4


@pytest.mark.parametrize("family", ["gemma3", "granite"])
def test_the_ends_keep_their_multipliers(family, opened, tmp_path):
    base = tiny.save(tmp_path / "base", family)
    reference = adapters.save(tmp_path / "adapter", base, added=NEW, target_modules=ENDS)
    assert error_of(opened(tmp_path / "adapter"), reference) < 1e-4


def test_a_head_under_gpt_neoxs_former_name(opened, tmp_path):
    reference = adapters.save(tmp_path / "a", tiny.save(tmp_path / "base", "gpt_neox"), modules_to_save=["lm_head"])
    file = tmp_path / "a" / "adapter_model.safetensors"
    save_file({name.replace("lm_head", "embed_out"): value.clone() for name, value in load_file(file).items()}, file)
    edit_json(tmp_path / "a" / "adapter_config.json", modules_to_save=["embed_out"])
    assert error_of(opened(tmp_path / "a"), reference) < 1e-4


def test_trained_biases(opened, tmp_path):
    base = tiny.save(tmp_path / "base", "llama-biased")
    reference = adapters.save(tmp_path / "adapter", base, target_modules=["k_proj", "up_proj"], bias="all")
    model = opened(tmp_path / "adapter")
    assert model.inputs.adapter
    assert error_of(model, reference) < 1e-4


@pytest.mark.parametrize("precision", ["float32", "bfloat16", "int8"])
def test_a_mixed_batch_gives_each_row_what_it_gets_alone(precision, opened, tmp_path):
    base = tiny.save(tmp_path / "base", dtype=torch.bfloat16)
    names = ["patterns", "DoRA", "added tokens, LoRA on the ends", "a saved head"]
    references = [adapters.save(tmp_path / name, base, seed, **SETTINGS[name]) for seed, name in enumerate(names)]
    plain, *adapted = (opened(tmp_path / name, weights=precision) for name in ["base", *names])
    runner = plain.selected.runner
    for model, reference in zip(adapted, references, strict=True):
        assert (model.core, model.selected.precision) == (plain.core, precision)
        assert error_of(model, reference) < TOLERANCES[precision]

    order = [adapted[0], adapted[0], plain, adapted[2], adapted[1], adapted[0], adapted[3], adapted[2], plain]
    chunks = [
        Chunk(
            sequence_id=i,
            tokens=probe(model)[-1 - i * 3 % 14 :],
            start=0,
            blocks=[i],
            outputs=1,
            adapter=model.inputs.adapter,
        )
        for i, model in enumerate(order)
    ]
    together = runner.forward(chunks).copy()
    for row, chunk, model in zip(together, chunks, order, strict=True):
        alone = parity.runner_logits(runner, chunk.tokens, len(chunk.tokens), chunk.adapter)[-1]
        np.testing.assert_array_equal(row[: model.inputs.vocab_size], alone)


def test_the_prefix_cache_never_crosses_adapters_or_their_versions(tiny_folder, opened, tmp_path):
    request = replace(ask("a prompt that is longer than a block or two", temperature=0, max_tokens=8), logprobs=1)

    def answer(model):
        job = model.inputs.prepare(request)
        model.core.add(job)
        return drain(model)[job], job.usage.cached_tokens

    base = opened(tiny_folder)
    answers = [answer(base)]
    for seed in range(2):  # in the same place, as when it is trained again
        adapters.save(tmp_path, tiny_folder, seed)
        model = opened(tmp_path)
        assert model.core is base.core
        answers.append(answer(model))
        assert answer(model) == (answers[-1][0], 48)
    assert [cached for _, cached in answers] == [0, 0, 0]
    base.core.forget_prefixes()
    assert answer(model) == answers[-1] != answers[-2]


def test_only_the_adapter_that_added_a_token_can_write_it(tiny_folder, opened, tmp_path):
    adapters.save(tmp_path, tiny_folder, added=NEW)
    base, adapted = opened(tiny_folder), opened(tmp_path)
    forced = ask("hi", max_tokens=3, logit_bias={tiny.VOCAB + 1: 100})
    lowered = ask("hi", max_tokens=30, logit_bias=dict.fromkeys(range(tiny.VOCAB), -100), ignore_eos=True)
    jobs = [adapted.inputs.prepare(forced), base.inputs.prepare(lowered)]
    choices = [job.unfinished[0] for job in jobs]
    for job in jobs:
        base.core.add(job)
    drain(base)
    assert choices[0].generated == [tiny.VOCAB + 1] * 3
    assert len(choices[1].generated) == 30 and max(choices[1].generated) < tiny.VOCAB


def test_adapters_share_a_tokenizer_and_keep_their_own_defaults(tiny_folder, opened, tmp_path):
    for name in "ab":
        adapters.save(tmp_path / name, tiny_folder)
        tiny.tokenizer("Q: {{ messages[-1].content }}").save_pretrained(tmp_path / name)
    (tmp_path / "b" / "generation_config.json").write_text('{"max_new_tokens": 2, "eos_token_id": 77}')
    base, first, second = map(opened, (tiny_folder, tmp_path / "a", tmp_path / "b"))
    assert first.inputs.tokenizer is second.inputs.tokenizer is not base.inputs.tokenizer
    assert first.inputs.detokenize(first.inputs.prompter.encode(ask("hi"))) == "Q: hi"
    assert second.inputs.end_ids - first.inputs.end_ids == {77}
    assert len(run(second, ask("hi", ignore_eos=True))[0]) == 3


@pytest.mark.parametrize(
    ("family", "lora", "reason"),
    [
        ("llama", {"modules_to_save": ["input_layernorm"]}, "it changes model.layers.0.input_layernorm.weight"),
        ("llama", {"init_lora_weights": "pissa"}, "its pissa initialisation changes the base's weights"),
        ("olmo", {}, "the fused decoder lacks the family olmo"),
    ],
)
def test_an_adapter_that_cannot_share_is_merged_and_the_log_says_why(family, lora, reason, opened, tmp_path, caplog):
    reference = adapters.save(tmp_path / "adapter", tiny.save(tmp_path / "base", family), **lora)
    with caplog.at_level(logging.WARNING):
        model = opened(tmp_path / "adapter")
    assert f"adapter can't share its base, as {reason}" in caplog.text
    assert model.inputs.adapter is None
    assert error_of(model, reference) < 1e-4


@pytest.mark.parametrize(
    ("base", "reason"),
    [
        ({"num_hidden_layers": 1}, "has no place"),
        ({"num_hidden_layers": 3}, "is missing"),
        ({"hidden_size": 48}, "fit"),
    ],
)
def test_the_wrong_base_is_refused(base, reason, tiny_folder, opened, tmp_path):
    adapters.save(tmp_path / "adapter", tiny_folder, target_modules=["q_proj"])
    with pytest.raises(ModelError, match=reason):
        opened(tmp_path / "adapter", base=str(tiny.save(tmp_path / "base", **base)))


def test_new_tokens_without_embeddings_are_refused(tiny_folder, opened, tmp_path):
    adapters.save(tmp_path, tiny_folder, added=NEW, saving={"save_embedding_layers": False})
    with pytest.raises(ModelError, match="save_embedding_layers"):
        opened(tmp_path)


def test_a_diverged_or_misdescribed_adapter_is_refused(tiny_folder, opened, tmp_path):
    adapters.save(tmp_path, tiny_folder)
    edit_json(tmp_path / "adapter_config.json", r=5)
    with pytest.raises(ModelError, match="doesn't fit"):
        opened(tmp_path)
    edit_json(tmp_path / "adapter_config.json", r=4)
    tensors = {name: tensor.clone() for name, tensor in load_file(tmp_path / "adapter_model.safetensors").items()}
    next(iter(tensors.values()))[0, 0] = torch.nan
    save_file(tensors, tmp_path / "adapter_model.safetensors")
    with pytest.raises(ModelError, match="holds NaN"):
        opened(tmp_path)
