"""From a SOURCE to a folder that transformers can open.

A SOURCE is an absolute path, `bento:NAME[:VERSION]`, or else a Hub id with an optional `@revision`.
"""

import logging
import re
from pathlib import Path

from kobento.converters import bases, hub, huggingface, layout, store
from kobento.converters.conversion import Conversion, ImportOptions
from kobento.errors import ModelError

logger = logging.getLogger(__name__)

STORE_PREFIX = "bento:"
_HUB_ADDRESS = re.compile(r"(https?://)?(huggingface|hf)\.co/(?P<repo>[-.\w]+/[-.\w]+)")


def _fetch(source: str, choose: hub.Choose, patient: bool = True) -> Path:
    if source.startswith(STORE_PREFIX):
        return store.get(source.removeprefix(STORE_PREFIX)).folder
    if not Path(source).is_absolute():
        _refuse_other_spellings(source)
        return hub.download(source, choose, patient=patient)
    if not Path(source).exists():
        raise ModelError(f"{source} doesn't exist. Check the path.")
    return Path(source)


def _refuse_other_spellings(source: str) -> None:
    """Of models, as other tools take them."""
    if address := _HUB_ADDRESS.match(source):
        raise ModelError(f"{source} is an address. Give the Hub id alone: {address['repo']}.")
    if store.versions(source) and ":" in source:
        raise ModelError(f"{source} is in the model store. Give it as {STORE_PREFIX}{source}.")
    if "://" in source:
        raise ModelError(f"{source} is an address. Download the model, and give its folder or its .jld2 file.")
    if ":" in source.partition("@")[0]:
        raise ModelError(f"{source} looks like an Ollama tag, and Kobento can't read Ollama's models. {hub.ADVICE}")


def find(source: str, options: ImportOptions, *, patient: bool = True) -> Conversion:
    def fetch_model(name: str) -> Path:
        return _fetch(name, lambda names: layout.needed_files(names, options.trust_remote_code), patient)

    path = fetch_model(source)
    if path.is_file():
        return _from_jld2(source, path, options)
    if checkpoints := layout.checkpoint_files(layout.names_in(path)):
        if checkpoints[1:]:
            raise ModelError(f"{path} has several checkpoints: {', '.join(checkpoints)}. Pass the one to use.")
        return _from_jld2(source, path / checkpoints[0], options)

    parts = huggingface.find_parts(path, options.trust_remote_code)
    tokenizer = {}
    if options.tokenizer and not (
        tokenizer := huggingface.tokenizer_in(_fetch(options.tokenizer, layout.tokenizer_files))
    ):
        raise ModelError(f"--tokenizer must be a folder or repo with a tokenizer, and {options.tokenizer} is not.")
    if not parts.is_adapter:
        return huggingface.from_model(source, parts, tokenizer, options)
    base = options.base or bases.base_of(parts.folder).source
    try:
        base_parts = huggingface.find_parts(fetch_model(base), options.trust_remote_code)
    except ModelError as error:
        raise ModelError(f"The adapter's base can't be used. {error} `kobento import --base` names another.") from error
    return huggingface.from_adapter(source, parts, base_parts, tokenizer, options)


def _from_jld2(source: str, file: Path, options: ImportOptions) -> Conversion:
    from kobento.converters.juliagpt import from_checkpoint  # other models need no h5py

    return from_checkpoint(source, file, options)


def folder_to_serve(source: str, name: str, trust_remote_code: bool = False) -> Path:
    """A source that needs converting is imported once, and found in the store from then on."""
    try:
        conversion = find(source, ImportOptions(trust_remote_code=trust_remote_code), patient=False)
    except hub.HubUnreachable:
        imported = [entry for _, entry in store.entries() if entry and entry.metadata["source"] == source]
        if not imported:
            raise
        return _announced(max(imported, key=lambda entry: entry.created), name)
    for note in conversion.notes:
        logger.info("%s: %s", name, note)
    if conversion.folder:
        return conversion.folder
    return _announced(store.find_or_save(name, conversion), name)


def _announced(entry: store.Entry, name: str) -> Path:
    report = entry.report
    logger.info("%s is %s in the model store. %s", name, entry.tag, " ".join(report.notes))
    for warning in report.warnings:
        logger.warning("%s: %s", name, warning)
    return entry.folder
