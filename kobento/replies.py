"""What the API methods return. The service and the client share these."""

from typing import Literal

from pydantic import BaseModel, Field


class TokenCounts(BaseModel):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int
    cached_tokens: int = Field(description="Of the prompt's tokens, those not computed again, in blocks of 16.")


class Completion(BaseModel):
    text: str
    finish_reason: Literal["stop", "length"]
    usage: TokenCounts
    model: str


class ModelCard(BaseModel):
    id: str
    object: str = "model"
    created: int
    owned_by: str = "kobento"
    aliases: list[str]
    loaded: bool = Field(description="The fields below are null until the model has been loaded once.")
    runner: str | None = None
    device: str | None = None
    dtype: str | None = None
    max_model_len: int | None = None
