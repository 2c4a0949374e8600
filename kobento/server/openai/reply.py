"""The envelope of a chat or a completion."""

import time
import uuid
from collections.abc import AsyncIterator, Callable, Iterable

from starlette.responses import JSONResponse, Response

from kobento.engine.errors import RequestError
from kobento.engine.requests import Delta, Usage
from kobento.engine.serving.generation import Generation
from kobento.server.errors import openai_error
from kobento.server.openai.body import Json, OpenAIBody
from kobento.server.sse import event, event_stream
from kobento.version import __version__


class Reply:
    """The envelope round a generation's choices, whole or streamed."""

    def __init__(self, body: OpenAIBody, generation: Generation, prefix: str, kind: str) -> None:
        self._generation = generation
        self._include_usage = body.stream_options.include_usage
        self._head = {
            "id": f"{prefix}-{uuid.uuid4().hex}",
            "object": kind,
            "created": int(time.time()),
            "model": body.model or generation.model,
            "system_fingerprint": f"kobento-{__version__}",
        }

    async def whole(self, choice_of: Callable[[Delta], Json]) -> Response:
        choices = [choice_of(answer) for answer in await self._generation.answers()]
        return JSONResponse(self._head | {"choices": choices, "usage": _usage(self._generation.usage)})

    def streamed(self, opening: list[Json], choices_of: Callable[[Delta], Iterable[Json]]) -> Response:
        return event_stream(self._events(opening, choices_of))

    async def _events(self, opening: list[Json], choices_of: Callable[[Delta], Iterable[Json]]) -> AsyncIterator[str]:
        if opening:
            yield self._chunks(opening)
        try:
            async for deltas in self._generation.deltas():
                if chunks := self._chunks(choice for delta in deltas for choice in choices_of(delta)):
                    yield chunks
        except RequestError as error:
            yield event(openai_error(error))
            return
        usage = event(self._head | {"choices": [], "usage": _usage(self._generation.usage)})
        yield f"{usage if self._include_usage else ''}data: [DONE]\n\n"

    def _chunks(self, choices: Iterable[Json]) -> str:
        return "".join(event(self._head | {"choices": [choice]}) for choice in choices)


def _usage(usage: Usage) -> Json:
    return {
        "prompt_tokens": usage.prompt_tokens,
        "completion_tokens": usage.completion_tokens,
        "total_tokens": usage.total_tokens,
        "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
    }


def token_text(token: bytes) -> str:
    """A part of a character is shown as OpenAI shows it."""
    try:
        return token.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in token)
