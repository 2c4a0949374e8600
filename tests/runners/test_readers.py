"""What a config can say, against transformers. And what a reader can't account for goes to transformers."""

import contextlib
import dataclasses
import inspect
import json
import random

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForImageTextToText

from kobento.errors import ModelError
from kobento.runners.hf.loading import load_hf_model
from kobento.runners.loading.plan import plan_load
from kobento.runners.models import families
from kobento.runners.models.families import llama, parts
from kobento.runners.selection import parity
from kobento.runners.selection.reference import hf_logits
from kobento.runners.selection.streamed import hf_model_of
from kobento.runners.weights.floats import converted, widened
from tests import tiny
from tests.runners.test_families import OPTIONS, choose, tokens
from tests.support import edit_json

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 160}
LONG = {"short_factor": [1.0, 1.3, 1.7], "long_factor": [3.0, 5.0, 8.0]}
LLAMA3 = {"factor": 8.0, "low_freq_factor": 1, "high_freq_factor": 4, "original_max_position_embeddings": 64}
MROPE = {"mrope_interleaved": True, "mrope_section": [3, 3, 2], "rope_theta": 1e7, "partial_rotary_factor": 0.5}
ABSENT = object()

# As config.json has them, in transformers 5's spelling or in the one before.
SETTINGS = {
    "linear": ("llama", {"rope_parameters": {"rope_type": "linear", "factor": 3.0, "rope_theta": 500.0}}),
    "older linear": (
        "llama",
        {"rope_parameters": ABSENT, "rope_theta": 70, "rope_scaling": {"type": "linear", "factor": 2}},
    ),
    "older llama3": (
        "llama",
        {"rope_parameters": ABSENT, "rope_theta": 300, "rope_scaling": LLAMA3 | {"rope_type": "llama3"}},
    ),
    "yarn": ("mistral", {"rope_parameters": YARN}),
    "yarn's betas": ("mistral", {"rope_parameters": YARN | {"beta_fast": 8, "beta_slow": 2, "truncate": False}}),
    "yarn's mscale": ("mistral", {"rope_parameters": YARN | {"mscale": 2.0, "mscale_all_dim": 0.5}}),
    "yarn's attention factor": ("smollm3", {"rope_parameters": YARN | {"attention_factor": 1.4}}),
    "yarn without a factor": ("olmo2", {"rope_parameters": YARN | {"factor": None}}),
    "longrope in a Llama": (
        "llama",
        {"rope_parameters": LONG | {"rope_type": "longrope", "original_max_position_embeddings": 44}},
    ),
    "Phi's first longrope": (
        "phi3",
        {"rope_parameters": ABSENT, "rope_scaling": LONG | {"type": "su"}, "original_max_position_embeddings": 44},
    ),
    "Phi-4-mini as published": (
        "phi4-mini",
        {
            "rope_parameters": ABSENT,
            "partial_rotary_factor": 0.75,
            "rope_scaling": LONG | {"type": "longrope"},
            "sliding_window": 262144,
        },
    ),
    "a partial rotary that Llama ignores": ("llama", {"partial_rotary_factor": 0.5}),
    "Pythia as published": ("gpt_neox", {"rope_parameters": ABSENT, "rotary_pct": 0.5, "rotary_emb_base": 200}),
    "a partial linear": ("gpt_neox", {"rope_parameters": {"rope_type": "linear", "factor": 2.0}}),
    "a sequential NeoX": ("gpt_neox", {"use_parallel_residual": False}),
    "a wide window": ("mistral", {"sliding_window": 130}),
    "no window": ("mistral", {"sliding_window": None}),
    "Qwen's later layers slide": (
        "qwen2",
        {"layer_types": ABSENT, "use_sliding_window": True, "sliding_window": 20, "max_window_layers": 1},
    ),
    "Qwen's window is off": ("qwen2", {"layer_types": ABSENT, "sliding_window": 20, "max_window_layers": 0}),
    "listed layers without RoPE": ("smollm3", {"no_rope_layers": [0, 1], "layer_types": ABSENT}),
    "Granite without RoPE": ("granite4", {"position_embedding_type": "nope"}),
    "Granite 4 as published": (
        "granite4",
        {"layer_types": ["attention"] * 2, "init_method": "mup", "rope_parameters": ABSENT, "rope_theta": 1e7},
    ),
    "Gemma's first gelu": ("gemma", {"hidden_act": "gelu"}),
    "Gemma 3 as published": (
        "gemma3",
        {
            "layer_types": ABSENT,
            "sliding_window_pattern": 2,
            "rope_parameters": ABSENT,
            "rope_theta": 900,
            "rope_local_base_freq": 30,
            "rope_scaling": {"rope_type": "linear", "factor": 8.0},
        },
    ),
    "Gemma 4 as published": (
        "gemma4-k-eq-v",
        {"per_layer_config": ABSENT, "global_head_dim": 40, "num_global_key_value_heads": 1},
    ),
    "unscaled GPT-2": ("gpt2", {"scale_attn_weights": False, "reorder_and_upcast_attn": True}),
    "LFM2 as published": (
        "lfm2",
        {"layer_types": ABSENT, "full_attn_idxs": [1], "intermediate_size": ABSENT, "block_ff_dim": 50}
        | {"tie_word_embeddings": False, "tie_embedding": True, "rope_parameters": ABSENT, "rope_theta": 700.0},
    ),
    "Qwen3.5 as published": (
        "qwen3_5",
        {"layer_types": ABSENT, "full_attention_interval": 2, "attn_output_gate": True, "mlp_only_layers": []}
        | {"rope_parameters": MROPE | {"rope_type": "default"}, "partial_rotary_factor": ABSENT},
    ),
    "Qwen3.5 with YaRN": ("qwen3_5", {"rope_parameters": MROPE | YARN}),
    "Qwen3-MoE as published": ("qwen3_moe", {"num_local_experts": ABSENT, "num_experts": 5, "max_window_layers": 1}),
    "Qwen3-MoE slides": ("qwen3_moe", {"use_sliding_window": True, "sliding_window": 20, "norm_topk_prob": False}),
    "Qwen2-MoE's first layers slide": ("qwen2_moe", {"layer_types": ABSENT, "norm_topk_prob": True}),
    "one expert for each token": ("granitemoe", {"num_experts_per_tok": 1, "hidden_act": "gelu"}),
    "a training tool's keys": ("llama", {"unsloth_version": "1", "_name_or_path": "x", "sliding_window": 4}),
}
BUILT = {
    "NeoX without biases": ("gpt_neox", {"attention_bias": False, "tie_word_embeddings": True}),
    "a bare OPT": ("opt", {"enable_bias": False, "layer_norm_elementwise_affine": False}),
    "OPT without a last norm": ("opt", {"_remove_final_layer_norm": True, "tie_word_embeddings": False}),
    "SmolLM3 with biases": ("smollm3", {"attention_bias": True, "mlp_bias": True}),
    **{family: (family, {}) for family in tiny.HYBRID | tiny.EXPERTS},
    "a plain LFM3": ("lfm3", {"use_sandwich_norm": False, "use_attention_gate": False, "attention_bias": True}),
    "LFM3's usual layers": ("lfm3", {"layer_types": None, "num_hidden_layers": 5, "conv_bias": True}),
    "LFM2 with biases": ("lfm2", {"conv_bias": True, "conv_L_cache": 5, "block_ffn_dim_multiplier": 1.3}),
    "LFM2 without attention": ("lfm2", {"layer_types": ["conv"] * 2, "block_auto_adjust_ff_dim": False}),
    "LFM2 without convolutions": ("lfm2", {"layer_types": None, "tie_word_embeddings": False}),
    "Qwen3.5 with one tap": ("qwen3_5", {"linear_conv_kernel_dim": 1, "attention_bias": True, "hidden_act": "gelu"}),
    "Qwen3.5's real heads": ("qwen3_5", {"linear_key_head_dim": 128, "linear_value_head_dim": 128}),
    "Granite MoE with biases": ("granitemoe", {"attention_bias": True, "tie_word_embeddings": True}),
    "experts in every other layer": ("qwen2_moe", {"decoder_sparse_step": 2, "qkv_bias": False}),
    "no experts at all": ("qwen2_moe", {"num_experts": 0}),
    "OLMo 2 with biases": ("olmo2", {"attention_bias": True}),
    "Gemma 4 without per-layer inputs": ("gemma4", {"hidden_size_per_layer_input": 0, "attention_bias": True}),
}


def rewrite(folder, changes):
    settings = json.loads((folder / "config.json").read_text()) | changes
    (folder / "config.json").write_text(json.dumps({k: v for k, v in settings.items() if v is not ABSENT}))
    return folder


def change_tensors(folder, change):
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    save_file(change(tensors), folder / "model.safetensors", {"format": "pt"})
    return folder


def assert_fused_and_right(folder, lengths=(tiny.BOUNDARY, tiny.BOUNDARY + 1, 300)):
    choice, hf_model = choose(folder), load_hf_model(folder, torch.float32)
    assert choice.runner.name == "fused", choice.reason
    for length in lengths:
        reference = hf_logits(hf_model, tokens(length), widen=False)
        assert parity.relative_error(parity.runner_logits(choice.runner, tokens(length)), reference) < 2e-5


@pytest.mark.parametrize("case", SETTINGS)
def test_a_setting_gives_transformers_logits(case, tmp_path):
    family, changes = SETTINGS[case]
    assert_fused_and_right(rewrite(tiny.save(tmp_path, family), changes))


@pytest.mark.parametrize("case", BUILT)
def test_so_does_one_that_changes_the_tensors(case, tmp_path):
    family, changes = BUILT[case]
    assert_fused_and_right(tiny.save(tmp_path, family, **changes))


@pytest.mark.parametrize("family", [*tiny.EXPERTS, "qwen3_5_moe"])
def test_experts_that_are_saved_as_transformers_holds_them(family, tmp_path):
    tiny.model(family).save_pretrained(tmp_path, save_original_format=False)
    assert any(name.endswith("experts.gate_up_proj") for name in load_file(tmp_path / "model.safetensors"))
    assert_fused_and_right(tmp_path, [20])


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("whole", ["qwen3_vl", "mistral3"])
def test_the_text_model_of_a_multimodal_checkpoint_gives_the_whole_ones_logits(whole, tied, tmp_path):
    text = tiny.config("ministral3").to_dict()
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    if whole == "qwen3_vl":
        text = {key: text[key] for key in text if key.endswith(("_size", "_heads", "_layers", "_embeddings"))}
        text |= {"head_dim": 16, "rope_parameters": {"rope_theta": 700.0, "mrope_section": [3, 3, 2]}}
        vision = {"hidden_size": 16, "intermediate_size": 16, "depth": 1, "num_heads": 2, "out_hidden_size": 36}
    config = AutoConfig.for_model(whole, text_config=text, vision_config=vision, tie_word_embeddings=tied)
    hf_model = tiny.scramble(AutoModelForImageTextToText.from_config(config))
    hf_model.save_pretrained(tmp_path)
    choice = choose(tmp_path)
    assert choice.runner.name == "fused", choice.reason
    reference = hf_logits(hf_model, tokens(70), widen=False)
    assert parity.relative_error(parity.runner_logits(choice.runner, tokens(70)), reference) < 2e-5


@pytest.mark.parametrize("family", ["mixtral", "lfm3", "ministral3"])
def test_a_reference_that_leaves_its_weights_on_disk_finds_them_all(family):
    streamed = hf_logits(hf_model_of(tiny.plan(family), streamed=True), tokens(20))
    assert parity.relative_error(streamed, hf_logits(tiny.model(family), tokens(20))) < 2e-5


def test_phis_longrope_at_its_real_boundary(tmp_path):
    folder = tiny.save(tmp_path, "phi4-mini", max_position_embeddings=131072, original_max_position_embeddings=4096)
    choice, hf_model = choose(folder), load_hf_model(folder, torch.float32)
    for length in (4096, 4097):
        runner = type(choice.runner)(plan_load(folder, OPTIONS).description.config, plan_load(folder, OPTIONS), 4200)
        reference = hf_logits(hf_model, tokens(length), widen=False)
        assert parity.relative_error(parity.runner_logits(runner, tokens(length)), reference) < 1e-4


@pytest.mark.parametrize("family", tiny.FUSED)
def test_a_missing_setting_means_what_it_means_to_transformers(family, tmp_path):
    """Each key in turn is taken away. The reader sees the same model as after transformers has filled it in."""
    folder = tiny.save(tmp_path, family)
    whole, described = (folder / "config.json").read_text(), 0
    for key in json.loads(whole).keys() - {"model_type"}:
        (folder / "config.json").write_text(whole)
        rewrite(folder, {key: ABSENT})
        try:
            filled_config = AutoConfig.from_pretrained(folder)
        except Exception:  # transformers' default doesn't go with the other settings, so there is nothing to compare
            with contextlib.suppress(ModelError):  # our reader may refuse them too, but it must not crash
                plan_load(folder, OPTIONS)
            continue
        without = plan_load(folder, OPTIONS).description
        filled_config.save_pretrained(folder)
        filled = plan_load(folder, OPTIONS).description
        assert (without and without.config) == (filled and filled.config), key
        described += bool(without)
    assert described >= 10


@pytest.mark.parametrize(
    ("family", "changes", "words"),
    [
        ("llama", {"hidden_act": "mish"}, "lacks hidden_act='mish'"),
        ("llama", {"rope_parameters": {"rope_type": "linear", "factor": 2.0, "twist": 1}}, "RoPE setting twist"),
        ("llama", {"is_causal": False}, "lacks is_causal=False"),
        ("llama-biased", {"mlp_bias": False}, "no place for its tensor model.layers.0.mlp.down_proj.bias"),
        ("llama", {"num_hidden_layers": 1}, "no place for its tensor model.layers.1."),
        ("gemma2", {"use_bidirectional_attention": True}, "lacks use_bidirectional_attention=True"),
    ],
)
def test_what_a_reader_cannot_express_goes_to_transformers_with_the_reason(family, changes, words, tmp_path):
    choice = choose(rewrite(tiny.save(tmp_path, family), changes))
    assert choice.runner.name != "fused"
    assert words in choice.reason


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("granite4", {"num_local_experts": 2}),
        ("granite4", {"layer_types": ["mamba", "attention"]}),
        ("gemma4", {"enable_moe_block": True, "num_experts": 2, "top_k_experts": 1, "moe_intermediate_size": 8}),
        ("gpt2", {"add_cross_attention": True}),
        ("llama", {"quantization_config": {"quant_method": "gptq", "bits": 4}}),
        ("llama", {"per_layer_config": {"1": {"rms_norm_eps": 0.5}}}),
        ("mistral", {"sliding_window": -3}),
        ("granitemoe", {"num_experts_per_tok": 20}),
        ("qwen3_moe", {"num_experts_per_tok": 0}),
        ("lfm2", {"layer_types": ["conv", "sliding_attention"]}),
    ],
)
def test_nor_is_any_of_these_described(family, changes, tmp_path):
    plan = plan_load(rewrite(tiny.save(tmp_path, family), changes), OPTIONS)
    assert (plan.description, bool(plan.objection)) == (None, True)


def test_a_setting_that_transformers_knows_and_the_reader_does_not(tmp_path, monkeypatch):
    monkeypatch.setitem(families.FAMILIES, "mistral", llama.llama)
    assert (
        "doesn't know its setting sliding_window" in choose(tiny.save(tmp_path, "mistral", sliding_window=500)).reason
    )


@pytest.mark.parametrize("fault", [{"window": None}, {"window": 501}, {"rope": None}])
def test_the_check_finds_a_wrong_window_that_lies_far_past_its_prompt(fault, tmp_path, monkeypatch):
    attention = parts.attention
    monkeypatch.setattr(parts, "attention", lambda *a, **more: dataclasses.replace(attention(*a, **more), **fault))
    assert "not fused, as its logits differ" in choose(tiny.save(tmp_path, "mistral", sliding_window=500)).reason


def test_and_wrong_frequencies_past_a_far_boundary(tmp_path, monkeypatch):
    read_rope = llama.read_rope
    monkeypatch.setattr(
        llama, "read_rope", lambda *a, **k: dataclasses.replace(read_rope(*a, **k), long_frequencies=())
    )
    folder = tiny.save(tmp_path, "phi4-mini", original_max_position_embeddings=500)
    assert "past a window or a RoPE boundary" in choose(folder).reason


EMBEDDING = "model.embed_tokens.weight"


@pytest.mark.parametrize(
    ("family", "change", "shares"),
    [
        ("llama", lambda t: t | {"lm_head.weight": t[EMBEDDING].clone()}, True),
        ("llama", lambda t: t | {"lm_head.weight": t[EMBEDDING] + (torch.arange(tiny.VOCAB) == 260)[:, None]}, False),
        ("llama", lambda t: {name.replace(EMBEDDING, "lm_head.weight"): value for name, value in t.items()}, True),
        ("llama", lambda t: t | {"model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(3)}, True),
        ("lfm2", lambda t: t | {"mtp.fc.weight": torch.ones(3, 3)}, True),
        (
            "gpt2",
            lambda t: {n.removeprefix("transformer."): v for n, v in t.items()} | {"h.0.attn.bias": torch.ones(1, 2)},
            True,
        ),
    ],
    ids=[
        "a copy of a tied head",
        "a head that differs",
        "the head alone",
        "an old buffer",
        "a head for further tokens",
        "a body without its prefix",
    ],
)
def test_tensors_as_they_are_saved(family, change, shares, tmp_path):
    assert_fused_and_right(change_tensors(tiny.save(tmp_path, family), change), [20])
    config = plan_load(tmp_path, OPTIONS).description.config
    assert (config.embedding.table == config.head.output.weight) == shares


@pytest.mark.parametrize("content", ["", "[]", "{"])
def test_a_broken_config_is_named(content, tmp_path):
    (tiny.save(tmp_path) / "config.json").write_text(content)
    with pytest.raises(ModelError, match=r"config\.json"):
        plan_load(tmp_path, OPTIONS)


def test_no_value_of_a_setting_crashes_the_load(tmp_path):
    """The kernels check no bounds, so a stray access would end the test run."""
    rng, outcomes = random.Random(0), set()
    for family in ("mistral", "gemma4", "gpt_neox", "opt-350m", "lfm2", "qwen3_5_moe", "granitemoe"):
        whole = (tiny.save(tmp_path, family) / "config.json").read_text()
        for key in sorted(json.loads(whole).keys() - {"model_type", "transformers_version"}):
            (tmp_path / "config.json").write_text(whole)
            edit_json(tmp_path / "config.json", **{key: rng.choice([0, -1, 3, "x", [], {}, None, 0.5])})
            try:
                outcomes.add(choose(tmp_path).runner.name)
            except ModelError:
                outcomes.add("refused")
    assert outcomes >= {"fused", "refused"}


def test_bfloat16_is_rounded_as_torch_rounds_it():
    values = torch.cat(
        [torch.randn(5000), torch.tensor([torch.inf, torch.nan, 3.4e38, 1 + 2**-8, 1 + 3 * 2**-8, -0.0])]
    )
    np.testing.assert_array_equal(widened(converted(values.numpy(), "bfloat16")), values.bfloat16().float().numpy())


def test_a_dense_family_takes_few_lines():
    lengths = {name: len(inspect.getsourcelines(reader)[0]) for name, reader in families.FAMILIES.items()}
    assert {name for name, lines in lengths.items() if lines >= 40} <= {"gemma4_text"}
