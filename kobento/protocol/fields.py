"""The API methods and the HTTP APIs share these fields. Their ranges are the engine's to check."""

from typing import Annotated, Any, TypeVar

from pydantic import BaseModel, ConfigDict, Field, model_validator

from kobento.engine import limits
from kobento.engine.errors import InvalidRequest
from kobento.engine.requests import Constraint, Options, SamplingParams

Json = dict[str, Any]
Item = TypeVar("Item")
ListOf = Annotated[list[Item], Field(fail_fast=True)]  # a million bad items would otherwise make a million errors
Id = Annotated[str, Field(max_length=limits.ID_CHARACTERS)]


class Body(BaseModel):
    """Unknown fields are ignored, and null means absent."""

    model_config = ConfigDict(protected_namespaces=())

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, data: Any) -> Any:
        return {key: value for key, value in data.items() if value is not None} if isinstance(data, dict) else data


def optional(description: str, **constraints: Any) -> Any:
    """Returns a described field whose default is None."""
    return Field(None, description=description, **constraints)


def cache_salt_field() -> Any:
    description = "Cached prefixes are shared only among requests with the same salt."
    return Field(default=None, description=description, min_length=1, max_length=limits.ID_CHARACTERS)


class SamplingFields(Body):
    model: str | None = optional("A served model's name or alias. Without it, the default model answers.")
    max_tokens: int | None = optional("The most tokens to generate. The end of the context also ends the answer.")
    temperature: float | None = optional("0 to 2. 0 always takes the likeliest token.")
    top_p: float | None = optional("0 to 1. Keeps the likeliest tokens whose probabilities add up to this.")
    top_k: int | None = optional("Keeps this many of the likeliest tokens. 0 keeps all.")
    min_p: float | None = optional("0 to 1. Drops tokens less likely than this share of the likeliest.")
    repetition_penalty: float | None = optional("Above 1, discourages every token of the prompt and the answer.")
    presence_penalty: float | None = optional("-2 to 2. Subtracted from the logit of each token in the answer.")
    frequency_penalty: float | None = optional("-2 to 2. Likewise, for each time that the token occurs.")
    seed: int | None = optional("The same seed gives the same text.")
    stop: str | ListOf[str] | None = optional("The answer ends before the first of these strings.")
    ignore_eos: bool | None = optional("Go on past the end of the model's turn.")

    def options(self) -> Options:
        """Returns the sampling options that the client has set."""
        options = {name: value for name, value in self if name in SamplingParams.__annotations__ and value is not None}
        if self.stop is not None:
            options["stop"] = (self.stop,) if isinstance(self.stop, str) else tuple(self.stop)
        return options


def example(**body: Any) -> ConfigDict:
    """Returns a model's config that shows this body as its example on the OpenAPI page."""
    return ConfigDict(json_schema_extra={"example": body})


def one_constraint(*offered: Constraint) -> Constraint | None:
    """Returns the one constraint that has a value, or None. Raises InvalidRequest if several have."""
    given = [constraint for constraint in offered if constraint.value is not None]
    if len(given) > 1:
        raise InvalidRequest(f"Give {given[0].field} or {given[1].field}, not both.", given[1].field)
    return given[0] if given else None
