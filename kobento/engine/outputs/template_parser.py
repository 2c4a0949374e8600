"""Parses a format that only the tokenizer's `response_template` describes, through transformers' response parser."""

import json
from typing import Any

from kobento.engine import limits
from kobento.engine.outputs.detokenizer import Detokenizer
from kobento.engine.outputs.parsers import LAYOUT
from kobento.engine.outputs.response_formats import REASONING_FIELDS
from kobento.engine.requests import Delta, ToolCall, Tools
from kobento.engine.structured.guide import Guide


class TemplateParser:
    """Sorts the events of transformers' response parser into thinking, text and tool calls.

    There is no grammar for these calls, so each is sent once it has ended. From a malformed one on, all is text.
    """

    guide: Guide | None = None

    def __init__(self, parser: Any, detokenizer: Detokenizer, tools: Tools | None) -> None:
        self._parser = parser  # None after a malformed call
        self._detokenizer = detokenizer
        self._names = {function["name"] for function in tools.functions} if tools else set()
        self._calls_left = limits.CALLS if tools and tools.parallel else 1
        self._raw_call = ""
        self.in_text = not parser.initial_events or _leads_to_text(parser.initial_events[-1])
        # The whitespace that a part has begun with. It is None once the part has said something.
        self._blank = "" if parser.initial_events else None
        if detokenizer.after and not _is_in_call(parser.initial_events):
            # The parser holds back the end of a continued message, and would decode what follows as a new text.
            # A word flushes the first and prevents the second.
            parser.feed(detokenizer.after)
            self._blank = None

    def add(self, token: int, delta: Delta) -> None:
        if self._parser is None:
            delta.text += self._detokenizer.add(token)
        else:
            self._parse([token], delta)

    def finish(self, delta: Delta) -> None:
        if self._parser is None:
            delta.text += self._detokenizer.flush()
            return
        call_is_cut_off = self._raw_call and delta.finish_reason == "length"
        if not call_is_cut_off:  # the parser would make a whole call of the part that there is
            self._parse(None, delta)

    def _parse(self, tokens: list[int] | None, delta: Delta) -> None:
        """Feeds the parser these tokens, or None at the answer's end, and sorts the events that result."""
        try:
            if tokens:
                events = self._parser.feed(tokens)
            else:
                _, events = self._parser.finalize()
            for event in events:
                self._sort(event, delta)
        except (AttributeError, ValueError, KeyError, TypeError):
            delta.text += self._raw_call
            self._parser = None
            self.in_text = True

    def _sort(self, event: dict[str, Any], delta: Delta) -> None:
        field = event["field"]
        text = event.get("text", "")
        self.in_text = _leads_to_text(event)
        if field == "tool_calls":
            self._raw_call += text
            if event["type"] == "region_close":
                self._send(event["value"] if isinstance(event["value"], list) else [event["value"]], delta)
        elif field in REASONING_FIELDS:
            delta.reasoning += self._without_layout(text)
        else:
            delta.text += self._without_layout(text)
        if event["type"] != "region_chunk" and field != "content":
            self._blank = ""

    def _send(self, parsed: list[dict[str, Any]], delta: Delta) -> None:
        """Adds the calls to `delta`. Raises ValueError unless each names an offered tool and gives it an object."""
        functions = [call.get("function", call) for call in parsed][: self._calls_left]
        for function in functions:
            if function["name"] not in self._names or not isinstance(function.get("arguments", {}), dict):
                raise ValueError("it is no call of a tool that was offered")
        for function in functions:
            arguments = json.dumps(function.get("arguments", {}), ensure_ascii=False)
            delta.tool_calls.append(ToolCall(function["name"], arguments))
        self._raw_call = ""
        self._calls_left -= len(functions)
        if not self._calls_left:
            delta.finish_reason = "stop"

    def _without_layout(self, text: str) -> str:
        """Returns the text without the whitespace that sets its part off. Leading whitespace is held back."""
        if self._blank is None:
            return text
        text = self._blank + text
        if not text.strip():
            self._blank = text
            return ""
        self._blank = None
        return LAYOUT.sub("", text)


def _leads_to_text(event: dict[str, Any]) -> bool:
    """Whether the answer is neither in its thinking nor in a call after this event."""
    return event["type"] == "region_close" or event["field"] not in ("tool_calls", *REASONING_FIELDS)


def _is_in_call(events: list[dict[str, Any]]) -> bool:
    return bool(events) and events[-1]["field"] == "tool_calls" and events[-1]["type"] != "region_close"
