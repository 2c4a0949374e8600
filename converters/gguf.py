"""This module finds and checks GGUF files, which are served and stored as they are."""

from pathlib import Path
from typing import NoReturn

from kobento.converters import hub, layout
from kobento.converters.conversion import Conversion, Report, digest_of
from kobento.converters.huggingface import Files, Parts, copy
from kobento.converters.signatures import first_bytes
from kobento.converters.weights import is_finite
from kobento.errors import ModelError
from kobento.runners.base import AdapterFolders, RunnerOptions
from kobento.runners.files import file_names
from kobento.runners.files.gguf_parts import model_of, parts_of
from kobento.runners.files.versions import begin_reading
from kobento.runners.pooling.kinds import Kind


def file_in(path: Path, quantisation: str = "", is_repo: bool = False) -> Path | None:
    """Returns the GGUF file that a path is, or that a folder has in place of other weights.

    For a split model, that is the first part.
    """
    if path.is_dir():
        names = layout.gguf_files(file_names.names_in(path), quantisation, is_repo)
        return path / names[0] if names else None
    return parts_of(path)[0] if is_one(path) else None


def is_one(path: Path) -> bool:
    """Whether the path is a GGUF file, by its name or else by its first bytes, since Ollama's files have no ending."""
    return not path.is_dir() and (model_of(path.name) is not None or first_bytes(path).startswith(b"GGUF"))


def kind_of(file: Path) -> Kind:
    from kobento.runners.gguf.model import GGUFModel  # other models start sooner without the gguf package

    return GGUFModel(file).purpose.kind


def kind_in_repo(source: str) -> Kind:
    """Returns the kind of the GGUF files in a Hub repo, without downloading one."""
    from kobento.runners.gguf.pooling import ENCODERS

    if cached := hub.cached_weights(source):
        names = layout.gguf_files(file_names.names_in(cached))
        if names:
            return kind_of(cached / names[0])
    return "embedding" if hub.gguf_summary(source).get("architecture") in ENCODERS else "generation"


def from_file(source: str, file: Path) -> Conversion:
    begin_reading(file)
    parts = parts_of(file)
    for part in parts:
        if not part.exists():
            raise ModelError(f"{part} is missing. Fetch every part of the model into one folder.")
        first_bytes(part)  # refuses an empty file or a Git LFS pointer

    def write(folder: Path) -> Report:
        report = verify(file)
        copy({part.name if model_of(part.name) else "model.gguf": part for part in parts}, folder)
        return report

    return Conversion("gguf", source, digest=lambda: digest_of(parts), write=write, in_place=file)


def with_adapter(source: str, adapter: Parts, base: Path, tokenizer: Files) -> Conversion:
    """Returns the conversion of an adapter on a GGUF base. It can be served beside that base, but never merged."""

    def refuse(*_: Path) -> NoReturn:
        raise ModelError(
            "An adapter can't be merged into a GGUF file. Give --base the Hugging Face model that it was trained on."
        )

    folders = AdapterFolders(adapter.folder, base, tuple((tokenizer or adapter.tokenizer).values()))
    return Conversion("adapter", source, digest=refuse, write=refuse, notes=adapter.notes, adapter=folders)


def verify(file: Path) -> Report:
    """Returns a report on the file, or raises ModelError if it can't be served or its weights aren't finite."""
    from kobento.runners.loading.plan import plan_load
    from kobento.runners.loading.tokenizers import tokenizer_of

    plan = plan_load(file, RunnerOptions(use_gpu=False))
    assert plan.checkpoint.gguf and plan.description
    tokenizer_of(plan)
    check_finite(file)
    summary = f"{plan.checkpoint.model_type} with {plan.description.parameters:,} parameters"
    return Report([f"{summary}, in {plan.checkpoint.gguf.quantisation}.", *plan.notes])


def check_finite(file: Path) -> None:
    from kobento.runners.gguf.file import read_file

    _, tensors = read_file(file)
    for name, tensor in tensors.items():
        if not is_finite(tensor):
            raise ModelError(f"The tensor {name} of {file} holds NaN or Inf. Convert the model again.")
