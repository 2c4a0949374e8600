"""Tools and thinking through the three APIs, with their real SDKs and a model that really calls tools."""

import json
import uuid

import anthropic
import openai
import pytest
from anthropic.types import ErrorResponse, Message, RawMessageStreamEvent
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import BaseModel, TypeAdapter

from benchmarks.models import GRANITE
from kobento import Client
from kobento.engine.jobs import THINKING_CUT_OFF
from kobento.protocol.errors import UnknownResponse
from kobento.protocol.responses.store import ResponseStore
from tests import tiny
from tests.server.process import WITH_FAULTS, Server, settings_file
from tests.support import user

CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
WEATHER = {"name": "get_weather", "description": "Get the current weather in a city.", "parameters": CITY}
TIME = {"name": "get_time", "description": "Get the local time in a city.", "parameters": CITY}
PARIS = "What is the weather in Paris?"
THREE = "What is the weather in Paris, in London and in Tokyo?"
CHAT, RESPONSES, MESSAGES = "/v1/chat/completions", "/v1/responses", "/v1/messages"
both_ways = pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])


class Capital(BaseModel):
    capital: str


@pytest.fixture(scope="module")
def agents(tmp_path_factory):
    """Granite, and a random model that never stops thinking."""
    folder = tmp_path_factory.mktemp("agents")
    thinks = "{% if add_generation_prompt and enable_thinking is not false %}<think>\n{% endif %}"
    thinker = tiny.save(folder / "thinker", words=tiny.tokenizer(tiny.TEMPLATE + thinks))
    models = [
        {"name": "granite", "source": GRANITE, "defaults": {"temperature": 0}},
        {"name": "thinker", "source": str(thinker), "defaults": {"temperature": 0, "ignore_eos": True}},
    ]
    with Server(folder, WITH_FAULTS, KOBENTO_CONFIG=settings_file(folder, models), KOBENTO_API_KEY="key") as running:
        yield running


@pytest.fixture(scope="module")
def gpt(agents):
    return openai.OpenAI(base_url=f"{agents.url}/v1", api_key="key", max_retries=0)


@pytest.fixture(scope="module")
def claude(agents):
    return anthropic.Anthropic(base_url=agents.url, api_key="key", max_retries=0, timeout=180)


def events_of(reply):
    named = [lines.split("\n") for lines in reply.text.strip().split("\n\n")]
    events = [json.loads(data.removeprefix("data: ")) for _, data in named]
    assert [name for name, _ in named] == [f"event: {event['type']}" for event in events]
    return events


def chat_tools(*functions):
    return [{"type": "function", "function": function} for function in functions]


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


def result(content):
    return {"role": "tool", "tool_call_id": "1", "content": content}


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


def test_every_api_has_the_same_prompt_and_can_count_it(agents, gpt, claude):
    call = {"id": "1", "type": "function", "function": {"name": "get_weather", "arguments": '{"city": "Paris"}'}}
    messages = [{"role": "system", "content": "Be brief."}, user(PARIS)]
    messages += [{"role": "assistant", "content": "One moment.", "tool_calls": [call]}, result("Sunny")]
    items = [
        user(PARIS),
        {"type": "reasoning", "summary": []},
        {"role": "assistant", "content": [{"type": "output_text", "text": "One moment."}]},
        {"type": "function_call", "call_id": "1", **call["function"]},
        {"type": "function_call_output", "call_id": "1", "output": [{"type": "input_text", "text": "Sunny"}]},
    ]
    use = {"type": "tool_use", "id": "1", "name": "get_weather", "input": {"city": "Paris"}}
    turns = [user(PARIS), {"role": "assistant", "content": [{"type": "text", "text": "One moment."}, use]}]
    turns.append(user([{"type": "tool_result", "tool_use_id": "1", "content": [{"type": "text", "text": "Sunny"}]}]))
    as_claude = {"model": "granite", "system": "Be brief.", "messages": turns, "tools": CLAUDE_TOOLS}

    chatted = gpt.chat.completions.create(model="granite", messages=messages, tools=chat_tools(WEATHER))
    responded = respond(gpt, items, instructions="Be brief.")
    messaged = claude.messages.create(**as_claude, max_tokens=99)
    assert chatted.choices[0].message.content == responded.output_text == messaged.content[0].text
    assert {
        agents.post("/tokenize", messages=messages, tools=chat_tools(WEATHER)).json()["count"],
        claude.messages.count_tokens(**as_claude).input_tokens,
        responded.usage.input_tokens,
        messaged.usage.input_tokens + messaged.usage.cache_read_input_tokens,
    } == {chatted.usage.prompt_tokens}


def respond(gpt, given, stream=False, **fields):
    fields = {"model": "granite", "input": given, "tools": [{"type": "function", **WEATHER}]} | fields
    if not stream:
        return Response.model_validate(gpt.responses.with_raw_response.create(**fields).http_response.json())
    with gpt.responses.stream(**fields) as events:
        return list(events)[-1].response


@both_ways
@pytest.mark.parametrize("memory", ["previous_response_id", "items", "references"])
def test_a_response_calls_and_uses_the_result(memory, stream, gpt):
    asked = respond(gpt, PARIS, stream)
    (call,) = asked.output
    assert (asked.status, call.name, json.loads(call.arguments)) == ("completed", "get_weather", {"city": "Paris"})
    output = {"type": "function_call_output", "call_id": call.call_id, "output": "21 degrees and sunny"}
    if memory == "previous_response_id":
        answered = respond(gpt, [output], stream, previous_response_id=asked.id)
    else:
        earlier = call.model_dump() if memory == "items" else {"type": "item_reference", "id": call.id}
        answered = respond(gpt, [user(PARIS), earlier, output], stream)
    assert "21" in answered.output_text
    assert "Paris" in answered.output_text
    assert answered.usage.input_tokens_details.cached_tokens > asked.usage.input_tokens - 16


@pytest.mark.parametrize(
    ("fields", "middle", "status"),
    [
        (
            {"input": "Say hello."},
            "content_part.added output_text.delta output_text.done content_part.done",
            "completed",
        ),
        (
            {"input": PARIS, "tools": [{"type": "function", **WEATHER}]},
            "function_call_arguments.delta function_call_arguments.done",
            "completed",
        ),
        (
            {"input": "Hi", "model": "thinker", "max_output_tokens": 20},
            "content_part.added reasoning_text.delta reasoning_text.done content_part.done",
            "incomplete",
        ),
    ],
)
def test_a_responses_events_are_valid_in_order_and_add_up(fields, middle, status, agents):
    raw = events_of(agents.post(RESPONSES, stream=True, **fields))
    events = TypeAdapter(list[ResponseStreamEvent]).validate_python(raw)
    names = ["created", "in_progress", "output_item.added", *middle.split(), "output_item.done", status]
    assert list(dict.fromkeys(event.type for event in events)) == [f"response.{name}" for name in names]
    assert [event.sequence_number for event in events] == list(range(len(events)))
    (item,) = raw[-1]["response"]["output"]
    assert raw[-2]["item"] == item
    assert {event.get("item_id") or event["item"]["id"] for event in raw[2:-1]} == {item["id"]}
    (whole,) = agents.post(RESPONSES, **fields).json()["output"]
    texts = [each.get("arguments") or each["content"][0]["text"] for each in (item, whole)]
    assert texts == ["".join(event.get("delta", "") for event in raw)] * 2


def test_a_response_fits_its_text_format(gpt):
    parsed = gpt.responses.parse(model="granite", input="What is the capital of France?", text_format=Capital)
    assert parsed.output_parsed == Capital(capital="Paris")


def test_instructions_hold_for_one_response_alone(gpt):
    first = respond(gpt, "Hi", tools=[], instructions="Be brief. " * 50, max_output_tokens=1)
    second = respond(gpt, "Hi", tools=[], previous_response_id=first.id, max_output_tokens=1)
    assert second.usage.input_tokens < 100 < first.usage.input_tokens
    assert (second.status, second.incomplete_details.reason) == ("incomplete", "max_output_tokens")


def test_a_response_that_is_not_stored_is_a_clear_404(gpt):
    unstored = respond(gpt, "Hi", tools=[], store=False, max_output_tokens=1)
    with pytest.raises(openai.NotFoundError, match="not stored") as refusal:
        respond(gpt, "And?", previous_response_id=unstored.id)
    assert (refusal.value.code, refusal.value.param) == ("previous_response_not_found", "previous_response_id")


@pytest.mark.parametrize("bound", [{"max_entries": 2}, {"max_bytes": 8}])
def test_the_store_drops_what_has_gone_unused_the_longest(bound):
    store = ResponseStore(**bound)
    store.put("a", b"aaa")
    store.put("b", b"bbb")
    store.get("a", "field")
    store.put("c", b"ccc")
    assert store.get("a", "field") + store.get("c", "field") == b"aaaccc"
    with pytest.raises(UnknownResponse):
        store.get("b", "field")


def test_references_cannot_multiply_a_body(agents):
    item = agents.post(RESPONSES, model="thinker", input="Hi", max_output_tokens=600).json()["output"][0]
    reply = agents.post(RESPONSES, input=[{"id": item["id"]}] * 5000)
    assert (reply.status_code, "past the limit" in reply.text) == (400, True)


@pytest.mark.parametrize(
    ("path", "fields", "named"),
    [
        (RESPONSES, {"tools": [{"type": "web_search"}]}, "web_search"),
        (RESPONSES, {"tool_choice": {"type": "file_search"}}, "file_search"),
        (RESPONSES, {"background": True}, "background"),
        (RESPONSES, {"conversation": "conv_1"}, "conversation"),
        (RESPONSES, {"include": ["message.output_text.logprobs"]}, "logprobs"),
        (RESPONSES, {"max_output_tokens": 0}, "max_output_tokens"),
        (RESPONSES, {"input": []}, "input must"),
        (RESPONSES, {"input": [{"type": "computer_call"}]}, "computer_call"),
        (RESPONSES, {"input": [user([{"type": "input_image", "image_url": "a"}])]}, "input_image"),
        (RESPONSES, {"text": {"format": {"type": "json_schema"}}}, "text.format.schema"),
        (MESSAGES, {"tools": [{"type": "web_search_20250305", "name": "web_search"}]}, "web_search_20250305"),
        (MESSAGES, {"mcp_servers": [{}]}, "mcp_servers"),
        (MESSAGES, {"stop_sequences": ["a"] * 300}, "stop_sequences"),
        (MESSAGES, {"messages": [user([{"type": "image", "source": {}}])]}, "image"),
        (MESSAGES, {"messages": "Hi"}, "messages"),
        (MESSAGES, {"tool_choice": {"type": "tool", "name": "absent"}}, "absent"),
        (CHAT, {"tools": [{"type": "custom", "custom": {"name": "a"}}]}, "custom"),
        (CHAT, {"tools": chat_tools(WEATHER, WEATHER | {"description": "Another."})}, "same name"),
    ],
)
def test_what_cannot_be_answered_is_refused_by_name(path, fields, named, agents):
    reply = agents.post(path, **{"input": "Hi", "messages": [user("Hi")]} | fields)
    assert (reply.status_code, named in reply.json()["error"]["message"]) == (400, True)
    assert reply.json().get("type") == ("error" if path == MESSAGES else None)


CLAUDE_TOOLS = [{"name": WEATHER["name"], "description": WEATHER["description"], "input_schema": CITY}]


def message(claude, messages, stream=False, **fields):
    fields = {"model": "granite", "max_tokens": 99, "messages": messages} | fields
    if not stream:
        return Message.model_validate(claude.messages.create(**fields).to_dict())
    with claude.messages.stream(**fields) as events:
        return events.get_final_message()


@both_ways
def test_a_message_uses_a_tool_and_its_result_and_the_cached_prefix(stream, claude):
    def system():
        header = {"type": "text", "text": f"x-anthropic-billing-header: cch={uuid.uuid4().hex};"}
        return [header, {"type": "text", "text": "Be brief.", "cache_control": {"type": "ephemeral"}}]

    asked = message(claude, [user(PARIS)], stream, tools=CLAUDE_TOOLS, system=system())
    (use,) = asked.content
    assert (asked.stop_reason, use.name, use.input) == ("tool_use", "get_weather", {"city": "Paris"})
    outcome = {"type": "tool_result", "tool_use_id": use.id, "content": "21 degrees and sunny"}
    turns = [user(PARIS), {"role": "assistant", "content": asked.content}, user([outcome])]
    answered = message(claude, turns, stream, tools=CLAUDE_TOOLS, system=system())
    assert (answered.stop_reason, "21" in answered.content[0].text) == ("end_turn", True)
    assert answered.usage.cache_read_input_tokens > asked.usage.input_tokens + asked.usage.cache_read_input_tokens - 16


@both_ways
def test_a_message_goes_on_from_the_assistants_words_to_a_stop_sequence(stream, claude):
    turns = [user("Count from 1 to 9."), {"role": "assistant", "content": "1, 2, 3,"}]
    reply = message(claude, turns, stream, stop_sequences=["never", ", 6"])
    assert (reply.content[0].text, reply.stop_reason, reply.stop_sequence) == (" 4, 5", "stop_sequence", ", 6")


def test_a_message_fits_its_output_format(claude):
    question = [user("What is the capital of France?")]
    parsed = claude.messages.parse(model="granite", max_tokens=99, messages=question, output_format=Capital)
    assert parsed.parsed_output == Capital(capital="Paris")


def test_a_message_leaves_out_a_call_that_was_cut_off(claude):
    reply = message(claude, [user(PARIS)], tools=CLAUDE_TOOLS, tool_choice={"type": "any"}, max_tokens=15)
    assert (reply.stop_reason, reply.content) == ("max_tokens", [])


def test_a_messages_events_are_valid_and_in_order(agents):
    raw = events_of(agents.post(MESSAGES, messages=[user(THREE)], tools=CLAUDE_TOOLS, stream=True))
    events = TypeAdapter(list[RawMessageStreamEvent]).validate_python(raw)
    blocks = [(f"content_block_{stage}", index) for index in range(3) for stage in ("start", "delta", "stop")]
    order = [("message_start", None), *blocks, ("message_delta", None), ("message_stop", None)]
    assert list(dict.fromkeys((event.type, getattr(event, "index", None)) for event in events)) == order


@both_ways
def test_a_message_thinks_only_when_asked(stream, claude):
    fields = {"model": "thinker", "max_tokens": 20}
    thought = message(claude, [user("Hi")], stream, **fields, thinking={"type": "enabled", "budget_tokens": 1024})
    assert [(block.type, bool(block.thinking)) for block in thought.content] == [("thinking", True)]
    turns = [user("Hi"), {"role": "assistant", "content": thought.content}, user("And?")]
    assert [block.type for block in message(claude, turns, stream, **fields).content] == ["text"]


def test_errors_have_anthropics_shape(agents, claude):
    with pytest.raises(anthropic.AuthenticationError) as unknown_key:
        message(claude.with_options(api_key="wrong"), [user("Hi")])
    with pytest.raises(anthropic.NotFoundError) as unknown_model:
        message(claude, [user("Hi")], model="absent")
    with pytest.raises(anthropic.NotFoundError, match="/v1/v1/messages") as unknown_route:
        message(claude.with_options(base_url=f"{agents.url}/v1"), [user("Hi")])
    kinds = [ErrorResponse.model_validate(e.value.body).error.type for e in (unknown_key, unknown_model, unknown_route)]
    assert kinds == ["authentication_error", "not_found_error", "not_found_error"]


def test_a_failure_in_mid_stream_is_raised_by_both_sdks(agents, gpt, claude):
    with pytest.raises(openai.APIError, match="log"):
        respond(gpt, "FAIL", True, model="thinker", tools=[])
    with pytest.raises(anthropic.APIStatusError, match="api_error"):
        message(claude, [user("FAIL")], True, model="thinker")
    raw = events_of(agents.post(RESPONSES, model="thinker", input="FAIL", stream=True))
    events = TypeAdapter(list[ResponseStreamEvent]).validate_python(raw)
    assert [event.type for event in events[-2:]] == ["error", "response.failed"]


def test_routes_with_only_text_show_thinking_that_was_cut_off(agents):
    with Client(agents.url, api_key="key") as client:
        texts = ["".join(client.generate("Hi", model="thinker")), "".join(client.chat([user("Hi")], model="thinker"))]
        apart = client.complete("Hi", model="thinker", max_tokens=128)
    texts.append(agents.post("/api/generate", prompt="Hi", model="thinker").json()["generated_text"])
    assert all(text.endswith(f"\n\n{THINKING_CUT_OFF}") for text in texts)
    assert (apart.text, texts[0].startswith(apart.reasoning.rstrip())) == ("", True)


@pytest.mark.parametrize(
    ("path", "body", "headers"),
    [
        ("/api/generate", {"model": "granite", "prompt": "Hi", "stream": False}, {}),
        ("/api/generate", {"model": "granite", "keep_alive": 0}, {}),
        ("/api/generate", {"model": "granite", "prompt": "Hi"}, {"user-agent": "ollama-python/0.6.1"}),
        ("/api/chat", {"model": "granite", "messages": []}, {}),
        ("/api/tags", None, {}),
        ("/chat/completions", {"messages": []}, {}),
        ("/v1/assistants", None, {}),
    ],
)
def test_a_request_for_another_api_is_pointed_to_v1(path, body, headers, agents):
    reply = agents.http.request("POST" if body else "GET", path, json=body, headers=headers)
    error = reply.json()["error"]
    assert (reply.status_code, "under /v1" in (error if path.startswith("/api") else error["message"])) == (404, True)
