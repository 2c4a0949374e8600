"""The Responses API, with OpenAI's SDK and a model that really calls tools."""

import json

import openai
import pytest
from openai.types.responses import ResponseStreamEvent
from pydantic import TypeAdapter

from kobento.protocol.errors import UnknownResponse
from kobento.protocol.responses.store import ResponseStore
from tests.server.agents.support import (
    PARIS,
    RESPONSES,
    WEATHER,
    Capital,
    both_ways,
    events_of,
    respond,
)
from tests.support import user

pytestmark = pytest.mark.slow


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
    store.put("item", "a", b"aaa")
    store.put("item", "b", b"bbb")
    store.get("item", "a", "field")
    store.put("item", "c", b"ccc")
    assert store.get("item", "a", "field") + store.get("item", "c", "field") == b"aaaccc"
    with pytest.raises(UnknownResponse):
        store.get("item", "b", "field")


def test_an_id_of_the_wrong_kind_is_not_found(agents):
    earlier = agents.post(RESPONSES, model="thinker", input="Hi", max_output_tokens=2).json()
    as_response = agents.post(RESPONSES, input="And?", previous_response_id=earlier["output"][0]["id"])
    as_item = agents.post(RESPONSES, input=[{"type": "item_reference", "id": earlier["id"]}, user("And?")])
    assert (as_response.status_code, as_item.status_code) == (404, 404)


def test_a_few_huge_requests_cost_nobody_their_conversation(agents):
    def ask(given, **fields):
        return agents.post(RESPONSES, model="thinker", input=given, max_output_tokens=1, **fields)

    earlier, padding = ask("Hi").json()["id"], "x" * 4_000_000
    for field in ("id", "call_id"):
        refusal = ask([user("Hi") | {field: padding}])
        assert (refusal.status_code, refusal.json()["error"]["param"]) == (400, f"input.0.{field}")
    for _ in range(20):  # the template leaves thinking out, so the context doesn't limit it
        last = ask([{"type": "reasoning", "summary": [{"text": padding}]}, user("Hi")]).json()["id"]
    assert [ask("And?", previous_response_id=kept).status_code for kept in (earlier, last)] == [200, 200]


def test_an_empty_turn_is_stored_as_it_came(agents):
    asked = {"model": "thinker", "max_output_tokens": 1}
    earlier = agents.post(RESPONSES, input=[user(""), user([{"type": "input_text", "text": ""}])], **asked).json()
    assert agents.post(RESPONSES, input="And?", previous_response_id=earlier["id"], **asked).status_code == 200


def test_references_cannot_multiply_a_body(agents):
    item = agents.post(RESPONSES, model="thinker", input="Hi", max_output_tokens=600).json()["output"][0]
    reply = agents.post(RESPONSES, input=[{"id": item["id"]}] * 5000)
    assert (reply.status_code, "past the limit" in reply.text) == (400, True)
