"""Rewrites the converter's files with the habits of files that people have published."""

import gguf
import numpy as np
from gguf import TokenType

from tests.gguf.stored import FILES


def _keys(reader):
    return {key: field.contents() for key, field in reader.fields.items() if not key.startswith("GGUF.")}


def rewrite(target, name, keys, tensors=None):
    """Writes one of files/ with other keys, and with its tensors under other names. None takes either away.

    A name that the file lacks gets a small tensor of its own. The embedding repeats its rows for more tokens.
    """
    reader = gguf.GGUFReader(FILES / f"{name}.gguf")
    keys, names = _keys(reader) | keys, dict(tensors or {})
    types = {key: field.types for key, field in reader.fields.items()}
    writer = gguf.GGUFWriter(target, keys.pop("general.architecture"))
    for key, value in keys.items():
        if value is not None:
            usual = gguf.GGUFValueType.UINT32 if type(value) is int else gguf.GGUFValueType.get_type(value)
            kind, *item_kind = types.get(key, [usual])
            writer.add_key_value(key, value, kind, *item_kind)
    for tensor in reader.tensors:
        data = tensor.data
        if tensor.name in ("token_embd.weight", "output.weight", "per_layer_token_embd.weight"):
            data = np.resize(data, (len(keys["tokenizer.ggml.tokens"]), data.shape[1]))
        if new_name := names.pop(tensor.name, tensor.name):
            writer.add_tensor(new_name, data, raw_dtype=tensor.tensor_type)
    for new_name in names.values():
        writer.add_tensor(new_name, np.ones((3, 4), np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return target


def _vocabulary(name, markers, template, **changes):
    """Returns the keys of this file's tokenizer, with more tokens. `markers` gives the type of each."""
    keys = _keys(gguf.GGUFReader(FILES / f"{name}.gguf"))
    keys = {key.removeprefix("tokenizer.ggml."): value for key, value in keys.items() if "tokenizer.ggml." in key}
    keys["tokens"] += list(markers)
    keys["token_type"] += [int(kind) for kind in markers.values()]
    keys["merges"] = ["Ā ā"] if keys["model"] == "gpt2" else None  # llama.cpp needs one
    if "scores" in keys:
        keys["scores"] += [0.0] * len(markers)
    keys = {"padding_token_id": None} | keys | changes
    return {f"tokenizer.ggml.{key}": value for key, value in keys.items()} | {"tokenizer.chat_template": template}


def _turns(start, gap, end):
    """Returns a chat template that writes each turn as `start`, the role, `gap`, the text and `end`."""
    return (
        f"{{% for m in messages %}}{{{{ '{start}' + m.role + '{gap}' + m.content + '{end}' }}}}{{% endfor %}}"
        f"{{% if add_generation_prompt %}}{{{{ '{start}assistant{gap}' }}}}{{% endif %}}"
    )


CONTROL, NORMAL, USER_DEFINED = TokenType.CONTROL, TokenType.NORMAL, TokenType.USER_DEFINED
_QWEN = dict.fromkeys(["<|endoftext|>", "<|im_start|>", "<|im_end|>"], CONTROL)
_QWEN |= dict.fromkeys(["<tool_call>", "<|fim_prefix|>", "<|fim_pad|>", "<|repo_name|>", "<|file_sep|>"], USER_DEFINED)
_LLAMA3 = ["<|end_of_text|>", "<|start_header_id|>", "<|end_header_id|>", "<|eom_id|>", "<|eot_id|>", "<|python_tag|>"]
_GEMMA = {"<start_of_turn>": CONTROL, "<end_of_turn>": NORMAL, "<table>": USER_DEFINED}
_GEMMA4 = {"<|turn>": CONTROL, "<turn|>": CONTROL, "<|tool_call>": USER_DEFINED, "<|tool_response>": USER_DEFINED}
_PHI3 = dict.fromkeys(["<|endoftext|>", "<|user|>", "<|assistant|>", "<|end|>"], CONTROL)
_MERGED = {"Āā": NORMAL}

# By name: the file whose weights it has, its markers, and its keys.
VOCABULARIES = {
    "qwen2.5": (
        "qwen2",
        _QWEN,
        _vocabulary("qwen2", _QWEN | _MERGED, _turns("<|im_start|>", "\\n", "<|im_end|>\\n"), pre="qwen2"),
    ),
    "llama3.2": (
        "llama3",
        _LLAMA3,
        _vocabulary(
            "llama3",
            dict.fromkeys(_LLAMA3, CONTROL) | _MERGED,
            _turns("<|start_header_id|>", "<|end_header_id|>\\n\\n", "<|eot_id|>"),
            pre="llama-bpe",
            add_bos_token=None,
        )
        | {"llama.vocab_size": None},
    ),
    "gemma3": (
        "gemma3",
        _GEMMA,
        _vocabulary(
            "sentencepiece", _GEMMA, _turns("<start_of_turn>", "\\n", "<end_of_turn>\\n"), add_space_prefix=False
        ),
    ),
    "gemma4": (
        "gemma4",
        _GEMMA4,
        _vocabulary(
            "sentencepiece",
            _GEMMA4,
            _turns("<|turn>", "\\n", "<turn|>\\n"),
            model="gemma4",
            pre=None,
            merges=["▁ t", "h e", "▁t he"],
            add_space_prefix=False,
            add_bos_token=False,
        ),
    ),
    "phi3": (
        "phi3",
        _PHI3,
        _vocabulary("sentencepiece", _PHI3, _turns("<|", "|>\\n", "<|end|>\\n")) | {"general.name": "Phi3"},
    ),
    "llama2": (
        "sentencepiece",
        ["<s>", "</s>"],
        _vocabulary("sentencepiece", {}, _turns("[", "] ", " </s>"), bos_token_id=None, eos_token_id=None),
    ),
}

# By name: the file, and its changed keys.
SETTINGS = {
    "the older key for linear scaling": ("llama", {"llama.rope.scale_linear": 4.0}),
    "a factor of zero": ("llama", {"llama.rope.scaling.type": "linear", "llama.rope.scaling.factor": 0.0}),
    "a factor that is switched off": ("llama", {"llama.rope.scaling.type": "none", "llama.rope.scaling.factor": 4.0}),
    "keys that ask for nothing": (
        "qwen3",
        {"qwen3.expert_count": 0, "qwen3.expert_group_count": 0, "qwen3.attention.causal": True},
    ),
    "the first Gemma 2": (
        "gemma2",
        dict.fromkeys(
            ["gemma2.attn_logit_softcapping", "gemma2.final_logit_softcapping", "gemma2.attention.sliding_window"]
        ),
    ),
    "a larger Gemma 3": ("gemma3", {"gemma3.rope.scaling.type": "linear", "gemma3.rope.scaling.factor": 8.0}),
}
