"""The names of a Hugging Face model's settings, weights and tokenizer, among the others in its folder or repo."""

from collections.abc import Collection
from fnmatch import fnmatch
from pathlib import Path

ADAPTER_CONFIG = "adapter_config.json"
HEAD_BIAS_FILE = "head_bias.safetensors"  # of a JuliaGPT
MODULES = "modules.json"
MODEL_SETTINGS = "config_sentence_transformers.json"
TRANSFORMER_SETTINGS = "sentence_*_config.json"
PURPOSE_FILES = ("config.json", MODULES, MODEL_SETTINGS, TRANSFORMER_SETTINGS)  # which tell a model's kind

_CONFIGS = (*PURPOSE_FILES, "generation_config.json", ADAPTER_CONFIG, HEAD_BIAS_FILE)
_MODULE_FOLDERS = "[0-9]*_*"  # as sentence-transformers names them
_VOCABULARIES = ("tokenizer.json", "vocab.json", "vocab.txt", "*.model", "*.tiktoken")
_TOKENIZER_EXTRAS = (
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "merges.txt",
    "chat_template.*",
    "additional_chat_templates/*.jinja",
)
# In order of preference: only the first form that is there is taken.
_WEIGHT_FORMS = (
    ("model.safetensors",),
    ("model.safetensors.index.json", "model*.safetensors"),
    ("pytorch_model.bin",),
    ("pytorch_model.bin.index.json", "pytorch_model*.bin"),
    ("adapter_model.safetensors",),
    ("adapter_model.bin",),
)


def names_in(folder: Path) -> list[str]:
    files = [*folder.glob("*"), *folder.glob("*/*"), *folder.glob("checkpoint-*/*/*")]
    return [file.relative_to(folder).as_posix() for file in files if file.is_file()]


def matching(names: Collection[str], *patterns: str) -> list[str]:
    """A star doesn't reach into a subfolder."""
    return sorted(n for n in names if any(fnmatch(n, p) and n.count("/") == p.count("/") for p in patterns))


def weight_files(names: Collection[str]) -> list[str]:
    return next((matching(names, *form) for form in _WEIGHT_FORMS if form[0] in names), [])


def tokenizer_files(names: Collection[str]) -> list[str]:
    return matching(names, *_VOCABULARIES, *_TOKENIZER_EXTRAS) if matching(names, *_VOCABULARIES) else []


def config_files(names: Collection[str], with_code: bool) -> list[str]:
    """With a sentence-transformers model's modules."""
    found = matching(names, *_CONFIGS, *(["*.py"] if with_code else []))
    for config in matching(names, f"{_MODULE_FOLDERS}/config.json") if MODULES in names else ():
        folder = config.partition("/")[0]
        found += [config, *(f"{folder}/{name}" for name in weight_files(within(names, folder)))]
    return found


def within(names: Collection[str], folder: str) -> list[str]:
    return [name.removeprefix(f"{folder}/") for name in names if name.startswith(f"{folder}/")]


def model_files(names: Collection[str]) -> list[str]:
    """Returns all that a load may read. An index may give its shards any names, so every safetensors file counts."""
    weights = [*weight_files(names), *matching(names, "*.safetensors")]
    return sorted({*config_files(names, with_code=True), *weights, *tokenizer_files(names)})
