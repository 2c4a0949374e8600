"""What the server says about its models. Asking never loads one."""

import time

from fastapi import APIRouter, Request
from pydantic import BaseModel

from kobento.engine.serving.async_engine import AsyncEngine
from kobento.engine.serving.residency import ServedModel
from kobento.replies import ModelCard

router = APIRouter()

_STARTED = int(time.time())


def card_of(served: ServedModel) -> ModelCard:
    name = served.spec.name
    aliases = list(served.spec.aliases)
    return ModelCard(id=name, created=_STARTED, aliases=aliases, loaded=served.model is not None, **served.facts)


def cards(engine: AsyncEngine) -> list[ModelCard]:
    return [card_of(served) for served in engine.models]


class ModelList(BaseModel):
    object: str = "list"
    data: list[ModelCard]


@router.get("/v1/models")
async def list_models(http: Request) -> ModelList:
    return ModelList(data=cards(http.app.state.engine))


@router.get("/v1/models/{name:path}")
async def get_model(name: str, http: Request) -> ModelCard:
    return card_of(http.app.state.engine.find(name))
