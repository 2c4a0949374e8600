"""Tells what a model is for, from its small JSON files alone."""

import re
from pathlib import Path
from typing import Any, Literal, NamedTuple

from kobento.errors import ModelError
from kobento.runners.files.file_names import MODEL_SETTINGS, MODULES, TRANSFORMER_SETTINGS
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
_OTHER_HEADS = ("ForTokenClassification", "ForQuestionAnswering", "ForMultipleChoice")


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
    files = sorted(folder.glob(TRANSFORMER_SETTINGS))
    return read_json(files[0]) if files else {}


def label_count(config: dict[str, Any]) -> int:
    """Returns the number of a classifier's labels. transformers leaves its two default labels out of the file."""
    if count := config.get("num_labels"):
        return count
    labels = config.get("id2label")
    return len(labels) if labels else 2


def purpose_of(folder: Path) -> Purpose:
    """Returns what a model is for, by its sentence-transformers files if it has them, or else by its config.json."""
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
    is_decoder = config.get("is_decoder") or architecture.endswith(("ForCausalLM", "Decoder"))
    is_encoder = _ENCODER.search(str(config.get("model_type"))) and not is_decoder
    return Purpose("embedding", "hidden") if is_encoder else Purpose()
