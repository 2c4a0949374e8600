"""This module tells what an adapter was trained for, which need not be what its base is for."""

import re
from pathlib import Path
from typing import Any

from kobento.errors import ModelError
from kobento.runners.base import UnsuitableRunner, unreadable_as_unsuitable
from kobento.runners.files.file_names import ADAPTER_CONFIG, MODULES
from kobento.runners.files.json_files import read_config_json, read_json
from kobento.runners.pooling.kinds import Purpose, label_count, purpose_of
from kobento.runners.weights.names import adapter_name
from kobento.runners.weights.source import WeightSource

_OTHER_TASKS = ("TOKEN_CLS", "QUESTION_ANS")
# This finds the matrix that has a row for each label.
_CLASSIFIER = re.compile(r"(classifier(\.out_proj)?|score)(\.base_layer)?\.weight")
# In a config.json beside a classifier's adapter, these settings replace those of the base.
_HEAD_SETTINGS = ("id2label", "label2id", "problem_type", "classifier_pooling", "pad_token_id", "sentence_transformers")


def stated_purpose(adapter: Path) -> Purpose | None:
    """Returns what the adapter's own files say that it is for, or None if that is whatever its base is for."""
    task = read_json(adapter / ADAPTER_CONFIG).get("task_type")
    if task in _OTHER_TASKS:
        raise ModelError(f"It is an adapter for {task}. Kobento generates text, and embeds, reranks or classifies it.")
    if task == "CAUSAL_LM" and not (adapter / MODULES).exists():
        return None
    if labels := saved_labels(adapter):
        return Purpose("reranking" if labels == 1 else "classification", "labels")
    if (adapter / MODULES).exists():
        purpose = purpose_of(adapter)
        return None if purpose.output == "labels" else purpose  # no head was saved, so the base's decides
    return Purpose("embedding", "hidden") if task == "FEATURE_EXTRACTION" else None


def saved_labels(adapter: Path) -> int | None:
    """Returns the number of labels of the classifier that was saved with the adapter, if there is one."""
    try:
        with unreadable_as_unsuitable():
            tensors = WeightSource.of_folder(adapter).tensors
    except UnsuitableRunner as reason:
        raise ModelError(f"The adapter in {adapter} can't be used, as {reason}.") from reason
    for key, tensor in tensors.items():
        if _CLASSIFIER.fullmatch(adapter_name(key) or ""):
            return tensor.shape[0]
    return None


def head_settings(adapter: Path, base: Path) -> dict[str, Any]:
    """Returns the settings in which a classifier that was trained as this adapter differs from its base."""
    own = read_config_json(adapter, required=False)
    settings = {key: own[key] for key in _HEAD_SETTINGS if key in own}
    if "id2label" in settings:
        settings["id2label"] = {int(index): name for index, name in (settings["id2label"] or {}).items()}
    labels = saved_labels(adapter)
    if labels and labels != label_count(read_config_json(base) | settings):
        names = {index: f"LABEL_{index}" for index in range(labels)}
        settings |= {"id2label": names, "label2id": {name: index for index, name in names.items()}}
        settings.setdefault("problem_type", None)  # the base's was for other labels
    return settings
