"""Finds out how a model sets off its thinking and its tool calls from the rest of its answer."""

from dataclasses import dataclass, replace
from typing import Any

from kobento.engine.structured.call_formats import GEMMA_CALLS, JSON_CALLS, XML_CALLS, CallFormat

REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning")  # in a tokenizer's response_template


@dataclass(frozen=True)
class ResponseFormat:
    """How one model writes its thinking and its tool calls."""

    thinking: tuple[str, str] | None = None  # its opening and closing tags
    calls: CallFormat | None = None
    template: dict[str, Any] | None = None  # for transformers' parser, if the format is none of those that are known

    @property
    def has_calls(self) -> bool:
        return bool(self.calls or "tool_calls" in (self.template or {}).get("fields", ()))

    @property
    def tags(self) -> tuple[str, ...]:
        """Returns every tag of the format. A model with no call format of its own is told to use JSON calls."""
        calls = self.calls or JSON_CALLS
        return *(self.thinking or ()), calls.opening, calls.closing, *calls.inner_tags


_THINK = "<think>", "</think>"
# The first marker that a chat template contains decides its format.
_BY_MARKER = {
    "<|channel>": ResponseFormat(("<|channel>thought\n", "<channel|>"), GEMMA_CALLS),
    "<parameter=": ResponseFormat(_THINK, XML_CALLS),
    "<arg_key>": ResponseFormat(_THINK),  # GLM's calls have the next one's tags, but aren't JSON
    "<tool_call>": ResponseFormat(_THINK, JSON_CALLS),
    "<think>": ResponseFormat(_THINK),
}


def response_format(tokenizer: Any, chat_template: str) -> ResponseFormat:
    """Returns the format whose marker is in the chat template, with what the tokenizer's `response_template` adds."""
    known = next((found for marker, found in _BY_MARKER.items() if marker in chat_template), ResponseFormat())
    template = tokenizer.response_template
    if not template:
        return known
    if not known.calls:
        return replace(known, template=dict(template))
    fields = template.get("fields", {})
    reasoning: Any = next((fields[name] for name in REASONING_FIELDS if name in fields), {})
    tags = reasoning.get("open"), reasoning.get("close")
    return replace(known, thinking=tags) if all(isinstance(tag, str) for tag in tags) else known
