"""Parsers sort a choice's tokens into answer text, thinking and tool calls."""

import contextlib
import json
import re
from typing import Any, Protocol

from kobento.engine.outputs.detokenizer import Detokenizer, StopFilter
from kobento.engine.requests import Delta, ToolCall
from kobento.engine.structured.tool_calls import CALL_OPEN, call_head

_REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning")
_LAYOUT = re.compile(r"\A(\s*\n|\s*)")  # the indent of a new line is not layout


class OutputParser(Protocol):
    def add(self, token: int, delta: Delta) -> None: ...

    def finish(self, delta: Delta) -> None: ...


class TextParser:
    def __init__(self, detokenizer: Detokenizer) -> None:
        self._detokenizer = detokenizer

    def add(self, token: int, delta: Delta) -> None:
        delta.text += self._detokenizer.add(token)

    def finish(self, delta: Delta) -> None:
        delta.text += self._detokenizer.flush()


class ToolCallParser:
    """For the calls that Kobento's own grammar writes. A call that the token limit cuts off is dropped."""

    def __init__(self, detokenizer: Detokenizer, required: bool) -> None:
        self._detokenizer = detokenizer
        self._until_tag = StopFilter([CALL_OPEN])
        self._calls: str | None = "" if required else None  # the unread text, once the calls have begun

    def add(self, token: int, delta: Delta) -> None:
        text = self._detokenizer.add(token)
        if self._calls is None:
            delta.text += self._until_tag.add(text)
            self._calls = self._until_tag.rest if self._until_tag.stopped else None
            return
        self._calls += text
        if "}" in text:
            with contextlib.suppress(ValueError):  # it isn't complete yet
                start = self._calls.index("{")
                call, stop = json.JSONDecoder().raw_decode(self._calls, start)
                arguments = self._calls[start + len(call_head(call["name"])) : stop - 1]
                delta.tool_calls.append(ToolCall(call["name"], arguments))
                self._calls = self._calls[stop:]

    def finish(self, delta: Delta) -> None:
        if self._calls is None:
            delta.text += self._until_tag.add(self._detokenizer.flush(), last=True)


class ResponseTemplateParser:
    """For a model's own format, through transformers' response parser. From a malformed call on, all is text."""

    def __init__(self, parser: Any, detokenizer: Detokenizer) -> None:
        self._parser = parser
        self._plain = TextParser(detokenizer)
        self._raw_call = ""
        self._blank = "" if parser.initial_events else None  # what a part has begun with, until it says something
        if detokenizer.after and not _is_in_call(parser.initial_events):
            # The parser holds back the end of a continued message, and would decode what follows as a new text.
            # A word flushes the first and prevents the second.
            parser.feed(detokenizer.after)
            self._blank = None

    def add(self, token: int, delta: Delta) -> None:
        if self._parser is None:
            self._plain.add(token, delta)
        else:
            self._parse([token], delta)

    def finish(self, delta: Delta) -> None:
        if self._parser is None:
            self._plain.finish(delta)
        else:
            self._parse(None, delta)

    def _parse(self, tokens: list[int] | None, delta: Delta) -> None:
        try:
            for event in self._parser.feed(tokens) if tokens else self._parser.finalize()[1]:
                self._sort(event, delta)
        except (ValueError, KeyError, TypeError):
            delta.text += self._raw_call
            self._parser = None

    def _sort(self, event: dict[str, Any], delta: Delta) -> None:
        field = event["field"]
        text = event.get("text", "")
        if field == "tool_calls":
            self._raw_call += text
            if event["type"] == "region_close":
                for call in event["value"] if isinstance(event["value"], list) else [event["value"]]:
                    function = call.get("function", call)
                    arguments = json.dumps(function.get("arguments", {}), ensure_ascii=False)
                    delta.tool_calls.append(ToolCall(str(function["name"]), arguments))
                self._raw_call = ""
        elif field in _REASONING_FIELDS:
            delta.reasoning += self._without_layout(text)
        else:
            delta.text += self._without_layout(text)
        if event["type"] != "region_chunk" and field != "content":
            self._blank = ""

    def _without_layout(self, text: str) -> str:
        if self._blank is None:
            return text
        text = self._blank + text
        self._blank = None if text.strip() else text
        return _LAYOUT.sub("", text) if text.strip() else ""


def _is_in_call(events: list[dict[str, Any]]) -> bool:
    return bool(events) and events[-1]["field"] == "tool_calls" and events[-1]["type"] != "region_close"
