"""This module ties a request's generations to its connection, on every route.

Neither BentoML nor FastAPI stops a handler whose client has gone before the answer starts, and BentoML ends a stream
that fails as if it had finished. This middleware mends both.
"""

import asyncio
from contextvars import ContextVar
from dataclasses import dataclass

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from kobento.engine.requests import AnyRequest
from kobento.engine.serving.async_engine import AsyncEngine
from kobento.engine.serving.generation import Generation
from kobento.server.access_log import GENERATIONS
from kobento.server.errors import client_gone


@dataclass
class Exchange:
    """An exchange holds the generations of one HTTP request, and how far its reply has come."""

    generations: list[Generation]
    broken: bool = False  # the stream has failed, and has no way to say so but to break off
    started: bool = False  # the handler has begun its reply
    answered: bool = False  # the handler has given the last piece of its reply


current_exchange: ContextVar[Exchange] = ContextVar("exchange")


async def submit(engine: AsyncEngine, request: AnyRequest) -> Generation:
    """Submits a request to the engine. Its work is cancelled when the HTTP exchange ends, however that ends."""
    generation = await engine.submit(request)
    current_exchange.get().generations.append(generation)
    return generation


class ExchangeMiddleware:
    """This middleware cancels a POST's handler and generations when its client hangs up.

    It sits inside the guard, which has read the body, so the first message received is all of it.
    """

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or scope["method"] != "POST":
            await self._app(scope, receive, send)
            return
        exchange = Exchange(scope.get(GENERATIONS, []))
        unread = [await receive()]  # the body, until the handler has received it
        hang_up = asyncio.ensure_future(receive())  # the only message that can follow is the disconnection

        async def replay() -> Message:
            return unread.pop() if unread else await asyncio.shield(hang_up)

        async def forward(message: Message) -> None:
            exchange.started = True
            exchange.answered = message["type"] == "http.response.body" and not message.get("more_body")
            # Without its last piece a stream is cut off, which tells the client that it has failed.
            if not (exchange.answered and exchange.broken):
                await send(message)

        current_exchange.set(exchange)
        handler = asyncio.ensure_future(self._app(scope, replay, forward))
        try:
            await asyncio.wait([handler, hang_up], return_when=asyncio.FIRST_COMPLETED)
            if handler.done() or exchange.answered:
                await handler
        finally:
            for generation in exchange.generations:
                generation.cancel()
            handler.cancel()
            hang_up.cancel()
        if not exchange.started:
            await client_gone(scope, receive, send)
