"""This module reads a JSONL file in the formats of TRL, Axolotl, LLaMA-Factory and OpenAI's fine-tuning."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic_core import from_json

from kobento.engine.errors import InvalidRequest, RequestError
from kobento.engine.requests import Message, Request
from kobento.errors import KobentoError
from kobento.protocol.json_body import MAX_BODY_BYTES
from kobento.protocol.json_lines import lines_of
from kobento.protocol.library import chat_request

_FORMATS = "`messages`, `conversations`, `prompt` with `completion` or `chosen`, `instruction` with `output`, or `text`"
_CHAT_KEYS = ("messages", "conversations", "conversation")
_ROLES = {"human": "user", "gpt": "assistant", "model": "assistant", "observation": "tool", "ipython": "tool"}


@dataclass(frozen=True)
class Example:
    """An example is a chat, or else a text of which all but the first `prompt_length` characters are the answer."""

    line: int
    chat: Request | None = None
    text: str = ""
    prompt_length: int = 0
    first_answer: int = 0  # the assistant's turns before this one are part of the prompt


def read_examples(file: Path) -> list[Example]:
    examples = []
    for line, text in lines_of(file):
        try:
            examples.append(_example(line, _columns(text)))
        except RequestError as error:
            raise KobentoError(f"Line {line} of {file} can't be used. {error}") from error
    if not examples:
        raise KobentoError(f"{file} holds no example.")
    return examples


def _columns(line: bytes) -> dict[str, Any]:
    """Returns a line's columns without the null ones, since `datasets` writes null where a row lacks a column."""
    if len(line) > MAX_BODY_BYTES:
        raise InvalidRequest(f"It is longer than the limit of {MAX_BODY_BYTES:,} bytes.")
    if line.lstrip().startswith(b"["):
        raise InvalidRequest("It begins a JSON list. Put one object on each line, as `jq -c '.[]'` does.")
    row = _parsed(line, "It")
    if not isinstance(row, dict):
        raise InvalidRequest("It is no JSON object. The file must have one on each line.")
    return {key: value for key, value in row.items() if value is not None}


def _parsed(text: str | bytes, what: str) -> Any:
    try:
        return from_json(text)
    except ValueError as error:
        raise InvalidRequest(f"{what} is not one whole JSON value ({error}).") from error


def _example(line: int, row: dict[str, Any]) -> Example:
    """Returns the example that a row holds in any of the formats, or raises InvalidRequest."""
    chat = _first_column(row, _CHAT_KEYS)
    answer = _first_column(row, ("completion", "chosen"))
    prompt = row.get("prompt", "")
    if chat is None and "instruction" in row:
        chat = _alpaca_prompt(row)
        answer = row.get("output", row.get("response", answer))
    elif chat is None and isinstance(prompt, str) and isinstance(answer, str):
        return Example(line, text=prompt + answer, prompt_length=len(prompt))
    elif chat is None and answer is None:
        if not isinstance(row.get("text"), str):
            raise InvalidRequest(f"It must have {_FORMATS}.")
        return Example(line, text=row["text"])

    asked = _turns(prompt if chat is None else chat, "user")
    answered = [] if answer is None else _turns(answer, "assistant")
    if any(turn["role"] == "user" for turn in answered[:2]):  # the whole chat, as older preference sets have it
        asked = answered[:-1]
        answered = answered[-1:]
    elif chat is not None and asked and asked[-1]["role"] == "assistant":  # the chat has its own answer
        answered = []
    if row.get("system") and all(turn["role"] != "system" for turn in asked):
        asked.insert(0, {"role": "system", "content": row["system"]})
    options = {"tools": _tools(row.get("tools")), "chat_template_kwargs": row.get("chat_template_kwargs")}
    request = chat_request(asked + answered, options, {})
    if request.pictures:
        raise InvalidRequest("It has a picture, and a check takes only examples of text.")
    if all(turn["role"] != "assistant" for turn in request.messages[1:]):
        raise InvalidRequest("Its chat has no answer of the assistant's.")
    return Example(line, request, first_answer=len(asked) if answered else 1)


def _first_column(row: dict[str, Any], keys: tuple[str, ...]) -> Any:
    """Returns the value of the first of these columns that the row has, or None."""
    return next((row[key] for key in keys if key in row), None)


def _alpaca_prompt(row: dict[str, Any]) -> list[Message]:
    """Returns the turns of a row in Alpaca's format: its history, and then its instruction with any input."""
    history = row.get("history", [])
    if not (isinstance(history, list) and all(isinstance(pair, list) and len(pair) == 2 for pair in history)):
        raise InvalidRequest("Its `history` must be a list of pairs.")
    question = "\n".join(str(row[key]) for key in ("instruction", "input", "context") if row.get(key))
    turns: list[Message] = []
    for asked, answered in history:
        turns.append({"role": "user", "content": asked})
        turns.append({"role": "assistant", "content": answered})
    turns.append({"role": "user", "content": question})
    return turns


def _turns(given: Any, role: str) -> list[Message]:
    """Returns a column's turns. It may hold a list of them, a single one, or a string, which is one turn of `role`."""
    if isinstance(given, str):
        return [{"role": role, "content": given}] if given else []
    listed = given if isinstance(given, list) else [given]
    return [_turn(turn) for turn in listed]


def _turn(turn: Any) -> Message:
    """Returns a turn in OpenAI's shape, from that or ShareGPT's."""
    if not isinstance(turn, dict):
        raise InvalidRequest("Each turn of a chat must be an object.")
    role = str(turn.get("role") or turn.get("from")).lower()
    content = turn.get("value") if turn.get("content") is None else turn["content"]
    if content is None and not (turn.get("tool_calls") or turn.get("function_call")):
        raise InvalidRequest("Each turn of a chat must have its text under `content` or `value`.")
    if role == "function_call" and isinstance(content, str):
        calls = _parsed(content, "A `function_call`")
        listed = calls if isinstance(calls, list) else [calls]
        return {"role": "assistant", "tool_calls": [{"function": call} for call in listed]}
    return turn | {"role": _ROLES.get(role, role), "content": content}


def _tools(given: Any) -> Any:
    """Returns a row's tools as a request takes them. They may be a JSON string, and may lack OpenAI's wrapper."""
    tools = _parsed(given or "[]", "`tools`") if isinstance(given, str) else given
    if not isinstance(tools, list):
        return tools
    return [{"function": tool} if isinstance(tool, dict) and "function" not in tool else tool for tool in tools]
