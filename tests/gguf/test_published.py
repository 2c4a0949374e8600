"""Files with the habits of published ones give llama-server's answers, and Ollama's give those of llama.cpp's."""

import json
import shutil

import numpy as np
import pytest
import torch

from kobento.engine.requests import Request
from kobento.errors import ModelError
from kobento.runners.base import RunnerOptions
from kobento.runners.gguf.model import GGUFModel
from kobento.runners.loading.plan import plan_load
from kobento.runners.selection import parity
from kobento.runners.selection.select import select_runner
from tests import support, tiny
from tests.gguf import llama_server
from tests.gguf.published import SETTINGS, VOCABULARIES, rewrite
from tests.gguf.stored import FILES, PROBE

RECORDED = json.loads(llama_server.RECORDED.read_bytes())
ORIGINAL = np.load(FILES / "logits.npz")


def logits_of(file):
    plan = plan_load(file, RunnerOptions("float32", threads=2, kv_bytes=1 << 24, use_gpu=False))
    return parity.runner_logits(select_runner(plan, min(plan.context, 640)).runner, PROBE)


def assert_has_the_logprobs(file, recorded):
    ids, logprobs = zip(*recorded, strict=True)
    ours = torch.tensor(logits_of(file)[-1]).log_softmax(0)[list(ids)]
    assert ours.tolist() == pytest.approx(logprobs, abs=0.03)  # llama.cpp rounds its products' inputs to bfloat16


def stops_at(model, token):
    request = Request(prompts=["the"], options={"max_tokens": 2, "temperature": 0, "logit_bias": {token: 100}})
    [events] = support.run(model, request)
    return support.whole(events).finish_reason == "stop"


@pytest.mark.parametrize("name", VOCABULARIES)
def test_the_ids_and_the_stops_are_llama_servers(name, tmp_path):
    source, markers, keys = VOCABULARIES[name]
    model = support.load(rewrite(tmp_path / "m.gguf", source, keys), "float32")
    for marker in markers:
        assert model.inputs.tokenizer.encode(llama_server.text_with(marker)) == RECORDED[name]["texts"][marker], marker
    assert model.inputs.prompter.encode(Request(llama_server.CHAT)) == RECORDED[name]["chat"]
    stops = [marker for marker in markers if stops_at(model, keys["tokenizer.ggml.tokens"].index(marker))]
    assert stops == RECORDED[name]["stops"]


@pytest.mark.parametrize("name", SETTINGS)
def test_the_logprobs_are_llama_servers(name, tmp_path):
    assert_has_the_logprobs(rewrite(tmp_path / "m.gguf", *SETTINGS[name]), RECORDED[name])


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("llama-server"), reason="llama-server is not on the PATH")
def test_llama_server_still_gives_the_recorded_answers(tmp_path):
    answers = llama_server.ask(tmp_path)
    for name in VOCABULARIES:
        assert answers[name] == RECORDED[name]
    for name in SETTINGS:
        assert_has_the_logprobs(tmp_path / f"{name}.gguf", answers[name])


def test_a_token_that_the_file_suppresses_is_never_written(tmp_path):
    model = support.load(rewrite(tmp_path / "m.gguf", "llama", {"tokenizer.ggml.suppress_tokens": [tiny.EOS]}))
    assert tiny.EOS in model.inputs.end_ids
    assert not stops_at(model, tiny.EOS)


def test_every_id_of_eos_token_ids_stops(tmp_path):
    file = rewrite(tmp_path / "m.gguf", "llama", {"tokenizer.ggml.eos_token_ids": [tiny.EOS, tiny.START]})
    model = support.load(file, "float32")
    assert [token for token in (tiny.PAD, tiny.EOS, tiny.START) if stops_at(model, token)] == [tiny.EOS, tiny.START]


def test_smollm3s_layers_without_rope_are_those_that_the_file_lists(tmp_path):
    file = rewrite(tmp_path / "m.gguf", "smollm3", {"smollm3.attention.rope_pattern": [False, True, True, True]})
    layers = plan_load(file, RunnerOptions()).description.config.layers
    assert [layer.mixer.rope is not None for layer in layers] == [False, True, True, True]


TOWERS = {name: name for name in ("v.blk.0.attn_qkv.weight", "a.conv1d.0.weight", "mm.0.weight", "mtp.fc.weight")}
GEMMA3_WITH_LESS = dict.fromkeys(
    ["gemma3.rope.freq_base", "gemma3.rope.freq_base_swa", "gemma3.attention.layer_norm_rms_epsilon"]
)
# By the converter's file: the keys and the tensors' names in which Ollama's differs.
OLLAMAS = {
    "gemma3": (
        GEMMA3_WITH_LESS
        | {
            "gemma3.rope.global.freq_base": 1e6,
            "gemma3.rope.local.freq_base": 1e4,
            "gemma3.final_logit_softcapping": 30.0,
        },
        {},
    ),
    "gemma4": ({"gemma4.vision.block_count": 16, "gemma4.audio.block_count": 12}, TOWERS),
    "lfm2": ({"lfm2.feed_forward_length": 96}, {"token_embd_norm.weight": "output_norm.weight"}),
    "llama": ({"llama.attention.head_dim": 6, "tokenizer.ggml.add_padding_token": False}, {}),
    "qwen3_moe": ({"qwen3moe.norm_top_k_prob": True}, {}),
    "qwen3_5": (
        {
            "qwen35.ssm.v_head_reordered": True,
            "qwen35.mrope_sections": [1, 1, 0],
            "qwen35.rope.mrope_interleaved": True,
            "qwen35.image_token_id": 3,
            "qwen35.vision_start_token_id": 4,
        },
        TOWERS | {"blk.0.ssm_dt.bias": "blk.0.ssm_dt"},
    ),
}


@pytest.mark.parametrize("name", OLLAMAS)
def test_ollamas_layout_has_the_logits_of_the_original(name, tmp_path):
    file = rewrite(tmp_path / "m.gguf", name, *OLLAMAS[name])
    assert parity.relative_error(logits_of(file), ORIGINAL[name]) < 1e-4


def test_ollamas_own_keys_for_theta_are_read(tmp_path):
    keys = GEMMA3_WITH_LESS | {"gemma3.rope.global.freq_base": 5e5, "gemma3.rope.local.freq_base": 2e4}
    rope = GGUFModel(rewrite(tmp_path / "m.gguf", "gemma3", keys)).settings["rope_parameters"]
    assert (rope["full_attention"]["rope_theta"], rope["sliding_attention"]["rope_theta"]) == (5e5, 2e4)


def test_ollamas_larger_gemma3_gets_the_scaling_that_its_file_leaves_out(tmp_path):
    keys = GEMMA3_WITH_LESS | {"gemma3.context_length": 131072, "gemma3.mm.tokens_per_image": 256}
    assert_has_the_logprobs(rewrite(tmp_path / "m.gguf", "gemma3", keys, TOWERS), RECORDED["a larger Gemma 3"])


def test_ollamas_gemma3_gets_gemmas_turns(tmp_path):
    _, _, keys = VOCABULARIES["gemma3"]
    keys = keys | GEMMA3_WITH_LESS | {"tokenizer.chat_template": None, "tokenizer.ggml.add_space_prefix": None}
    inputs = support.load(rewrite(tmp_path / "m.gguf", "gemma3", keys), "float32").inputs
    chat = [{"role": role, "content": role[0]} for role in ("system", "user", "assistant", "user")]
    assert inputs.detokenize(inputs.prompter.encode(Request(chat))) == (
        "<s><start_of_turn>user\ns\n\nu<end_of_turn>\n<start_of_turn>model\na<end_of_turn>\n"
        "<start_of_turn>user\nu<end_of_turn>\n<start_of_turn>model\n"
    )


def test_ollamas_gemma4_has_gemma4s_tokenizer(tmp_path):
    _, _, keys = VOCABULARIES["gemma4"]
    keys = keys | {"tokenizer.ggml.model": "llama", "tokenizer.ggml.pre": "gemma4"}
    tokenizer = GGUFModel(rewrite(tmp_path / "m.gguf", "gemma4", keys, TOWERS)).tokenizer()
    assert tokenizer.encode(llama_server.text_with("<turn|>")) == RECORDED["gemma4"]["texts"]["<turn|>"]


@pytest.mark.parametrize(
    ("name", "keys", "reason"),
    [
        ("gemma4", {"tokenizer.chat_template": None}, "it has no chat template"),
        ("qwen3_5", {"qwen35.ssm.v_head_reordered": False}, "its value heads are in another order"),
        ("qwen3_moe", {"qwen3moe.norm_top_k_prob": False}, "Kobento lacks its setting qwen3moe.expert_weights_norm"),
    ],
)
def test_what_else_ollama_writes_is_refused_as_its_own(name, keys, reason, tmp_path):
    with pytest.raises(ModelError, match=f"is in Ollama's own layout, and can't be served, as {reason}"):
        GGUFModel(rewrite(tmp_path / "m.gguf", name, keys, TOWERS))
