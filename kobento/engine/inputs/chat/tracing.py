"""Finds out whether all that a conversation says is in its prompt.

A search for the text can't tell. A template may escape or edit it, and a short text is in any prompt by chance. So a
copy of the conversation is rendered too, with a number at both ends of each passage, and the numbers are looked for.
"""

import re
from collections import Counter
from dataclasses import dataclass
from typing import Any

from kobento.engine.inputs.chat.template_source import TemplateSource
from kobento.engine.requests import PICTURE_MARK, Message
from kobento.engine.structured.markers import any_of

_MARK = "80417{:07}936"  # digits come through every escape and change of case
_MARKS = re.compile(r"80417(\d{7})936")
_WORDS = re.compile(r"\\[nrt]|(\w+|\S)")  # an escaped line break or tab is no word
_QUOTED_CHARACTERS = 40  # of a passage, in an error


@dataclass(frozen=True)
class Passage:
    """A passage is a piece of a conversation that must reach the prompt."""

    kind: str
    text: str

    def __str__(self) -> str:
        quoted = self.text[:_QUOTED_CHARACTERS]
        if len(self.text) > _QUOTED_CHARACTERS:
            quoted += "..."
        return f"the {self.kind} {quoted!r}"


class Trace:
    """Marks the passages of one conversation, and then looks for them in its prompt.

    The template may take out the tags and switches that it knows, and an assistant's past thinking.
    """

    def __init__(self, source: TemplateSource) -> None:
        self._thinking_tags = source.thinking_tags
        self._markup = any_of(source.markup | {PICTURE_MARK})
        self._passages: list[Passage] = []

    def mark_messages(self, messages: list[Message], continued: bool = False) -> list[Message]:
        """Returns the messages with their passages marked. The thinking of one that is continued is not yet past."""
        last = len(messages) - 1
        return [self._mark_message(message, continued and index == last) for index, message in enumerate(messages)]

    def mark_tools(self, tools: list[dict[str, Any]]) -> list[dict[str, Any]]:
        """Returns the tools with their names marked."""
        names = [self._mark(tool["function"]["name"], "tool") for tool in tools]
        return [tool | {"function": tool["function"] | {"name": name}} for tool, name in zip(tools, names, strict=True)]

    def lost(self, prompt: str, marked_prompt: str) -> Passage | None:
        """Returns the first passage that is not all in the prompt, or None."""
        if _MARKS.sub("", marked_prompt).split() != _MARKS.sub("", prompt).split():
            return self._lost_words(prompt)
        found = set(map(int, _MARKS.findall(marked_prompt)))
        for index, passage in enumerate(self._passages):
            if 2 * index not in found or 2 * index + 1 not in found:  # the numbers at its start and at its end
                return passage
        return None

    def _lost_words(self, prompt: str) -> Passage | None:
        """Returns the first passage whose words are not all in the prompt, or None.

        This is for a template that the marks sway, such as one that measures a text.
        """
        unclaimed = Counter(_words(prompt))
        for passage in self._passages:
            words = _words(passage.text)
            unclaimed.subtract(words)
            if any(unclaimed[word] < 0 for word in words) and passage.text not in prompt:
                return passage
        return None

    def _mark_message(self, message: Message, continued: bool) -> Message:
        role = message["role"]
        text = message["content"]
        tags = self._thinking_tags if role == "assistant" and not continued else ()
        answer_start = max((text.rindex(tag) + len(tag) for tag in tags if tag in text), default=0)
        kind = "tool result" if role == "tool" else f"{role} message"
        marked = message | {"content": text[:answer_start] + self._mark_text(text[answer_start:], kind)}
        if calls := message.get("tool_calls"):
            marked["tool_calls"] = [call | {"function": self._mark_call(call["function"])} for call in calls]
        return marked

    def _mark_call(self, function: dict[str, Any]) -> dict[str, Any]:
        name = self._mark(function["name"], "tool call")
        arguments = function["arguments"]
        if isinstance(arguments, dict):
            texts = {key: value for key, value in arguments.items() if isinstance(value, str)}
            arguments = arguments | {key: self._mark_text(text, "tool argument") for key, text in texts.items()}
        return {"name": name, "arguments": arguments}

    def _mark_text(self, text: str, kind: str) -> str:
        """Returns the text with each passage between the template's tags and switches marked."""
        pieces = self._markup.split(text)  # the odd ones are the markup
        pieces[::2] = [self._mark(piece, kind) for piece in pieces[::2]]
        return "".join(pieces)

    def _mark(self, text: str, kind: str) -> str:
        """Records a passage, and returns it between two numbers. Whitespace stays outside, where it can be trimmed."""
        said = text.strip()
        if not said:
            return text
        number = 2 * len(self._passages)
        self._passages.append(Passage(kind, said))
        return text.replace(said, _MARK.format(number) + said + _MARK.format(number + 1), 1)


def _words(text: str) -> list[str]:
    return list(filter(None, _WORDS.findall(text.casefold())))
