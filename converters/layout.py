"""This module tells which model a folder or a Hub repo holds, and in which form.

It goes by the files' names alone, so it runs before a download.
"""

import re
from collections.abc import Collection

from kobento.converters.foreign import refuse_foreign_weights
from kobento.converters.vocabulary import FILE_NAMES as VOCABULARY_NAMES
from kobento.errors import ModelError
from kobento.runners.files.file_names import (
    MODULES,
    PURPOSE_FILES,
    config_files,
    matching,
    tokenizer_files,
    weight_files,
    within,
)
from kobento.runners.files.gguf_parts import model_of

USUAL_CHECKPOINT = "best_model.jld2"
USUAL_QUANTISATIONS = ("Q4_K_M", "Q8_0")  # in llama.cpp's order of preference
TRAINER_STATE = "trainer_state.json"  # the last file that Trainer writes into a checkpoint's folder

# Vision projectors, importance matrices and drafters are GGUF files too, but are not the model. As in llama.cpp, the
# case counts inside a name, since NAME-MTP-Q8_0 is a whole model that has its drafter in it.
_GGUF_HELPER = re.compile(r"(?i:mmproj|imatrix$|(^|/)(imatrix[^/]*$|mtp[-/]))|(mtp|dflash|eagle3|dspark)-[^/]*$")


def checkpoint_files(names: Collection[str]) -> list[str]:
    """Returns the JLD2 files that the model could be. If they are several, the user must choose."""
    if USUAL_CHECKPOINT in names:
        return [USUAL_CHECKPOINT]
    return [] if weight_files(names) else matching(names, "*.jld2")


def gguf_models(names: Collection[str]) -> dict[str, list[str]]:
    """Returns the parts of each GGUF model, by its name, or nothing if there are also weights in another form."""
    if weight_files(names) or checkpoint_files(names) or trainer_checkpoints(names):
        return {}
    models: dict[str, list[str]] = {}
    for name in sorted(names):
        if model := model_of(name):
            models.setdefault(model, []).append(name)
    return models


def gguf_files(names: Collection[str], quantisation: str = "", is_repo: bool = True) -> list[str]:
    """Returns the parts of the GGUF model that has this quantisation in its name, or else one of the usual ones.

    Of several that fit, a repo gives the first, as in llama.cpp. A user's folder may hold unrelated models, so there
    the user must choose.
    """
    models = gguf_models(list(filter(model_of, names)) if quantisation else names)
    candidates = [name for name in models if not _GGUF_HELPER.search(name)] or list(models)
    if quantisation:
        fitting = _in_quantisation(candidates, quantisation)
    else:
        fitting = candidates
        for usual in USUAL_QUANTISATIONS:
            if found := _in_quantisation(candidates, usual):
                fitting = found
                break
    listed = ", ".join(name.rpartition("/")[2] for name in fitting or candidates)[:600] or "none"
    if quantisation and not fitting:
        raise ModelError(f"None of its GGUF files is {quantisation}. It has {listed}.")
    if len(fitting) > 1 and not is_repo:
        raise ModelError(f"The folder has several GGUF models: {listed}. Give one file.")
    return models[fitting[0]] if fitting else []


def _in_quantisation(models: list[str], quantisation: str) -> list[str]:
    """Returns the names that end in the quantisation, or else those that have it as a whole word."""
    word = rf"(^|[-./]|(?<!q\d)_){re.escape(quantisation)}"
    for pattern in (f"{word}$", f"{word}[-.]"):
        if found := [name for name in models if re.search(pattern, name, re.IGNORECASE)]:
            return found
    return []


def has_weights(names: Collection[str]) -> bool:
    return bool(weight_files(names) or checkpoint_files(names) or gguf_models(names) or _first_module(names))


def _first_module(names: Collection[str]) -> str | None:
    """Returns the subfolder with the weights of a sentence-transformers model's first module, if it has one."""
    if MODULES not in names:
        return None
    folders = sorted({name.partition("/")[0] for name in matching(names, "0_*/*")})
    return next((folder for folder in folders if weight_files(within(names, folder))), None)


def trainer_checkpoints(names: Collection[str]) -> list[str]:
    """Returns the checkpoint-N folders that have weights, by rising N.

    Those that are still being written are left out, unless none is finished.
    """
    folders = {name.partition("/")[0] for name in matching(names, "checkpoint-[0-9]*/*")}
    steps: dict[int, str] = {}
    for folder in folders:
        step = folder.removeprefix("checkpoint-")
        if step.isdecimal():
            steps[int(step)] = folder
    ordered = [steps[step] for step in sorted(steps)]
    finished = [folder for folder in ordered if f"{folder}/{TRAINER_STATE}" in names]
    return [folder for folder in finished or ordered if weight_files(within(names, folder))]


def needed_files(names: Collection[str], with_code: bool, quantisation: str = "") -> list[str]:
    """Returns the names of the files that must be downloaded to serve the model."""
    if parts := gguf_files(names, quantisation):
        return parts
    if checkpoints := checkpoint_files(names):
        return checkpoints + matching(names, *VOCABULARY_NAMES)
    usual = config_files(names, with_code) + weight_files(names) + tokenizer_files(names)
    if module := _first_module(names):
        inside = needed_files(within(names, module), with_code)
        return sorted({*usual, *(f"{module}/{name}" for name in inside)})
    if not weight_files(names):
        if folders := trainer_checkpoints(names):
            inside = needed_files(within(names, folders[-1]), with_code)
            return [f"{folders[-1]}/{name}" for name in inside] + tokenizer_files(names)
        refuse_foreign_weights(names)
    return usual


def purpose_files(needed: Collection[str]) -> list[str]:
    """Returns those of the needed files that tell what a whole transformers model is. They lie in one folder.

    An adapter has none, since its base tells that, and nor has a GGUF or JLD2 file.
    """
    if folders := trainer_checkpoints(needed):
        return [f"{folders[-1]}/{name}" for name in purpose_files(within(needed, folders[-1]))]
    weights = weight_files(needed)
    if not weights or weights[0].startswith("adapter_model"):
        return []
    if "config.json" not in needed:
        raise ModelError("The repo has weights but no config.json, which tells their architecture.")
    return matching(needed, *PURPOSE_FILES)
