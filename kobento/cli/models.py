"""These are the commands that manage models: import, pull, list, ps and rm."""

from collections.abc import Sequence
from dataclasses import replace
from datetime import datetime
from pathlib import Path
from typing import Any

from huggingface_hub import scan_cache_dir
from huggingface_hub.errors import CacheNotFound

from kobento.cli.chat import printable
from kobento.converters import adapter_entries, layout, sources, store
from kobento.converters.conversion import Conversion, ImportOptions
from kobento.errors import ModelError
from kobento.models_file import anchor, spec_for
from kobento.runners.files.versions import read_one_version
from kobento.settings import read_settings

Row = tuple[str, ...]


def _from_here(options: ImportOptions) -> ImportOptions:
    """Returns the options with their paths as the user meant them, from the current folder or the home folder."""
    return replace(
        options,
        base=options.base and anchor(options.base, Path.cwd()),
        tokenizer=options.tokenizer and anchor(options.tokenizer, Path.cwd()),
        vocab=options.vocab and options.vocab.expanduser(),
    )


def import_model(source: str, name: str | None, options: ImportOptions) -> None:
    spec = spec_for(source)

    def save() -> tuple[Conversion, store.Entry, bool]:
        conversion = sources.find(spec.source, _from_here(options))
        entry, is_new = store.save(name or store.store_name(spec.name), conversion, conversion.digest())
        return conversion, entry, is_new

    conversion, entry, is_new = read_one_version(save)
    report = entry.report
    print(f"Imported {entry.tag}" if is_new else f"{entry.tag} is already in the store")
    for note in (*conversion.notes, *report.notes):
        print(f"  {note}")
    for warning in report.warnings:
        print(f"  Warning: {warning}")
    print(f"Serve it with: kobento serve bento:{entry.folder.parent.name}")


def pull_model(source: str, keys: dict[str, Any]) -> None:
    """Loads the model once, which downloads and converts it, compiles the kernels, and checks the runner."""
    settings = read_settings()
    spec = settings.model_called(source, keys)
    sources.find(spec.source, settings.import_options(spec))  # unlike the load, this waits for a slow Hub
    can_talk = settings.loader().open(spec).kind == "generation"
    advice = "Try it with `kobento run`, or serve" if can_talk else "Serve"
    print(f"{spec.name} is ready. {advice} it with `kobento serve`.")


def list_on_disk() -> None:
    downloaded: list[Row] = []
    for repo in _downloaded_repos():
        modified = _time(datetime.fromtimestamp(repo.last_modified))
        downloaded.append((repo.repo_id, "downloaded", megabytes(repo.size_on_disk), modified, ""))
    header = ("SOURCE", "KIND", "SIZE", "MODIFIED", "MADE FROM")
    rows = _imported_rows() + downloaded
    print_table(header, rows, "No model is on disk. Try: kobento pull SOURCE")
    cache = read_settings().runner_options().cache
    size = cache.size() if cache else 0
    if cache and size:
        print(f"\nPacked weights and compiled kernels take {megabytes(size)} more, in {cache.folder}.")


def list_loaded(url: str) -> None:
    from kobento.client import Client

    with Client(url) as client:
        cards = [card for card in client.list_models() if card.loaded]
    rows = []
    for card in cards:
        precision = str(card.dtype).removeprefix("torch.")
        rows.append((card.id, str(card.runner), str(card.device), precision, str(card.max_model_len)))
    header = ("MODEL", "RUNNER", "DEVICE", "PRECISION", "CONTEXT")
    print_table(header, rows, f"The server at {url} has no model loaded.")


def remove_entries(tags: list[str], every_version: bool) -> None:
    """Removes the entries that the tags name. Nothing is removed unless all can be."""
    folders: list[Path] = []
    for tag in tags:
        folders += _removable(tag, every_version)
    _refuse_needed_bases(folders)
    for folder in dict.fromkeys(folders):  # once each, since two tags may mean the same one
        store.remove(folder)
        print(f"Removed {store.tag_of(folder)}")


def _removable(given: str, every_version: bool) -> list[Path]:
    """Returns the store's folders that a tag means, or raises ModelError if they may not be removed."""
    import bentoml

    ours = [folder for folder, _ in store.entries()]
    folders = [folder for folder in store.versions(given.removeprefix(sources.STORE_PREFIX)) if folder in ours]
    if not folders and given in [repo.repo_id for repo in _downloaded_repos()]:
        raise ModelError(
            f"{given} is in Hugging Face's cache, which other programs share. Use: hf cache rm model/{given}"
        )
    if not folders:
        raise ModelError(f"{given} is not among Kobento's entries in the model store. `kobento list` shows them.")
    tags = [store.tag_of(folder) for folder in folders]
    if len(tags) > 1 and not every_version:
        raise ModelError(f"{given} may mean {' or '.join(tags)}. Name one, or add --all.")
    for bento in bentoml.list():
        if needed := [str(model.tag) for model in bento.info.all_models if str(model.tag) in tags]:
            raise ModelError(f"The Bento {bento.tag} needs {needed[0]}. Remove that first: bentoml delete {bento.tag}")
    return folders


def _refuse_needed_bases(leaving: list[Path]) -> None:
    """Raises ModelError if an adapter would stay in the store without its base."""
    leaving_sources = [sources.STORE_PREFIX + store.tag_of(folder) for folder in leaving]
    for folder, entry in store.entries():
        if entry and folder not in leaving and (base := adapter_entries.base_named_in(folder)) in leaving_sources:
            raise ModelError(f"The adapter {entry.tag} needs {base}. Remove that adapter too.")


def _imported_rows() -> list[Row]:
    rows: list[Row] = []
    for folder, entry in store.entries():
        source = sources.STORE_PREFIX + store.tag_of(folder)
        size = megabytes(store.size_of(folder))
        if entry is None and store.has_newer_format(folder):
            rows.append((source, "newer format", size, "", "upgrade Kobento to open it"))
        elif entry is None:
            rows.append((source, "damaged", size, "", "import it again to mend it"))
        else:
            rows.append((source, entry.metadata["kind"], size, _time(entry.created), entry.metadata["source"]))
    return rows


def _downloaded_repos() -> list[Any]:
    """Returns the repos in Hugging Face's cache that have weights in a form that Kobento reads."""
    try:
        repos = [repo for repo in scan_cache_dir().repos if repo.repo_type == "model"]
    except CacheNotFound:
        return []
    usable = []
    for repo in repos:
        names = [file.file_name for revision in repo.revisions for file in revision.files]
        if layout.has_weights(names):
            usable.append(repo)
    return sorted(usable, key=lambda repo: repo.repo_id)


def megabytes(count: int) -> str:
    return f"{count / 2**20:,.1f} MB"


def _time(moment: datetime) -> str:
    return f"{moment.astimezone():%Y-%m-%d %H:%M}"


def print_table(header: Row, rows: Sequence[Row], if_empty: str = "") -> None:
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in (header, *rows)]
    print(printable("\n".join(lines)) if rows else if_empty)
