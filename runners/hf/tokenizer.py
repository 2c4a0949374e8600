"""Loads a model's tokenizer, and keeps transformers quiet while it loads anything."""

import json
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import transformers

from kobento.errors import ModelError

loading_lock = threading.RLock()


@contextmanager
def loading(part: str, architecture: str = "") -> Iterator[None]:
    """Keeps transformers quiet while it loads this part of a model, and turns any error into a ModelError.

    transformers would draw a bar for mapping a file, and print a table where Kobento gives one sentence. It also
    changes global state while it builds a model, so loads take turns. A refusal of the model's class names its
    `architecture`.
    """
    logging = transformers.logging
    with loading_lock:
        verbosity = logging.get_verbosity()
        hook = logging.set_tqdm_hook(lambda make, args, kwargs: make(*args, **kwargs | {"disable": True}))
        logging.set_verbosity_error()
        try:
            yield
        except Exception as error:
            raise _explain(part, architecture, error) from error
        finally:
            logging.set_tqdm_hook(hook)
            logging.set_verbosity(verbosity)


def _explain(part: str, architecture: str, error: Exception) -> ModelError:
    if "trust_remote_code" in str(error):
        what = f"Its architecture, {architecture}," if architecture else "This model"
        return ModelError(
            f"{what} runs Python code of its own. If you trust it, pass --trust-remote-code, "
            "or set `trust_remote_code: true` for it in models.yaml."
        )
    if "Unrecognized configuration class" in str(error) or "TimmWrapperConfig" in str(error):  # timm's are for images
        what = f"Its architecture, {architecture}," if architecture else "This"
        return ModelError(
            f"{what} is no causal language model, embedding model or text classifier. Kobento serves only those."
        )
    if architecture and "does not recognize this architecture" in str(error):
        return ModelError(
            f"Its architecture, {architecture}, is unknown to Kobento and to transformers {transformers.__version__}."
        )
    named = f", whose architecture is {architecture}" if architecture and part == "config.json" else ""
    return ModelError(f"transformers can't load the model's {part}{named}: {' '.join(str(error).split())[:300]}")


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
