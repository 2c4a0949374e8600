"""Kobento's command line and Python client."""

from typing import TYPE_CHECKING, Any

from kobento.errors import (
    AuthenticationError,
    BadRequestError,
    IncompleteAnswerError,
    KobentoError,
    ModelNotFoundError,
    OverloadedError,
    UnreachableError,
)

if TYPE_CHECKING:
    from kobento.client import AsyncClient, Client

__version__ = "0.1.0"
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
