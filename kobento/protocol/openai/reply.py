"""A chat and a completion have the same envelope round their choices."""

import time
import uuid
from abc import abstractmethod
from collections.abc import Iterable

from kobento.engine.errors import RequestError
from kobento.engine.requests import Delta, Usage
from kobento.protocol.api import Reply
from kobento.protocol.errors import openai_error
from kobento.protocol.fields import Json
from kobento.version import __version__


class ChoicesReply(Reply):
    """This reply puts the envelope round a request's choices, whole or as the chunks of a stream."""

    last_line = "data: [DONE]\n\n"

    def __init__(self, id_prefix: str, kind: str, model: str, usage: Usage, streams_usage: bool) -> None:
        self._usage = usage
        self._streams_usage = streams_usage
        self._head = {
            "id": f"{id_prefix}-{uuid.uuid4().hex}",
            "object": kind,
            "created": int(time.time()),
            "model": model,
            "system_fingerprint": f"kobento-{__version__}",
        }

    @abstractmethod
    def _whole_choice(self, answer: Delta) -> Json: ...

    @abstractmethod
    def _streamed_choices(self, delta: Delta) -> Iterable[Json]: ...

    def whole(self, answers: list[Delta]) -> Json:
        return self._head | {"choices": list(map(self._whole_choice, answers)), "usage": _usage(self._usage)}

    def opening(self, choices: int) -> list[Json]:
        return []

    def events(self, delta: Delta) -> Iterable[Json]:
        return map(self._chunk, self._streamed_choices(delta))

    def ending(self) -> list[Json]:
        """Returns a last chunk with the usage and no choices, if the client has asked for one."""
        return [self.whole([])] if self._streams_usage else []

    def failure(self, error: RequestError) -> list[Json]:
        return [openai_error(error)]

    def _chunk(self, choice: Json) -> Json:
        return self._head | {"choices": [choice]}


def _usage(usage: Usage) -> Json:
    return {
        "prompt_tokens": usage.prompt_tokens,
        "completion_tokens": usage.completion_tokens,
        "total_tokens": usage.total_tokens,
        "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
    }


def token_text(token: bytes) -> str:
    """Returns a token's text. One that holds only part of a character is shown as bytes, as OpenAI shows it."""
    try:
        return token.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in token)
