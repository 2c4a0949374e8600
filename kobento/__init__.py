"""Kobento's command line and Python client."""

from typing import TYPE_CHECKING, Any

from kobento.bundle import BUNDLE, PACKAGE
from kobento.errors import (
    AuthenticationError,
    BadRequestError,
    IncompleteAnswerError,
    KobentoError,
    ModelNotFoundError,
    OverloadedError,
    UnreachableError,
)
from kobento.version import __version__ as __version__

if TYPE_CHECKING:
    from kobento.client import AsyncClient, Client

# service.py, runners/ and converters/ stand beside this folder. A checkout links them in and a wheel holds them, but
# `bentoml build` follows no link.
if not (PACKAGE / "runners").is_dir():
    __path__.append(str(BUNDLE))

__all__ = [
    "AsyncClient",
    "AuthenticationError",
    "BadRequestError",
    "Client",
    "IncompleteAnswerError",
    "KobentoError",
    "ModelNotFoundError",
    "OverloadedError",
    "UnreachableError",
]


def __getattr__(name: str) -> Any:
    """The client imports BentoML, which `kobento --help` shouldn't wait for."""
    if name not in __all__:
        raise AttributeError(f"module 'kobento' has no attribute {name!r}")
    from kobento import client

    return getattr(client, name)
