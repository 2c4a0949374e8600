"""This is a chat as the visitor's browser keeps it, and as HTML.

Everything that a model or a visitor wrote is escaped.
"""

import codecs
import re
import unicodedata
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal

import jinja2
from markdown_it import MarkdownIt
from pydantic import BaseModel

from kobento.engine.requests import Message

_FENCED_CODE = re.compile(r"(^ *```.*?(?:\n *```|\Z))", re.MULTILINE | re.DOTALL)
# This preset escapes HTML, and refuses links that run scripts. A picture would be loaded, so it becomes a link.
_MARKDOWN = MarkdownIt("js-default", {"breaks": True}).disable("image")

View = Literal["text", "markdown", "tokens"]


class Settings(BaseModel):
    """These are the settings that an answer began with."""

    system_prompt: str
    options: dict[str, int | float]  # the sliders and the seed


class Answer(BaseModel):
    model: str
    settings: Settings | None = None  # 0.1.0 stored none
    text: str = ""
    thinking: str = ""
    tokens: list[tuple[int, str, float]] = []  # each one's id, its bytes as Latin-1, and its probability
    end: Literal["whole", "length", "full", "stopped", "failed", "interrupted"] = "interrupted"  # until it has another
    speed: str = ""
    details: dict[str, str] = {}  # by title: the prompt, and the request as code. Only the last turn has them.

    def passages(self) -> list[str]:
        """Returns the text cut into prose and fenced code, which alternate, starting with prose."""
        return _FENCED_CODE.split(self.text)

    def markdown(self) -> str:
        """Returns the text as HTML that is safe to show. Its links open in another tab, and name no referrer."""
        html: str = _MARKDOWN.render(self.text)
        return html.replace("<a href=", '<a target="_blank" rel="noreferrer" href=')

    def shown_tokens(self) -> Iterator[tuple[str, float]]:
        """Yields each token's text and probability. The tokens that make one character together are shown as one."""
        decoder = codecs.getincrementaldecoder("utf-8")("replace")
        joint = 1.0  # the probability of all the tokens since the last whole character
        for count, (_, spelling, probability) in enumerate(self.tokens, start=1):
            joint *= probability
            text = decoder.decode(spelling.encode("latin-1"), final=count == len(self.tokens))
            if text or not spelling:
                yield _visible(text), joint
                joint = 1.0


def _visible(token: str) -> str:
    """Returns a token's text with a sign for whatever would take no room, such as a line break."""
    if all(unicodedata.category(character) in ("Mn", "Me") for character in token):
        return f"◌{token}"  # it has only accents, or nothing at all
    signs = {"\n": "↵\n", "\t": "\t"}
    return "".join(signs.get(each) or (each if each.isprintable() else ascii(each)[1:-1]) for each in token)


class Turn(BaseModel):
    key: str = ""  # tells it from a turn that was in its place before
    question: str
    pictures: list[str] = []  # their names; the browser keeps the pictures themselves apart
    answers: list[Answer]  # one, or two side by side

    def without_details(self) -> "Turn":
        """Returns a copy whose answers have no details, because each of those repeats the whole chat before it."""
        answers = [answer.model_copy(update={"details": {}}) for answer in self.answers]
        return self.model_copy(update={"answers": answers})

    def asked(self) -> Message:
        """Returns the question as a Python client would give it, with its pictures as files of their names."""
        if not self.pictures:
            return {"role": "user", "content": self.question}
        parts: list[dict[str, str]] = [{"type": "image", "path": name} for name in self.pictures]
        return {"role": "user", "content": [*parts, {"type": "text", "text": self.question}]}

    def messages(self, model: str) -> list[Message]:
        """Returns the turn as two messages for `model`, with its own answer if it gave one, and else the first."""
        answer = next((answer for answer in self.answers if answer.model == model), self.answers[0])
        return [self.asked(), {"role": "assistant", "content": answer.text}]


_source = Path(__file__).with_suffix(".html").read_text()
html: Any = jinja2.Template(_source, autoescape=True, trim_blocks=True, lstrip_blocks=True).module  # its macros


def rendered(turns: list[Turn], view: View, *, has_last: bool = True) -> list[str]:
    """Returns each turn's HTML. Only the chat's last turn has buttons to retry and continue."""
    last = len(turns) - 1 if has_last else None
    return [html.turn(turn, number, is_last=number == last, view=view) for number, turn in enumerate(turns)]
