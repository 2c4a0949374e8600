"""This module writes a request from the page as code that gives the same answer."""

import json
import shlex

from kobento.engine.requests import Request
from kobento.protocol.openai.chat import PATH


def snippets(url: str, request: Request, needs_key: bool) -> dict[str, str]:
    """Returns the request as a curl command and as a Python program, by title."""
    fields = {"model": request.model} | request.options
    body = json.dumps({"messages": request.messages} | fields, indent=2, ensure_ascii=False)
    # What can't be seen is escaped, since a browser or a terminal may change it, as with a no-break space.
    body = "".join(each if each.isprintable() or each == "\n" else json.dumps(each)[1:-1] for each in body)
    key = '  -H "Authorization: Bearer $KOBENTO_API_KEY" \\\n' if needs_key else ""
    curl = f"curl {shlex.quote(url + PATH)} \\\n{key}  -H 'Content-Type: application/json' \\\n  -d {shlex.quote(body)}"
    arguments = "".join(f"    {name}={value!r},\n" for name, value in fields.items())
    python = (
        f"from kobento import Client\n\nmessages = {request.messages!r}\nfor text in Client({url!r}).chat(\n"
        f'    messages,\n{arguments}):\n    print(text, end="", flush=True)'
    )
    return {"curl": curl, "Python": python}
