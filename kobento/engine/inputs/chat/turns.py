"""Rewrites a conversation for a template that can't take it as it is. No rewrite loses any text."""

from collections.abc import Iterator

from kobento.engine.inputs.chat.tool_prompts import with_calls_as_text, with_result_as_text
from kobento.engine.requests import Message


def rewrites(messages: list[Message], call_gap: str) -> Iterator[list[Message]]:
    """Yields versions of the conversation, from no change to the most.

    Which ones there are depends only on the roles and on whether there are calls.
    """
    yield messages
    if any(message["role"] == "tool" or message.get("tool_calls") for message in messages):
        written = [with_calls_as_text(message, call_gap) for message in messages]
        yield written
        yield [with_result_as_text(message) for message in messages]
        yield [with_result_as_text(message) for message in written]
    yield alternating(messages, keep_system=True)
    yield alternating(messages, keep_system=False)


def alternating(messages: list[Message], *, keep_system: bool) -> list[Message]:
    """Returns the conversation as at most one system turn, and then user and assistant in turn, user first.

    Without `keep_system`, the system's text opens the user's first turn.
    """
    system = "\n\n".join(message["content"] for message in messages if message["role"] == "system")
    turns = [("user", [] if keep_system else [system])]
    for message in map(with_calls_as_text, map(with_result_as_text, messages)):
        if message["role"] == "system":
            continue
        last_role, last_texts = turns[-1]
        if message["role"] == last_role:
            last_texts.append(message["content"])
        else:
            turns.append((message["role"], [message["content"]]))
    merged = [{"role": role, "content": "\n\n".join(filter(None, texts))} for role, texts in turns]
    return [{"role": "system", "content": system}, *merged] if keep_system and system else merged


def human_format(messages: list[Message]) -> str:
    """Returns the conversation as lines of "Human:" and "Assistant:", for a model without a chat template."""
    labels = {"system": "{}\n\n", "user": "Human: {}\n", "assistant": "Assistant: {}\n"}
    turns = alternating(messages, keep_system=True)
    return "".join(labels[turn["role"]].format(turn["content"]) for turn in turns) + "Assistant:"
