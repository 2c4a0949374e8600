"""Loads a model's tokenizer, and keeps transformers quiet while it loads anything."""

import json
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import transformers

from kobento.errors import ModelError

_LOADING = threading.RLock()


@contextmanager
def quietly() -> Iterator[None]:
    """Keeps transformers from drawing bars, and from printing a table where Kobento gives one sentence.

    transformers also changes global state while it builds a model, so callers take turns.
    """
    logging = transformers.logging
    with _LOADING:
        verbosity = logging.get_verbosity()
        hook = logging.set_tqdm_hook(lambda make, args, kwargs: make(*args, **kwargs | {"disable": True}))
        logging.set_verbosity_error()
        try:
            yield
        finally:
            logging.set_tqdm_hook(hook)
            logging.set_verbosity(verbosity)


@contextmanager
def loading(part: str) -> Iterator[None]:
    """Keeps transformers quiet while it loads this part of a model, and turns any error into a ModelError."""
    with quietly():
        try:
            yield
        except Exception as error:
            raise _explain(part, error) from error


def _explain(part: str, error: Exception) -> ModelError:
    if "trust_remote_code" in str(error):
        return ModelError(
            "This model runs Python code of its own. If you trust it, pass --trust-remote-code, "
            "or set `trust_remote_code: true` for it in models.yaml."
        )
    if "Unrecognized configuration class" in str(error):
        return ModelError(
            "This is no causal language model, embedding model or text classifier. Kobento serves only those."
        )
    return ModelError(f"transformers can't load the model's {part}: {' '.join(str(error).split())[:300]}")


def load_tokenizer(folder: Path, trust_remote_code: bool = False, class_name: str | None = None) -> Any:
    """Returns the folder's tokenizer.

    AutoTokenizer imports torch, which is avoided if `class_name` names the class that it chose before.
    """
    with loading("tokenizer"):
        if _has_only_sentencepiece(folder):
            class_name = "TokenizersBackend"
        tokenizer_class = getattr(transformers, class_name or "AutoTokenizer")
        options = {} if class_name else {"trust_remote_code": trust_remote_code}
        tokenizer = tokenizer_class.from_pretrained(folder, **options)
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise ModelError(f"{type(tokenizer).__name__} can't stream text. Kobento needs a model with a tokenizer.json.")
    return tokenizer


def _has_only_sentencepiece(folder: Path) -> bool:
    """Whether the folder's only vocabulary is a SentencePiece file, with no tokenizer code of its own.

    The generic class then follows that file's own rules. A family's class would take only its pieces.
    """
    vocabularies = [name for name in ("tokenizer.model", "tokenizer.json", "vocab.json") if (folder / name).exists()]
    if vocabularies != ["tokenizer.model"]:
        return False
    settings = folder / "tokenizer_config.json"
    has_own_code = settings.exists() and json.loads(settings.read_bytes()).get("auto_map")
    return not has_own_code  # such code has rules of its own


def public_class_name(tokenizer: Any) -> str | None:
    """Returns the name under which transformers has the tokenizer's class, or None for a class of the model's own."""
    tokenizer_class = type(tokenizer)
    return (
        tokenizer_class.__name__ if getattr(transformers, tokenizer_class.__name__, None) is tokenizer_class else None
    )
