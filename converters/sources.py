"""This module leads from a SOURCE to a folder that transformers can open, or to a GGUF file.

A SOURCE is an absolute path, `bento:NAME[:VERSION]`, or else a Hub id with an optional `:QUANT` and `@revision`.
"""

import contextlib
import logging
import re
import tempfile
from dataclasses import replace
from pathlib import Path

from kobento import load_progress
from kobento.converters import adapter_entries, bases, gguf, hub, huggingface, layout, qwen3_reranker, store
from kobento.converters.adapter_purposes import stated_purpose
from kobento.converters.architectures import refuse_unservable
from kobento.converters.conversion import Conversion, ImportOptions
from kobento.converters.vocabulary import FILE_NAMES as VOCABULARY_NAMES
from kobento.converters.weights import check_finite
from kobento.errors import ModelError
from kobento.runners.base import AdapterFolders
from kobento.runners.files import file_names
from kobento.runners.files.json_files import read_json
from kobento.runners.files.versions import ModelFiles, begin_reading
from kobento.runners.pooling import kinds

logger = logging.getLogger(__name__)

STORE_PREFIX = "bento:"
_HUB_ADDRESS = re.compile(r"(https?://)?(huggingface|hf)\.co/(?P<repo>[-.\w]+/[-.\w]+(:[-.\w]+)?)")
_HUB_ID = re.compile(r"(?P<repo>[-.\w]+/[-.\w]+):(?P<quantisation>[-.\w]+)(?P<revision>@.*)?")

_downloaded: dict[str, Path] = {}  # by source, so that the Hub is asked once about a base of many adapters


def _fetch(source: str, choose: hub.Choose, patient: bool = True, vet: hub.Vet | None = None) -> Path:
    """Returns where a source is on disk. From a Hub repo, it first downloads the files that `choose` picks."""
    if source.startswith(STORE_PREFIX):
        return store.get(source.removeprefix(STORE_PREFIX)).folder
    if not Path(source).is_absolute():
        _refuse_other_spellings(source)
        return hub.download(source, choose, patient=patient, vet=vet)
    if not Path(source).exists():
        raise ModelError(f"{source} doesn't exist. Check the path.")
    return Path(source)


def _fetch_model(source: str, with_code: bool, patient: bool) -> Path:
    """Returns the model's folder, JLD2 file or GGUF file, after downloading it if need be."""
    match = _HUB_ID.fullmatch(source)
    if match:
        repo = match["repo"] + (match["revision"] or "")
        quantisation = match["quantisation"]
    else:
        repo = source
        quantisation = ""
    path = _fetch(
        repo,
        choose=lambda names: layout.needed_files(names, with_code, quantisation),
        patient=patient,
        vet=lambda folder: refuse_unservable(folder, with_code),
    )
    if path.is_file():
        begin_reading(path)
    is_repo = not source.startswith(STORE_PREFIX) and not Path(source).is_absolute()
    path = gguf.file_in(path, quantisation, is_repo) or path
    if is_repo:
        _downloaded[source] = path
    return path


def _refuse_other_spellings(source: str) -> None:
    """Raises ModelError, with advice, if the source names a model in the way that another tool takes it."""
    if address := _HUB_ADDRESS.match(source):
        raise ModelError(f"{source} is an address. Give the Hub id alone: {address['repo']}.")
    if store.versions(source) and ":" in source:
        raise ModelError(f"{source} is in the model store. Give it as {STORE_PREFIX}{source}.")
    if "://" in source:
        raise ModelError(f"{source} is an address. Download the model, and give its folder or its file.")
    if ":" in source.partition("@")[0]:
        raise ModelError(f"{source} looks like an Ollama tag, and Kobento can't read Ollama's models. {hub.ADVICE}")


def find(source: str, options: ImportOptions, *, patient: bool = True) -> Conversion:
    """Fetches a source, tells which form it has, and returns its conversion. `hub.download` explains `patient`."""
    path = _fetch_model(source, options.trust_remote_code, patient)
    if gguf.is_one(path):
        if options.tokenizer:
            raise ModelError("A GGUF file is served with its own tokenizer. Leave --tokenizer out.")
        return gguf.from_file(source, path)
    if path.is_file():
        return _from_jld2(source, path, options)
    if checkpoints := layout.checkpoint_files(file_names.names_in(path)):
        if len(checkpoints) > 1:
            raise ModelError(f"{path} has several checkpoints: {', '.join(checkpoints)}. Pass the one to use.")
        return _from_jld2(source, path / checkpoints[0], options)

    parts = huggingface.find_parts(path, options.trust_remote_code, options.last_saved)
    tokenizer: huggingface.Files = {}
    if options.tokenizer:
        tokenizer = huggingface.tokenizer_in(_fetch(options.tokenizer, file_names.tokenizer_files))
        if not tokenizer:
            raise ModelError(f"--tokenizer must be a folder or repo with a tokenizer, and {options.tokenizer} is not.")
    if not parts.is_adapter:
        tokenizer = tokenizer or parts.tokenizer
        if tokenizer and qwen3_reranker.lacks_its_template(source, parts.folder):
            tokenizer = tokenizer | qwen3_reranker.TEMPLATE_FILES
            parts = replace(parts, notes=(*parts.notes, qwen3_reranker.NOTE))
        return huggingface.from_model(source, parts, tokenizer, options)
    return _from_adapter(source, parts, tokenizer, options, patient=patient)


def _from_adapter(
    source: str, parts: huggingface.Parts, tokenizer: huggingface.Files, options: ImportOptions, *, patient: bool
) -> Conversion:
    """Fetches the adapter's base, and returns the conversion of the two."""
    stated = stated_purpose(parts.folder)
    named = bases.NamedBase(options.base) if options.base else bases.base_of(parts.folder)
    try:
        known = None if patient else _downloaded.get(named.source)
        path = known or _fetch_model(named.source, options.trust_remote_code, patient)
        if gguf.is_one(path):
            if stated or gguf.kind_of(path) != "generation":
                raise ModelError("An adapter for embeddings or scores is merged, which a GGUF file can't be.")
            return replace(gguf.with_adapter(source, parts, path, tokenizer), base=gguf.from_file(named.source, path))
        base = huggingface.find_parts(path, options.trust_remote_code, options.last_saved)
        if base.is_adapter:
            raise ModelError(f"{named.source} is an adapter itself.")
        purpose = stated or kinds.purpose_of(base.folder)
    except ModelError as error:
        explained = " ".join((*named.notes, str(error)))
        raise ModelError(f"The adapter's base can't be used. {explained} --base names another.") from error
    conversion = huggingface.from_adapter(source, parts, base, tokenizer, options, purpose.output)
    if purpose.kind != "generation":  # only a model that generates can share its base
        return replace(conversion, notes=conversion.notes + named.notes)
    tokenizer = tokenizer or parts.tokenizer
    if not tokenizer and base.tokenizer_folder != base.folder:
        tokenizer = base.tokenizer
    folders = AdapterFolders(parts.folder, base.folder, tuple(tokenizer.values()))
    base_alone = huggingface.from_model(named.source, base, base.tokenizer or tokenizer, options)
    return replace(conversion, notes=conversion.notes + named.notes, adapter=folders, base=base_alone)


def kind_of(source: str, base: str | None = None) -> kinds.Kind:
    """Returns the model's kind, without fetching any weights but an adapter's. `base` replaces an adapter's own."""
    if match := _HUB_ID.fullmatch(source):
        return gguf.kind_in_repo(match["repo"] + (match["revision"] or ""))
    is_local = source.startswith(STORE_PREFIX) or Path(source).is_absolute()
    with tempfile.TemporaryDirectory() as scratch:
        if is_local:
            folder = _fetch(source, choose=list)  # nothing is downloaded, so nothing is chosen
        else:
            small_files = (*file_names.PURPOSE_FILES, file_names.ADAPTER_CONFIG)
            folder = hub.download_small(source, small_files, Path(scratch))
        if file := gguf.file_in(folder, is_repo=not is_local):
            return gguf.kind_of(file)
        names = file_names.names_in(folder)
        if not file_names.weight_files(names):
            checkpoints = layout.trainer_checkpoints(names)
            if checkpoints:
                folder = folder / checkpoints[-1]
        if (folder / file_names.ADAPTER_CONFIG).exists():
            return _kind_of_adapter(source, folder, base)
        if not is_local and "config.json" not in names and file_names.MODULES not in names:
            return gguf.kind_in_repo(source)
        kind = kinds.purpose_of(folder).kind
        return "reranking" if kind == "generation" and qwen3_reranker.lacks_its_template(source, folder) else kind


def _kind_of_adapter(source: str, folder: Path, base: str | None) -> kinds.Kind:
    """Returns the kind of the adapter whose settings are in `folder`. Only its weights tell how many labels it has."""
    may_have_labels = read_json(folder / file_names.ADAPTER_CONFIG).get("task_type") != "CAUSAL_LM"
    if may_have_labels and not file_names.weight_files(file_names.names_in(folder)):
        folder = _fetch_model(source, with_code=False, patient=False)
    if stated := stated_purpose(folder):
        return stated.kind
    base = base or bases.base_of(folder).source
    return "generation" if base == source else kind_of(base)


def _from_jld2(source: str, file: Path, options: ImportOptions) -> Conversion:
    from kobento.converters.juliagpt import from_checkpoint  # other models need no h5py

    return from_checkpoint(source, file, options)


def folder_to_serve(
    source: str, name: str, options: ImportOptions | None = None, *, merge: bool = False, verify: bool = False
) -> Path | AdapterFolders:
    """Returns the folder, the GGUF file or the adapter's folders that a source is served from.

    A source that needs converting is imported once, and found in the store from then on. With `merge`, an adapter is
    such a source. With `verify`, weights that are served in place are read for NaN.
    """
    options = options or ImportOptions()
    try:
        conversion = find(source, options, patient=False)
    except hub.HubUnreachable:
        imported = [entry for _, entry in store.entries() if entry and entry.metadata["source"] == source]
        if not imported:
            raise
        newest = max(imported, key=lambda entry: entry.created)
        stored = _announced(newest, name)
        if not adapter_entries.base_named_in(newest.folder):
            return stored
        conversion = find(STORE_PREFIX + newest.tag, options, patient=False)
    for note in conversion.notes:
        logger.info("%s: %s", name, note)
    if conversion.adapter and not merge:
        return conversion.adapter
    if path := conversion.in_place:
        if verify and path.is_file():
            gguf.check_finite(path)
        elif verify:
            for file in file_names.weight_files(file_names.names_in(path)):
                check_finite(path / file)
        return path
    load_progress.begin("importing it")
    return _announced(store.find_or_save(name, conversion, provisional=options.provisional), name)


def _announced(entry: store.Entry, name: str) -> Path:
    """Logs the entry's tag, notes and warnings, and returns its GGUF file or else its folder."""
    report = entry.report
    logger.info("%s is %s in the model store. %s", name, entry.tag, " ".join(report.notes))
    for warning in report.warnings:
        logger.warning("%s: %s", name, warning)
    return gguf.file_in(entry.folder) or entry.folder


def saved_state(source: str, base: str | None) -> set[ModelFiles]:
    """Returns a value that changes whenever a training run saves a local source or an adapter's local base.

    It stays the same when the run only logs.
    """
    state = set()
    with contextlib.suppress(OSError, ModelError):  # while files are moved, the next look differs from this one
        state |= _saves_in(source)
        adapters = [files.path for files in state if (files.path / file_names.ADAPTER_CONFIG).exists()]
        named = {base} if base else {bases.base_of(adapter).source for adapter in adapters}
        for base_source in named:
            state |= _saves_in(base_source)
    return state


def _saves_in(source: str) -> set[ModelFiles]:
    """Returns the versions of all that a training run may save at a local source, and nothing for any other source."""
    path = Path(source)
    if not path.is_absolute():
        return set()
    beside = [path.with_name(name) for name in VOCABULARY_NAMES] if path.suffix == ".jld2" else []
    patterns = "*.jld2", "*.gguf", "*/*.gguf", "checkpoint-*/", f"checkpoint-*/{layout.TRAINER_STATE}"
    inside: list[Path] = []
    for pattern in patterns:
        inside.extend(path.glob(pattern))
    return {ModelFiles.of(each) for each in (path, *beside, *inside)}
