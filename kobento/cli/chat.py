"""This module holds conversations in the terminal: `kobento run` with its own model, `kobento chat` with a server."""

import contextlib
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

from kobento.errors import BadRequestError, IncompleteAnswerError
from kobento.pictures import data_url

Json = dict[str, Any]
Messages = list[Json]
Stream = Callable[[Messages], Iterator[str]]

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def printable(text: str) -> str:
    """Returns the text without control characters, so that no model or server can steer the terminal."""
    return _CONTROL.sub("", text)


def run_model(
    source: str,
    keys: dict[str, Any],
    prompt: str | None,
    images: list[Path],
    system: str | None,
    options: dict[str, Any],
) -> None:
    from kobento.llm import LLM
    from kobento.settings import read_settings

    # They are read first, so that a wrong path is reported before the model takes its time to load.
    pictures = [{"type": "image", "image": data_url(path)} for path in images]
    spec = read_settings().model_called(source, keys)
    with LLM(**asdict(spec)) as llm:
        stream: Stream = partial(llm.stream, **options)
        if prompt is None:
            _converse(llm.name, stream, system, pictures)
        else:
            piped = "" if sys.stdin.isatty() else sys.stdin.read()
            content = "\n\n".join(part for part in (prompt, piped) if part)
            _show(stream([*_opening(system), _question(content, pictures)]))


def talk_to_server(url: str, system: str | None, options: dict[str, Any]) -> None:
    from kobento.client import Client

    with Client(url) as client:
        # The models that may generate text come first.
        cards = sorted(client.list_models(), key=lambda card: card.kind not in (None, "generation"))
        _converse(options["model"] or cards[0].id, partial(client.chat, **options), system)


def _opening(system: str | None) -> Messages:
    return [{"role": "system", "content": system}] if system else []


def _question(text: str, pictures: Sequence[Json]) -> Json:
    return {"role": "user", "content": [*pictures, {"type": "text", "text": text}] if pictures else text}


def _converse(name: str, stream: Stream, system: str | None, pictures: Sequence[Json] = ()) -> None:
    """Reads turns and shows their answers until the user leaves. A turn that fails is left out of the conversation.

    The pictures go with its first turn.
    """
    print(
        f"Talking to {printable(name)}. Ctrl-C stops an answer, /clear starts anew, and /bye leaves.", file=sys.stderr
    )
    with contextlib.suppress(ImportError):
        import readline  # noqa: F401  # gives `input` its line editing and history
    messages = _opening(system)
    while True:
        text = _read()
        if text.strip() == "/bye":
            return
        if text.strip() == "/clear":
            messages = _opening(system)
        elif text.strip():
            is_first = messages == _opening(system)
            asked = [*messages, _question(text, pictures if is_first else ())]
            try:
                answer = _show(stream(asked))
                messages = [*asked, {"role": "assistant", "content": answer}]
            except (BadRequestError, IncompleteAnswerError) as error:
                print(f"Error: {printable(str(error))}", file=sys.stderr)


def _read() -> str:
    """Returns the user's next line. Ctrl-D and Ctrl-C count as /bye."""
    try:
        return input("> " if sys.stdin.isatty() else "")
    except (EOFError, KeyboardInterrupt):
        return "/bye"


def _show(pieces: Iterator[str]) -> str:
    """Prints an answer as it comes, until it ends or the user presses Ctrl-C, and returns what came."""
    answer = ""
    with contextlib.suppress(KeyboardInterrupt):
        for piece in pieces:
            answer += piece
            print(printable(piece), end="", flush=True)
    print()
    return answer
