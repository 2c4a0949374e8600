"""The names under which a tensor may be stored, and the name that a text-only model gives it."""

import re

# Multimodal checkpoints whose language model is served alone, and how its tensors get their text-only names.
TEXT_MODELS = {"gemma3": "gemma3_text", "gemma4": "gemma4_text"}
TEXT_NAMES = {r"^model\.language_model\.": "model.", r"^language_model\.": ""}
OTHER_MODALITIES = r"^(model\.)?(vision_tower|audio_tower|multi_modal_projector|embed_vision|embed_audio)\."


def text_name(name: str) -> str:
    for pattern, replacement in TEXT_NAMES.items():
        name = re.sub(pattern, replacement, name)
    return name


def adapter_name(key: str) -> str | None:
    """A key of peft's, from the text-only model's root on. None if it is for another modality."""
    name = text_name(key.removeprefix("base_model.model."))
    return None if re.search(OTHER_MODALITIES, name) else name
