"""Sorts a choice's tokens into thinking, text and tool calls, which come in that order."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from kobento.engine.outputs.detokenizer import Detokenizer
from kobento.engine.requests import Delta, ToolCall
from kobento.engine.stop_filter import StopFilter
from kobento.engine.structured.call_formats import CallFormat
from kobento.engine.structured.grammar import Thinking
from kobento.engine.structured.guide import Guide
from kobento.engine.structured.markers import FLAG, Markers
from kobento.engine.structured.schemas import Schema

# The whitespace that only sets a part of an answer off from the one before. The indent of a new line is not layout.
LAYOUT = re.compile(r"\A(\s*\n|\s*)")
_LONGEST_GAP = 16  # characters of whitespace between two calls
_GAP = re.compile(r"\A[\s;]*")  # Llama puts a semicolon between two calls


class OutputParser(Protocol):
    """A parser of one choice's tokens, which writes what they say into deltas."""

    guide: Guide | None  # what the next token must fit

    @property
    def in_text(self) -> bool:
        """Whether the answer is neither in its thinking nor in a call."""

    def add(self, token: int, delta: Delta) -> None:
        """Adds what the token says to `delta`, and sets its `finish_reason` if the answer can't go on."""

    def finish(self, delta: Delta) -> None:
        """Adds what was held back to `delta`, once the answer has ended."""


@dataclass(frozen=True)
class Calls:
    """The tool calls that an answer may make."""

    format: CallFormat
    openings: dict[str, str]  # each flagged text that opens a call, with as much of the head as it stands for
    guide: Guide  # of one call, after its opening tag
    schemas: dict[str, Schema]  # of the arguments, by the function's name
    max_calls: int


@dataclass(frozen=True)
class AnswerPlan:
    """The parts that an answer may have, and their grammars. All the choices of a request share one plan."""

    markers: Markers
    guide: Guide | None = None  # from the first token to the end, or to the first call
    thinking: Thinking | None = None
    calls: Calls | None = None
    after_thinking: bool = False  # whether the prompt ends with the tag that closes thinking


class KnownFormatParser:
    """Kobento's own parser, for the tags and call formats that it knows. It also follows the answer's grammars.

    It is a state machine. Each state is a method that reads the next piece of text.
    """

    def __init__(self, plan: AnswerPlan, detokenizer: Detokenizer) -> None:
        self.guide = plan.guide and plan.guide.copy()
        self._plan = plan
        self._detokenizer = detokenizer
        self._call_openings = plan.calls.openings if plan.calls else {}
        self._thinking_opening = plan.markers.flagged(plan.thinking.opening) if plan.thinking else ""
        self._drops_layout = plan.after_thinking
        self._calls_made = 0
        self._call: _CallReader | None = None
        self._held = ""
        # The method is unbound, so that no cycle keeps a request's grammars in memory after it has ended.
        self._state: Callable[[KnownFormatParser, str, Delta, bool], None] = KnownFormatParser._between_parts
        if plan.thinking and plan.thinking.begun:
            self._begin_thinking()
        elif not (plan.thinking or plan.calls or plan.after_thinking):
            self._begin_text()

    @property
    def in_text(self) -> bool:
        return self._state not in (KnownFormatParser._thinking, KnownFormatParser._in_call)

    def add(self, token: int, delta: Delta) -> None:
        if self.guide:
            self.guide.accept(token)
        text = self._detokenizer.add(token)
        if (self._plan.thinking or self._plan.calls) and (tag := self._plan.markers.texts.get(token)):
            text = text.removesuffix(tag) + FLAG + tag
        if self._calls_made and not self._call and not text:
            # After a call, a token without text ends the answer. The tag that asks for a tool's result is one.
            delta.finish_reason = "stop"
            return
        self._read(text, delta, last=False)
        if self.guide and self.guide.finished:
            self._end_guided_part(delta)
        delta.in_call = self._call is not None

    def finish(self, delta: Delta) -> None:
        self._read(self._detokenizer.flush(), delta, last=True)
        delta.in_call = bool(self._call and self._call.name)

    def _read(self, text: str, delta: Delta, last: bool) -> None:
        """Hands the text to the current state. `last` says that no more will come."""
        self._state(self, text, delta, last)

    def _in_call(self, text: str, delta: Delta, last: bool) -> None:
        assert self._call
        self._call.read(text, delta, last)

    def _end_guided_part(self, delta: Delta) -> None:
        """Ends the answer at the end of its grammar, unless that was a call's and another call may follow."""
        if not self._call:
            delta.finish_reason = "stop"
            return
        assert self._plan.calls
        list_goes_on = self._call.is_followed
        self._calls_made += 1
        self._call = None
        self.guide = None
        self._state = KnownFormatParser._between_parts
        if self._calls_made >= self._plan.calls.max_calls:
            delta.finish_reason = "stop"
        elif list_goes_on:
            self._try_to_begin_call("", "", delta)

    def _between_parts(self, text: str, delta: Delta, last: bool) -> None:
        """Holds text back until it shows whether thinking, a call or plain text comes next.

        After a call, anything but another call ends the answer: a small model would go on to invent the result.
        """
        self._held += text
        start = _GAP.sub("", self._held) if self._calls_made else self._held.lstrip()
        thinking_opening = "" if self._calls_made else self._thinking_opening
        openings = [tag for tag in (*self._call_openings, thinking_opening) if tag]
        found = next((tag for tag in openings if start.startswith(tag)), None)
        undecided = not (found or last) and (not start or any(tag.startswith(start) for tag in openings))
        gap_is_too_long = self._calls_made and len(self._held) - len(start) > _LONGEST_GAP
        if undecided and not gap_is_too_long:
            return
        held = self._held
        self._held = ""
        if found == self._thinking_opening:
            self._begin_thinking()
            self._read(start.removeprefix(found), delta, last)
        elif found and self._try_to_begin_call(found, start.removeprefix(found), delta):
            return
        elif self._calls_made:
            delta.finish_reason = delta.finish_reason or "stop"
        else:
            self._begin_text()
            self._read(LAYOUT.sub("", held) if self._drops_layout else held, delta, last)

    def _begin_thinking(self) -> None:
        assert self._plan.thinking
        self._until_tag = StopFilter([self._plan.markers.flagged(self._plan.thinking.closing)])
        self._drops_layout = True
        self._state = KnownFormatParser._thinking

    def _thinking(self, text: str, delta: Delta, last: bool) -> None:
        thought = self._until_tag.add(text, last=last).replace(FLAG, "")
        delta.reasoning += thought.lstrip() if self._drops_layout else thought
        if thought.strip():
            self._drops_layout = False
        if self._until_tag.found:
            self._drops_layout = True
            self._state = KnownFormatParser._between_parts
            self._read(self._until_tag.rest, delta, last)

    def _begin_text(self) -> None:
        self._until_tag = StopFilter(self._call_openings)
        may_call = self._call_openings and not self.guide
        self._state = KnownFormatParser._text_before_calls if may_call else KnownFormatParser._text

    def _text(self, text: str, delta: Delta, last: bool) -> None:
        delta.text += text.replace(FLAG, "")

    def _text_before_calls(self, text: str, delta: Delta, last: bool) -> None:
        """Passes text on until a call opens. Whitespace before a call is layout, so it is held back."""
        text = self._held + self._until_tag.add(text, last=last)
        said = text if last else text.rstrip()
        self._held = text[len(said) :]
        self._text(said, delta, last)
        tag = self._until_tag.found
        rest = self._until_tag.rest
        if tag and not self._try_to_begin_call(tag, rest, delta):
            self._text(self._held + tag, delta, last)
            self._held = ""
            self._begin_text()
            self._read(rest, delta, last)

    def _try_to_begin_call(self, opening: str, rest: str, delta: Delta) -> bool:
        """Begins a call after its opening tag, and returns whether it could.

        `rest` is what the tag's last token went on with. If no call starts in that way, the tag is only text.
        """
        assert self._plan.calls
        guide = self._plan.calls.guide.copy()
        rest = self._call_openings.get(opening, "") + rest
        if rest and not guide.try_accept(rest):
            return False
        self.guide = guide
        self._held = ""
        self._call = _CallReader(self._plan.calls)
        self._state = KnownFormatParser._in_call
        self._read(rest, delta, last=False)
        return True


class _CallReader:
    """Turns the text of one call, as it comes, into the function's name and pieces of JSON arguments."""

    def __init__(self, calls: Calls) -> None:
        self.name = ""
        self._calls = calls
        self._text = ""  # once the name is known, what follows the head
        self._sent = 0  # how many characters of the arguments have been given out

    @property
    def is_followed(self) -> bool:
        """Whether the call, once it has ended, has the comma that leads to the next in its list."""
        return self._calls.format.is_list and self._text.endswith(",")

    def read(self, text: str, delta: Delta, last: bool) -> None:
        if last:  # all that a flush can give is part of a character
            return
        call_format = self._calls.format
        self._text += text.replace(FLAG, "")
        is_new = not self.name
        if is_new:
            start = self._text.lstrip()
            if call_format.is_list:
                start = start.removeprefix("[")
            self.name = next((name for name in self._calls.schemas if start.startswith(call_format.head(name))), "")
            if not self.name:
                return
            self._text = start.removeprefix(call_format.head(self.name))
        arguments = call_format.arguments(self._text, self._calls.schemas[self.name])
        unsent = arguments[self._sent :]
        if is_new or unsent:
            delta.tool_calls.append(ToolCall(self.name if is_new else "", unsent))
            self._sent = len(arguments)
