"""These routes describe the served models, which never loads one, and reload them."""

import time

from fastapi import APIRouter, Request
from pydantic import BaseModel

from kobento.engine.errors import InvalidRequest
from kobento.engine.serving.async_engine import AsyncEngine
from kobento.engine.serving.residency import ServedModel
from kobento.replies import ModelCard
from kobento.server.parsed_body import ParsedBodyRoute

router = APIRouter(route_class=ParsedBodyRoute)

_STARTED = int(time.time())
_PATIENCE_SECONDS = 1  # how long a request waits for the Hub to tell a model's kind


def card_of(served: ServedModel) -> ModelCard:
    name = served.spec.name
    aliases = list(served.spec.aliases)
    loaded = served.model is not None
    return ModelCard(id=name, created=_STARTED, aliases=aliases, kind=served.kind, loaded=loaded, **served.facts)


async def cards(engine: AsyncEngine) -> list[ModelCard]:
    await engine.identify(engine.models, _PATIENCE_SECONDS)
    return [card_of(served) for served in engine.models]


class ModelList(BaseModel):
    object: str = "list"
    data: list[ModelCard]


@router.get("/v1/models")
async def list_models(http: Request) -> ModelList:
    return ModelList(data=await cards(http.app.state.engine))


@router.get("/v1/models/{name:path}")
async def get_model(name: str, http: Request) -> ModelCard:
    engine: AsyncEngine = http.app.state.engine
    served = engine.find(name)
    await engine.identify([served], _PATIENCE_SECONDS)
    return card_of(served)


@router.post("/v1/models/{name:path}/reload")
async def reload_model(name: str, http: Request) -> ModelCard:
    """Serves the model's configured source as it is now. Running requests finish on the old weights."""
    engine: AsyncEngine = http.app.state.engine
    served = engine.find(name, exactly=True)
    if await http.json():
        raise InvalidRequest("A reload takes no fields. It reads the source that the server was given.", "body")
    engine.check_capacity()
    await engine.reload(served)
    return card_of(served)
