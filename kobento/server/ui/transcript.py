"""This is a chat as the visitor's browser keeps it, and as HTML.

Everything that a model or a visitor wrote is escaped.
"""

import codecs
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal

import jinja2
from pydantic import BaseModel

from kobento.engine.requests import Message

_FENCED_CODE = re.compile(r"(^ *```.*?(?:\n *```|\Z))", re.MULTILINE | re.DOTALL)


class Answer(BaseModel):
    model: str
    text: str = ""
    thinking: str = ""
    tokens: list[tuple[int, str, float]] = []  # each one's id, its bytes as Latin-1, and its probability
    end: Literal["whole", "length", "stopped", "failed", "interrupted"] = "interrupted"  # until it has another
    speed: str = ""
    details: dict[str, str] = {}  # by title: the prompt, and the request as code. Only the last turn has them.

    def passages(self) -> list[str]:
        """Returns the text cut into prose and fenced code, which alternate, starting with prose."""
        return _FENCED_CODE.split(self.text)

    def shown_tokens(self) -> Iterator[tuple[str, float]]:
        """Yields each token's text and probability. The tokens that make one character together are shown as one."""
        decoder = codecs.getincrementaldecoder("utf-8")("replace")
        joint = 1.0  # the probability of all the tokens since the last whole character
        for _, spelling, probability in self.tokens:
            joint *= probability
            if text := decoder.decode(spelling.encode("latin-1")):
                yield text, joint
                joint = 1.0


class Turn(BaseModel):
    question: str
    answers: list[Answer]  # one, or two side by side

    def drop_details(self) -> None:
        """Empties the answers' details, because each repeats the whole chat before it."""
        for answer in self.answers:
            answer.details = {}

    def messages(self, model: str) -> list[Message]:
        """Returns the turn as two messages for `model`, with its own answer if it gave one, and else the first."""
        answer = next((answer for answer in self.answers if answer.model == model), self.answers[0])
        return [{"role": "user", "content": self.question}, {"role": "assistant", "content": answer.text}]


_source = Path(__file__).with_suffix(".html").read_text()
html: Any = jinja2.Template(_source, autoescape=True, trim_blocks=True, lstrip_blocks=True).module  # its macros
