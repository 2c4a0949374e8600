"""The shapes in which chat templates read messages. A request's messages come in OpenAI's."""

import json
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from kobento.engine.inputs.chat.template_source import TemplateSource
from kobento.engine.requests import Message

_ROLE_KEYS = ("role", "from", "speaker", "author", "sender")
_TEXT_KEYS = ("content", "value", "text", "message", "utterance")
_ROLE_NAMES = {
    "system": ("system",),
    "user": ("user", "human", "prompter", "customer"),
    "assistant": ("assistant", "gpt", "model", "bot", "chatbot", "ai", "agent"),
    "tool": ("tool", "observation", "ipython"),
}
_WITH_PARTS = ((), tuple(_ROLE_NAMES), ("user", "assistant"), ("user", "system"), ("user",))
_SHAREGPT_NAMES = {"user": "human", "assistant": "gpt"}


@dataclass(frozen=True)
class MessageFormat:
    """The defaults are OpenAI's, with a call's arguments as an object."""

    roles: dict[str, dict[str, str]] = field(default_factory=lambda: {"role": {}})  # by key, the roles that it renames
    text_key: str = "content"
    with_parts: tuple[str, ...] = ()  # the roles whose text is a list of typed parts
    flat_calls: bool = False  # the name and the arguments are not inside `function`
    json_arguments: bool = False

    def of(self, message: Message) -> Message:
        role, text = message["role"], message["content"]
        content = [{"type": "text", "text": text}] if role in self.with_parts else text
        shaped = message | {key: names.get(role, role) for key, names in self.roles.items()}
        shaped |= {"content": content, self.text_key: content}
        if message.get("tool_calls"):
            shaped["tool_calls"] = [self._call(call) for call in message["tool_calls"]]
        return shaped

    def _call(self, call: dict[str, Any]) -> dict[str, Any]:
        function = call["function"]
        if self.json_arguments:
            function = function | {"arguments": json.dumps(function["arguments"], ensure_ascii=False)}
        return call | {"function": function} | (function if self.flat_calls else {})

    def differences(self) -> list[str]:
        """From OpenAI's, in words."""
        names = {role: name for renamed in self.roles.values() for role, name in renamed.items()}
        return [
            *(f"the role under `{key}`" for key in self.roles if key != "role"),
            *[f"the text under `{self.text_key}`"] * (self.text_key != "content"),
            *(f"`{name}` for `{role}`" for role, name in names.items()),
            *["the text as a list of typed parts"] * bool(self.with_parts),
            *["calls without `function`"] * self.flat_calls,
            *["arguments as a JSON string"] * self.json_arguments,
        ]


def message_formats(source: TemplateSource) -> Iterator[MessageFormat]:
    """Those that the template may mean, the likeliest first.

    The roles come from its source, since no trial shows that a turn was written under the wrong speaker.
    """
    # Unsloth's mapping renames `['role']` but not `.role`, so one template can read both that and `from`.
    keys = [key for key in _ROLE_KEYS if key in source.keys and (key in ("role", "from") or "role" not in source.keys)]
    roles = {key: _role_names(source, sharegpt=key == "from") for key in keys}
    for text_key in _TEXT_KEYS:
        if text_key in source.keys:
            yield from (MessageFormat(roles, text_key, with_parts) for with_parts in _WITH_PARTS)
    yield MessageFormat()


def call_formats_of(shape: MessageFormat) -> list[MessageFormat]:
    return [replace(shape, flat_calls=flat, json_arguments=text) for flat in (False, True) for text in (False, True)]


def _role_names(source: TemplateSource, sharegpt: bool) -> dict[str, str]:
    spellings = {name.lower(): name for name in sorted(source.compared)}
    preferred = _SHAREGPT_NAMES if sharegpt else {}
    names = {
        role: next((spellings[name] for name in (preferred.get(role), *known) if name in spellings), None)
        for role, known in _ROLE_NAMES.items()
    }
    # A role that is never compared may be written as it comes, and its name then follows from the others.
    says_openai = names["user"] == "user" or (not names["user"] and "assistant" in source.literals)
    unnamed = {} if says_openai else preferred
    return {role: name for role in names if (name := names[role] or unnamed.get(role, role)) != role}
