"""Each family has a reader here: a function from a checkpoint's settings and tensors to its ModelConfig.

Throughout this package, `r` is the Reader, `i` is a layer's index, and `at` is the start of some tensors' names.
"""

from collections.abc import Callable

from kobento.runners.models.config import ModelConfig
from kobento.runners.models.families import bert, gemma, gpt, hybrid, llama, moe, rope_encoders
from kobento.runners.models.reader import Reader

# By config.json's model_type.
FAMILIES: dict[str, Callable[[Reader], ModelConfig]] = {
    "bert": bert.bert,
    "camembert": bert.roberta,
    "distilbert": bert.distilbert,
    "gemma": gemma.gemma,
    "gemma2": gemma.gemma2,
    "gemma3_text": gemma.gemma3,
    "gemma4_text": gemma.gemma4,
    "gpt2": gpt.gpt2,
    "gpt_neox": gpt.gpt_neox,
    "granite": llama.granite,
    "granitemoe": moe.granite_moe,
    "granitemoehybrid": llama.granite4,
    "lfm2": hybrid.lfm2,
    "lfm3": hybrid.lfm3,
    "llama": llama.llama,
    "ministral3": llama.ministral3,
    "mistral": llama.mistral,
    "mixtral": moe.mixtral,
    "modernbert": rope_encoders.modernbert,
    "mpnet": bert.mpnet,
    "nomic_bert": rope_encoders.nomic_bert,
    "olmo2": llama.olmo2,
    "opt": gpt.opt,
    "phi3": llama.phi3,
    "qwen2": llama.qwen2,
    "qwen2_moe": moe.qwen2_moe,
    "qwen3": llama.qwen3,
    "qwen3_5_moe_text": hybrid.qwen3_5_moe,
    "qwen3_5_text": hybrid.qwen3_5,
    "qwen3_moe": moe.qwen3_moe,
    "qwen3_vl_text": llama.qwen3_vl,
    "roberta": bert.roberta,
    "smollm3": llama.smollm3,
    "xlm-roberta": bert.roberta,
}
