"""The names of a Hugging Face model's settings, weights and tokenizer, among the others in its folder or repo."""

from collections.abc import Collection
from fnmatch import fnmatch
from pathlib import Path

ADAPTER_CONFIG = "adapter_config.json"
HEAD_BIAS_FILE = "head_bias.safetensors"  # of a JuliaGPT
MODULES = "modules.json"
MODEL_SETTINGS = "config_sentence_transformers.json"
TRANSFORMER_SETTINGS = "sentence_*_config.json"
CHAT_TEMPLATE = "chat_template.jinja"
IMAGE_PROCESSOR = "preprocessor_config.json"
PROCESSOR = "processor_config.json"  # transformers 5 saves the image processor's settings inside it
_SETTINGS = ("config.json", MODULES, MODEL_SETTINGS, TRANSFORMER_SETTINGS)
PURPOSE_FILES = (*_SETTINGS, CHAT_TEMPLATE, "tokenizer_config.json")  # which tell a model's kind

_CONFIGS = (*_SETTINGS, "generation_config.json", ADAPTER_CONFIG, HEAD_BIAS_FILE, IMAGE_PROCESSOR, PROCESSOR)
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
# In order of preference: only the first form that is there is taken. A form is there if its first file is.
_WEIGHT_FORMS = (
    ("model.safetensors",),
    ("model.safetensors.index.json", "model*.safetensors"),
    ("pytorch_model.bin",),
    ("pytorch_model.bin.index.json", "pytorch_model*.bin"),
    ("adapter_model.safetensors",),
    ("adapter_model.bin",),
)


def names_in(folder: Path) -> list[str]:
    """Returns the relative names of the files in a folder, in its subfolders, and in those of its checkpoints."""
    files = [*folder.glob("*"), *folder.glob("*/*"), *folder.glob("checkpoint-*/*/*")]
    return [file.relative_to(folder).as_posix() for file in files if file.is_file()]


def matching(names: Collection[str], *patterns: str) -> list[str]:
    """Returns the names that match any of the patterns, sorted. A star doesn't reach into a subfolder."""

    def matches(name: str, pattern: str) -> bool:
        return fnmatch(name, pattern) and name.count("/") == pattern.count("/")

    return sorted(name for name in names if any(matches(name, pattern) for pattern in patterns))


def weight_files(names: Collection[str]) -> list[str]:
    """Returns the files of the most preferred form of weights that is among the names."""
    for form in _WEIGHT_FORMS:
        if form[0] in names:
            return matching(names, *form)
    return []


def tokenizer_files(names: Collection[str]) -> list[str]:
    """Returns the tokenizer's files, or none if there is no vocabulary among the names."""
    return matching(names, *_VOCABULARIES, *_TOKENIZER_EXTRAS) if matching(names, *_VOCABULARIES) else []


def config_files(names: Collection[str], with_code: bool) -> list[str]:
    """Returns the files of settings, and the settings and weights of a sentence-transformers model's modules.

    With `with_code`, Python files are included.
    """
    patterns = [*_CONFIGS, "*.py"] if with_code else _CONFIGS
    found = matching(names, *patterns)
    if MODULES in names:
        for config in matching(names, f"{_MODULE_FOLDERS}/config.json"):
            folder = config.partition("/")[0]
            found.append(config)
            found += [f"{folder}/{name}" for name in weight_files(within(names, folder))]
    return found


def within(names: Collection[str], folder: str) -> list[str]:
    """Returns the names that are in a subfolder, relative to it."""
    return [name.removeprefix(f"{folder}/") for name in names if name.startswith(f"{folder}/")]


def model_files(names: Collection[str]) -> list[str]:
    """Returns all that a load may read. An index may give its shards any names, so every safetensors file counts."""
    weights = [*weight_files(names), *matching(names, "*.safetensors")]
    return sorted({*config_files(names, with_code=True), *weights, *tokenizer_files(names)})
