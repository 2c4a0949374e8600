"""Conversations in the terminal: `kobento run` with a model of its own, and `kobento chat` with a server."""

import contextlib
import re
import sys
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from kobento.errors import BadRequestError, IncompleteAnswerError

Messages = list[dict[str, str]]
Stream = Callable[[Messages], Iterator[str]]

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def printable(text: str) -> str:
    """A model's text, or a server's, must not steer the terminal."""
    return _CONTROL.sub("", text)


def run_model(
    source: str, keys: dict[str, Any], prompt: str | None, system: str | None, options: dict[str, Any]
) -> None:
    from kobento.llm import LLM

    with LLM(source, **keys) as llm:
        stream: Stream = partial(llm.stream, **options)
        if prompt is None:
            _converse(llm.name, stream, system)
        else:
            piped = "" if sys.stdin.isatty() else sys.stdin.read()
            _show(stream([*_opening(system), {"role": "user", "content": "\n\n".join(filter(None, [prompt, piped]))}]))


def talk_to_server(url: str, system: str | None, options: dict[str, Any]) -> None:
    from kobento.client import Client

    with Client(url) as client:
        cards = sorted(client.list_models(), key=lambda card: card.kind not in (None, "generation"))
        _converse(options["model"] or cards[0].id, partial(client.chat, **options), system)


def _opening(system: str | None) -> Messages:
    return [{"role": "system", "content": system}] if system else []


def _converse(name: str, stream: Stream, system: str | None) -> None:
    """A turn that fails is left out of the conversation."""
    print(
        f"Talking to {printable(name)}. Ctrl-C stops an answer, /clear starts anew, and /bye leaves.", file=sys.stderr
    )
    with contextlib.suppress(ImportError):
        import readline  # noqa: F401  # gives `input` its line editing and history
    messages = _opening(system)
    while (text := _read()).strip() != "/bye":
        if text.strip() == "/clear":
            messages = _opening(system)
        elif text.strip():
            asked = [*messages, {"role": "user", "content": text}]
            try:
                messages = [*asked, {"role": "assistant", "content": _show(stream(asked))}]
            except (BadRequestError, IncompleteAnswerError) as error:
                print(f"Error: {printable(str(error))}", file=sys.stderr)


def _read() -> str:
    try:
        return input("> " if sys.stdin.isatty() else "")
    except (EOFError, KeyboardInterrupt):
        return "/bye"


def _show(pieces: Iterator[str]) -> str:
    answer = ""
    with contextlib.suppress(KeyboardInterrupt):
        for piece in pieces:
            answer += piece
            print(printable(piece), end="", flush=True)
    print()
    return answer
