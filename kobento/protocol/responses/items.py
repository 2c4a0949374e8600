"""This module turns the items of a Responses conversation into chat messages."""

from typing import Any, Literal

from pydantic import Field, TypeAdapter, model_validator

from kobento.engine.errors import InvalidRequest
from kobento.engine.requests import Message
from kobento.protocol.conversation import (
    CalledFunction,
    ChatMessage,
    ContentPart,
    EarlierCall,
    joined,
    refuse_lost_words,
)
from kobento.protocol.fields import Body, Id, ListOf
from kobento.protocol.responses.tools import ResponsesTool, qualified
from kobento.protocol.tools import CUSTOM_ARGUMENT

_RESULTS = ("function_call_output", "custom_tool_call_output")


class Item(Body):
    """An item of a conversation has the fields of every type that is supported."""

    type: str | None = None
    id: Id = ""
    role: Literal["system", "developer", "user", "assistant"] | None = None
    content: str | ListOf[ContentPart] = ""
    summary: ListOf[ContentPart] = Field(default=[])
    call_id: Id = ""
    name: Id = ""
    namespace: Id = ""
    arguments: Any = ""
    input: Any = ""  # of a custom tool's call
    output: Any = ""
    tools: ListOf[ResponsesTool] = Field(default=[])

    @model_validator(mode="before")
    @classmethod
    def _refuse_lost_content(cls, data: Any) -> Any:
        if isinstance(data, dict) and data.get("type") in _RESULTS:
            refuse_lost_words(data, ["call_id"], "output")
        elif isinstance(data, dict) and data.get("role"):
            refuse_lost_words(data, ["role", "phase"])
        return data

    @property
    def is_reference(self) -> bool:
        """Whether the item only names a stored one by its id."""
        return self.type == "item_reference" or bool(self.id and not self.type and not self.role)

    def message(self) -> ChatMessage:
        match self.type:
            case "message" | None:
                if not self.role:
                    raise InvalidRequest("A message in input has no role.", "input")
                return ChatMessage(role=self.role, content=self.content)
            case "reasoning":
                parts = self.content or self.summary
                thinking = parts if isinstance(parts, str) else "\n".join(part.text for part in parts)
                return ChatMessage(role="assistant", reasoning=thinking)
            case "function_call" | "custom_tool_call":
                arguments = self.arguments if self.type == "function_call" else {CUSTOM_ARGUMENT: self.input}
                function = CalledFunction(name=qualified(self.namespace, self.name), arguments=arguments)
                return ChatMessage(role="assistant", tool_calls=[EarlierCall(id=self.call_id, function=function)])
            case "function_call_output" | "custom_tool_call_output":
                return ChatMessage(role="tool", content=self.output, tool_call_id=self.call_id)
        raise InvalidRequest(f"An input item of type {self.type!r:.40} is not supported.", "input")


ITEMS = TypeAdapter(list[Item])


def messages_of(items: list[Item]) -> list[Message]:
    return joined([item.message() for item in items if item.type != "additional_tools"])
