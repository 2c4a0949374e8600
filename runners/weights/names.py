"""This module maps the names under which a tensor may be stored to the one that a plain, text-only model gives it."""

import re
from collections.abc import Collection, Iterable
from typing import Any

# The language models of multimodal checkpoints.
TEXT_MODELS = {name: f"{name}_text" for name in ("gemma3", "gemma4", "qwen3_5", "qwen3_5_moe", "qwen3_vl")}
_USUAL_TEXT_MODELS = {"mistral3": "mistral", "idefics3": "llama", "smolvlm": "llama"}  # a text_config may name another
TEXT_MODELS |= _USUAL_TEXT_MODELS
# For these, the whole model's config says whether the head is tied to the embedding. This is the default of each.
TIED_BY_THE_WHOLE = {"mistral3": True, "qwen3_vl": False, "idefics3": False, "smolvlm": False}

# torch.compile, FSDP, activation checkpointing and Lightning wrap modules at any depth.
_INNER_WRAPPERS = (
    r"\b(_orig_mod|_orig_module|_fsdp_wrapped_module|_fpw_module|_checkpoint_wrapped_module|_forward_module)\."
)
# DDP and DeepSpeed, TRL's model with a value head, and peft wrap the whole model.
_OUTER_WRAPPERS = r"^(module\.|pretrained_model\.|base_model\.model\.)+"
# Some releases of transformers add this level again each time that they save a Qwen3.5.
_REPEATED_LEVEL = r"language_model\.(?=language_model\.|visual\.)"
_OTHER_HEADS = r"(v_head|mtp)\."  # TRL's for values, and Qwen3.5's for multi-token prediction
_TOWER = r"(model\.)?(vision_(tower|model|embedder)|visual|multi_modal_projector|connector|embed_vision)\."
_AUDIO = r"(model\.)?(audio_tower|embed_audio)\."
# A multimodal class has its text model's body at model.language_model, or before transformers 4.52 at
# language_model.model. Idefics3 has it at model.text_model.
_TEXT_BODY = r"^(model\.)?language_model\.(model\.)?|^model\.text_model\."
# What peft takes out of its model's keys when it saves them, and a training loop of one's own leaves in.
_ADAPTER_LEFTOVERS = {
    r"\b(lora_\w+|trainable_tokens_delta)\.default\b": r"\1",
    r"\b(lora_magnitude_vector)\.weight$": r"\1",
    r"\.modules_to_save(\.default)?\.": ".",
}

# Each quantised format, with the last parts of names that only it has. The first that matches counts.
_QUANTISED = {
    "bitsandbytes": "SCB|absmax",
    "GPTQ": "g_idx",
    "AWQ or GPTQ": "qweight",
    "EXL2": "q_weight",
    "EXL3": "trellis",
    "HQQ": "W_q",
    "compressed-tensors": "weight_packed",
    "scaled 8-bit": "weight_scale|weight_scale_inv",
    "MLX": "scales",
}


def family_of(config: dict[str, Any]) -> str:
    """Returns the model_type of the part of a model that is served, given its whole config.json."""
    model_type: str = config.get("model_type", "")
    if model_type in _USUAL_TEXT_MODELS:
        return str((config.get("text_config") or {}).get("model_type", TEXT_MODELS[model_type]))
    return TEXT_MODELS.get(model_type, model_type)


def unwrapped(name: str) -> str:
    """Returns the name without the levels that training added."""
    for pattern in (_INNER_WRAPPERS, _OUTER_WRAPPERS, _REPEATED_LEVEL):
        name = re.sub(pattern, "", name)
    return name


def text_name(name: str) -> str:
    """Returns the name that a text-only model has for a multimodal class's tensor or module."""
    name = re.sub(_TEXT_BODY, "model.", name)
    return re.sub(r"^model\.(?=lm_head\b)", "", name)


def text_body_in(names: Iterable[str]) -> str:
    """Returns the prefix that these names have where a text-only model has `model.`."""
    for name in names:
        if "lm_head" not in name and (match := re.match(_TEXT_BODY, unwrapped(name))):
            return match[0]
    return "model."


def moved_to(body: str, name: str) -> str:
    """Undoes `text_name`, for a class whose `text_body_in` is `body`."""
    if is_for_tower(name):
        return name
    if name.startswith("lm_head") and body == "language_model.model.":
        return f"language_model.{name}"
    return re.sub(r"^model\.", body, name)


def is_for_text(name: str) -> bool:
    """Whether the tensor belongs neither to another modality nor to an extra head."""
    return not re.match(f"{_OTHER_HEADS}|{_TOWER}|{_AUDIO}", name)


def is_for_tower(name: str) -> bool:
    return bool(re.match(_TOWER, name))


def holds_lora(stored: Iterable[str]) -> bool:
    return any(".lora_A." in name for name in stored)


def model_names(stored: Collection[str], model_type: str) -> dict[str, str]:
    """Returns a whole model's stored names, by those that its class knows.

    A peft model that still has its LoRA keeps its names and so fails to load, or it would be served without the LoRA.
    """
    if holds_lora(stored):
        names = {key: key for key in stored}
    else:
        names = {unwrapped(key).replace(".base_layer.", "."): key for key in stored}
    if model_type.removesuffix("_text") in TEXT_MODELS:
        names = {text_name(name): key for name, key in names.items()}
    return names


def adapter_name(key: str, with_tower: bool = False) -> str | None:
    """Returns a key of peft's as a name in the text-only model, or None if it plays no part in an answer.

    That is so of a value head's tensors, the frozen original of a module that was trained whole, and another
    modality's. `with_tower` keeps those for pictures.
    """
    name = text_name(unwrapped(key))
    for pattern, replacement in _ADAPTER_LEFTOVERS.items():
        name = re.sub(pattern, replacement, name)
    is_used = is_for_text(name) or (with_tower and is_for_tower(name))
    return name if is_used and ".original_module." not in name else None


def quantised_format(names: Iterable[str]) -> str | None:
    """Returns the quantised format that these tensors' names show, or None."""
    ends = {name.rpartition(".")[2] for name in names}
    for format_name, marks in _QUANTISED.items():
        if ends.intersection(marks.split("|")):
            return format_name
    return None
