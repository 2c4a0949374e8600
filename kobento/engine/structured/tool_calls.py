"""Tools for a model whose chat template has none: how they are described, and how calls are written."""

import json
from typing import Any

from kobento.engine.requests import Message

CALL_OPEN, CALL_CLOSE = "<tool_call>", "</tool_call>"


def call_head(name: str) -> str:
    """A call is this, its arguments, and a closing brace."""
    return f'{{"name": {json.dumps(name)}, "arguments": '


def with_descriptions(messages: list[Message], functions: list[dict[str, Any]]) -> list[Message]:
    listing = "\n".join(json.dumps(function, ensure_ascii=False) for function in functions)
    instruction = (
        f"You can call these functions:\n{listing}\n"
        f"To call one, write {CALL_OPEN}{call_head('the name')}{{...}}}}{CALL_CLOSE}. If none helps, just answer."
    )
    if messages[0]["role"] == "system":
        return [{"role": "system", "content": f"{messages[0]['content']}\n\n{instruction}"}, *messages[1:]]
    return [{"role": "system", "content": instruction}, *messages]


def as_plain_turn(message: Message) -> Message:
    """Calls and their results become text."""
    if message["role"] == "tool":
        return {"role": "user", "content": f"<tool_response>{message['content']}</tool_response>"}
    functions = [call["function"] for call in message.get("tool_calls", [])]
    calls = [f"{CALL_OPEN}{json.dumps(function, ensure_ascii=False)}{CALL_CLOSE}" for function in functions]
    return {"role": message["role"], "content": "\n".join(filter(None, [message["content"], *calls]))}
