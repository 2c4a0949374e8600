"""This module writes a request from the page as code that gives the same answer."""

import json
import shlex
from typing import Any

from kobento.engine.requests import Message, Request
from kobento.protocol.openai.chat import PATH


def snippets(url: str, request: Request, needs_key: bool) -> dict[str, str]:
    """Returns the request as a curl command and as a Python program, by title.

    Its pictures are files, which only the program can name.
    """
    fields = {"model": request.model} | request.options
    has_pictures = any(isinstance(message["content"], list) for message in request.messages)
    python = _python(url, request.messages, fields, has_pictures)
    if has_pictures:
        return {"Python": python}
    return {"curl": _curl(url, {"messages": request.messages} | fields, needs_key), "Python": python}


def _curl(url: str, fields: dict[str, Any], needs_key: bool) -> str:
    body = json.dumps(fields, indent=2, ensure_ascii=False)
    # What can't be seen is escaped, since a browser or a terminal may change it, as with a no-break space.
    body = "".join(each if each.isprintable() or each == "\n" else json.dumps(each)[1:-1] for each in body)
    key = '  -H "Authorization: Bearer $KOBENTO_API_KEY" \\\n' if needs_key else ""
    return f"curl {shlex.quote(url + PATH)} \\\n{key}  -H 'Content-Type: application/json' \\\n  -d {shlex.quote(body)}"


def _python(url: str, messages: list[Message], fields: dict[str, Any], has_pictures: bool) -> str:
    opening = "from kobento import Client\n\n"
    if has_pictures:
        opening = f"from pathlib import Path\n\n{opening}# A click on a picture in the chat saves it under its name.\n"
    arguments = "".join(f"    {name}={value!r},\n" for name, value in fields.items())
    return (
        f"{opening}messages = {list(map(_with_paths, messages))!r}\nfor text in Client({url!r}).chat(\n"
        f'    messages,\n{arguments}):\n    print(text, end="", flush=True)'
    )


class _Path(str):
    """This is a file's name, which is written as Python's `Path` of it."""

    def __repr__(self) -> str:
        return f"Path({str(self)!r})"


def _with_paths(message: Message) -> Message:
    if isinstance(message["content"], str):
        return message
    parts = [part | {"path": _Path(part["path"])} if "path" in part else part for part in message["content"]]
    return message | {"content": parts}
