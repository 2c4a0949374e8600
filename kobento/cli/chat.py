"""`kobento chat`: a conversation with a running server."""

import re
import sys

from kobento.client import Client, Options
from kobento.errors import BadRequestError, IncompleteAnswerError, KobentoError

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")  # a model's text must not steer the terminal


def converse(url: str, system_prompt: str | None, options: Options) -> None:
    messages = [{"role": "system", "content": system_prompt}] if system_prompt else []
    try:
        with Client(url) as client:
            name = options.get("model") or client.list_models()[0].id
            print(f"Talking to {_CONTROL.sub('', name)}. Ctrl-C stops an answer, and Ctrl-D leaves.", file=sys.stderr)
            while (text := _read()) is not None:
                if text.strip():
                    messages = _turn(client, messages, text, options)
    except KobentoError as error:
        sys.exit(f"Error: {error}")


def _read() -> str | None:
    try:
        return input("> " if sys.stdin.isatty() else "")
    except (EOFError, KeyboardInterrupt):
        return None


def _turn(client: Client, messages: list[dict[str, str]], text: str, options: Options) -> list[dict[str, str]]:
    """The conversation afterwards. A turn that fails is left out of it."""
    asked = [*messages, {"role": "user", "content": text}]
    answer = ""
    try:
        for piece in client.chat(asked, **options):
            answer += piece
            print(_CONTROL.sub("", piece), end="", flush=True)
    except KeyboardInterrupt:
        pass
    except (BadRequestError, IncompleteAnswerError) as error:
        print(f"Error: {error}", file=sys.stderr)
        return messages
    print()
    return [*asked, {"role": "assistant", "content": answer}]
