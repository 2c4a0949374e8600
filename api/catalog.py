"""What the server says about its models. Asking never loads one."""

import time

from fastapi import APIRouter, Request
from pydantic import BaseModel, Field

from engine.engine import Engine
from engine.residency import Slot

router = APIRouter()

_STARTED = int(time.time())


class ModelCard(BaseModel):
    id: str
    object: str = "model"
    created: int = _STARTED
    owned_by: str = "kobento"
    aliases: list[str]
    loaded: bool = Field(description="The fields below are null until the model has been loaded once.")
    runner: str | None = None
    device: str | None = None
    dtype: str | None = None
    max_model_len: int | None = None


def card_of(slot: Slot) -> ModelCard:
    return ModelCard(id=slot.spec.name, aliases=list(slot.spec.aliases), loaded=slot.model is not None, **slot.facts)


def cards(engine: Engine) -> list[ModelCard]:
    return [card_of(slot) for slot in engine.slots]


class ModelList(BaseModel):
    object: str = "list"
    data: list[ModelCard]


@router.get("/v1/models")
async def list_models(http: Request) -> ModelList:
    return ModelList(data=cards(http.app.state.engine))


@router.get("/v1/models/{name:path}")
async def get_model(name: str, http: Request) -> ModelCard:
    return card_of(http.app.state.engine.find(name))
