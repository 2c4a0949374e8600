"""Each family's reader: a function from a checkpoint's settings and tensors to its ModelConfig."""

from collections.abc import Callable

from kobento.runners.models.config import ModelConfig
from kobento.runners.models.families import gemma, gpt, llama
from kobento.runners.models.reader import Reader

# By config.json's model_type.
FAMILIES: dict[str, Callable[[Reader], ModelConfig]] = {
    "gemma": gemma.gemma,
    "gemma2": gemma.gemma2,
    "gemma3_text": gemma.gemma3,
    "gemma4_text": gemma.gemma4,
    "gpt2": gpt.gpt2,
    "gpt_neox": gpt.gpt_neox,
    "granite": llama.granite,
    "granitemoehybrid": llama.granite4,
    "llama": llama.llama,
    "mistral": llama.mistral,
    "olmo2": llama.olmo2,
    "opt": gpt.opt,
    "phi3": llama.phi3,
    "qwen2": llama.qwen2,
    "qwen3": llama.qwen3,
    "smollm3": llama.smollm3,
}
