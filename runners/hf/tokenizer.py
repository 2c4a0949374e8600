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
_GENERIC_CLASS = "TokenizersBackend"  # it follows a file's own rules, where a family's class takes only the vocabulary
_PLAIN_TEXT = "the cat sat on the hill"


@contextmanager
def quietly() -> Iterator[None]:
    """Keeps transformers from drawing bars, and from printing a table where Kobento gives one sentence.

    transformers also changes global state while it builds a model, so callers take turns.
    """
    logging = transformers.logging
    with loading_lock:
        verbosity = logging.get_verbosity()
        hook = logging.set_tqdm_hook(lambda make, args, kwargs: make(*args, **kwargs | {"disable": True}))
        logging.set_verbosity_error()
        try:
            yield
        finally:
            logging.set_tqdm_hook(hook)
            logging.set_verbosity(verbosity)


@contextmanager
def loading(part: str, architecture: str = "") -> Iterator[None]:
    """Keeps transformers quiet while it loads this part of a model, and turns any error into a ModelError.

    A refusal of the model's class names its `architecture`.
    """
    with quietly():
        try:
            yield
        except Exception as error:
            raise _explain(part, architecture, error) from error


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
        if class_name == _GENERIC_CLASS and not (folder / "tokenizer.json").exists():
            class_name = None  # it was chosen for a base, and the generic class has no rules for a vocab.json
        if _has_only_sentencepiece(folder) or (not class_name and _has_own_rules(folder)):
            class_name = _GENERIC_CLASS
        tokenizer_class = getattr(transformers, class_name or "AutoTokenizer")
        options = {} if class_name else {"trust_remote_code": trust_remote_code}
        tokenizer = tokenizer_class.from_pretrained(folder, **options)
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise ModelError(f"{type(tokenizer).__name__} can't stream text. Kobento needs a model with a tokenizer.json.")
    check_round_trip(tokenizer, advice=f"Put the model's tokenizer.json into {folder}, or import it with --tokenizer.")
    return tokenizer


def check_round_trip(tokenizer: Any, advice: str) -> None:
    """Raises ModelError unless the tokenizer can give a plain text back, apart from its case.

    transformers makes a tokenizer even of a folder with no vocabulary, and the model would then never see a prompt.
    """
    backend = tokenizer.backend_tokenizer

    def returned(text: str) -> str:
        return str(backend.decode(backend.encode(text, add_special_tokens=False).ids))

    if returned(_PLAIN_TEXT).lower().split() == _PLAIN_TEXT.split():
        return
    # A vocabulary for another script, or for proteins, need only give back something of its own.
    added = backend.get_added_tokens_decoder()
    ordinary = {token: index for token, index in backend.get_vocab().items() if index not in added}
    alphabet = set("".join(ordinary).replace("▁", " ").replace("Ġ", " "))
    if not alphabet.issuperset(_PLAIN_TEXT):
        texts = (backend.decode([index]) for index in ordinary.values())
        if any(text.strip() and returned(text) == text for text in texts):
            return
    raise ModelError(
        f"The model's tokenizer, which has {backend.get_vocab_size():,} tokens, "
        f"turns {_PLAIN_TEXT!r} into {returned(_PLAIN_TEXT)!r:.80}. {advice}"
    )


def _has_own_rules(folder: Path) -> bool:
    """Whether tokenizer.json has rules that a family's class would replace with its own.

    SmolLM2 names GPT-2's class, which cuts text around digits otherwise than the model was trained with.
    Llama's class leaves out spaces that Llama 2's file puts before a text and after a special token.
    """
    settings = _settings(folder)
    if not (folder / "tokenizer.json").exists() or not settings or settings.get("auto_map"):
        return False
    file = json.loads((folder / "tokenizer.json").read_bytes())
    cutting = [step["type"] for step in (file.get("pre_tokenizer") or {}).get("pretokenizers", ())]
    normalising = [step["type"] for step in (file.get("normalizer") or {}).get("normalizers", ())]
    return "ByteLevel" in cutting or ("Prepend" in normalising and settings.get("add_prefix_space") is None)


def _has_only_sentencepiece(folder: Path) -> bool:
    """Whether the folder's only vocabulary is a SentencePiece file, with no tokenizer code of its own."""
    vocabularies = [name for name in ("tokenizer.model", "tokenizer.json", "vocab.json") if (folder / name).exists()]
    return vocabularies == ["tokenizer.model"] and not _settings(folder).get("auto_map")


def _settings(folder: Path) -> dict[str, Any]:
    """Returns tokenizer_config.json, or nothing. Its `auto_map` names code of the model's, which has its own rules."""
    file = folder / "tokenizer_config.json"
    return json.loads(file.read_bytes()) if file.exists() else {}


def public_class_name(tokenizer: Any) -> str | None:
    """Returns the name under which transformers has the tokenizer's class, or None for a class of the model's own."""
    name = type(tokenizer).__name__
    return name if getattr(transformers, name, None) is type(tokenizer) else None
