"""Tells what a model is for, from its small files of settings alone."""

import re
from pathlib import Path
from typing import Any, Literal, NamedTuple

from kobento.errors import ModelError
from kobento.runners.files.file_names import CHAT_TEMPLATE, MODEL_SETTINGS, MODULES, TRANSFORMER_SETTINGS
from kobento.runners.files.json_files import read_config_json, read_json

Kind = Literal["generation", "embedding", "reranking", "classification"]
# What the transformer itself gives: a token's logits or its hidden state, or a whole text's score for each label.
Output = Literal["logits", "hidden", "labels"]

_OUTPUTS: dict[str, Output] = {
    "feature-extraction": "hidden",
    "sequence-classification": "labels",
    "text-generation": "logits",
}
AUTO_CLASSES: dict[Output, str] = {
    "logits": "AutoModelForCausalLM",
    "hidden": "AutoModel",
    "labels": "AutoModelForSequenceClassification",
}
_ENCODER = re.compile("bert|mpnet|electra")  # in a model_type
_ENCODER_CLASSES = ("ForMaskedLM", "EncoderModel")
_OTHER_HEADS = ("ForTokenClassification", "ForQuestionAnswering", "ForMultipleChoice")
# Early releases named a Transformer module's settings after its family. The first file that has any counts.
_SETTINGS_FAMILIES = ("bert", "roberta", "distilbert", "camembert", "albert", "xlm-roberta", "xlnet")
_QUOTED_ROLE = re.compile(r"""["'](query|document|user|assistant)["']""")


class Purpose(NamedTuple):
    kind: Kind = "generation"
    output: Output = "logits"


def can_do(kind: Kind, asked: Kind) -> bool:
    """Whether a model of this kind can answer a request of the kind that is asked.

    A reranker is also a classifier with one label, and the files of the two are alike.
    """
    return kind == asked or (kind, asked) == ("reranking", "classification")


def transformer_settings(folder: Path) -> dict[str, Any]:
    """Returns the settings of a sentence-transformers model's Transformer module, which are empty if it has none."""
    for family in _SETTINGS_FAMILIES:
        if settings := read_json(folder / TRANSFORMER_SETTINGS.replace("*", family)):
            return settings
    return {}


def class_name(path: str) -> str:
    """Returns the bare name of a sentence-transformers class, and the whole path of any other.

    Releases have moved the classes about. Another package's may have the same name, and other maths.
    """
    return path.rpartition(".")[2] if path.startswith("sentence_transformers.") else path


def transformer_folder(folder: Path) -> Path:
    """Returns the folder with the transformer's own files. Early releases of sentence-transformers gave it a subfolder.

    Raises ModelError if the model starts with another module, whose files would only puzzle the later checks.
    """
    modules = read_json(folder / MODULES, list)
    if not modules or not isinstance(modules[0], dict):
        return folder
    module_type = str(modules[0].get("type"))
    if class_name(module_type) != "Transformer":
        raise ModelError(
            f"Kobento can't follow this sentence-transformers model, as its module 0 is {module_type:.120}."
        )
    name = Path(str(modules[0].get("path", ""))).name
    return folder / name if name != ".." and (folder / name).is_dir() else folder


def has_pair_template(folder: Path) -> bool:
    """Whether the model's chat template is made for a query and a document, and not for a conversation."""
    if (folder / CHAT_TEMPLATE).is_file():
        template = (folder / CHAT_TEMPLATE).read_text(encoding="utf-8", errors="replace")
    else:
        template = str(read_json(folder / "tokenizer_config.json").get("chat_template"))
    return set(_QUOTED_ROLE.findall(template)) == {"query", "document"}


def label_count(config: dict[str, Any]) -> int:
    """Returns the number of a classifier's labels. transformers leaves its two default labels out of the file."""
    if count := config.get("num_labels"):
        return count
    labels = config.get("id2label")
    return len(labels) if labels else 2


def purpose_of(folder: Path) -> Purpose:
    """Returns what a model is for, by its sentence-transformers files if it has them, or else by its other settings."""
    config = read_config_json(folder, required=False)
    scored = Purpose("reranking" if label_count(config) == 1 else "classification", "labels")
    if (folder / MODULES).exists():
        task = str(transformer_settings(folder).get("transformer_task", "feature-extraction"))
        if task not in _OUTPUTS:
            raise ModelError(f"Its transformer_task is {task!r:.60}, and Kobento knows only {', '.join(_OUTPUTS)}.")
        is_cross_encoder = read_json(folder / MODEL_SETTINGS).get("model_type") == "CrossEncoder"
        output = _OUTPUTS[task]
        if output == "labels":
            return scored
        return Purpose("reranking" if is_cross_encoder else "embedding", output)

    architectures = config.get("architectures")
    architecture = str(architectures[0]) if architectures else ""
    if architecture.endswith("ForSequenceClassification"):
        return scored
    if architecture.endswith(_OTHER_HEADS):
        raise ModelError(f"It is a {architecture:.80}. Kobento generates text, and embeds, reranks or classifies it.")
    if architecture.endswith("ForCausalLM") and has_pair_template(folder):
        return Purpose("reranking", "logits")
    return Purpose("embedding", "hidden") if _is_encoder(config, architecture) else Purpose()


def _is_encoder(config: dict[str, Any], architecture: str) -> bool:
    """Whether each of the model's tokens sees the later ones too, so that it can't generate."""
    if config.get("is_decoder") or architecture.endswith(("ForCausalLM", "Decoder")):
        return False
    if config.get("is_causal") is False or config.get("use_bidirectional_attention") is True:
        return True
    return architecture.endswith(_ENCODER_CLASSES) or bool(_ENCODER.search(str(config.get("model_type"))))
