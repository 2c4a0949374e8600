"""This is the body of POST /v1/responses."""

from typing import Any, ClassVar, Literal

from pydantic import Field, model_validator
from pydantic_core import from_json

from kobento.engine import limits
from kobento.engine.errors import InvalidRequest
from kobento.engine.requests import Constraint, Request
from kobento.protocol.api import APIBody
from kobento.protocol.conversation import refuse_lost_words
from kobento.protocol.fields import Body, Json, ListOf, example
from kobento.protocol.json_body import MAX_BODY_BYTES, MAX_BYTES_WITH_PICTURES, check_nesting, size_without_pictures
from kobento.protocol.openai import chat
from kobento.protocol.responses.items import ITEMS, Item, messages_of
from kobento.protocol.responses.store import ResponseStore
from kobento.protocol.responses.tools import ResponsesTool, ResponsesToolChoice, Toolbox

PATH = "/v1/responses"
DEFAULTS = chat.DEFAULTS | {"max_tokens": 4096}  # agents seldom set a limit, and a model may think first


class TextFormat(Body):
    type: Literal["text", "json_object", "json_schema"] = "text"
    name: str | None = None
    content: Json | None = Field(default=None, alias="schema")


class TextOptions(Body):
    format: TextFormat = TextFormat()


class Reasoning(Body):
    effort: str | None = None


class ResponsesBody(APIBody):
    model_config = example(input="What is a bento?", max_output_tokens=64)
    REFUSED: ClassVar = {
        "background": (False,),
        "context_management": ([],),
        "conversation": (),
        "moderation": (),
        "prompt": (),
        "top_logprobs": (0,),
        "truncation": ("disabled",),
    }

    input: str | ListOf[Item] = Field([])
    instructions: str | None = None
    previous_response_id: str | None = None
    store: bool = True
    max_output_tokens: int | None = None
    tools: ListOf[ResponsesTool] = Field([])
    tool_choice: Literal["none", "auto", "required"] | ResponsesToolChoice = "auto"
    parallel_tool_calls: bool = True
    text: TextOptions = TextOptions()
    reasoning: Reasoning = Reasoning()
    include: ListOf[str] = Field([])
    metadata: Json = Field({})
    chat_template_kwargs: dict[str, Any] = Field({})

    @model_validator(mode="before")
    @classmethod
    def _refuse_lost_input(cls, data: Any) -> Any:
        refuse_lost_words(data, [*cls.model_fields, *cls.REFUSED], "input")
        return data

    def conversation(self, store: ResponseStore) -> list[Item]:
        """Returns the input, with the stored items that its ids point to. Together they have the limits of a body."""
        pieces = self._pieces(store)
        texts = [stored([piece]) if isinstance(piece, Item) else piece for piece in pieces]
        limits.check("input", sum(map(len, texts)), MAX_BYTES_WITH_PICTURES, "bytes with the earlier turns")
        limits.check("input", size_without_pictures(b"".join(texts)), MAX_BODY_BYTES, "bytes with the earlier turns")
        items: list[Item | Json] = []
        for piece in pieces:
            if isinstance(piece, Item):
                items.append(piece)
            else:
                items += from_json(b"[%s]" % piece)
        check_nesting([item.model_dump(exclude_unset=True) if isinstance(item, Item) else item for item in items])
        limits.check("input", len(items), limits.MESSAGES, "items with the earlier turns")
        return ITEMS.validate_python(items)  # this validates the stored ones, and takes each Item as it is

    def _pieces(self, store: ResponseStore) -> list[Item | bytes]:
        """Returns the conversation in order, as this body's own items and the JSON of stored ones."""
        pieces: list[Item | bytes] = []
        if self.previous_response_id:
            pieces.append(store.get("response", self.previous_response_id, "previous_response_id"))
        given = [Item(role="user", content=self.input)] if isinstance(self.input, str) else self.input
        for item in given:
            pieces.append(store.get("item", item.id, "input") if item.is_reference else item)
        return pieces

    def request(self, conversation: list[Item]) -> Request:
        self.refuse_unsupported()
        if "message.output_text.logprobs" in self.include:
            raise InvalidRequest(f"include can't ask for logprobs. {chat.PATH} has them.", "include")
        instructions = [Item(role="system", content=self.instructions)] if self.instructions else []
        limit = {} if self.max_output_tokens is None else {"max_tokens": self.max_output_tokens}
        return Request(
            messages=messages_of(instructions + conversation),
            model=self.model,
            options=self.options() | limit,
            route=chat.PATH,
            route_defaults=DEFAULTS,
            constraint=self._constraint(),
            tools=self.toolbox(conversation).offered(self.tool_choice, self.parallel_tool_calls),
            template_options=chat.effort_options(self.reasoning.effort) | self.chat_template_kwargs,
            cache_salt=self.cache_salt,
        )

    def own_names(self) -> dict[str, str]:
        return {"max_tokens": "max_output_tokens", "messages": "input"}

    def _constraint(self) -> Constraint | None:
        text_format = self.text.format
        if text_format.type == "text":
            return None
        if text_format.type == "json_object":
            return Constraint("json", text_format.content or {"type": "object"}, "text.format")
        if text_format.content is None:
            raise InvalidRequest("text.format.schema is missing.", "text.format")
        return Constraint("json", text_format.content, "text.format")

    def toolbox(self, conversation: list[Item]) -> Toolbox:
        """Returns the request's tools, with those that its items have added."""
        return Toolbox([self.tools, *(item.tools for item in conversation if item.tools)])


def stored(items: list[Item]) -> bytes:
    """Returns the items' JSON as the store keeps it: without the list's brackets, so that pieces can be joined."""
    return ITEMS.dump_json(items, exclude_unset=True)[1:-1]
