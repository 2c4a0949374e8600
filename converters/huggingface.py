"""This module turns a transformers folder or a PEFT adapter into a folder with all that a load needs, and no more."""

import json
import shutil
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from kobento.converters import layout
from kobento.converters.conversion import Conversion, ImportOptions, Report, digest_of
from kobento.converters.foreign import refuse_foreign_weights
from kobento.converters.signatures import first_bytes
from kobento.converters.weights import check_finite, check_readable
from kobento.errors import ModelError
from kobento.runners.files import file_names
from kobento.runners.files.json_files import read_config_json, read_image_processor
from kobento.runners.files.versions import begin_reading
from kobento.runners.pooling.kinds import Output, purpose_of, transformer_folder

Files = dict[str, Path]  # where each file is now, by its name in the finished folder


def tokenizer_in(folder: Path) -> Files:
    """Returns the files of the folder's tokenizer, or nothing if it has none."""
    return {name: folder / name for name in file_names.tokenizer_files(file_names.names_in(folder))}


@dataclass(frozen=True)
class Parts:
    """These are the places of a model's files."""

    folder: Path
    model: Files  # configs and weights
    tokenizer: Files
    notes: tuple[str, ...]

    @property
    def is_adapter(self) -> bool:
        return any(name.startswith("adapter_model") for name in self.model)

    @property
    def tokenizer_folder(self) -> Path | None:
        return min((file.parent for file in self.tokenizer.values()), default=None)


def find_parts(root: Path, with_code: bool, last_saved: bool = False) -> Parts:
    """Finds and checks the files of the model or adapter in `root`.

    From a Trainer's output folder it takes the final weights, or else the checkpoint with the highest number. With
    `last_saved`, it takes those that were written last: a run leaves what an earlier one saved in the same folder.
    """
    begin_reading(root)
    if (inner := transformer_folder(root)) != root:
        return _with_modules(find_parts(inner, with_code), root)
    names = file_names.names_in(root)
    checkpoints = [root / name for name in layout.trainer_checkpoints(names)]
    final = [root] if file_names.weight_files(names) else []
    if last_saved:
        finished = list(filter(_has_current_state, checkpoints)) or checkpoints
        folder = max([*final, *reversed(finished)], key=_weights_time, default=root)
        note = f"Took {folder.name}, whose weights were saved last."
    else:
        folder = root if final or not checkpoints else checkpoints[-1]
        note = f"The weights are only in checkpoint folders. Took the newest, {folder.name}."
    if folder != root:
        begin_reading(folder)
        names = file_names.names_in(folder)
    if not (weights := file_names.weight_files(names)):
        refuse_foreign_weights(names)
        raise ModelError(
            f"{root} has no weights: no model.safetensors, pytorch_model.bin, adapter, .gguf or .jld2 file."
        )
    is_adapter = weights[0].startswith("adapter_model")
    if is_adapter:
        config = file_names.ADAPTER_CONFIG
        other_config = "config.json"
    else:
        config = "config.json"
        other_config = file_names.ADAPTER_CONFIG
    if config not in names:
        raise ModelError(f"{folder} has weights but no {config}. Copy it there from where the model was saved.")
    if not is_adapter and other_config in names:
        raise ModelError(f"{folder} has both full weights and an adapter. Move one of them to a folder of its own.")
    model_names = [*file_names.config_files(names, with_code), *weights]
    parts = Parts(
        folder=folder,
        model={name: folder / name for name in model_names if name != other_config},
        tokenizer=tokenizer_in(folder) or tokenizer_in(root),
        notes=() if folder == root else (note,),
    )
    _check_files(parts.model | parts.tokenizer)
    return parts


def _with_modules(transformer: Parts, root: Path) -> Parts:
    """Returns the parts of a sentence-transformers model in `root`, given those of the transformer in its subfolder."""
    inner = f"{transformer.folder.name}/"
    names = file_names.config_files(file_names.names_in(root), with_code=False)
    of_modules = [name for name in names if "/" in name and not name.startswith(inner)]
    wanted = [*of_modules, *file_names.matching(names, file_names.MODULES, file_names.MODEL_SETTINGS)]
    files = {name: root / name for name in wanted}
    _check_files(files)
    note = f"Its transformer is in {transformer.folder.name}, as early releases of sentence-transformers saved it."
    return replace(transformer, model=transformer.model | files, notes=(note,))


def _weights_time(folder: Path) -> int:
    """Returns when the folder's weights were last written, in nanoseconds, or 0 if it has none."""
    weights = file_names.weight_files([file.name for file in folder.iterdir()])
    return max(((folder / name).stat().st_mtime_ns for name in weights), default=0)


def _has_current_state(checkpoint: Path) -> bool:
    """Whether the checkpoint has a trainer state that is no older than its weights.

    While a checkpoint of an earlier run is being written over, its state is older than its weights.
    """
    state = checkpoint / layout.TRAINER_STATE
    return state.exists() and state.stat().st_mtime_ns >= _weights_time(checkpoint)


def _check_files(files: Files) -> None:
    """Raises ModelError if a quick look shows a file to be empty, cut off or otherwise unreadable."""
    if "tokenizer.model" in files and "tokenizer.json" not in files:
        first_bytes(files["tokenizer.model"])
    for file in files.values():
        if file.suffix == ".json":
            first_bytes(file)
            try:
                json.loads(file.read_text(encoding="utf-8"))  # as transformers reads it
            except ValueError as error:
                raise ModelError(f"{file} is not valid JSON ({error}). Mend it, or fetch it again.") from error
        if file.suffix in (".safetensors", ".bin") or file.name.endswith(".index.json"):
            check_readable(file)


def from_model(source: str, parts: Parts, tokenizer: Files, options: ImportOptions) -> Conversion:
    """Returns the conversion of a whole model. A `tokenizer` that is not empty replaces the model's own."""
    files = parts.model | _required(tokenizer or parts.tokenizer, source)

    def write(folder: Path) -> Report:
        copy(files, folder)
        return verify(folder, options)

    in_place = all(file == parts.folder / name for name, file in files.items())
    return Conversion(
        "transformers",
        source,
        digest=_digest(files),
        write=write,
        in_place=parts.folder if in_place else None,
        notes=parts.notes,
    )


def from_adapter(
    source: str, parts: Parts, base: Parts, tokenizer: Files, options: ImportOptions, output: Output
) -> Conversion:
    """Returns the conversion that merges an adapter onto its base, for a model that gives this output."""
    tokenizer = _required(tokenizer or parts.tokenizer or base.tokenizer, source)
    modules = _module_files(parts)
    if not modules and purpose_of(base.folder).output == output:
        modules = _module_files(base)

    def write(folder: Path) -> Report:
        from kobento.converters.lora import merge_adapter  # slow to import

        for file in (*parts.model.values(), *base.model.values()):
            check_finite(file)
        copy(tokenizer, folder)
        merge_adapter(
            adapter=parts.folder,
            base_folder=base.folder,
            base_tokenizer=base.tokenizer_folder,
            folder=folder,
            trust_remote_code=options.trust_remote_code,
            output=output,
        )
        copy(modules, folder)
        if read_config_json(folder).get("vision_config"):
            copy(_image_processor_files(parts) or _image_processor_files(base), folder)
        if purpose_of(folder).output != output:
            raise ModelError(
                "The adapter is for embeddings, but neither it nor its base says how a text's tokens are pooled. "
                "Save it with sentence-transformers, or give --base a model that was saved with that."
            )
        copy({name: file for name, file in parts.model.items() if name == "generation_config.json"}, folder)
        report = verify(folder, options)
        report.notes.append("Merged the adapter onto its base in float32, so that no small update is rounded away.")
        return report

    files = parts.model | tokenizer | {f"base/{name}": file for name, file in base.model.items()}
    if output == "labels" and (parts.folder / "config.json").exists():  # it may name the labels
        files["config.json"] = parts.folder / "config.json"
    return Conversion("merged adapter", source, digest=_digest(files), write=write, notes=parts.notes)


def _image_processor_files(parts: Parts) -> Files:
    if not read_image_processor(parts.folder):
        return {}
    names = file_names.matching(parts.model, file_names.IMAGE_PROCESSOR, file_names.PROCESSOR)
    return {name: parts.model[name] for name in names}


def _module_files(parts: Parts) -> Files:
    """Returns the files that sentence-transformers saves around a transformer, if there are any."""
    if file_names.MODULES not in parts.model:
        return {}
    patterns = file_names.MODULES, file_names.MODEL_SETTINGS, file_names.TRANSFORMER_SETTINGS, "*/*"
    return {name: parts.model[name] for name in file_names.matching(parts.model, *patterns)}


def copy(files: Files, folder: Path) -> None:
    for name, file in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        shutil.copyfile(file, folder / name)


def _required(tokenizer: Files, source: str) -> Files:
    """Returns the tokenizer's files, or raises ModelError if there are none."""
    if not tokenizer:
        raise ModelError(f"{source} has no tokenizer. Import it with --tokenizer, naming a folder or repo that has it.")
    return tokenizer


def _digest(files: Files) -> Callable[[], str]:
    """Returns a function that hashes the files' names and contents."""
    return lambda: digest_of((files[name] for name in sorted(files)), sorted(files))


def verify(folder: Path, options: ImportOptions) -> Report:
    """Returns a report on the folder, or raises if transformers can't load it whole or its weights aren't finite."""
    from kobento.runners.hf.loading import inspect_hf_model  # slow to import
    from kobento.runners.hf.tokenizer import load_tokenizer
    from kobento.runners.pooling.modules import read_pipeline

    for name in file_names.weight_files(file_names.names_in(folder)):
        check_finite(folder / name)
    purpose = purpose_of(folder)
    if purpose.kind != "generation":
        read_pipeline(folder, purpose, read_config_json(folder))
    shell, unused = inspect_hf_model(folder, options.trust_remote_code)
    load_tokenizer(folder, options.trust_remote_code)
    report = Report([f"{type(shell).__name__} with {shell.num_parameters():,} parameters."])
    if unused:
        report.warnings.append(f"{type(shell).__name__} doesn't use these tensors: {', '.join(unused)[:500]}.")
    return report
