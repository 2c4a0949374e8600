"""These are the types that the API methods, the clients and `LLM` return."""

import math
from typing import Any, Literal, TypeVar

from pydantic import BaseModel, Field

from kobento.errors import IncompleteAnswerError

Parsed = TypeVar("Parsed", bound=BaseModel)


class TokenCounts(BaseModel):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int
    cached_tokens: int = Field(description="Of the prompt's tokens, those not computed again, in blocks of 16.")


class ToolCall(BaseModel):
    id: str
    name: str
    arguments: str = Field(description="A JSON object, as text.")


class TokenLogprob(BaseModel):
    token: str
    logprob: float
    top: list[tuple[str, float]] = Field(description="The likeliest tokens at this position, likeliest first.")


class Completion(BaseModel):
    text: str
    finish_reason: Literal["stop", "length", "tool_calls"]
    usage: TokenCounts
    model: str
    reasoning: str = Field("", description="What a thinking model wrote before its answer.")
    tool_calls: list[ToolCall] = Field([], description="Empty unless tools were offered.")
    logprobs: list[TokenLogprob] = Field([], description="Empty unless they were asked for.")

    def message(self) -> dict[str, Any]:
        """Returns the assistant's turn, to append to a conversation."""
        calls = [
            {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
            for call in self.tool_calls
        ]
        message: dict[str, Any] = {"role": "assistant", "content": self.text}
        if calls:
            message["tool_calls"] = calls
        return message

    def parse(self, shape: type[Parsed]) -> Parsed:
        """Returns the text as an instance of the pydantic class whose schema constrained it."""
        if self.finish_reason == "length":
            raise IncompleteAnswerError(f"The answer was cut off after {self.usage.completion_tokens} tokens.")
        return shape.model_validate_json(self.text)


class Score(BaseModel):
    """A score tells how likely a model finds a text. Log-probabilities are natural logarithms."""

    logprob: float
    tokens: list[TokenLogprob]

    @property
    def perplexity(self) -> float:
        return math.exp(-self.logprob / len(self.tokens))


class RankedDocument(BaseModel):
    index: int = Field(description="Its place among the documents that were given.")
    score: float = Field(description="Higher is more relevant.")
    text: str


class Classification(BaseModel):
    label: str = Field(description="The likeliest.")
    labels: list[str]
    probs: list[float] = Field(description="The probability of each label.")


class ModelCard(BaseModel):
    id: str
    object: str = "model"
    created: int
    owned_by: str = "kobento"
    aliases: list[str]
    kind: str | None = Field(None, description="generation, embedding, reranking or classification. Null if unknown.")
    loaded: bool = Field(description="The fields below are null until the model has been loaded once.")
    runner: str | None = None
    device: str | None = None
    dtype: str | None = None
    max_model_len: int | None = None
