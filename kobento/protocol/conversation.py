"""The one conversation type. It is OpenAI's chat messages, and the other APIs translate theirs to it."""

import json
from collections.abc import Collection
from itertools import chain, groupby
from typing import Annotated, Any, Literal

from pydantic import Field, model_validator
from pydantic_core import PydanticCustomError, from_json

from kobento.engine.errors import InvalidRequest
from kobento.engine.requests import Message
from kobento.protocol.fields import Body, ListOf

_TEXT_PARTS = ("text", "input_text", "output_text", "refusal")
_THINKING_PARTS = ("thinking", "reasoning", "redacted_thinking")
_MEDIA_PARTS = ("image", "image_url", "input_image", "audio", "input_audio", "file", "input_file", "document")
_MEDIA_KEYS = ("data", "base64", "source", "image_url", "file_data", "file_id", "file_url")  # a file listing has none
# Where other APIs and data sets keep what a message says.
_WORD_KEYS = {"content", "contents", "text", "parts", "message", "messages", "msg", "value", "body", "prompt", "input"}
_WORD_KEYS |= {"query", "question", "answer", "response", "output", "result", "tool_calls"}


def refuse_lost_words(message: Any, known: Collection[str], field: str = "content") -> None:
    """Unknown fields are ignored, so a message with its words in the wrong one would become an empty turn.

    A tool may have no result, and a model may have said nothing, but a user's turn must have its `field`.
    """
    if not isinstance(message, dict) or _holds_text(message.get(field)):
        return
    for key, value in message.items():
        if key not in known and str(key).lower() in _WORD_KEYS and _holds_text(value):
            problem = f"`{field}` is missing or empty, and the words under {key!r} would never reach the model."
            raise PydanticCustomError("lost_words", problem)
    if message.get("role") == "user" and message.get(field) is None:
        raise PydanticCustomError("lost_words", "A user's message needs `content`.")


def _holds_text(value: Any, depth: int = 3) -> bool:
    """It looks as deep as a list of parts or of calls goes. A Python caller's value might contain itself."""
    if isinstance(value, dict | list) and depth:
        items = value.values() if isinstance(value, dict) else value
        return any(_holds_text(item, depth - 1) for item in items)
    return bool(value)


class ContentPart(Body):
    type: str = "text"
    text: str = ""
    refusal: str = ""
    thinking: str = ""
    reasoning: str = ""

    @model_validator(mode="before")
    @classmethod
    def _with_its_text(cls, data: Any) -> Any:
        if isinstance(data, dict) and data.get("type", "text") in _TEXT_PARTS:
            refuse_lost_words(data, (), "text")
        return data

    def said(self) -> str:
        if not self.model_fields_set & {"text", "refusal"}:
            raise InvalidRequest(f"A content part of type {self.type!r} needs its words in `text`.", "messages")
        return self.text or self.refusal


class CalledFunction(Body):
    name: str
    arguments: Any = Field("", description="A JSON object, or its text.")

    def for_engine(self) -> dict[str, Any]:
        """Chat templates take an object. An agent sends back whatever a model wrote, also if that was cut off."""
        arguments = self.arguments or {}
        try:
            while isinstance(arguments, str):  # some servers encode them twice
                arguments = from_json(arguments)
        except ValueError:
            pass
        return {"name": self.name, "arguments": arguments if isinstance(arguments, dict) else {"unparsed": arguments}}


class EarlierCall(Body):
    id: str = ""
    function: CalledFunction


class ChatMessage(Body):
    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: str | ListOf[ContentPart] = ""
    name: str | None = None
    tool_calls: ListOf[EarlierCall] = Field(default=[])
    function_call: CalledFunction | None = None
    tool_call_id: str | None = None
    refusal: str = ""
    reasoning: Any = None
    reasoning_content: str | None = None

    @model_validator(mode="before")
    @classmethod
    def _with_plain_content(cls, data: Any) -> Any:
        refuse_lost_words(data, cls.model_fields)
        if not isinstance(data, dict) or (content := data.get("content")) is None:
            return data
        if data.get("role") in ("tool", "function"):
            return data | {"content": _result_text(content)}
        if isinstance(content, list):  # bare strings become one part: no limit counts them, and a part is dear
            runs = ([{"text": "\n".join(run)}] if kind is str else run for kind, run in groupby(content, type))
            return data | {"content": list(chain.from_iterable(runs))}
        return data

    def for_engine(self) -> Message:
        parts = [ContentPart(text=self.content)] if isinstance(self.content, str) else self.content
        accepted = _TEXT_PARTS + (_THINKING_PARTS if self.role == "assistant" else ())
        if other := next((part.type for part in parts if part.type not in accepted), None):
            raise InvalidRequest(f"A content part of type {other!r:.40} is not supported: only text is.", "messages")
        text = "\n".join(part.said() for part in parts if part.type in _TEXT_PARTS) or self.refusal
        message = self.model_dump(include={"name", "tool_call_id", "reasoning_content"}, exclude_none=True)
        thoughts = [self.reasoning, *(p.thinking or p.reasoning or p.text for p in parts if p.type in _THINKING_PARTS)]
        if thinking := "\n".join(thought for thought in thoughts if thought and isinstance(thought, str)):
            message.setdefault("reasoning_content", thinking)
        if calls := [EarlierCall(function=self.function_call)] if self.function_call else self.tool_calls:
            message["tool_calls"] = [
                {"id": c.id, "type": "function", "function": c.function.for_engine()} for c in calls
            ]
        role = {"developer": "system", "function": "tool"}.get(self.role, self.role)
        return {"role": role, "content": text, **message}


Messages = Annotated[
    ListOf[ChatMessage],
    Field(
        description="The conversation so far, each with a role and content.",
        examples=[[{"role": "user", "content": "What is a bento?"}]],
    ),
]


def user_turn(prompt: str, system_prompt: str | None = None) -> list[Message]:
    system = [{"role": "system", "content": system_prompt}] if system_prompt else []
    return [*system, {"role": "user", "content": prompt}]


def joined(messages: list[ChatMessage]) -> list[Message]:
    """For the APIs that list the thinking, the text and each call of one assistant's turn apart."""
    turns: list[Message] = []
    for message in map(ChatMessage.for_engine, messages):
        if not (turns and turns[-1]["role"] == message["role"] == "assistant"):
            turns.append(message)
            continue
        for key in ("content", "reasoning_content"):
            if message.get(key):
                turns[-1][key] = "\n".join(filter(None, [turns[-1].get(key), message[key]]))
        if calls := message.get("tool_calls"):
            turns[-1].setdefault("tool_calls", []).extend(calls)
    return turns


def _result_text(result: Any) -> str:
    """A tool may give any JSON, or content parts as an MCP server does."""
    parts = result if isinstance(result, list) else [result]
    texts = list(map(_part_text, parts))
    if all(text is None for text in texts):
        return result if isinstance(result, str) else _as_json(result)
    return "\n".join(_result_text(part) if text is None else text for part, text in zip(parts, texts, strict=True))


def _part_text(part: Any) -> str | None:
    """A picture is only mentioned: to refuse it would end the agent's loop, and the model can't see it."""
    match part:
        case {"type": kind, "text": str(text)} if kind in _TEXT_PARTS:
            return text
        case {"text": str(text)} if len(part) == 1:
            return text
        case {"type": "resource", "resource": {"text": str(text)}} | {"source": {"type": "text", "data": str(text)}}:
            return text
        case {"type": "resource", "resource": {"blob": _}}:
            return "[A file was left out.]"
        case {"type": kind} if kind in _MEDIA_PARTS and part.keys() & {kind, *_MEDIA_KEYS}:
            return f"[A part of type {kind} was left out.]"
    return None


def _as_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)
