"""This module decides what to download from the Hugging Face Hub, and when the cached copy will do.

huggingface_hub reads HF_TOKEN and keeps the cache.
"""

import contextlib
import errno
import logging
import queue
import threading
import uuid
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from huggingface_hub import RepoFile, get_token, list_repo_tree, model_info, snapshot_download
from huggingface_hub.errors import (
    GatedRepoError,
    HfHubHTTPError,
    HFValidationError,
    LocalEntryNotFoundError,
    RepositoryNotFoundError,
    RevisionNotFoundError,
)

from kobento.converters import downloads, layout
from kobento.errors import ModelError
from kobento.runners.files import file_names

logger = logging.getLogger(__name__)

Choose = Callable[[list[str]], list[str]]  # takes the names of a repo's files, and returns those that are needed
Vet = Callable[[Path], None]  # raises ModelError if the folder has the settings of a model that is of no use

PATIENCE_SECONDS = 1.2  # `kobento serve` asks twice: before the server boots, and in it
ADVICE = (
    "Give the model's Hugging Face id as OWNER/NAME, such as HuggingFaceTB/SmolLM2-360M-Instruct or "
    "meta-llama/Llama-3.2-1B-Instruct, or the folder that it was saved in."
)


class HubUnreachable(ModelError):
    """A download failed for a reason that says nothing about the repo, which may well exist."""


def download(source: str, choose: Choose, *, patient: bool = True, vet: Vet | None = None) -> Path:
    """Returns a folder with the files that `choose` picks from `owner/name[@revision]`.

    A transformers model's settings come first, so that `vet` can refuse it before its weights are fetched.
    Without the Hub, it returns the cached copy. Unless it is `patient`, it gives the Hub only a moment to say that a
    cached model is out of date.
    """
    repo, _, revision = source.partition("@")
    cached = _from_cache(repo, revision)
    if cached and not patient and _can_skip_download(cached, repo, revision, choose):
        return cached
    try:
        sizes = _files_in(repo, revision)
    except Exception as error:
        # Any cached copy will do, except one that has only other GGUF files than those that are wanted.
        if cached and (_has_the_model(cached, choose) or not layout.gguf_models(file_names.names_in(cached))):
            return _not_updated(source, cached, error)
        raise _explain(source, error) from None
    if not (wanted := choose(list(sizes))):
        raise ModelError(f"{repo} has none of the files that Kobento needs: it holds {', '.join(sizes)[:200]}.")
    commit = None
    try:
        commit = _commit_of(repo, revision)
        if vet and (settings := layout.purpose_files(wanted)):
            snapshot = downloads.fetch(repo, commit, {name: sizes[name] for name in settings}, shown=False)
            vet((snapshot / settings[0]).parent)
        snapshot = downloads.fetch(repo, commit, {name: sizes[name] for name in wanted}, shown=True)
    except Exception as error:
        if cached and cached.name != commit and _has_the_model(cached, choose):
            return _not_updated(source, cached, error)
        raise _explain(source, error) from error
    # A snapshot with only a tokenizer must not take the branch from one that has the weights.
    hides_weights = cached and _has_weights(cached) and not _has_weights(snapshot)
    if revision != commit and not hides_weights:
        _point_at(snapshot, revision or "main")
    return snapshot


def _not_updated(source: str, cached: Path, error: Exception) -> Path:
    """Warns that the cached copy may be out of date, and returns it."""
    logger.warning("The copy of %s in the cache is used, and may be out of date. %s", source, _explain(source, error))
    return cached


def download_small(source: str, patterns: Sequence[str], folder: Path) -> Path:
    """Returns a folder with the repo's files that match the patterns.

    They are downloaded into `folder`, since a cache with only these files would pass for a broken model. The cache
    serves only where it would for a load: another program may have fetched the model without them.
    """
    repo, _, revision = source.partition("@")
    cached = _from_cache(repo, revision)
    if cached and _has_weights(cached) and not _quick_answer(repo, revision):
        return cached
    try:
        sizes = _files_in(repo, revision)
        wanted = {name: sizes[name] for name in file_names.matching(sizes, *patterns)}
        if not wanted:
            return folder
        return downloads.fetch(repo, _commit_of(repo, revision), wanted, shown=False, cache=folder)
    except Exception as error:
        if cached:
            return cached
        raise _explain(source, error) from error


def cached_weights(source: str) -> Path | None:
    """Returns the cached copy of a repo, if that has any weights."""
    repo, _, revision = source.partition("@")
    cached = _from_cache(repo, revision)
    return cached if cached and _has_weights(cached) else None


def gguf_summary(source: str) -> dict[str, Any]:
    """Returns what the Hub has read from the header of a repo's GGUF file, which is nothing if it has none."""
    repo, _, revision = source.partition("@")
    try:
        return dict(model_info(repo, revision=revision or None).gguf or {})
    except Exception as error:
        raise _explain(source, error) from error


def _files_in(repo: str, revision: str) -> downloads.Sizes:
    entries = list_repo_tree(repo, recursive=True, revision=revision or None)
    return {entry.path: entry.size for entry in entries if isinstance(entry, RepoFile)}


def _commit_of(repo: str, revision: str) -> str:
    """Asks the Hub which commit a revision names, and leaves the cache as it is.

    The library's `resolve_revision` would point the cache's branch at the commit before any file of it is there. A
    download that then failed would hide the last whole copy from every program that shares the cache.
    """
    return str(model_info(repo, revision=revision or None).sha)


def _point_at(snapshot: Path, revision: str) -> None:
    """Makes a branch or tag in the cache name this snapshot.

    A repo's cache has its commits in snapshots/, and in refs/ a file for each branch or tag that names one.
    """
    reference = snapshot.parents[1] / "refs" / revision
    draft = snapshot.parents[1] / f"{uuid.uuid4().hex}.tmp"
    with contextlib.suppress(OSError):  # a read-only cache may have had every file
        reference.parent.mkdir(parents=True, exist_ok=True)
        draft.write_text(snapshot.name)
        draft.replace(reference)


def _from_cache(repo: str, revision: str) -> Path | None:
    try:
        return Path(snapshot_download(repo, revision=revision or None, local_files_only=True, allow_patterns=[]))
    except (LocalEntryNotFoundError, HFValidationError):
        return None


def _has_weights(snapshot: Path) -> bool:
    names = file_names.names_in(snapshot)
    return layout.has_weights(names) or bool(layout.trainer_checkpoints(names))


def _has_the_model(cached: Path, choose: Choose) -> bool:
    """Whether the cached snapshot has the wanted weights. It may have only another quantisation."""
    with contextlib.suppress(ModelError):
        return _has_weights(cached) and bool(choose(file_names.names_in(cached)))
    return False


def _can_skip_download(cached: Path, repo: str, revision: str, choose: Choose) -> bool:
    """Whether the cache has the model, and the Hub either confirms that it is current or gives no quick answer."""
    if not _has_the_model(cached, choose):
        return False
    if newest := _quick_answer(repo, revision):
        wanted = choose([file.rfilename for file in newest.siblings])
        return newest.sha == cached.name and set(wanted) <= set(file_names.names_in(cached))
    logger.warning("The Hub doesn't answer, so %s comes from its cache. `kobento pull` waits for the Hub.", repo)
    return True


def _quick_answer(repo: str, revision: str) -> Any:
    """Returns the repo's ModelInfo, or None if the Hub doesn't give it within PATIENCE_SECONDS.

    It asks in a thread, which may be left behind: no timeout covers a look-up of the Hub's name.
    """
    answers: queue.SimpleQueue[Any] = queue.SimpleQueue()

    def ask() -> None:
        try:
            answers.put(model_info(repo, revision=revision or None, timeout=2 * PATIENCE_SECONDS))
        except Exception:
            answers.put(None)

    threading.Thread(target=ask, name="kobento-hub", daemon=True).start()
    with contextlib.suppress(queue.Empty):
        return answers.get(timeout=PATIENCE_SECONDS)
    return None


def _explain(source: str, error: Exception) -> ModelError:
    """Returns the error to show for a failed call to the Hub, with its likely cause and what to do."""
    if isinstance(error, ModelError):
        return ModelError(f"{source} is refused before its weights are downloaded. {error}")
    token = "check that HF_TOKEN may read it" if get_token() else "set HF_TOKEN to a token that may read it"
    if isinstance(error, GatedRepoError):
        return ModelError(f"{source} is gated. Accept its terms on huggingface.co, and {token}.")
    if isinstance(error, RevisionNotFoundError):
        return ModelError(f"The revision in {source} doesn't exist. Check the branch, tag or commit.")
    if "/" not in source and isinstance(error, HfHubHTTPError) and error.response.is_client_error:
        return ModelError(f"{source} is no file or folder here, and no repo on the Hub. Is it an Ollama name? {ADVICE}")
    if isinstance(error, RepositoryNotFoundError | HFValidationError):
        return ModelError(
            f"{source} is no file or folder here, and no repo on the Hub. "
            f"Check the spelling, or if the repo is private, {token}."
        )
    if isinstance(error, OSError) and error.errno == errno.ENOSPC:
        return ModelError(f"The disk is full, so {source} can't be downloaded. Free some space, or move HF_HOME.")
    reason = " ".join(str(error).split())[:300]
    return HubUnreachable(f"{source} can't be downloaded ({reason}). Check the name, the network and HF_TOKEN.")
