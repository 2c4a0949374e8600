"""These are the inputs and the result of the service's API methods."""

from typing import Any

from pydantic import BaseModel, Field

from kobento.engine.errors import InvalidRequest
from kobento.engine.requests import Constraint, Delta, Logprob, Message, Options, Request, Usage
from kobento.protocol.api import new_id
from kobento.protocol.conversation import ChatMessage, Messages, user_turn
from kobento.protocol.fields import ListOf, SamplingFields, cache_salt_field, example, one_constraint, optional
from kobento.protocol.openai.reply import token_text
from kobento.replies import Completion, TokenCounts, TokenLogprob, ToolCall

GENERATE_DEFAULTS = {"max_tokens": 128, "temperature": 0.7, "top_p": 0.9}


# A base class's fields come first, and clients take the first field as their positional argument.
class _Prompt(BaseModel):
    prompt: str = Field(description="One user turn.")


class _Messages(BaseModel):
    messages: Messages


class _Either(BaseModel):
    prompt: str | None = optional("One user turn. Give this or `messages`.")
    messages: ListOf[ChatMessage] | None = optional("The conversation so far. Give this or `prompt`.")


class MethodOptions(SamplingFields):
    json_schema: dict[str, Any] | None = optional("The answer is JSON that fits this schema.")
    regex: str | None = optional("The answer matches this regular expression.")
    choices: ListOf[str] | None = optional("The answer is one of these.")
    cache_salt: str | None = cache_salt_field()

    def constraints(self) -> list[Constraint]:
        return [
            Constraint("json", self.json_schema, "json_schema"),
            Constraint("regex", self.regex, "regex"),
            Constraint("choice", self.choices, "choices"),
        ]

    def request_for(
        self, messages: list[Message], route: str | None = None, defaults: Options | None = None, text_only: bool = True
    ) -> Request:
        constraint = one_constraint(*self.constraints())
        return Request(
            messages=messages,
            model=self.model,
            options=self.options(),
            route=route,
            route_defaults=defaults or {},
            constraint=constraint,
            text_only=text_only,
            cache_salt=self.cache_salt,
        )


class GenerateInput(MethodOptions, _Prompt):
    model_config = example(prompt="What is a bento?")

    def request(self) -> Request:
        return self.request_for(user_turn(self.prompt), "/generate", GENERATE_DEFAULTS)


class ChatInput(MethodOptions, _Messages):
    model_config = example(messages=user_turn("What is a bento?"))

    def request(self) -> Request:
        return self.request_for([message.for_engine() for message in self.messages])


class CompleteInput(MethodOptions, _Either):
    model_config = example(prompt="What is a bento?", max_tokens=64)

    def request(self) -> Request:
        if (self.prompt is None) == (self.messages is None):
            raise InvalidRequest("Give either prompt or messages.", "prompt")
        if self.prompt is None:
            messages = [message.for_engine() for message in self.messages or []]
        else:
            messages = user_turn(self.prompt)
        return self.request_for(messages, text_only=False)


def completion_of(answer: Delta, usage: Usage, model: str) -> Completion:
    """Returns a finished answer as a Completion. A call that was cut off is left out."""
    assert answer.finish_reason
    calls = answer.tool_calls[:-1] if answer.in_call else answer.tool_calls
    return Completion(
        text=answer.text,
        finish_reason=answer.finish_reason,
        usage=TokenCounts(**vars(usage), total_tokens=usage.total_tokens),
        model=model,
        reasoning=answer.reasoning,
        tool_calls=[ToolCall(id=new_id("call"), name=call.name, arguments=call.arguments) for call in calls],
        logprobs=token_logprobs(answer.logprobs),
    )


def token_logprobs(logprobs: list[Logprob]) -> list[TokenLogprob]:
    """Returns the log-probabilities as clients get them. A prompt's first token has none, and is left out."""
    return [
        TokenLogprob(
            token=token_text(entry.token),
            logprob=entry.logprob,
            top=[(token_text(token), logprob) for token, logprob in entry.top],
        )
        for entry in logprobs
        if entry.logprob is not None
    ]
