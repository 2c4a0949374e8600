"""Finds out how a model sets off its thinking and its tool calls from the rest of its answer."""

from dataclasses import dataclass, replace
from typing import Any

from kobento.engine.structured.call_formats import (
    FUNCTION_GEMMA_CALLS,
    GEMMA_CALLS,
    JSON_CALLS,
    XML_CALLS,
    BareJsonCalls,
    CallFormat,
    JsonListCalls,
    MistralCalls,
)
from kobento.engine.structured.python_calls import PythonCalls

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
    "<start_function_call>": ResponseFormat(None, FUNCTION_GEMMA_CALLS),
    "<parameter=": ResponseFormat(_THINK, XML_CALLS),
    "<arg_key>": ResponseFormat(_THINK),  # GLM's calls have the next one's tags, but aren't JSON
    "<tool_call>": ResponseFormat(_THINK, JSON_CALLS),
    "<|tool_call_start|>": ResponseFormat(_THINK, PythonCalls()),
    "<|tool_list_start|>": ResponseFormat(_THINK, PythonCalls()),  # LFM2's templates list tools, and write no calls
    "List of tools: [": ResponseFormat(_THINK, PythonCalls()),  # and so do some of LFM2.5's
    "[ARGS]": ResponseFormat(("[THINK]", "[/THINK]"), MistralCalls()),
    "[TOOL_CALLS]": ResponseFormat(None, JsonListCalls("[TOOL_CALLS]", "")),
    "<|/tool|>": ResponseFormat(_THINK, JsonListCalls("<|tool_call|>", "<|/tool_call|>")),  # Phi-4-mini
    '"parameters": dictionary of argument name': ResponseFormat(_THINK, BareJsonCalls()),  # Llama 3.1 to 3.3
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
