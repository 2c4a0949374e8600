"""There is one conversation type. It is OpenAI's chat messages, and the other APIs translate theirs to it."""

import json
from collections.abc import Collection
from itertools import groupby
from typing import Annotated, Any, Literal

from pydantic import Field, model_validator
from pydantic_core import PydanticCustomError, from_json

from kobento.engine.errors import InvalidRequest
from kobento.engine.requests import PICTURE_MARK, Message, Picture
from kobento.protocol.fields import Body, ListOf
from kobento.protocol.tools import CUSTOM_ARGUMENT

_TEXT_PARTS = ("text", "input_text", "output_text", "refusal")
_THINKING_PARTS = ("thinking", "reasoning", "redacted_thinking")
_PICTURE_PARTS = ("image", "image_url", "input_image")
# All that is read of a tool's picture. Its other fields may hold any JSON.
_PICTURE_FIELDS = ("type", "image_url", "detail", "source", "data", "image", "url")
_MEDIA_PARTS = (*_PICTURE_PARTS, "audio", "input_audio", "file", "input_file", "document")
# Where a media part keeps its data. A tool's listing of files may have the type "file" too, but has none of these.
_MEDIA_KEYS = ("data", "base64", "source", "image_url", "file_data", "file_id", "file_url")
# Where other APIs and data sets keep what a message says.
_WORD_KEYS = {"content", "contents", "text", "parts", "message", "messages", "msg", "value", "body", "prompt", "input"}
_WORD_KEYS |= {"query", "question", "answer", "response", "output", "result", "tool_calls"}


def refuse_lost_words(message: Any, known: Collection[str], field: str = "content") -> None:
    """Raises a validation error if a message has no words in `field`, but has some under a key that is not `known`.

    Unknown fields are ignored, so such a message would become an empty turn.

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
    """Whether the value has anything in it that is not empty.

    It looks only as deep as a list of parts or of calls goes, because a Python caller's value might contain itself.
    """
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
    image_url: Any = Field(
        default=None, description="A picture as a data URL, or an object with that as `url`, and a `detail`."
    )
    detail: Any = Field(default=None, description="`low` gives a picture fewer tokens.")
    # Anthropic's API, MCP and transformers each have a picture in another field.
    source: Any = None
    data: Any = None
    image: Any = None
    url: Any = None

    @model_validator(mode="before")
    @classmethod
    def _refuse_lost_text(cls, data: Any) -> Any:
        if isinstance(data, dict) and data.get("type", "text") in _TEXT_PARTS:
            refuse_lost_words(data, (), "text")
        return data

    def said(self) -> str:
        """Returns the words of a text part, and raises InvalidRequest if the part has no field for them."""
        if not self.model_fields_set & {"text", "refusal"}:
            raise InvalidRequest(f"A content part of type {self.type!r} needs its words in `text`.", "messages")
        return self.text or self.refusal

    def picture(self) -> Picture:
        """Returns the picture of a part of that type. One that isn't in the part gets an empty URL."""
        given = self.image_url or self.source or self.image or self.url or {"data": self.data}
        detail = self.detail
        if isinstance(given, dict):
            detail = given.get("detail") or detail
            data = given.get("data")
            given = f"data:image/*;base64,{data}" if isinstance(data, str) else given.get("url")
        if detail not in (None, "auto", "low", "high", "original"):
            raise InvalidRequest("A picture's detail must be auto, low, high or original.", "messages")
        return Picture(given if isinstance(given, str) else "", self.type, low_detail=detail == "low")


class CalledFunction(Body):
    name: str
    arguments: Any = Field("", description="A JSON object, or its text.")

    def for_engine(self) -> dict[str, Any]:
        """Returns the call with its arguments as an object, which is what chat templates take.

        An agent sends back whatever a model wrote, even if that was cut off. Arguments that are no object go under the
        key "unparsed".
        """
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

    @model_validator(mode="before")
    @classmethod
    def _custom_call_as_function(cls, data: Any) -> Any:
        match data:
            case {"type": "custom", "custom": {"name": name, "input": text}}:
                return data | {"function": {"name": name, "arguments": {CUSTOM_ARGUMENT: text}}}
        return data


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
        if not isinstance(data, dict):
            return data
        content = data.get("content")
        if content is None:
            return data
        if data.get("role") in ("tool", "function"):
            return data | {"content": _result_content(content)}
        if isinstance(content, list):
            return data | {"content": _strings_as_parts(content)}
        return data

    def for_engine(self) -> Message:
        """Returns the message as chat templates take it, with its content as one string and its thinking apart."""
        parts = [ContentPart(text=self.content)] if isinstance(self.content, str) else self.content
        role = {"developer": "system", "function": "tool"}.get(self.role, self.role)
        accepted: tuple[str, ...] = _TEXT_PARTS
        if role == "assistant":
            accepted += _THINKING_PARTS
        elif role != "system":
            accepted += _PICTURE_PARTS
        if other := next((part.type for part in parts if part.type not in accepted), None):
            raise InvalidRequest(
                f"A content part of type {other!r:.40} is not supported here. A message may have text, and a user's "
                "or a tool's may have pictures.",
                "messages",
            )
        texts = [
            PICTURE_MARK if part.type in _PICTURE_PARTS else part.said()
            for part in parts
            if part.type not in _THINKING_PARTS
        ]
        text = "\n".join(texts) if role == "tool" else _joined_around_pictures(texts)
        message = self.model_dump(include={"name", "tool_call_id", "reasoning_content"}, exclude_none=True)
        thoughts = [self.reasoning]
        thoughts += [part.thinking or part.reasoning or part.text for part in parts if part.type in _THINKING_PARTS]
        if thinking := "\n".join(thought for thought in thoughts if thought and isinstance(thought, str)):
            message.setdefault("reasoning_content", thinking)
        calls = [EarlierCall(function=self.function_call)] if self.function_call else self.tool_calls
        if calls:
            message["tool_calls"] = [
                {"id": call.id, "type": "function", "function": call.function.for_engine()} for call in calls
            ]
        if pictures := [part.picture() for part in parts if part.type in _PICTURE_PARTS]:
            message["pictures"] = pictures
        return {"role": role, "content": text or self.refusal, **message}


Messages = Annotated[
    ListOf[ChatMessage],
    Field(
        description="The conversation so far, each with a role and content.",
        examples=[[{"role": "user", "content": "What is a bento?"}]],
    ),
]


def user_turn(prompt: str, system_prompt: str | None = None) -> list[Message]:
    """Returns a conversation of one user's message, after the system prompt if there is one."""
    system = [{"role": "system", "content": system_prompt}] if system_prompt else []
    return [*system, {"role": "user", "content": prompt}]


def joined(messages: list[ChatMessage]) -> list[Message]:
    """Returns the messages for the engine, with each run of assistant's messages joined into one turn.

    Some APIs list the thinking, the text and each call of one turn apart.
    """
    turns: list[Message] = []
    for message in map(ChatMessage.for_engine, messages):
        continues_turn = turns and turns[-1]["role"] == message["role"] == "assistant"
        if not continues_turn:
            turns.append(message)
            continue
        for key in ("content", "reasoning_content"):
            if message.get(key):
                turns[-1][key] = "\n".join(filter(None, [turns[-1].get(key), message[key]]))
        if calls := message.get("tool_calls"):
            turns[-1].setdefault("tool_calls", []).extend(calls)
    return turns


def _joined_around_pictures(texts: list[str]) -> str:
    """Joins neighbouring texts with a line break. What goes between a text and a picture is up to the chat template."""
    pieces = []
    for are_pictures, run in groupby(texts, lambda text: text == PICTURE_MARK):
        separator = "" if are_pictures else "\n"
        pieces.append(separator.join(run))
    return "".join(pieces)


def _strings_as_parts(content: list[Any]) -> list[Any]:
    """Makes one text part of each run of bare strings. No limit counts strings, and each part is slow to validate."""
    parts: list[Any] = []
    for kind, run in groupby(content, type):
        if kind is str:
            parts.append({"text": "\n".join(run)})
        else:
            parts.extend(run)
    return parts


def _result_content(result: Any) -> str | list[Any]:
    """Returns a tool's result as text or, if it has pictures, as parts."""
    parts = result if isinstance(result, list) else [result]
    if not any(map(_is_picture, parts)):
        return _result_text(result)
    return [
        {key: part.get(key) for key in _PICTURE_FIELDS} if _is_picture(part) else {"text": _result_text(part)}
        for part in parts
    ]


def _is_picture(part: Any) -> bool:
    """Whether a piece of a tool's result is a picture, and no mere listing of one."""
    return isinstance(part, dict) and part.get("type") in _PICTURE_PARTS and bool(part.keys() & {"image", *_MEDIA_KEYS})


def _result_text(result: Any) -> str:
    """Returns a tool's result as text. A tool may give any JSON, or content parts as an MCP server does."""
    parts = result if isinstance(result, list) else [result]
    texts = list(map(_part_text, parts))
    if all(text is None for text in texts):
        return result if isinstance(result, str) else _as_json(result)
    return "\n".join(_result_text(part) if text is None else text for part, text in zip(parts, texts, strict=True))


def _part_text(part: Any) -> str | None:
    """Returns the text of a content part, or None if the value is not one.

    A file is only mentioned: the model can't read it, and to refuse it would end the agent's loop.
    """
    match part:
        case {"type": kind, "text": str(text)} if kind in _TEXT_PARTS:
            return text
        case {"text": str(text)} if len(part) == 1:
            return text
        case {"type": "resource", "resource": {"text": str(text)}}:
            return text
        case dict() if (document := document_text(part)) is not None:
            return document
        case {"type": "resource", "resource": {"blob": _}}:
            return "[A file was left out.]"
        case {"type": kind} if kind in _MEDIA_PARTS and part.keys() & {kind, *_MEDIA_KEYS}:
            return f"[A part of type {kind} was left out.]"
    return None


def document_text(block: dict[str, Any]) -> str | None:
    """Returns one of Anthropic's text documents or search results as text, under its title and whatever else it has.

    It returns None for any other block.
    """
    match block:
        case {"source": {"type": "text", "data": str(content)}}:
            pass
        case {"source": {"type": "content", "content": content}} | {"type": "search_result", "content": content}:
            content = _result_text(content)
        case _:
            return None
    stated = [key for key in ("title", "source", "context") if block.get(key) and isinstance(block[key], str)]
    heading = "".join(f"{key.capitalize()}: {block[key]}\n" for key in stated)
    return f"{heading}\n{content}" if heading else content


def _as_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)
