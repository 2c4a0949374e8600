"""This module reads the options of `LLM`: the chat API's fields, and the clients' names for constraints."""

from dataclasses import replace
from typing import Any

from pydantic import ValidationError
from pydantic_core import PydanticSerializationError

from kobento.engine.errors import InvalidRequest
from kobento.engine.requests import Constraint, Options, Request
from kobento.protocol.errors import invalid_body
from kobento.protocol.methods import MethodOptions
from kobento.protocol.openai.chat import ChatCompletionBody
from kobento.replies import Parsed


class _LibraryBody(ChatCompletionBody, MethodOptions):
    def constraints(self) -> list[Constraint]:
        both = ChatCompletionBody.constraints(self) + MethodOptions.constraints(self)
        return list({constraint.field: constraint for constraint in both}.values())  # each has `json_schema`


OPTION_NAMES = sorted(_LibraryBody.model_fields.keys() - {"messages", "stream", "stream_options"})


def validated(shape: type[Parsed], fields: dict[str, Any]) -> Parsed:
    """Returns a Python caller's fields as a `shape`, and raises InvalidRequest if they don't fit it."""
    try:
        body = shape.model_validate(fields)
    except ValidationError as error:
        raise invalid_body(error.errors()) from None
    try:
        body.model_dump_json()
    except PydanticSerializationError:  # JSON from a client can't hold one, but a Python string can
        raise InvalidRequest("The input has a lone surrogate, which is not text.") from None
    return body


def chat_request(messages: Any, options: dict[str, Any], defaults: Options) -> Request:
    body = validated(_LibraryBody, options | {"messages": messages})
    return replace(body.request(), route=None, route_defaults=defaults)


def text_request(text: str, options: dict[str, Any], defaults: Options) -> Request:
    """Returns a request to continue the text as it is, with no chat template."""
    request = chat_request([{"role": "user", "content": text}], options, defaults)  # which also checks the text
    if request.tools or request.template_options or request.continue_final_message:
        raise InvalidRequest("Tools and a chat template's options need a chat, so they can't go with raw=True.", "raw")
    return replace(request, messages=[], prompts=[request.messages[0]["content"]])
