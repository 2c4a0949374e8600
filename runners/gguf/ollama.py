"""This module translates the files that Ollama's own converter writes into llama.cpp's layout.

Ollama keeps a model's towers for pictures and sound in the same file, has other names for some keys and tensors, and
leaves out what its own code knows about a family.
"""

from typing import Any

from kobento.runners.base import UnsuitableRunner
from kobento.runners.gguf.tensors import Tensors

Metadata = dict[str, Any]

_OWN_ARCHITECTURES = ("deepseekocr", "glm4moelite", "glmocr", "gptoss", "mllama", "olmo3", "qwen25vl")
_OWN_TOKENIZER_KEYS = ("add_padding_token", "add_unknown_token", "eos_token_ids")
# These are the prefixes of the tensors of the towers, their projectors and Qwen3.5's drafting head.
_OTHER_TENSORS = ("v.", "a.", "mm.", "mtp.", "model.vision_tower.")
# The keys with these prefixes are for those parts, or repeat another key. Here and in _RENAMED_KEYS, a key lacks the
# architecture's prefix.
_OTHER_KEYS = ("vision.", "vision_", "audio.", "mm.", "image_token_id", "mrope_", "rope.mrope_", "attention.head_dim")
_RENAMED_KEYS = {
    "norm_top_k_prob": "expert_weights_norm",
    "rope.global.freq_base": "rope.freq_base",
    "rope.local.freq_base": "rope.freq_base_swa",
    "rope.scaling.beta_fast": "rope.scaling.yarn_beta_fast",
    "rope.scaling.beta_slow": "rope.scaling.yarn_beta_slow",
    "rope.scaling.extrapolation_factor": "rope.scaling.yarn_ext_factor",
}
_DENSE_MODULES = {"dense.0.weight": "dense_2.weight", "dense.1.weight": "dense_3.weight"}
_LAYERS_OF_GEMMA3_1B = 26
_LAYERS_OF_LARGER_GEMMA3 = (34, 48, 62)
# Gemma has no system turn up to Gemma 3. Kobento then opens the user's turn with that text, as Google's template does.
_GEMMA_TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}"
    "{% if message.role != loop.cycle('user', 'assistant') %}"
    "{{ raise_exception('The user and the assistant must take turns.') }}{% endif %}"
    "<start_of_turn>{{ loop.cycle('user', 'model') }}\n{{ message.content | trim }}<end_of_turn>\n{% endfor %}"
    "{% if add_generation_prompt %}<start_of_turn>model\n{% endif %}"
)
# Ollama writes these architectures' prompts with code, so their files may have no template.
_WITH_BUILT_IN_PROMPTS = ("gemma4", "lfm2", "qwen35", "qwen35moe")


def is_ollamas(metadata: Metadata, tensors: Tensors) -> bool:
    """Whether the file has anything that only Ollama's converter writes."""
    architecture = metadata.get("general.architecture")
    keys = [key.removeprefix(f"{architecture}.") for key in metadata if key.startswith(f"{architecture}.")]
    return (
        architecture in _OWN_ARCHITECTURES
        or any(key in _RENAMED_KEYS or key.startswith(_OTHER_KEYS) or key == "ssm.v_head_reordered" for key in keys)
        or any(f"tokenizer.ggml.{key}" in metadata for key in _OWN_TOKENIZER_KEYS)
        or any(name.startswith(_OTHER_TENSORS) for name in tensors)
        or (architecture == "lfm2" and "output_norm.weight" in tensors)
        or (architecture == "gemma3" and "dense.0.weight" in tensors)
        or (architecture == "gemma3" and "attention.layer_norm_rms_epsilon" not in keys)
    )


def as_in_llama_cpp(metadata: Metadata, tensors: Tensors) -> tuple[Metadata, Tensors]:
    """Returns the language model of one of Ollama's files, as llama.cpp's converter would have written it."""
    architecture = metadata["general.architecture"]
    prefix = f"{architecture}."
    keys = {key.removeprefix(prefix): value for key, value in metadata.items() if key.startswith(prefix)}
    others = {key: value for key, value in metadata.items() if not key.startswith(prefix)}
    tensors = {name: tensor for name, tensor in tensors.items() if not name.startswith(_OTHER_TENSORS)}

    if architecture == "gemma3" and "dense.0.weight" in tensors:  # it is an EmbeddingGemma
        architecture = others["general.architecture"] = "gemma-embedding"
        prefix = f"{architecture}."
        keys = {"attention.layer_norm_rms_epsilon": 1e-6, "rope.freq_base": 1e6} | keys
        keys.pop("attention.sliding_window_pattern", None)  # Ollama itself ignores it for this model
        tensors = {_DENSE_MODULES.get(name, name): tensor for name, tensor in tensors.items()}
    if architecture == "gemma3":
        keys = _completed_gemma3(keys)
    if architecture in ("gemma", "gemma2", "gemma3"):
        others.setdefault("tokenizer.chat_template", _GEMMA_TEMPLATE)
    if architecture in _WITH_BUILT_IN_PROMPTS and "tokenizer.chat_template" not in others:
        raise UnsuitableRunner("it has no chat template")
    if others.get("tokenizer.ggml.pre") == "gemma4":
        others["tokenizer.ggml.model"] = "gemma4"
    if architecture.startswith("qwen35"):
        if not keys.pop("ssm.v_head_reordered", True):
            raise UnsuitableRunner("its value heads are in another order than llama.cpp's")
        tensors = {f"{name}.bias" if name.endswith(".ssm_dt") else name: tensor for name, tensor in tensors.items()}
    if architecture == "lfm2" and "output_norm.weight" in tensors:
        tensors["token_embd_norm.weight"] = tensors.pop("output_norm.weight")
        keys["feed_forward_length"] = tensors["blk.0.ffn_gate.weight"].shape[0]  # the key has it before LFM2's rounding
        if others.get("tokenizer.ggml.pre", "default") == "default":
            others["tokenizer.ggml.pre"] = "lfm2"

    kept = {_RENAMED_KEYS.get(key, key): value for key, value in keys.items() if not key.startswith(_OTHER_KEYS)}
    return others | {prefix + key: value for key, value in kept.items()}, tensors


def _completed_gemma3(keys: Metadata) -> Metadata:
    """Returns a Gemma 3's keys, with the settings of Google's models where Ollama's converter left them out."""
    completed = {"attention.layer_norm_rms_epsilon": 1e-6, "rope.freq_base": 1e6} | keys
    if keys["attention.sliding_window"] >= keys["context_length"]:  # it is none of Google's models
        return completed
    is_larger = keys["block_count"] in _LAYERS_OF_LARGER_GEMMA3 or keys["context_length"] >= 131072
    if is_larger and "rope.scaling.type" not in keys:
        completed = {"rope.scaling.type": "linear", "rope.scaling.factor": 8.0} | completed
    if keys["block_count"] == _LAYERS_OF_GEMMA3_1B or "rope.global.freq_base" in keys:
        completed.pop("final_logit_softcapping", None)  # the older converter wrote Gemma 2's cap for a model with none
    return completed
