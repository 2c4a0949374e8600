"""What every API has in common: one prompt, clear refusals, and the report of a failure or of cut-off thinking."""

import json

import anthropic
import openai
import pytest
from openai.types.responses import ResponseStreamEvent
from pydantic import TypeAdapter

from kobento import Client
from kobento.engine.generation.choices import THINKING_CUT_OFF
from tests.server.agents.support import (
    CHAT,
    CLAUDE_TOOLS,
    MESSAGES,
    PARIS,
    RESPONSES,
    WEATHER,
    chat_tools,
    events_of,
    message,
    respond,
    result,
)
from tests.support import user

pytestmark = pytest.mark.slow

SEARCH = {"type": "web_search_20250305", "name": "web_search"}
WITH_A_PICTURE = {"type": "content", "content": [{"type": "text", "text": "A"}, {"type": "image", "source": {}}]}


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


@pytest.mark.parametrize(
    ("path", "fields", "named"),
    [
        (RESPONSES, {"tools": [{"type": "web_search"}], "tool_choice": "required"}, "web_search"),
        (RESPONSES, {"tool_choice": {"type": "file_search"}}, "file_search"),
        (RESPONSES, {"background": True}, "background"),
        (RESPONSES, {"conversation": "conv_1"}, "conversation"),
        (RESPONSES, {"include": ["message.output_text.logprobs"]}, "logprobs"),
        (RESPONSES, {"max_output_tokens": 0}, "max_output_tokens"),
        (RESPONSES, {"input": [], "messages": None}, "input must"),
        (RESPONSES, {"input": [{"type": "computer_call"}]}, "computer_call"),
        (RESPONSES, {"input": [user([{"type": "input_image", "image_url": "a"}])]}, "input_image"),
        (RESPONSES, {"text": {"format": {"type": "json_schema"}}}, "text.format.schema"),
        (MESSAGES, {"tools": [SEARCH], "tool_choice": {"type": "any"}}, "web_search_20250305"),
        (MESSAGES, {"tools": [SEARCH, *CLAUDE_TOOLS], "tool_choice": SEARCH | {"type": "tool"}}, "web_search_20250305"),
        (MESSAGES, {"messages": [user([{"type": "document", "source": WITH_A_PICTURE}])]}, "document"),
        (MESSAGES, {"mcp_servers": [{}]}, "mcp_servers"),
        (MESSAGES, {"stop_sequences": ["a"] * 300}, "stop_sequences"),
        (MESSAGES, {"messages": [user([{"type": "image", "source": {}}])]}, "image"),
        (MESSAGES, {"messages": "Hi"}, "messages"),
        (MESSAGES, {"tool_choice": {"type": "tool", "name": "absent"}}, "absent"),
        (RESPONSES, {"input": None, "instructions": "Be brief."}, "`input`"),
        (RESPONSES, {"input": [{"type": "function_call_output", "call_id": "1", "content": "Sunny"}]}, "`output`"),
        (MESSAGES, {"messages": [user([{"type": "tool_result", "tool_use_id": "1", "text": "Sunny"}])]}, "`content`"),
        (CHAT, {"messages": [user("Hi"), {"role": "tool", "tool_call_id": "1", "output": "Sunny"}]}, "`content`"),
        (MESSAGES, {"messages": [user("Hi"), {"role": "assistant", "tool_calls": [{"id": "1"}]}]}, "tool_calls"),
        (CHAT, {"cache_salt": ""}, "cache_salt"),
        (CHAT, {"tools": [{"type": "Function", "function": WEATHER}]}, "`function`"),
        (CHAT, {"suffix": "a"}, "suffix"),
        (CHAT, {"tools": chat_tools(WEATHER, WEATHER | {"description": "Another."})}, "same name"),
    ],
)
def test_what_cannot_be_answered_is_refused_by_name(path, fields, named, agents):
    reply = agents.post(path, **{"input": "Hi", "messages": [user("Hi")]} | fields)
    assert (reply.status_code, named in reply.json()["error"]["message"]) == (400, True)
    assert reply.json().get("type") == ("error" if path == MESSAGES else None)


@pytest.mark.parametrize("path", [CHAT, RESPONSES, MESSAGES, "/chat", "/complete", "/tokenize"])
@pytest.mark.parametrize(
    ("turns", "named"),
    [
        ([{"role": "user", "text": "Where is Oslo?"}], "`content`"),
        ([{"role": "user"}], "`content`"),
        ([{"role": "user", "content": "", "parts": [{"type": "text", "text": "Where is Oslo?"}]}], "`content`"),
        ([{"role": "system", "Content": "Be brief."}, user("Hi")], "`content`"),
        ([user("Hi"), {"role": "assistant", "message": "Hello"}, user("Well?")], "`content`"),
        ([user([{"type": "text", "content": "Where is Oslo?"}])], "`text`"),
        ([user([{"type": "text", "text": "", "value": "Where is Oslo?"}])], "`text`"),
        ([user([{"image_url": {"url": "data:,"}}])], "`text`"),
    ],
)
def test_words_in_the_wrong_field_are_refused_and_not_dropped(turns, named, path, agents):
    reply = agents.post(path, model="thinker", max_tokens=1, **{"input" if path == RESPONSES else "messages": turns})
    assert (reply.status_code, named in reply.text) == (400, True)


def test_an_empty_answer_or_result_may_be_sent_back(agents):
    echoed = {"role": "assistant", "content": None, "refusal": None, "annotations": [], "model": "granite"}
    echoed |= {"reasoning": "Hm", "reasoning_details": [{"text": "Hm"}], "timestamp": "noon"}
    call = {"id": "1", "function": {"name": "get_weather"}}
    messages = [user("Hi"), echoed, user(""), {"role": "assistant", "tool_calls": [call], "sender": "me"}, result(None)]
    assert agents.post(CHAT, model="granite", messages=messages, max_tokens=1).status_code == 200


CACHED_TOKENS = {
    CHAT: lambda usage: usage["prompt_tokens_details"]["cached_tokens"],
    "/v1/completions": lambda usage: usage["prompt_tokens_details"]["cached_tokens"],
    RESPONSES: lambda usage: usage["input_tokens_details"]["cached_tokens"],
    MESSAGES: lambda usage: usage["cache_read_input_tokens"],
    "/complete": lambda usage: usage["cached_tokens"],
}


@pytest.mark.parametrize("path", CACHED_TOKENS)
def test_prefixes_are_shared_only_within_one_cache_salt(path, agents):
    secret = f"{path} has a secret. " * 8
    asked = {"/v1/completions": {"prompt": secret}, RESPONSES: {"input": secret}}.get(
        path, {"messages": [user(secret)]}
    )

    def is_cached(salt):
        reply = agents.post(path, model="thinker", max_tokens=1, max_output_tokens=1, cache_salt=salt, **asked)
        return CACHED_TOKENS[path](reply.json()["usage"]) > 64

    assert [is_cached(salt) for salt in ("ann", "bob", None, "None")] == [False] * 4
    assert [is_cached(salt) for salt in ("ann", "bob", None)] == [True] * 3


def test_a_model_gives_optional_arguments_that_are_listed_before_a_required_one(gpt):
    properties = {"unit": {"enum": ["celsius", "fahrenheit"]}, "days": {"type": "integer"}, "city": {"type": "string"}}
    parameters = {"type": "object", "properties": properties, "required": ["city"]}
    tools = chat_tools({"name": "get_forecast", "description": "Get the weather forecast.", "parameters": parameters})
    question = user("What is the forecast for Oslo for 3 days, in fahrenheit?")
    (call,) = (
        gpt.chat.completions.create(model="granite", messages=[question], tools=tools).choices[0].message.tool_calls
    )
    assert json.loads(call.function.arguments) == {"city": "Oslo", "days": 3, "unit": "fahrenheit"}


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
