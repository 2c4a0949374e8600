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


def with_calls_as_text(message: Message, gap: str = "") -> Message:
    """`gap` stands between a call and its tags."""
    calls = [json.dumps(call["function"], ensure_ascii=False) for call in message.get("tool_calls", [])]
    texts = [message["content"], *(gap.join([CALL_OPEN, call, CALL_CLOSE]) for call in calls)]
    rest = {key: value for key, value in message.items() if key != "tool_calls"}
    return rest | {"content": "\n".join(filter(None, texts))}


def with_result_as_text(message: Message) -> Message:
    if message["role"] != "tool":
        return message
    return {"role": "user", "content": f"<tool_response>{message['content']}</tool_response>"}
