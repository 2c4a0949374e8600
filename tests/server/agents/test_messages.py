"""Anthropic's Messages API, with its SDK and a model that really calls tools."""

import uuid

import anthropic
import pytest
from anthropic.types import ErrorResponse, RawMessageStreamEvent
from pydantic import TypeAdapter

from tests.server.agents.support import CLAUDE_TOOLS, MESSAGES, PARIS, THREE, Capital, both_ways, events_of, message
from tests.support import user

pytestmark = pytest.mark.slow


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
