"""This is the body of POST /v1/messages, which /v1/messages/count_tokens takes too."""

from collections.abc import Iterator
from typing import Any, ClassVar, Literal

from pydantic import Field, model_validator

from kobento.engine import limits
from kobento.engine.errors import InvalidRequest
from kobento.engine.requests import Constraint, Message, Request, Tools, Usage
from kobento.protocol.anthropic.reply import MessageReply
from kobento.protocol.api import APIBody
from kobento.protocol.conversation import (
    CalledFunction,
    ChatMessage,
    ContentPart,
    EarlierCall,
    document_text,
    joined,
    refuse_lost_words,
    user_turn,
)
from kobento.protocol.fields import Body, Json, ListOf, example
from kobento.protocol.openai import chat
from kobento.protocol.tools import function_of, hosted_tool_error, offered_tools

PATH = "/v1/messages"
# Claude Code's first system block. It differs on each request, so it would defeat the prefix cache.
_BILLING_HEADER = "x-anthropic-billing-header:"


class ContentBlock(ContentPart):
    id: str = ""
    name: str = ""
    input: Any = None
    tool_use_id: str | None = None
    content: Any = ""
    is_error: bool = False
    title: str = ""
    context: str = ""

    @model_validator(mode="before")
    @classmethod
    def _refuse_lost_result(cls, data: Any) -> Any:
        if isinstance(data, dict) and data.get("type") == "tool_result":
            refuse_lost_words(data, ["tool_use_id"])
        return data

    def part(self) -> ContentPart:
        """Returns the block as a content part. A search result, or a document that is all text, becomes its text."""
        if self.type not in ("document", "search_result"):
            return self
        inside = self.source.get("content") if isinstance(self.source, dict) else self.content
        if isinstance(inside, list) and any(isinstance(part, dict) and "text" not in part for part in inside):
            return self
        text = document_text(dict(self))
        return self if text is None else ContentPart(text=text)

    def call(self) -> EarlierCall:
        return EarlierCall(id=self.id, function=CalledFunction(name=self.name, arguments=self.input))

    def result(self) -> ChatMessage:
        result = ChatMessage(role="tool", content=self.content, tool_call_id=self.tool_use_id)
        if not self.is_error:
            return result
        if isinstance(result.content, str):
            return result.model_copy(update={"content": f"Error: {result.content}"})
        return result.model_copy(update={"content": [ContentPart(text="Error:"), *result.content]})


class Turn(Body):
    role: Literal["user", "assistant", "system"]
    content: str | ListOf[ContentBlock] = ""

    @model_validator(mode="before")
    @classmethod
    def _refuse_lost_content(cls, data: Any) -> Any:
        refuse_lost_words(data, cls.model_fields)
        return data

    def messages(self) -> Iterator[ChatMessage]:
        """Yields the turn as chat messages: one for each tool result, and then one for the rest."""
        blocks = [ContentBlock(text=self.content)] if isinstance(self.content, str) else self.content
        results = [block.result() for block in blocks if block.type == "tool_result"]
        calls = [block.call() for block in blocks if block.type == "tool_use"]
        said = (block for block in blocks if block.type not in ("tool_result", "tool_use"))
        parts = [block.part() for block in said if self.role != "system" or not _is_billing_header(block.text)]
        yield from results
        keeps_empty_turn = not results and self.role != "system"
        if parts or calls or keeps_empty_turn:
            yield ChatMessage(role=self.role, content=parts, tool_calls=calls)


def _is_billing_header(text: str) -> bool:
    return text.startswith(_BILLING_HEADER) and "\n" not in text.strip()


class AnthropicTool(Body):
    type: str = "custom"
    name: str | None = None
    description: str | None = None
    input_schema: Json | None = None

    @property
    def is_hosted(self) -> bool:
        """Whether Anthropic would run the tool, or would tell the model what it takes."""
        return self.type not in ("custom", "function") and self.input_schema is None


class AnthropicToolChoice(Body):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str | None = None
    disable_parallel_tool_use: bool = False


class Thinking(Body):
    type: str = "disabled"


class OutputFormat(Body):
    type: Literal["json_schema"] = "json_schema"
    content: Json = Field(alias="schema")


class OutputConfig(Body):
    format: OutputFormat | None = None
    effort: str | None = None


class MessagesBody(APIBody):
    model_config = example(messages=user_turn("What is a bento?"), max_tokens=64)
    REFUSED: ClassVar = {"mcp_servers": ([],), "container": ()}

    messages: ListOf[Turn]
    system: str | ListOf[ContentBlock] = ""
    stop_sequences: ListOf[str] | None = None
    tools: ListOf[AnthropicTool] = Field([])
    tool_choice: AnthropicToolChoice = AnthropicToolChoice()
    thinking: Thinking = Thinking()
    output_config: OutputConfig = OutputConfig()
    output_format: OutputFormat | None = Field(None, description="The older form of `output_config.format`.")

    def request(self) -> Request:
        self.refuse_unsupported()
        messages = self._conversation()
        last = messages[-1] if messages else {}
        continues = last.get("role") == "assistant" and bool(last["content"]) and "tool_calls" not in last
        tools = self._tools()
        options = self.options()
        if self.stop_sequences:
            options["stop"] = tuple(self.stop_sequences)
        output_format = self.output_config.format or self.output_format
        thinking = {"enable_thinking": self.thinking.type != "disabled"}
        return Request(
            messages=messages,
            model=self.model,
            options=options,
            route=chat.PATH,
            route_defaults=chat.DEFAULTS,
            constraint=Constraint("json", output_format.content, "output_config.format") if output_format else None,
            tools=tools,
            template_options=chat.effort_options(self.output_config.effort) | thinking,
            continue_final_message=continues,
            warms_cache=self.max_tokens == 0,
            cache_salt=self.cache_salt,
        )

    def reply(self, model: str, usage: Usage) -> MessageReply:
        return MessageReply(model, usage, may_be_empty=self.max_tokens == 0)

    def _conversation(self) -> list[Message]:
        turns = [Turn(role="system", content=self.system or []), *self.messages]
        results = 0  # each becomes a message of its own, so they have the limit that messages have
        for turn in turns:
            if not isinstance(turn.content, str):
                results += sum(block.type == "tool_result" for block in turn.content)
        limits.check("messages", results, limits.MESSAGES, "results")
        return joined([message for turn in turns for message in turn.messages()])

    def _tools(self) -> Tools | None:
        choice = self.tool_choice
        if choice.type == "tool" and not choice.name:
            raise InvalidRequest("tool_choice.name is missing.", "tool_choice")
        mode = "required" if choice.type == "any" else choice.type
        only = choice.name if choice.type == "tool" else None
        functions = []
        hosted = []
        for tool in self.tools:
            if not tool.is_hosted:
                functions.append(function_of(tool.name, tool.description, tool.input_schema))
            elif only and tool.name == only:
                raise hosted_tool_error(tool.type)
            else:
                hosted.append(tool.type)
        return offered_tools(functions, mode, only, parallel=not choice.disable_parallel_tool_use, hosted=hosted)

    def own_names(self) -> dict[str, str]:
        return {"stop": "stop_sequences"}
