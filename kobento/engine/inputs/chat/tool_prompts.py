"""Writes what a prompt says about tools, where the chat template doesn't."""

import json
from typing import Any

from kobento.engine.requests import Constraint, Message
from kobento.engine.structured.call_formats import JSON_CALLS, CallFormat

_OPENING = JSON_CALLS.opening
_CLOSING = JSON_CALLS.closing
_FORMS = {"json": "be JSON that fits this schema", "regex": "match this regex", "choice": "be one of these"}


def with_descriptions(messages: list[Message], functions: list[dict[str, Any]]) -> list[Message]:
    """Returns the messages with a system instruction that lists the functions, and says how to call one."""
    listing = "\n".join(json.dumps(function, ensure_ascii=False) for function in functions)
    return _with_instruction(
        messages,
        f"You can call these functions:\n{listing}\n"
        f"To call one, write {_OPENING}{JSON_CALLS.head('the name')}{{...}}}}{_CLOSING}. If none helps, just answer.",
    )


def with_answer_form(messages: list[Message], constraint: Constraint) -> list[Message]:
    """Returns the messages with a system instruction that says what the final answer must fit.

    Without it, a model that wants to answer in prose, and may not, would call a tool again and again.
    """
    form = constraint.value if constraint.kind == "regex" else json.dumps(constraint.value, ensure_ascii=False)
    instruction = f"Your final answer, after any tool calls, must {_FORMS[constraint.kind]}: {form}"
    return _with_instruction(messages, instruction)


def _with_instruction(messages: list[Message], instruction: str) -> list[Message]:
    if messages[0]["role"] == "system":
        return [{"role": "system", "content": f"{messages[0]['content']}\n\n{instruction}"}, *messages[1:]]
    return [{"role": "system", "content": instruction}, *messages]


def with_calls_as_text(message: Message, call_format: CallFormat = JSON_CALLS) -> Message:
    """Returns the message with its tool calls written into its text, in this format."""
    calls = [call["function"] for call in message.get("tool_calls", [])]
    texts = [message["content"], call_format.written(calls) if calls else ""]
    rest = {key: value for key, value in message.items() if key != "tool_calls"}
    return rest | {"content": "\n".join(filter(None, texts))}


def with_result_as_text(message: Message) -> Message:
    """Returns a tool's result as a user's message, and any other message as it is."""
    if message["role"] != "tool":
        return message
    return {"role": "user", "content": f"<tool_response>{message['content']}</tool_response>"}
