"""These routes describe the served models, which never loads one, and reload them."""

import time
from datetime import UTC, datetime
from typing import Annotated

from fastapi import APIRouter, Query, Request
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


class ListedModel(ModelCard):
    """This card also has the fields that Anthropic's clients read from the same routes."""

    type: str = "model"
    lifecycle: str = "active"
    display_name: str
    created_at: datetime
    max_input_tokens: int | None

    @classmethod
    def of(cls, card: ModelCard) -> "ListedModel":
        created_at = datetime.fromtimestamp(card.created, UTC)
        return cls(**dict(card), display_name=card.id, created_at=created_at, max_input_tokens=card.max_model_len)


class ModelList(BaseModel):
    object: str = "list"
    data: list[ListedModel]
    has_more: bool
    first_id: str | None
    last_id: str | None


@router.get("/v1/models")
async def list_models(
    http: Request,
    limit: Annotated[int | None, Query(ge=1)] = None,
    after_id: str | None = None,
    before_id: str | None = None,
) -> ModelList:
    """Lists all the models, or one page of them as Anthropic's clients ask for it."""
    engine: AsyncEngine = http.app.state.engine
    start = engine.models.index(engine.find(after_id, exactly=True)) + 1 if after_id else None
    end = engine.models.index(engine.find(before_id, exactly=True)) if before_id else None
    between = (await cards(engine))[start:end]
    page = between[-limit:] if before_id and limit else between[:limit]
    return ModelList(
        data=[ListedModel.of(card) for card in page],
        has_more=len(page) < len(between),
        first_id=page[0].id if page else None,
        last_id=page[-1].id if page else None,
    )


@router.get("/v1/models/{name:path}")
async def get_model(name: str, http: Request) -> ListedModel:
    engine: AsyncEngine = http.app.state.engine
    served = engine.find(name)
    await engine.identify([served], _PATIENCE_SECONDS)
    return ListedModel.of(card_of(served))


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
