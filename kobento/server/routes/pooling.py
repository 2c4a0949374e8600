"""These are the routes that embed and rerank. /classify is an API method's route."""

from fastapi import APIRouter, Request
from pydantic_core import to_json
from starlette.responses import Response

from kobento.engine.serving.async_engine import AsyncEngine
from kobento.protocol.pooling import EMBEDDINGS_PATH, RERANK_PATHS, EmbeddingsBody, PoolingBody, RerankBody
from kobento.server.middleware.exchange import submit
from kobento.server.parsed_body import ParsedBodyRoute

router = APIRouter(route_class=ParsedBodyRoute)


@router.post(EMBEDDINGS_PATH)
async def embeddings(body: EmbeddingsBody, http: Request) -> Response:
    return await answer(http.app.state.engine, body)


@router.post(RERANK_PATHS[0])
@router.post(RERANK_PATHS[1])
async def rerank(body: RerankBody, http: Request) -> Response:
    return await answer(http.app.state.engine, body)


async def answer(engine: AsyncEngine, body: PoolingBody) -> Response:
    """Submits the body's request, and returns its reply.

    Python's own JSON encoder would hold the event loop up for a second over a million floats, so pydantic's is used.
    """
    generation = await submit(engine, body.request())
    content = body.whole(await generation.answers(), body.model or generation.model, generation.usage)
    return Response(to_json(content), media_type="application/json")
