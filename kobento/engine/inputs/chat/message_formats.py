"""Describes the formats in which chat templates read messages. A request's messages come in OpenAI's."""

import hashlib
import itertools
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from kobento.engine.inputs.chat.template_source import TemplateSource
from kobento.engine.requests import PICTURE_MARK, Message

_ROLE_KEYS = ("role", "from", "speaker", "author", "sender")
_TEXT_KEYS = ("content", "value", "text", "message", "utterance")
_ROLE_NAMES = {
    "system": ("system",),
    "user": ("user", "human", "prompter", "customer"),
    "assistant": ("assistant", "gpt", "model", "bot", "chatbot", "ai", "agent"),
    "tool": ("tool", "observation", "ipython"),
}
# The sets of roles whose text a template may want as a list of typed parts, in the order in which they are tried.
_WITH_PARTS = ((), tuple(_ROLE_NAMES), ("user", "assistant"), ("user", "system"), ("user",))
_SHAREGPT_NAMES = {"user": "human", "assistant": "gpt"}
_SHORT_ID_LENGTH = 9
_SYSTEM_FOR_TOOLS: Message = {"role": "system", "content": "You are a helpful assistant."}


@dataclass(frozen=True)
class MessageFormat:
    """Says how a template expects a message. The defaults are OpenAI's, with a call's arguments as an object."""

    roles: dict[str, dict[str, str]] = field(default_factory=lambda: {"role": {}})  # by key, the roles that it renames
    text_key: str = "content"
    with_parts: tuple[str, ...] = ()  # the roles whose text is a list of typed parts
    flat_calls: bool = False  # the name and the arguments are not inside `function`
    json_arguments: bool = False
    short_ids: bool = False  # a call's id is nine letters and digits, as Mistral's templates demand
    named_results: bool = False  # a result has the name of its function, as FunctionGemma's template demands
    tools_in_system: bool = False  # the tools are JSON in the system message, where Phi-4-mini's template looks

    def of(self, messages: list[Message], tools: list[dict[str, Any]] | None) -> list[Message]:
        """Returns the conversation in this format."""
        if self.named_results:
            messages = list(_with_named_results(messages))
        if self.tools_in_system and tools:
            system, *rest = messages if messages[0]["role"] == "system" else [_SYSTEM_FOR_TOOLS, *messages]
            listing = json.dumps([tool["function"] for tool in tools], ensure_ascii=False)
            messages = [system | {"tools": listing}, *rest]
        return [self._message(message) for message in messages]

    def _message(self, message: Message) -> Message:
        role = message["role"]
        text = message["content"]
        content = _typed_parts(text) if role in self.with_parts or PICTURE_MARK in text else text
        formatted = message | {key: names.get(role, role) for key, names in self.roles.items()}
        formatted |= {"content": content, self.text_key: content}
        if message.get("tool_calls"):
            formatted["tool_calls"] = [self._call(call) for call in message["tool_calls"]]
        if self.short_ids and role == "tool":
            formatted["tool_call_id"] = _short_id(message.get("tool_call_id") or "")
        return formatted

    def _call(self, call: dict[str, Any]) -> dict[str, Any]:
        function = call["function"]
        if self.json_arguments:
            function = function | {"arguments": json.dumps(function["arguments"], ensure_ascii=False)}
        formatted = call | {"function": function}
        if self.flat_calls:
            formatted |= function
        if self.short_ids:
            formatted["id"] = _short_id(call.get("id", ""))
        return formatted

    def differences(self) -> list[str]:
        """Returns, in words, how this format differs from OpenAI's."""
        names = {role: name for renamed in self.roles.values() for role, name in renamed.items()}
        differences = [f"the role under `{key}`" for key in self.roles if key != "role"]
        if self.text_key != "content":
            differences.append(f"the text under `{self.text_key}`")
        differences += [f"`{name}` for `{role}`" for role, name in names.items()]
        if self.with_parts:
            differences.append("the text as a list of typed parts")
        if self.flat_calls:
            differences.append("calls without `function`")
        if self.json_arguments:
            differences.append("arguments as a JSON string")
        if self.short_ids:
            differences.append("call ids of nine characters")
        if self.named_results:
            differences.append("a function's name with its result")
        if self.tools_in_system:
            differences.append("the tools in the system message")
        return differences


def _typed_parts(text: str) -> list[dict[str, str]]:
    """Returns a message's content as parts, as transformers' processors give them to a template."""
    parts = []
    for index, words in enumerate(text.split(PICTURE_MARK)):
        if index > 0:
            parts.append({"type": "image"})
        if words or not text:
            parts.append({"type": "text", "text": words})
    return parts


def _short_id(call_id: str) -> str:
    if re.fullmatch(f"[a-zA-Z0-9]{{{_SHORT_ID_LENGTH}}}", call_id):
        return call_id
    return hashlib.sha256(call_id.encode()).hexdigest()[:_SHORT_ID_LENGTH]


def _with_named_results(messages: list[Message]) -> Iterator[Message]:
    """Yields the messages, and gives each result the name from the call with its id, or else from the last call."""
    names: dict[str | None, str] = {}
    last = ""
    for message in messages:
        for call in message.get("tool_calls", ()):
            last = call["function"]["name"]
            names[call.get("id")] = last
        if message["role"] == "tool":
            yield {"name": names.get(message.get("tool_call_id"), last)} | message
        else:
            yield message


def message_formats(source: TemplateSource) -> Iterator[MessageFormat]:
    """Yields the formats that the template may mean, the likeliest first.

    The roles come from its source, since no trial shows that a turn was written under the wrong speaker.
    """
    # Unsloth's mapping renames `['role']` but not `.role`, so one template can read both that and `from`.
    keys = [key for key in _ROLE_KEYS if key in source.keys and (key in ("role", "from") or "role" not in source.keys)]
    roles = {key: _role_names(source, sharegpt=key == "from") for key in keys}
    for text_key in _TEXT_KEYS:
        if text_key in source.keys:
            yield from (MessageFormat(roles, text_key, with_parts) for with_parts in _WITH_PARTS)
    yield MessageFormat()


def variants_for_calls(message_format: MessageFormat) -> list[MessageFormat]:
    """Returns the format with each way in which a message may hold its tool calls, the likeliest first."""
    return [
        replace(message_format, short_ids=short_ids, flat_calls=flat_calls, json_arguments=json_arguments)
        for short_ids, flat_calls, json_arguments in itertools.product((False, True), repeat=3)
    ]


def _role_names(source: TemplateSource, sharegpt: bool) -> dict[str, str]:
    """Returns the template's name for each role that it doesn't call as OpenAI does."""
    spellings = {name.lower(): name for name in sorted(source.compared)}
    preferred = _SHAREGPT_NAMES if sharegpt else {}
    compared: dict[str, str | None] = {}
    for role, known in _ROLE_NAMES.items():
        candidates = (preferred.get(role), *known)
        compared[role] = next((spellings[name] for name in candidates if name in spellings), None)

    # A role that is never compared may be written as it comes, and its name then follows from the others.
    says_openai = compared["user"] == "user" or (not compared["user"] and "assistant" in source.literals)
    fallbacks = {} if says_openai else preferred
    renamed = {}
    for role, compared_name in compared.items():
        name = compared_name or fallbacks.get(role, role)
        if name != role:
            renamed[role] = name
    return renamed
