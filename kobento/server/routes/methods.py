"""These functions do the work of the service's API methods."""

from collections.abc import AsyncGenerator
from typing import Any

from kobento.engine.errors import RequestError
from kobento.engine.serving.async_engine import AsyncEngine
from kobento.protocol.methods import ChatInput, CompleteInput, GenerateInput, completion_of
from kobento.protocol.pooling import PoolingBody
from kobento.server.errors import error_response
from kobento.server.middleware.exchange import current_exchange, submit
from kobento.server.routes import pooling

MAX_PIECE = 256  # characters; BentoML's client decodes each read alone, so a piece must fit in one


async def stream(engine: AsyncEngine, given: GenerateInput | ChatInput, context: Any) -> AsyncGenerator[str, None]:
    """Yields the answer's text in pieces.

    BentoML sends `context`'s status and headers with the first piece, so until then an error can be the answer.
    """
    context.response.headers.update({"content-type": "text/plain; charset=utf-8", "x-accel-buffering": "no"})
    exchange = current_exchange.get()
    started = False
    try:
        generation = await submit(engine, given.request())
        async for deltas in generation.deltas():
            text = "".join(delta.text for delta in deltas)
            for start in range(0, len(text), MAX_PIECE):
                started = True
                exchange.broken = True  # a stream that has begun counts as broken until it has finished
                yield text[start : start + MAX_PIECE]
        exchange.broken = False
    except RequestError as error:
        if not started:
            refusal = error_response("/generate", error)
            context.response.status_code = refusal.status_code
            context.response.headers.update(refusal.headers)
            yield bytes(refusal.body).decode()


async def complete(engine: AsyncEngine, given: CompleteInput) -> Any:
    """Returns a Completion, or an error's Response, because BentoML would hide the message of an exception."""
    try:
        generation = await submit(engine, given.request())
        (answer,) = await generation.answers()
    except RequestError as error:
        return error_response("/complete", error)
    return completion_of(answer, generation.usage, generation.model)


async def pool(engine: AsyncEngine, given: PoolingBody, path: str) -> Any:
    """Returns a Response with the body that the HTTP route has, or with an error in the shape for `path`."""
    try:
        return await pooling.answer(engine, given)
    except RequestError as error:
        return error_response(path, error)
