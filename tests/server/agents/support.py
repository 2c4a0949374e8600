"""The tools and questions that the tests share, and requests through the real SDKs."""

import json

import pytest
from anthropic.types import Message
from openai.types.responses import Response
from pydantic import BaseModel

CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
WEATHER = {"name": "get_weather", "description": "Get the current weather in a city.", "parameters": CITY}
PARIS = "What is the weather in Paris?"
THREE = "What is the weather in Paris, in London and in Tokyo?"
CHAT, RESPONSES, MESSAGES = "/v1/chat/completions", "/v1/responses", "/v1/messages"
both_ways = pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
CLAUDE_TOOLS = [{"name": WEATHER["name"], "description": WEATHER["description"], "input_schema": CITY}]


class Capital(BaseModel):
    capital: str


def events_of(reply):
    """The events of a stream, but for the pings that a busy machine may add."""
    named = [lines.split("\n") for lines in reply.text.strip().split("\n\n") if not lines.startswith("event: ping")]
    events = [json.loads(data.removeprefix("data: ")) for _, data in named]
    assert [name for name, _ in named] == [f"event: {event['type']}" for event in events]
    return events


def chat_tools(*functions):
    return [{"type": "function", "function": function} for function in functions]


def result(content):
    return {"role": "tool", "tool_call_id": "1", "content": content}


def respond(gpt, given, stream=False, **fields):
    fields = {"model": "granite", "input": given, "tools": [{"type": "function", **WEATHER}]} | fields
    if not stream:
        return Response.model_validate(gpt.responses.with_raw_response.create(**fields).http_response.json())
    with gpt.responses.stream(**fields) as events:
        return list(events)[-1].response


def message(claude, messages, stream=False, **fields):
    fields = {"model": "granite", "max_tokens": 99, "messages": messages} | fields
    if not stream:
        return Message.model_validate(claude.messages.create(**fields).to_dict())
    with claude.messages.stream(**fields) as events:
        return events.get_final_message()
