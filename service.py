"""The BentoML service. Wiring only: api/ translates, and engine/ generates."""

import asyncio
from collections.abc import AsyncGenerator
from typing import Any

import bentoml
from starlette.middleware.cors import CORSMiddleware

from api import catalog, lifecycle, methods
from api.app import app
from api.exchange import ExchangeMiddleware
from api.guard import Guard

settings = lifecycle.settings_or_exit()

A_DAY = 24 * 60 * 60


@bentoml.service(resources={"gpu": settings.gpus} if settings.gpus else {}, traffic={"timeout": A_DAY})
@bentoml.asgi_app(app)
class Kobento:
    """Serves small language models."""

    @bentoml.on_deployment
    def prepare() -> None:  # type: ignore[misc]  # BentoML makes it static
        lifecycle.listen_for_failure()

    def __init__(self) -> None:
        self.engine = app.state.engine = lifecycle.build_engine(settings)

    @bentoml.on_startup
    async def load_default_model(self) -> None:
        """In the background, so that probes are answered and Ctrl-C is heard meanwhile."""
        self._starting = asyncio.create_task(lifecycle.start_or_stop(self.engine))

    async def __is_ready__(self) -> bool:
        return self.engine.ready

    @bentoml.api(input_spec=methods.GenerateInput)
    async def generate(self, ctx: bentoml.Context, **given: Any) -> AsyncGenerator[str, None]:
        """Streams the answer to one user turn."""
        async for text in methods.stream(self.engine, methods.GenerateInput(**given), ctx):
            yield text

    @bentoml.api(input_spec=methods.ChatInput)
    async def chat(self, ctx: bentoml.Context, **given: Any) -> AsyncGenerator[str, None]:
        """Streams the next turn of a conversation."""
        async for text in methods.stream(self.engine, methods.ChatInput(**given), ctx):
            yield text

    @bentoml.api(input_spec=methods.CompleteInput)
    async def complete(self, **given: Any) -> methods.Completion:
        """The whole answer to a prompt or a conversation, with why it ended and its token counts."""
        return await methods.complete(self.engine, methods.CompleteInput(**given))

    @bentoml.api
    async def list_models(self) -> list[catalog.ModelCard]:
        """The served models. The first is the default."""
        return catalog.cards(self.engine)


service: Any = Kobento  # mypy sees the class, not the Service that wraps it
service.add_asgi_middleware(CORSMiddleware, allow_origins=["*"], allow_methods=["*"], allow_headers=["*"])
service.add_asgi_middleware(Guard, api_key=settings.api_key and settings.api_key.get_secret_value())
service.add_asgi_middleware(ExchangeMiddleware)
