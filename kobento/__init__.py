"""Serve a small language model, run it in this process, or call one that is served."""

import importlib
import traceback
from typing import TYPE_CHECKING, Any

# `bentoml serve kobento:latest` first tries the tag as a module. If this package answered, it would stay imported, and
# run in place of the Bento's own copy.
if any(
    str(frame.f_globals.get("__name__")).startswith("bentoml.") and frame.f_locals.get("module_name") == __name__
    for frame, _ in traceback.walk_stack(None)
):
    raise ImportError("the service in the kobento package is kobento.service:Kobento", name="bentoml")

from kobento.bundle import BUNDLE, PACKAGE
from kobento.errors import (
    AuthenticationError,
    BadRequestError,
    IncompleteAnswerError,
    KobentoError,
    ModelError,
    ModelNotFoundError,
    OverloadedError,
    SettingsError,
    UnreachableError,
)
from kobento.version import __version__ as __version__

# service.py, runners/ and converters/ stand beside this folder. A checkout links them in and a wheel holds them, but
# `bentoml build` follows no link.
if not (PACKAGE / "runners").is_dir():
    __path__.append(str(BUNDLE))

if TYPE_CHECKING:
    from kobento.client import AsyncClient, Client
    from kobento.llm import LLM
    from kobento.replies import Classification, Completion, RankedDocument, Score

_LAZY = {"AsyncClient": "client", "Client": "client", "LLM": "llm"}
_LAZY |= dict.fromkeys(["Classification", "Completion", "RankedDocument", "Score"], "replies")
__all__ = [
    "LLM",
    "AsyncClient",
    "AuthenticationError",
    "BadRequestError",
    "Classification",
    "Client",
    "Completion",
    "IncompleteAnswerError",
    "KobentoError",
    "ModelError",
    "ModelNotFoundError",
    "OverloadedError",
    "RankedDocument",
    "Score",
    "SettingsError",
    "UnreachableError",
]


def __getattr__(name: str) -> Any:
    """A client needs BentoML and `LLM` the engine. Neither waits for the other's imports, nor does `kobento --help`."""
    if name not in _LAZY:
        raise AttributeError(f"module 'kobento' has no attribute {name!r}")
    return getattr(importlib.import_module(f"kobento.{_LAZY[name]}"), name)
