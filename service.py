"""This is the BentoML service.

It only wires parts together: kobento.server translates, and kobento.engine generates.
"""

import asyncio
from collections.abc import AsyncGenerator
from typing import Any

import bentoml

import kobento.server.process.quick_imports  # noqa: F401  (it must come first)
from kobento.image import BuildArguments
from kobento.protocol.methods import ChatInput, CompleteInput, GenerateInput
from kobento.protocol.pooling import ClassifyBody, EmbedInput, RerankBody
from kobento.replies import Completion, ModelCard
from kobento.server.access_log import set_up_logging
from kobento.server.app import app
from kobento.server.metrics import Metrics
from kobento.server.middleware.private_names import use_private_sockets
from kobento.server.process import folders, shutdown, startup, supervisor, watching
from kobento.server.routes import methods, models
from kobento.server.stack import add_middleware

settings = startup.settings_or_exit()
folders.use_for_metrics()
build = bentoml.use_arguments(BuildArguments)

# BentoML's timeout is set above any of the engine's deadlines. private_names.py takes it out of this server, but a
# Bento also declares it.
TRAFFIC_SECONDS = 7 * 24 * 60 * 60


@bentoml.service(
    resources={"gpu": settings.gpus} if settings.gpus and build.for_cuda else {},
    workers=max(1, settings.gpus),
    image=build.image(),
    traffic={"timeout": TRAFFIC_SECONDS},
    logging={"access": {"enabled": False}},
)
@bentoml.asgi_app(app)
class Kobento:
    """Serves small language models."""

    @bentoml.on_deployment
    @staticmethod
    def prepare() -> None:
        """Sets up BentoML's supervisor, in its own process and before it starts the workers."""
        supervisor.listen_for_failure()
        use_private_sockets(folders.make_private_folder())

    def __init__(self) -> None:
        set_up_logging()
        supervisor.follow()
        startup.take_own_gpu(bentoml.server_context.worker_index or 1, settings.gpus)
        self.engine = startup.build_engine(settings)
        app.state.engine = self.engine
        self.metrics = Metrics(self.engine)

    @bentoml.on_startup
    async def load_default_model(self) -> None:
        """Starts loading in the background, so that probes are answered and Ctrl-C is heard meanwhile."""
        shutdown.drain_on_signal(self.engine)
        self._starting = asyncio.create_task(startup.start_or_stop(self.engine, has_key=bool(settings.api_key)))
        self._watching = asyncio.create_task(watching.watch(self.engine)) if settings.watch else None

    @bentoml.on_shutdown
    def close(self) -> None:
        from kobento.converters.downloads import remove_unfinished  # BentoML's supervisor never needs this

        self.engine.close()
        remove_unfinished()

    async def __is_alive__(self) -> bool:
        return self.engine.healthy

    async def __is_ready__(self) -> bool:
        return self.engine.ready

    async def __metrics__(self, from_bentoml: str) -> str:
        return from_bentoml + self.metrics.gauges()

    # BentoML validates a body as its `input_spec`, and passes the fields on. `model_construct` only gathers them again.

    @bentoml.api(input_spec=GenerateInput)
    async def generate(self, ctx: bentoml.Context, **given: Any) -> AsyncGenerator[str, None]:
        """Streams the answer to one user turn."""
        async for text in methods.stream(self.engine, GenerateInput.model_construct(**given), ctx):
            yield text

    @bentoml.api(input_spec=ChatInput)
    async def chat(self, ctx: bentoml.Context, **given: Any) -> AsyncGenerator[str, None]:
        """Streams the next turn of a conversation."""
        async for text in methods.stream(self.engine, ChatInput.model_construct(**given), ctx):
            yield text

    @bentoml.api(input_spec=CompleteInput)
    async def complete(self, **given: Any) -> Completion:
        """Returns the whole answer to a prompt or a conversation, with why it ended and its token counts."""
        return await methods.complete(self.engine, CompleteInput.model_construct(**given))

    @bentoml.api(input_spec=EmbedInput)
    async def embed(self, **given: Any) -> dict[str, Any]:
        """Returns a vector for each text, as /v1/embeddings gives it."""
        return await methods.pool(self.engine, EmbedInput.model_construct(**given), "/embed")

    @bentoml.api(input_spec=RerankBody)
    async def rerank(self, **given: Any) -> dict[str, Any]:
        """Returns the documents in order of their relevance to the query, as /v1/rerank gives them."""
        return await methods.pool(self.engine, RerankBody.model_construct(**given), "/rerank")

    @bentoml.api(input_spec=ClassifyBody)
    async def classify(self, **given: Any) -> dict[str, Any]:
        """Returns each text's likeliest label, and the probabilities of all."""
        return await methods.pool(self.engine, ClassifyBody.model_construct(**given), "/classify")

    @bentoml.api
    async def list_models(self) -> list[ModelCard]:
        """Returns the served models. The first is the default."""
        return await models.cards(self.engine)


add_middleware(Kobento, settings)
