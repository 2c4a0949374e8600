"""What the page's buttons do."""

import html
import json
import shlex
import time
from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import dataclass
from typing import Any

from kobento.engine.errors import RequestError
from kobento.engine.requests import Message, Request
from kobento.engine.serving.async_engine import AsyncEngine
from kobento.protocol.conversation import user_turn
from kobento.protocol.openai.chat import DEFAULTS, PATH

REFRESH_SECONDS = 0.05  # Gradio's work for an update costs more than a token does


@dataclass
class Update:
    answer: str
    status: str  # the speed, or why there is no answer
    failed: bool = False


class Handlers:
    def __init__(self, engine: AsyncEngine, needs_key: bool) -> None:
        self._engine = engine
        self._needs_key = needs_key

    async def answer(
        self, messages: list[Message], model: str, options: dict[str, Any]
    ) -> AsyncGenerator[Update, None]:
        """Closing this stops the work."""
        text = ""
        shown = 0.0
        try:
            request = Request(messages, model, options, PATH, DEFAULTS, text_only=True)
            with await self._engine.submit(request) as generation:
                async with aclosing(generation.deltas()) as stream:
                    async for deltas in stream:
                        text += "".join(delta.text for delta in deltas)
                        if deltas[-1].finish_reason or time.monotonic() > shown + REFRESH_SECONDS:
                            shown = time.monotonic()
                            yield Update(text, _speed(generation))
        except RequestError as error:
            yield Update(text, str(error), failed=True)

    def snippets(self, url: str, messages: list[Message], model: str, options: dict[str, Any]) -> tuple[str, str]:
        """The same request as curl and as Python."""
        body = json.dumps({"model": model, "messages": messages, **options}, indent=2, ensure_ascii=False)
        key = '  -H "Authorization: Bearer $KOBENTO_API_KEY" \\\n' if self._needs_key else ""
        headers = f"{key}  -H 'Content-Type: application/json'"
        curl = f"curl {shlex.quote(url + PATH)} \\\n{headers} \\\n  -d {shlex.quote(body)}"
        arguments = "".join(f"    {name}={value!r},\n" for name, value in ({"model": model} | options).items())
        python = (
            f"from kobento import Client\n\nmessages = {messages!r}\nfor text in Client({url!r}).chat(\n"
            f'    messages,\n{arguments}):\n    print(text, end="", flush=True)'
        )
        return curl, python


def conversation(history: list[Any], text: str, system_prompt: str) -> list[Message]:
    """The history comes from the browser, so only its text is taken."""
    *system, question = user_turn(text, system_prompt.strip())
    earlier = [
        {"role": "user" if turn["role"] == "user" else "assistant", "content": _text_of(turn)} for turn in history
    ]
    return [*system, *earlier, question]


def bubble(role: str, text: str) -> Message:
    """Gradio's chat renders tags such as <img> even with Markdown off, so text is escaped."""
    return {"role": role, "content": html.escape(text, quote=False)}


def _text_of(turn: dict[str, Any]) -> str:
    content = turn["content"]
    return html.unescape(
        content if isinstance(content, str) else "".join(str(part.get("text", "")) for part in content)
    )


def _speed(generation: Any) -> str:
    tokens = generation.usage.completion_tokens
    seconds = generation.last_token - generation.first_token
    rate = f" · {(tokens - 1) / seconds:,.0f} tokens/s" if seconds > 0 else ""
    return f"{tokens} tokens{rate} · first token in {(generation.first_token - generation.began) * 1e3:,.0f} ms"
