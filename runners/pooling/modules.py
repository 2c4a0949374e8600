"""Reads a folder's Pipeline: every module that sentence-transformers lists there, or else its defaults."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from kobento.errors import ModelError
from kobento.runners.base import UnsuitableRunner, unreadable_as_unsuitable
from kobento.runners.files.file_names import MODEL_SETTINGS, MODULES
from kobento.runners.files.json_files import read_json
from kobento.runners.pooling import kinds
from kobento.runners.pooling.kinds import Output, Purpose
from kobento.runners.pooling.pipeline import (
    ACTIVATIONS,
    POOLING_MODES,
    USUAL_PROMPTS,
    Dense,
    Pipeline,
    Step,
    identity,
    logit_score,
    normalised,
    sigmoid,
    softmax,
)
from kobento.runners.weights.floats import Array, widened
from kobento.runners.weights.source import WeightSource

Settings = dict[str, Any]

# Before sentence-transformers 5.4, each pooling mode was a switch of its own. These are in POOLING_MODES' order.
_SWITCHES = ("cls_token", "max_tokens", "mean_tokens", "mean_sqrt_len_tokens", "weightedmean_tokens", "lasttoken")
# The settings of a Transformer module that Kobento follows, or that change no text's result.
_KNOWN = {
    "transformer_task",
    "max_seq_length",
    "do_lower_case",
    "modality_config",
    "module_output_name",
    "unpad_inputs",
}
# These are the known keys in each of its groups of settings, which go to transformers. The older names end in _args.
_KNOWN_IN_GROUPS = {
    ("model_args", "model_kwargs"): {"trust_remote_code", "dtype", "torch_dtype", "attn_implementation"},
    ("config_args", "config_kwargs"): {"trust_remote_code"},
    ("tokenizer_args", "processor_kwargs"): {"trust_remote_code", "model_max_length", "padding_side", "use_fast"},
    ("processing_kwargs",): {"common", "text", "chat_template", "image", "audio", "video"},
}
_SIZE_OPTIONS = {"max_length", "truncation", "padding"}  # of a call of the tokenizer
# The modules that a model must start with, by what its transformer gives.
_FIRST_MODULES = {
    "hidden": ("Transformer", "Pooling"),
    "logits": ("Transformer", "LogitScore"),
    "labels": ("Transformer",),
}
_LAYER_NORM_EPSILON = np.float32(1e-5)


def read_pipeline(folder: Path, purpose: Purpose, config: Settings) -> Pipeline:
    try:
        with unreadable_as_unsuitable():
            pipeline = _with_labels(config, purpose) if purpose.kind != "embedding" else Pipeline()
            if (folder / MODULES).exists():
                return _with_modules(_with_settings(pipeline, folder, purpose.output), folder, purpose)
    except UnsuitableRunner as reason:
        raise ModelError(f"Kobento can't follow this sentence-transformers model, as {reason}.") from reason
    return replace(pipeline, pooling=("mean",)) if purpose.output == "hidden" else pipeline


def _with_labels(config: Settings, purpose: Purpose) -> Pipeline:
    """Returns the pipeline of a reranker or a classifier.

    Its probabilities are those of transformers' pipeline, and its score is that of a CrossEncoder.
    """
    count = kinds.label_count(config) if purpose.output == "labels" else 1
    names = config.get("id2label") or {}
    by_problem: dict[Any, Step] = {"regression": identity, "multi_label_classification": sigmoid}
    stated = (config.get("sentence_transformers") or {}).get("activation_fn")
    stated = stated or config.get("sbert_ce_default_activation_function")
    return Pipeline(
        score=_activation(stated) if stated and count == 1 else sigmoid,
        probabilities=by_problem.get(config.get("problem_type"), softmax if count > 1 else sigmoid),
        labels=tuple(str(names.get(str(index), f"LABEL_{index}")) for index in range(count)),
    )


def _with_settings(pipeline: Pipeline, folder: Path, output: Output) -> Pipeline:
    """Returns the pipeline with the settings of the sentence-transformers model and of its Transformer module."""
    model = read_json(folder / MODEL_SETTINGS)
    prompts = {name: text or "" for name, text in (model.get("prompts") or {}).items()}
    if not all(isinstance(text, str) for text in prompts.values()):
        raise UnsuitableRunner("one of its prompts is not text")
    if model.get("default_prompt_name") not in (None, *USUAL_PROMPTS, *prompts):
        raise UnsuitableRunner("its default_prompt_name is none of its prompts")

    transformer = kinds.transformer_settings(folder)
    _check_transformer(transformer, output)
    message = transformer.get("modality_config", {}).get("message")
    processing = transformer.get("processing_kwargs") or {}
    chat_options = dict(processing.get("chat_template") or {})
    keeps_chat_ending = chat_options.pop("restore_suffix", True)
    sizes = {key: chat_options.pop(key) for key in _SIZE_OPTIONS & chat_options.keys()}
    common = processing.get("common") or {}
    text = processing.get("text") or {}
    call_options = (common | text | sizes) if message else (text | common)  # in each, the last one wins
    return replace(
        pipeline,
        score=_activation(model["activation_fn"]) if model.get("activation_fn") else pipeline.score,
        longest=_longest(transformer, call_options),
        lowercase=bool(transformer.get("do_lower_case")),
        prompts=prompts,
        default_prompt=model.get("default_prompt_name"),
        chat=message and message.get("format", "auto"),
        keeps_chat_ending=bool(keeps_chat_ending),
        chat_options=chat_options,
    )


def _check_transformer(settings: Settings, output: Output) -> None:
    """Raises UnsuitableRunner if a Transformer module has a setting that Kobento doesn't follow."""
    unknown = {key for key, value in settings.items() if value} - _KNOWN
    for groups, known in _KNOWN_IN_GROUPS.items():
        for group in unknown.intersection(groups):
            unknown.remove(group)
            unknown |= {f"{group}.{key}" for key in settings[group].keys() - known}
    if unknown:
        raise UnsuitableRunner(f"its Transformer module has the setting {min(unknown):.60}")
    if modalities := settings.get("modality_config"):
        for_text = modalities.get("message") or modalities.get("text") or {}
        taken = for_text.get("method"), for_text.get("method_output_name")
        if taken != ("forward", "last_hidden_state" if output == "hidden" else "logits"):
            raise UnsuitableRunner(f"for a text, its modality_config takes {taken[1]!s:.60} from {taken[0]!s:.60}")


def _longest(transformer: Settings, call_options: Settings) -> int | None:
    """Returns the most tokens that a Transformer module takes, if it says. `call_options` are for its tokenizer."""
    if unknown := call_options.keys() - _SIZE_OPTIONS:
        raise UnsuitableRunner(f"its processing_kwargs have the setting {min(unknown):.60}")
    if call_options.get("truncation") in ("only_first", "only_second"):
        raise UnsuitableRunner(f"its processing_kwargs have the truncation {call_options['truncation']}")
    loading_options = transformer.get("tokenizer_args") or transformer.get("processor_kwargs") or {}
    return (
        _count(call_options, "max_length")
        or _count(loading_options, "model_max_length")
        or _count(transformer, "max_seq_length")
    )


def _with_modules(pipeline: Pipeline, folder: Path, purpose: Purpose) -> Pipeline:
    """Returns the pipeline with the pooling and the steps that modules.json lists."""
    modules = read_json(folder / MODULES, list)
    names = [kinds.class_name(module["type"]) for module in modules]
    first_modules = _FIRST_MODULES[purpose.output]
    for index, name in enumerate(names):
        is_allowed = name == first_modules[index] if index < len(first_modules) else name in _STEPS
        if not is_allowed:
            raise UnsuitableRunner(f"its module {index} is {modules[index]['type']:.120}")
    if len(names) < len(first_modules):
        raise UnsuitableRunner(f"it has no {first_modules[len(names)]} module")
    steps = []
    vector_name = "sentence_embedding" if purpose.output == "hidden" else "scores"  # as the modules pass it on
    for name, module in zip(names[1:], modules[1:], strict=True):
        if Path(module["path"]).name != module["path"] or module["path"] in ("", ".."):
            raise UnsuitableRunner(f"its {name} module has no folder of its own beside {MODULES}")
        own = folder / module["path"]
        settings = read_json(own / "config.json")
        if not settings and name not in ("Normalize", "Dropout"):
            raise UnsuitableRunner(f"{own.name}/config.json is missing")
        if name == "Pooling":
            pipeline = replace(pipeline, pooling=_modes(settings), pools_prompt=settings.get("include_prompt", True))
            continue
        if name not in ("LogitScore", "Dropout"):
            if settings.get("module_input_name", "sentence_embedding") != vector_name:
                raise UnsuitableRunner(f"its {name} module works on something other than the pooled vector")
            vector_name = settings.get("module_output_name") or vector_name
        steps.append(_STEPS[name](settings, own))
    if vector_name != ("sentence_embedding" if purpose.kind == "embedding" else "scores"):
        raise UnsuitableRunner(f"its last module gives {vector_name!s:.60}")
    if size := _count(read_json(folder / MODEL_SETTINGS), "truncate_dim"):
        steps.append(lambda vector: vector[:size])
    return replace(pipeline, modules=tuple(names), steps=tuple(steps))


def _count(settings: Settings, key: str) -> int | None:
    """Returns a setting that must be a positive integer, or None if it is absent."""
    value = settings.get(key)
    if value is not None and (type(value) is not int or value < 1):
        raise UnsuitableRunner(f"its {key} is {value!r:.60}")
    return value


def _modes(settings: Settings) -> tuple[str, ...]:
    """Returns the modes of a Pooling module."""
    switched = [
        mode for mode, name in zip(POOLING_MODES, _SWITCHES, strict=True) if settings.get(f"pooling_mode_{name}")
    ]
    given = settings.get("pooling_mode") or switched or "mean"
    modes = (given,) if isinstance(given, str) else tuple(given)
    if unknown := set(modes) - POOLING_MODES.keys():
        raise UnsuitableRunner(f"its pooling mode is {min(unknown):.60}")
    return modes


def _activation(path: str) -> Step:
    name = path.rpartition(".")[2]
    if not path.startswith("torch.") or name not in ACTIVATIONS:
        raise UnsuitableRunner(f"it has the activation {path:.120}")
    return ACTIVATIONS[name]


def _tensors(folder: Path) -> dict[str, Array]:
    stored = WeightSource.of_folder(folder).tensors
    if not stored:
        raise UnsuitableRunner(f"the weights in {folder.name} are missing")
    return {name: widened(tensor.read()) for name, tensor in stored.items()}


def _dense(settings: Settings, folder: Path) -> Step:
    tensors = _tensors(folder)
    activation = _activation(settings.get("activation_function", "torch.nn.Tanh"))
    residual: Step | None = identity if settings.get("use_residual") else None
    if "residual.weight" in tensors:
        residual = Dense(tensors["residual.weight"], bias=0, activation=identity)
    return Dense(tensors["linear.weight"], tensors.get("linear.bias", 0), activation, residual)


def _layer_norm(_: Settings, folder: Path) -> Step:
    tensors = _tensors(folder)
    weight = tensors["norm.weight"]
    bias = tensors["norm.bias"]
    return lambda x: (x - x.mean()) / np.sqrt(x.var() + _LAYER_NORM_EPSILON) * weight + bias


def _logit_score(settings: Settings, _: Path) -> Step:
    no = settings.get("false_token_id")
    return logit_score(int(settings["true_token_id"]), None if no is None else int(no))


# For each module, what makes its step from its settings and its folder.
_STEPS: dict[str, Callable[[Settings, Path], Step]] = {
    "Dense": _dense,
    "LayerNorm": _layer_norm,
    "LogitScore": _logit_score,
    "Normalize": lambda *_: normalised,
    "Dropout": lambda *_: identity,
}
