"""Rewrites a conversation for a template that can't take it as it is. No rewrite loses any text."""

from collections.abc import Iterator
from itertools import groupby, takewhile

from kobento.engine.inputs.chat.tool_prompts import with_calls_as_text, with_result_as_text
from kobento.engine.requests import Message
from kobento.engine.structured.call_formats import JSON_CALLS, CallFormat


def rewrites(messages: list[Message], call_format: CallFormat) -> Iterator[list[Message]]:
    """Yields versions of the conversation, from no change to the most.

    Which ones there are depends only on the roles and on whether there are calls.
    """
    yield messages
    orders = [messages]
    tidy = _tidied(messages, keep_system=True)
    if _roles(tidy) != _roles(messages):
        orders.append(tidy)
        yield tidy
    if any(message["role"] == "tool" or message.get("tool_calls") for message in messages):
        if messages[0]["role"] == "system":  # Mistral's templates drop it when a result comes last
            yield _tidied(messages, keep_system=False)
        written = [[with_calls_as_text(message, call_format) for message in order] for order in orders]
        yield from written
        for order in (*orders, *written):
            yield [with_result_as_text(message) for message in order]
    yield alternating(messages, call_format, keep_system=True)
    yield alternating(messages, call_format, keep_system=False)


def _roles(messages: list[Message]) -> list[str]:
    return [message["role"] for message in messages]


def _tidied(messages: list[Message], *, keep_system: bool) -> list[Message]:
    """Returns the conversation with no system turn but the first, and with no two of the user's in a row.

    A later system message becomes the user's where it stands. Agents send one on every turn, and if those moved to the
    front, no prompt would begin as the one before did. Without `keep_system`, the first becomes the user's too.
    """
    opening = list(takewhile(lambda message: message["role"] == "system", messages)) if keep_system else []
    rest = [message | {"role": "user"} if message["role"] == "system" else message for message in messages]
    return _merged([*opening, *rest[len(opening) :]], roles=("system", "user"))


def _merged(messages: list[Message], roles: tuple[str, ...]) -> list[Message]:
    """Returns the messages with each run that has one of these roles joined into one."""
    merged = []
    for role, run in groupby(messages, key=lambda message: message["role"]):
        turns = list(run)
        if role in roles:
            merged.append(turns[0] | {"content": "\n\n".join(turn["content"] for turn in turns if turn["content"])})
        else:
            merged += turns
    return merged


def alternating(messages: list[Message], call_format: CallFormat = JSON_CALLS, *, keep_system: bool) -> list[Message]:
    """Returns the conversation as at most one system turn, and then user and assistant in turn, user first.

    Without `keep_system`, the system's text opens the user's first turn.
    """
    as_text = [with_calls_as_text(with_result_as_text(message), call_format) for message in messages]
    tidy = _tidied([{"role": turn["role"], "content": turn["content"]} for turn in as_text], keep_system=keep_system)
    system = [turn for turn in tidy if turn["role"] == "system" and turn["content"]]
    dialogue = [{"role": "user", "content": ""}, *(turn for turn in tidy if turn["role"] != "system")]
    return system + _merged(dialogue, roles=("user", "assistant"))


def human_format(messages: list[Message]) -> str:
    """Returns the conversation as lines of "Human:" and "Assistant:", for a model without a chat template."""
    labels = {"system": "{}\n\n", "user": "Human: {}\n", "assistant": "Assistant: {}\n"}
    turns = alternating(messages, keep_system=True)
    return "".join(labels[turn["role"]].format(turn["content"]) for turn in turns) + "Assistant:"
