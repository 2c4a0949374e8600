"""Kobento serves a small language model, runs one in this process, or calls one that is served."""

import importlib
import importlib.util
import sys
from typing import TYPE_CHECKING, Any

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

_MODULE_OF = {
    "AsyncClient": "client",
    "Client": "client",
    "LLM": "llm",
    "Classification": "replies",
    "Completion": "replies",
    "RankedDocument": "replies",
    "Score": "replies",
}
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
    """Imports a public name when it is first used.

    A client needs BentoML and `LLM` needs the engine. Neither waits for the other's imports, nor does `kobento --help`.
    """
    if name in _MODULE_OF:
        return getattr(importlib.import_module(f"kobento.{_MODULE_OF[name]}"), name)
    if _is_version_of_a_bento(name):
        # `bentoml serve kobento:latest` first tries the tag as a module and an attribute, and only then as a Bento.
        # This package must not stay imported, or it would run in place of the Bento's own copy.
        for module in list(sys.modules):
            if module.partition(".")[0] == "kobento":
                del sys.modules[module]
    raise AttributeError(f"module 'kobento' has no attribute {name!r}")


def _is_version_of_a_bento(name: str) -> bool:
    """Tells whether `kobento:NAME` is a tag in BentoML's store, and not a module of this package."""
    if "bentoml" not in sys.modules or name.startswith("_") or importlib.util.find_spec(f"kobento.{name}"):
        return False
    import bentoml

    try:
        bentoml.get(f"kobento:{name}")
    except (bentoml.exceptions.BentoMLException, ValueError):
        return False
    return True
