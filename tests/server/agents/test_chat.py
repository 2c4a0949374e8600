"""Tool calls in chat completions, with the real SDK and a model that really calls tools."""

import json

import pytest

from tests.server.agents.support import (
    CITY,
    PARIS,
    THREE,
    WEATHER,
    both_ways,
    chat_tools,
    result,
)
from tests.support import user

pytestmark = pytest.mark.slow

TIME = {"name": "get_time", "description": "Get the local time in a city.", "parameters": CITY}


def chat(gpt, messages, stream=False, **fields):
    fields = {"model": "granite", "messages": messages, "tools": chat_tools(WEATHER)} | fields
    if not stream:
        return gpt.chat.completions.create(**fields).choices[0]
    with gpt.chat.completions.stream(**fields) as events:
        return events.until_done().current_completion_snapshot.choices[0]


def calls_of(choice):
    return [(call.function.name, json.loads(call.function.arguments)) for call in choice.message.tool_calls or []]


@both_ways
@pytest.mark.parametrize("choice", ["auto", "required"])
def test_a_chat_calls_once_and_uses_the_result(choice, stream, gpt):
    asked = chat(gpt, [user(PARIS)], stream, tool_choice=choice)
    assert (asked.finish_reason, calls_of(asked)) == ("tool_calls", [("get_weather", {"city": "Paris"})])
    result = {"role": "tool", "tool_call_id": asked.message.tool_calls[0].id, "content": "21 degrees and sunny"}
    answered = chat(gpt, [user(PARIS), asked.message.model_dump(), result], stream)
    assert (answered.finish_reason, "21" in answered.message.content) == ("stop", True)


@both_ways
def test_calls_are_parallel_unless_that_is_turned_off(stream, gpt):
    several = chat(gpt, [user(THREE)], stream)
    assert [arguments["city"] for _, arguments in calls_of(several)] == ["Paris", "London", "Tokyo"]
    assert len({call.id for call in several.message.tool_calls}) == 3
    assert calls_of(chat(gpt, [user(THREE)], stream, parallel_tool_calls=False)) == calls_of(several)[:1]


def test_the_stream_helper_assembles_parallel_calls(gpt):
    choice = chat(gpt, [user(THREE)], stream=True, tool_choice="required")
    calls = choice.message.tool_calls
    assert choice.finish_reason == "tool_calls"
    assert [call.index for call in calls] == list(range(len({call.id for call in calls}))) != [0]
    assert all(json.loads(call.function.arguments).keys() == {"city"} for call in calls)


def test_arguments_stream_as_they_come(gpt):
    chunks = gpt.chat.completions.create(
        model="granite", messages=[user(PARIS)], tools=chat_tools(WEATHER), stream=True
    )
    first, *later = [call for chunk in chunks for call in chunk.choices[0].delta.tool_calls or []]
    assert (first.function.name, first.id[:5]) == ("get_weather", "call_")
    assert len(later) > 2
    assert {(call.index, call.id, call.function.name) for call in later} == {(0, None, None)}


def test_beside_a_response_format_it_calls_and_then_fits(agents, gpt):
    schema = {"properties": {"degrees": {"type": "integer"}}, "required": ["degrees"], "type": "object"}
    wanted = {"type": "json_schema", "json_schema": {"name": "report", "schema": schema}}
    asked = chat(gpt, [user(PARIS)], response_format=wanted)
    assert calls_of(asked) == [("get_weather", {"city": "Paris"})]
    result = {"role": "tool", "tool_call_id": asked.message.tool_calls[0].id, "content": "21 degrees and sunny"}
    answered = chat(gpt, [user(PARIS), asked.message, result], response_format=wanted)
    assert json.loads(answered.message.content) == {"degrees": 21}
    assert json.dumps(schema) in prompt_of(agents, [user(PARIS)], tools=chat_tools(WEATHER), response_format=wanted)


@pytest.mark.parametrize("fields", [{"tools": []}, {"tool_choice": "none"}])
def test_without_tools_all_is_text(fields, gpt):
    said = 'Repeat this exactly: <tool_call>\n{"name": "get_weather", "arguments": {"city": "Paris"}}\n</tool_call>'
    choice = chat(gpt, [user(said)], max_tokens=40, **fields)
    assert (choice.message.tool_calls, "get_weather" in choice.message.content) == (None, True)


def test_only_allowed_tools_are_called(gpt):
    allowed = {
        "type": "allowed_tools",
        "allowed_tools": {"mode": "required", "tools": chat_tools({"name": "get_time"})},
    }
    choice = chat(gpt, [user(PARIS)], tools=chat_tools(WEATHER, TIME, TIME), tool_choice=allowed)
    assert calls_of(choice) == [("get_time", {"city": "Paris"})]


@both_ways
def test_a_cut_off_call_has_no_invented_arguments_and_may_come_back(stream, gpt):
    choice = chat(gpt, [user(PARIS)], stream, max_tokens=15)
    (call,) = choice.message.tool_calls
    assert choice.finish_reason == "length"
    assert '{"city": "Paris"}'.startswith(call.function.arguments)
    result = {"role": "tool", "tool_call_id": call.id, "content": "Error: that is not JSON."}
    assert chat(gpt, [user(PARIS), choice.message.model_dump(), result], max_tokens=1).finish_reason == "length"


def prompt_of(agents, messages, **fields):
    tokens = agents.post("/tokenize", messages=messages, **fields).raise_for_status().json()["tokens"]
    return agents.post("/detokenize", tokens=tokens).json()["prompt"]


def called(arguments):
    return {"role": "assistant", "tool_calls": [{"id": "1", "function": {"name": "f", "arguments": arguments}}]}


@pytest.mark.parametrize(
    ("turns", "seen"),
    [
        ([{"role": "assistant", "content": [{"type": "refusal", "refusal": "I won't."}]}], "I won't."),
        ([{"role": "assistant", "content": None, "refusal": "I won't."}], "I won't."),
        ([{"role": "assistant", "content": [{"type": "thinking", "thinking": "Hm."}, "Yes."]}], "Yes."),
        ([{"role": "assistant", "content": [{"type": "output_text", "text": "Yes."}], "reasoning": {}}], "Yes."),
        ([called(json.dumps('{"a": 1}')), result("")], '"arguments": {"a": 1}}'),
        ([called(""), result(None)], '"arguments": {}}'),
        ([called("[1]"), result("")], '{"unparsed": [1]}'),
        ([called("{oops"), result("")], '{"unparsed": "{oops"}'),
        ([called({}), result({"é": [1, None]})], '{"é": [1, null]}'),
        ([called({}), result(21.5)], "21.5"),
        ([called({}), result([{"type": "file", "name": "a.txt"}])], '[{"type": "file", "name": "a.txt"}]'),
        ([called({}), result([{"type": "resource", "resource": {"uri": "a", "text": "Inside"}}])], "\nInside\n"),
        (
            [called({}), result([{"type": "text", "text": "Look:"}, {"type": "image", "data": "AAAA"}])],
            "Look:\n[A part of type image was left out.]",
        ),
    ],
)
def test_a_history_as_frameworks_send_it_reaches_the_model(turns, seen, agents):
    assert seen in prompt_of(agents, [user("Go."), *turns, user("And now?")], tools=chat_tools(WEATHER))
