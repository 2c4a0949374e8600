"""The inputs and bodies of the service's API methods."""

from collections.abc import AsyncGenerator
from typing import Any, Literal

from pydantic import BaseModel, Field

from kobento.engine.errors import InvalidRequest, RequestError
from kobento.engine.requests import Constraint, Message, Options, Request
from kobento.engine.serving.async_engine import AsyncEngine
from kobento.replies import Completion, TokenCounts
from kobento.server.errors import error_response
from kobento.server.fields import (
    ChatMessage,
    ListOf,
    Messages,
    SamplingFields,
    example,
    one_constraint,
    optional,
    user_turn,
)
from kobento.server.middleware.exchange import current_exchange, submit

GENERATE_DEFAULTS = {"max_tokens": 128, "temperature": 0.7, "top_p": 0.9}
MAX_PIECE = 256  # characters; BentoML's client decodes each read alone, so a piece must fit in one


# A base class's fields come first, and clients take the first field as their positional argument.
class _Prompt(BaseModel):
    prompt: str = Field(description="One user turn.")


class _Messages(BaseModel):
    messages: Messages


class _Either(BaseModel):
    prompt: str | None = optional("One user turn. Give this or `messages`.")
    messages: ListOf[ChatMessage] | None = optional("The conversation so far. Give this or `prompt`.")


class _Options(SamplingFields):
    json_schema: dict[str, Any] | None = optional("The answer is JSON that fits this schema.")
    regex: str | None = optional("The answer matches this regular expression.")
    choices: ListOf[str] | None = optional("The answer is one of these.")

    def request_for(
        self, messages: list[Message], route: str | None = None, defaults: Options | None = None
    ) -> Request:
        constraint = one_constraint(
            Constraint("json", self.json_schema, "json_schema"),
            Constraint("regex", self.regex, "regex"),
            Constraint("choice", self.choices, "choices"),
        )
        return Request(messages, self.model, self.options(), route, defaults or {}, constraint=constraint)


class GenerateInput(_Options, _Prompt):
    model_config = example(prompt="What is a bento?")

    def request(self) -> Request:
        return self.request_for(user_turn(self.prompt), "/generate", GENERATE_DEFAULTS)


class ChatInput(_Options, _Messages):
    model_config = example(messages=user_turn("What is a bento?"))

    def request(self) -> Request:
        return self.request_for([message.for_engine() for message in self.messages])


class CompleteInput(_Options, _Either):
    model_config = example(prompt="What is a bento?", max_tokens=64)

    def request(self) -> Request:
        if (self.prompt is None) == (self.messages is None):
            raise InvalidRequest("Give either prompt or messages.", "prompt")
        messages = [message.for_engine() for message in self.messages or []]
        return self.request_for(messages if self.prompt is None else user_turn(self.prompt))


async def stream(engine: AsyncEngine, given: GenerateInput | ChatInput, context: Any) -> AsyncGenerator[str, None]:
    """BentoML sends `context`'s status and headers with the first piece, so until then an error can be the answer."""
    context.response.headers.update({"content-type": "text/plain; charset=utf-8", "x-accel-buffering": "no"})
    exchange = current_exchange.get()
    started = False
    try:
        async for deltas in (await submit(engine, given.request())).deltas():
            text = "".join(delta.text for delta in deltas)
            for start in range(0, len(text), MAX_PIECE):
                exchange.broken = started = True  # until it has finished
                yield text[start : start + MAX_PIECE]
        exchange.broken = False
    except RequestError as error:
        if not started:
            refusal = error_response("/generate", error)
            context.response.status_code = refusal.status_code
            context.response.headers.update(refusal.headers)
            yield bytes(refusal.body).decode()


async def complete(engine: AsyncEngine, given: CompleteInput) -> Any:
    """A Completion, or an error's Response: BentoML would hide the message of an exception."""
    try:
        generation = await submit(engine, given.request())
        (answer,) = await generation.answers()
    except RequestError as error:
        return error_response("/complete", error)
    reason: Literal["stop", "length"] = "length" if answer.finish_reason == "length" else "stop"
    usage = TokenCounts(**vars(generation.usage), total_tokens=generation.usage.total_tokens)
    return Completion(text=answer.text, finish_reason=reason, usage=usage, model=generation.model)
