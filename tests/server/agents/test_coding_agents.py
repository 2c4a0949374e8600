"""What Codex, Claude Code and editors send beyond plain functions, with a model that really answers it."""

import json
import re

import pytest
from anthropic.types import ModelInfo
from openai.types.chat import ChatCompletion
from openai.types.responses import ResponseStreamEvent
from pydantic import TypeAdapter

from tests.server.agents.support import (
    CHAT,
    CLAUDE_TOOLS,
    MESSAGES,
    PARIS,
    RESPONSES,
    WEATHER,
    Capital,
    both_ways,
    chat_tools,
    events_of,
    message,
    respond,
    result,
)
from tests.server.documented import assert_documented
from tests.server.process import until
from tests.support import user

pytestmark = pytest.mark.slow

FUNCTION = {"type": "function", **WEATHER}
NAMESPACE = {"type": "namespace", "name": "sky", "description": "Forecasts.", "tools": [FUNCTION]}
SHELL = {"name": "shell", "description": "Runs a shell command."}
COMMAND = {"syntax": "regex", "definition": 'echo "é🦩"\\nls -[al]'}
BEFORE, AFTER = "def", "(n):\n    return 1 if n < 2 else n * factorial(n - 1)\n"


def data_of(reply):
    return [json.loads(line[6:]) for line in reply.text.splitlines() if line.startswith("data: {")]


@both_ways
def test_a_namespaces_function_is_called_under_its_own_name(stream, gpt):
    tools = [NAMESPACE, {"type": "web_search"}]
    asked = respond(gpt, PARIS, stream, tools=tools)
    (call,) = asked.output
    assert (call.namespace, call.name, json.loads(call.arguments)) == ("sky", "get_weather", {"city": "Paris"})
    output = {"type": "function_call_output", "call_id": call.call_id, "output": "21 degrees and sunny"}
    answered = respond(gpt, [output], stream, tools=tools, previous_response_id=asked.id)
    assert "21" in answered.output_text
    assert answered.usage.input_tokens_details.cached_tokens > asked.usage.total_tokens - 16  # the call is as written


def test_an_item_may_bring_the_tools(gpt):
    (call,) = respond(
        gpt, [{"type": "additional_tools", "role": "developer", "tools": [NAMESPACE]}, user(PARIS)], tools=[]
    ).output
    assert (call.namespace, call.name) == ("sky", "get_weather")


def test_a_custom_tool_gets_text_that_fits_its_regex_and_goes_back_into_the_history(agents, gpt):
    fields = {"tools": [{"type": "custom", **SHELL, "format": {"type": "grammar", **COMMAND}}]}
    choice = {"type": "custom", "name": "shell"}
    raw = events_of(agents.post(RESPONSES, input="List files.", tool_choice=choice, stream=True, **fields))
    events = TypeAdapter(list[ResponseStreamEvent]).validate_python(raw)
    (call,) = events[-1].response.output
    assert (call.type, call.name, bool(re.fullmatch(COMMAND["definition"], call.input))) == (
        "custom_tool_call",
        "shell",
        True,
    )
    assert (
        "".join(event.delta for event in events if event.type == "response.custom_tool_call_input.delta") == call.input
    )
    assert (events[-3].type, events[-3].input) == ("response.custom_tool_call_input.done", call.input)

    output = {"type": "custom_tool_call_output", "call_id": call.call_id, "output": "tides.txt"}
    answered = respond(gpt, [user("List files."), call.model_dump(), output], max_output_tokens=1, **fields)
    earlier = {"id": "1", "type": "custom", "custom": {"name": "shell", "input": call.input}}
    messages = [user("List files."), {"role": "assistant", "tool_calls": [earlier]}, result("tides.txt")]
    tools = [{"type": "custom", "custom": SHELL | {"format": {"type": "grammar", "grammar": COMMAND}}}]
    tokens = agents.post("/tokenize", messages=messages, tools=tools).json()["tokens"]
    assert len(tokens) == answered.usage.input_tokens
    assert (
        json.dumps({"input": call.input}, ensure_ascii=False)
        in agents.post("/detokenize", tokens=tokens).json()["prompt"]
    )


def test_a_chat_calls_a_custom_tool(agents):
    tools = [{"type": "custom", "custom": SHELL | {"format": {"type": "grammar", "grammar": COMMAND}}}]
    fields = {"messages": [user("List files.")], "tools": tools, "tool_choice": tools[0]}
    (call,) = ChatCompletion.model_validate(agents.post(CHAT, **fields).json()).choices[0].message.tool_calls
    assert (call.custom.name, bool(re.fullmatch(COMMAND["definition"], call.custom.input))) == ("shell", True)
    deltas = [chunk["choices"][0]["delta"] for chunk in data_of(agents.post(CHAT, stream=True, **fields))]
    assert (
        "".join(piece["custom"]["input"] for delta in deltas for piece in delta.get("tool_calls", ()))
        == call.custom.input
    )


@pytest.mark.parametrize(
    ("path", "own", "hosted"),
    [
        (CHAT, chat_tools(WEATHER), {"type": "browser_search"}),
        (RESPONSES, [FUNCTION], {"type": "file_search", "vector_store_ids": []}),
        (MESSAGES, CLAUDE_TOOLS, {"type": "web_fetch_20250910", "name": "web_fetch"}),
    ],
)
def test_a_hosted_tool_that_is_only_offered_is_left_out_and_logged(path, own, hosted, agents):
    def prompt_tokens(tools):
        fields = {"input": "Hi", "messages": [user("Hi")], "max_tokens": 1, "cache_salt": str(tools)[-99:]}
        usage = agents.post(path, model="thinker", tools=tools, **fields).json()["usage"]
        return usage.get("prompt_tokens") or usage["input_tokens"]

    assert prompt_tokens([*own, hosted]) == prompt_tokens(own) > prompt_tokens([hosted])
    assert f"was not offered these: ['{hosted['type']}']" in agents.log


@pytest.mark.parametrize(
    ("path", "fields", "keep_alive"),
    [
        (CHAT, {"messages": [user("LATE")]}, "\n\n: keep-alive\n\n"),
        ("/api/generate/stream", {"prompt": "LATE", "max_new_tokens": 3}, "\n\n: keep-alive\n\n"),
        (MESSAGES, {"messages": [user("LATE")]}, 'event: ping\ndata: {"type":"ping"}\n\n'),
        (RESPONSES, {"input": "LATE"}, "event: response.in_progress\n"),
    ],
)
def test_a_stream_that_waits_is_kept_alive(path, fields, keep_alive, agents):
    text = agents.post(path, model="thinker", stream=True, max_tokens=3, **fields).text
    before_the_first_token, _, rest = re.split(r'("token"|"reasoning":|text_delta|text\.delta)', text, maxsplit=1)
    assert (before_the_first_token.count(keep_alive) > 1, keep_alive in rest) == (True, True)


def test_keep_alives_change_nothing_for_the_sdks(gpt, claude):
    off = {"model": "thinker", "max_tokens": 3, "reasoning_effort": "none"}
    with gpt.chat.completions.stream(messages=[user("LATE")], **off) as chunks:
        text = "".join(event.delta for event in chunks if event.type == "content.delta")
    response = respond(gpt, "LATE", True, model="thinker", tools=[], max_output_tokens=3, reasoning={"effort": "none"})
    said = message(claude, [user("LATE")], True, model="thinker", max_tokens=3)
    assert (len(text), response.output_text, said.content[0].text) == (3, text, text)


def test_a_suffix_and_infill_fill_the_gap_as_granites_own_format_does(agents, gpt):
    by_hand = f"<|fim_prefix|>{BEFORE}<|fim_suffix|>{AFTER}<|fim_middle|>"
    wanted = gpt.completions.create(model="granite", prompt=by_hand, max_tokens=24)
    text = wanted.choices[0].text
    assert text == " factorial"  # which only the suffix tells
    assert gpt.completions.create(model="granite", prompt=BEFORE, suffix=AFTER, max_tokens=24).choices[0].text == text
    fields = {"input_prefix": BEFORE[:1], "prompt": BEFORE[1:], "input_suffix": AFTER, "n_predict": 24}
    reply = agents.post("/infill", **fields)
    assert_documented(agents.http.get("/openapi.json").json(), reply)
    whole = reply.json()
    assert (whole["content"], whole["stop_type"], whole["tokens_evaluated"]) == (
        text,
        "eos",
        wanted.usage.prompt_tokens,
    )
    pieces = data_of(agents.post("/infill", stream=True, **fields))
    assert "".join(piece["content"] for piece in pieces) == text
    assert [piece["stop"] for piece in pieces] == [False] * (len(pieces) - 1) + [True]


def test_an_editor_can_cache_its_other_files_ahead(agents):
    fields = {"input_extra": [{"filename": "tides.py", "text": "HIGH_WATER = 7\n" * 12}], "input_suffix": ""}
    warmed = agents.post("/infill", input_prefix="", n_predict=0, **fields).json()
    filled = agents.post("/infill", input_prefix="print(", n_predict=1, **fields).json()
    assert (warmed["content"], warmed["tokens_predicted"], filled["stop_type"]) == ("", 0, "limit")
    assert filled["tokens_cached"] > warmed["tokens_evaluated"] - 20 > 40


@pytest.mark.parametrize(("path", "field"), [("/v1/completions", "suffix"), ("/infill", "input_suffix")])
def test_a_model_that_cannot_fill_a_gap_says_so_and_so_does_the_log(path, field, agents):
    body = {"model": "thinker", "prompt": "a", "input_prefix": "a", field: "b"}
    error = agents.post(path, **body).json()["error"]
    assert (error["param"], "no fill-in-the-middle tokens" in error["message"]) == (field, True)
    assert agents.http.post(path, json=body, headers={"authorization": ""}).status_code == 401
    until(lambda: re.search(rf"POST {path} 400 \d+ ms code=invalid_value param={field}\b", agents.log))
    until(lambda: re.search(rf"POST {path} 401 \d+ ms code=invalid_api_key", agents.log))


def test_a_field_name_cannot_forge_a_line_of_the_log(agents):
    agents.post(CHAT, messages=[user("Hi")], structured_outputs={"a\nPOST b": 1})
    until(lambda: "code=invalid_value param=structured_outputs.a%0APOST%20b" in agents.log)


@pytest.mark.parametrize(
    "fields",
    [
        {"json_schema": Capital.model_json_schema()},
        {"json_schema": Capital.model_json_schema(), "response_format": {"type": "json_object"}},
        {"response_format": {"type": "json_object", "schema": Capital.model_json_schema()}},
        {"response_format": {"type": "json_schema", "schema": Capital.model_json_schema()}},
    ],
)
def test_a_schema_is_enforced_where_llama_servers_clients_put_it(fields, agents):
    reply = agents.post(CHAT, messages=[user("What is the capital of France?")], **fields).json()
    assert json.loads(reply["choices"][0]["message"]["content"]) == {"capital": "Paris"}


@pytest.mark.parametrize("name", ["max_tokens", "n_predict"])
def test_minus_one_is_no_limit_but_the_context(name, agents):
    reply = agents.post("/v1/completions", model="thinker", prompt="a" * 600, **{name: -1}).json()
    assert (reply["usage"]["total_tokens"], reply["choices"][0]["finish_reason"]) == (640, "length")


@both_ways
def test_a_message_of_no_tokens_warms_the_cache(stream, claude):
    turns = [user(f"{stream} is a word. " * 9)]
    warmed = message(claude, turns, stream, model="thinker", max_tokens=0)
    assert (warmed.content, warmed.stop_reason, warmed.usage.output_tokens) == ([], "max_tokens", 0)
    assert message(claude, turns, model="thinker", max_tokens=1).usage.input_tokens <= 16 < warmed.usage.input_tokens


@both_ways
def test_a_full_context_has_its_own_stop_reason(stream, claude):
    reasons = [message(claude, [user("a" * 600)], stream, model="thinker", max_tokens=n).stop_reason for n in (5, 99)]
    assert reasons == ["max_tokens", "model_context_window_exceeded"]


def test_the_sdk_lists_whole_models_page_by_page(claude):
    models = [ModelInfo.model_validate(model.to_dict()) for model in claude.models.list(limit=1)]
    assert [(model.id, model.display_name) for model in models] == [("granite", "granite"), ("thinker", "thinker")]
    assert [model.id for model in claude.models.list(before_id="thinker")] == ["granite"]
    assert claude.models.retrieve("granite").max_input_tokens == 32768
