"""Each HTTP API supplies a body that names its fields, and a reply that gives the engine's deltas their shape."""

import re
import uuid
from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import Any, ClassVar

from pydantic import ConfigDict

from kobento.engine.errors import InvalidRequest, RequestError
from kobento.engine.requests import Delta
from kobento.protocol.fields import Json, SamplingFields, cache_salt_field


class APIBody(SamplingFields):
    model_config = ConfigDict(extra="allow")

    # Known fields that Kobento doesn't honour, each with the values that ask for nothing.
    REFUSED: ClassVar[dict[str, tuple[Any, ...]]] = {}

    stream: bool = False
    cache_salt: str | None = cache_salt_field()

    def refuse_unsupported(self) -> None:
        """Raises InvalidRequest if a field of `REFUSED` asks for something."""
        for name, value in (self.model_extra or {}).items():
            if name in self.REFUSED and value not in self.REFUSED[name]:
                raise InvalidRequest(f"{name} is not supported.", name)

    def own_names(self) -> dict[str, str]:
        """Returns this API's names for the fields that the engine names otherwise, keyed by the engine's names."""
        return {}

    def in_its_own_words(self, error: RequestError) -> RequestError:
        """Returns the error with its field named as this API names it."""
        name = self.own_names().get(error.field or "")
        if not name:
            return error
        return type(error)(re.sub(rf"\b{error.field}\b", name, str(error)), name)


class Reply(ABC):
    """A reply shapes one request's answer, whole or as the events of a stream.

    An event with a `type` is named after it.
    """

    last_line = ""  # what ends a stream that has not failed

    @abstractmethod
    def whole(self, answers: list[Delta]) -> Json:
        """Returns the body of a reply that is not streamed."""

    @abstractmethod
    def opening(self, choices: int) -> Iterable[Json]:
        """Returns the events that begin a stream."""

    @abstractmethod
    def events(self, delta: Delta) -> Iterable[Json]:
        """Returns the events for one delta, of which there may be none."""

    def keep_alive(self) -> Json | None:
        """Returns the event that tells a waiting client that the stream lives, or None if a comment is to tell it."""
        return None

    def ending(self) -> Iterable[Json]:
        """Returns the events that end a stream that has not failed."""
        return ()

    @abstractmethod
    def failure(self, error: RequestError) -> Iterable[Json]:
        """Returns the events that end a stream that has failed."""


def new_id(prefix: str) -> str:
    return f"{prefix}_{uuid.uuid4().hex[:24]}"
