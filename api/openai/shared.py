"""What the chat and completion routes have in common."""

import time
import uuid
from collections.abc import AsyncIterator, Callable, Iterable
from typing import Annotated, Any, Literal

from pydantic import ConfigDict, Field
from starlette.responses import JSONResponse, Response

from api.errors import openai_error
from api.fields import Body, ListOf, SamplingFields, one_constraint
from api.sse import event, event_stream
from engine.errors import InvalidRequest, RequestError
from engine.generation import Generation
from engine.requests import Constraint, Delta, Usage
from kobento import __version__

Json = dict[str, Any]

# Known fields that Kobento doesn't honour, each with the values that ask for nothing.
REFUSED: dict[str, tuple[Any, ...]] = {
    "audio": (),
    "modalities": ([], ["text"]),
    "web_search_options": (),
    "suffix": ("",),
    "best_of": (1,),
    "use_beam_search": (False,),
    "grammar": ("",),
    "guided_grammar": (),
    "chat_template": (),
    "prompt_logprobs": (),
    "truncate_prompt_tokens": (),
}


class StreamOptions(Body):
    include_usage: bool = False


class NamedSchema(Body):
    content: Json = Field({"type": "object"}, alias="schema")


class ResponseFormat(Body):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None

    def wanted_schema(self) -> Json | None:
        if self.type == "json_schema":
            if self.json_schema is None:
                raise InvalidRequest("response_format.json_schema is missing.", "response_format")
            return self.json_schema.content
        return {"type": "object"} if self.type == "json_object" else None


class StructuredOutputs(Body):
    model_config = ConfigDict(extra="forbid")  # a kind of constraint that is ignored would not be enforced

    json_schema: Json | None = Field(default=None, alias="json")
    regex: str | None = None
    choice: ListOf[str] | None = None


class OpenAIBody(SamplingFields):
    model_config = ConfigDict(extra="allow")

    max_completion_tokens: int | None = Field(default=None, description="Takes the place of max_tokens.")
    n: int | None = None
    min_tokens: int | None = None
    logit_bias: Annotated[dict[int, float], Field(fail_fast=True)] | None = None
    stop_token_ids: ListOf[int] | None = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    response_format: ResponseFormat = ResponseFormat(type="text")
    structured_outputs: StructuredOutputs = StructuredOutputs()
    guided_json: Json | None = None
    guided_regex: str | None = None
    guided_choice: ListOf[str] | None = None

    def shared_fields(self) -> Json:
        """Of a Request."""
        for name, value in (self.model_extra or {}).items():
            if name in REFUSED and value not in REFUSED[name]:
                raise InvalidRequest(f"{name} is not supported.", name)
        options = self.options()
        if self.max_completion_tokens is not None:
            options["max_tokens"] = self.max_completion_tokens
        constraint = one_constraint(
            Constraint("json", self.response_format.wanted_schema(), "response_format"),
            Constraint("json", self.structured_outputs.json_schema, "structured_outputs.json"),
            Constraint("regex", self.structured_outputs.regex, "structured_outputs.regex"),
            Constraint("choice", self.structured_outputs.choice, "structured_outputs.choice"),
            Constraint("json", self.guided_json, "guided_json"),
            Constraint("regex", self.guided_regex, "guided_regex"),
            Constraint("choice", self.guided_choice, "guided_choice"),
        )
        return {"model": self.model, "options": options, "constraint": constraint}


class Reply:
    """The envelope round a generation's choices, whole or streamed."""

    def __init__(self, body: OpenAIBody, generation: Generation, prefix: str, kind: str) -> None:
        self._generation, self._include_usage = generation, body.stream_options.include_usage
        self._head = {
            "id": f"{prefix}-{uuid.uuid4().hex}",
            "object": kind,
            "created": int(time.time()),
            "model": body.model or generation.model,
            "system_fingerprint": f"kobento-{__version__}",
        }

    async def whole(self, choice_of: Callable[[Delta], Json]) -> Response:
        choices = [choice_of(answer) for answer in await self._generation.answers()]
        return JSONResponse(self._head | {"choices": choices, "usage": _usage(self._generation.usage)})

    def streamed(self, opening: list[Json], choices_of: Callable[[Delta], Iterable[Json]]) -> Response:
        return event_stream(self._events(opening, choices_of))

    async def _events(self, opening: list[Json], choices_of: Callable[[Delta], Iterable[Json]]) -> AsyncIterator[str]:
        if opening:
            yield self._chunks(opening)
        try:
            async for deltas in self._generation.deltas():
                if chunks := self._chunks(choice for delta in deltas for choice in choices_of(delta)):
                    yield chunks
        except RequestError as error:
            yield event(openai_error(error))
            return
        usage = event(self._head | {"choices": [], "usage": _usage(self._generation.usage)})
        yield f"{usage if self._include_usage else ''}data: [DONE]\n\n"

    def _chunks(self, choices: Iterable[Json]) -> str:
        return "".join(event(self._head | {"choices": [choice]}) for choice in choices)


def _usage(usage: Usage) -> Json:
    return {
        "prompt_tokens": usage.prompt_tokens,
        "completion_tokens": usage.completion_tokens,
        "total_tokens": usage.total_tokens,
        "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
    }


def token_text(token: bytes) -> str:
    """A part of a character is shown as OpenAI shows it."""
    try:
        return token.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in token)
