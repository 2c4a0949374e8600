"""Counts how many tool questions Granite gets right through Kobento, and through llama-server."""

import json
from collections.abc import Iterator
from itertools import permutations
from pathlib import Path
from typing import Any

import yaml

from benchmarks.loads import Endpoint, user
from benchmarks.models import GRANITE
from benchmarks.race import PAIRS
from benchmarks.report import print_table
from benchmarks.servers import CLIENT, kobento, llama_server

Json = dict[str, Any]
Call = dict[str, Json]  # a function's name, with its arguments


def _questions() -> Iterator[tuple[Json, list[Call]]]:
    """Yields each question as a request, with the right calls."""
    for toolbox in yaml.safe_load(Path(__file__).with_name("tool_questions.yaml").read_bytes()).values():
        tools = [{"type": "function", "function": {"name": name, **rest}} for name, rest in toolbox["tools"].items()]
        for question in toolbox["questions"]:
            earlier = _exchange(*question["after"]) if "after" in question else []
            messages = [*earlier, user(question["ask"])]
            yield {"messages": messages, "tools": tools, "parallel_tool_calls": True}, question["calls"]


def _exchange(question: str, call: Call, result: str) -> list[Json]:
    """Returns the messages of an earlier question that was answered through a call."""
    ((name, arguments),) = call.items()
    made = {"id": "1", "type": "function", "function": {"name": name, "arguments": json.dumps(arguments)}}
    return [
        user(question),
        {"role": "assistant", "content": "", "tool_calls": [made]},
        {"role": "tool", "tool_call_id": "1", "content": result},
        {"role": "assistant", "content": result},
    ]


def _fits(made: Json, right: Call) -> bool:
    """Whether the call that was made is the right one.

    Case doesn't count, nor does an optional argument that the label leaves open.
    """
    if made["name"] not in right:
        return False
    try:
        given = json.loads(made["arguments"].lower())
        wanted = json.loads(json.dumps(right[made["name"]]).lower())
    except ValueError:
        return False
    return isinstance(given, dict) and wanted.items() <= given.items()


def _mistakes(server: Endpoint) -> dict[str, str]:
    """Returns what was answered to each question that was answered wrongly."""
    wrong = {}
    for request, right in _questions():
        url = f"http://127.0.0.1:{server.port}/v1/chat/completions"
        reply = CLIENT.post(url, json=request | {"temperature": 0, "max_tokens": 200})
        message: Json = reply.json()["choices"][0]["message"] if reply.is_success else {"content": reply.text}
        made = [call["function"] for call in message.get("tool_calls") or []]
        fits = len(made) == len(right) and any(all(map(_fits, made, order)) for order in permutations(right))
        if not (reply.is_success and fits):
            wrong[request["messages"][-1]["content"]] = f"{made or message['content']!r:.160}"
    return wrong


def tools(peers: Path) -> None:
    count = len(list(_questions()))
    for kind, (weights,) in PAIRS.items():
        mistakes = {}
        for server in (kobento(GRANITE, weights), llama_server(peers, peers / f"granite-{kind}.gguf", "--jinja")):
            with server as endpoint:
                mistakes[endpoint.name] = _mistakes(endpoint)
        rows: list[list[object]] = [[f"right, of {count}", *(count - len(wrong) for wrong in mistakes.values())]]
        missed_by_any: dict[str, str] = {}
        for wrong in mistakes.values():
            missed_by_any |= wrong
        for question in missed_by_any:
            rows.append([question, *(wrong.get(question, "right") for wrong in mistakes.values())])
        print_table(f"Tool questions to {GRANITE}", ["", *mistakes], rows)
