"""The chat and completion routes have these fields in common."""

from abc import abstractmethod
from typing import Annotated, ClassVar, Literal

from pydantic import ConfigDict, Field

from kobento.engine.errors import InvalidRequest
from kobento.engine.requests import Constraint, Delta, Request, Usage
from kobento.protocol.api import APIBody, Reply
from kobento.protocol.fields import Body, Json, ListOf, one_constraint


class StreamOptions(Body):
    include_usage: bool = False


class NamedSchema(Body):
    content: Json = Field({"type": "object"}, alias="schema")


class ResponseFormat(Body):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None
    content: Json | None = Field(default=None, alias="schema")  # this is where llama-server's clients put it

    def wanted_schema(self) -> Json | None:
        """Returns the JSON schema that the answer must fit, or None for free text."""
        if self.type == "text":
            return None
        if self.json_schema is not None:
            return self.json_schema.content
        if self.type == "json_schema" and self.content is None:
            raise InvalidRequest("response_format.json_schema is missing.", "response_format")
        return self.content or {"type": "object"}


class StructuredOutputs(Body):
    model_config = ConfigDict(extra="forbid")  # a kind of constraint that is ignored would not be enforced

    json_schema: Json | None = Field(default=None, alias="json")
    regex: str | None = None
    choice: ListOf[str] | None = None


class ConstraintFields(Body):
    response_format: ResponseFormat = ResponseFormat(type="text")
    structured_outputs: StructuredOutputs = StructuredOutputs()
    json_schema: Json | None = None
    guided_json: Json | None = None
    guided_regex: str | None = None
    guided_choice: ListOf[str] | None = None

    def constraints(self) -> list[Constraint]:
        """Returns a constraint for each field that can give one. Those that were not given have the value None."""
        from_format = self.response_format.wanted_schema()
        if self.json_schema is not None and from_format == {"type": "object"}:  # the two agree, so it is no clash
            from_format = None
        return [
            Constraint("json", from_format, "response_format"),
            Constraint("json", self.json_schema, "json_schema"),
            Constraint("json", self.structured_outputs.json_schema, "structured_outputs.json"),
            Constraint("regex", self.structured_outputs.regex, "structured_outputs.regex"),
            Constraint("choice", self.structured_outputs.choice, "structured_outputs.choice"),
            Constraint("json", self.guided_json, "guided_json"),
            Constraint("regex", self.guided_regex, "guided_regex"),
            Constraint("choice", self.guided_choice, "guided_choice"),
        ]


class OpenAIBody(ConstraintFields, APIBody):
    REFUSED: ClassVar = {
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

    max_completion_tokens: int | None = Field(default=None, description="Takes the place of max_tokens.")
    n_predict: int | None = Field(default=None, description="llama-server's name for max_tokens.")
    n: int | None = None
    min_tokens: int | None = None
    logit_bias: Annotated[dict[int, float], Field(fail_fast=True)] | None = None
    stop_token_ids: ListOf[int] | None = None
    stream_options: StreamOptions = StreamOptions()

    @abstractmethod
    def request(self) -> Request: ...

    @abstractmethod
    def reply(self, model: str, usage: Usage) -> Reply: ...

    def whole(self, answers: list[Delta], model: str, usage: Usage) -> Json:
        return self.reply(model, usage).whole(answers)

    def own_names(self) -> dict[str, str]:
        for name in ("max_completion_tokens", "n_predict"):
            if getattr(self, name) is not None:
                return {"max_tokens": name}
        return {}

    def shared_fields(self) -> Json:
        """Returns the arguments of a Request that both routes fill in alike, after refusing what is not supported."""
        self.refuse_unsupported()
        options = self.options()
        if limit_field := self.own_names().get("max_tokens"):
            options["max_tokens"] = getattr(self, limit_field)
        constraint = one_constraint(*self.constraints())
        return {"model": self.model, "options": options, "constraint": constraint, "cache_salt": self.cache_salt}
