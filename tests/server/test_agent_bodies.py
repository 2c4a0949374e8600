"""What the bodies of the agents' APIs give the engine. tests/server/agents has a real model answer them."""

import json

import pytest

from kobento.engine.errors import InvalidRequest
from kobento.protocol.anthropic.body import MessagesBody
from kobento.protocol.responses.body import ResponsesBody
from kobento.protocol.responses.store import ResponseStore
from kobento.protocol.tools import CustomInput
from tests.support import user

TEXT = [{"type": "text", "text": "At noon."}]
ABOUT = {"type": "document", "title": "Tides", "context": "From 1999"}


@pytest.mark.parametrize(
    ("block", "second_line"),
    [
        (ABOUT | {"source": {"type": "text", "media_type": "text/plain", "data": "At noon."}}, "Context: From 1999"),
        (ABOUT | {"source": {"type": "content", "content": TEXT}}, "Context: From 1999"),
        ({"type": "search_result", "title": "Tides", "source": "tides.txt", "content": TEXT}, "Source: tides.txt"),
    ],
)
def test_all_of_a_document_reaches_the_model_from_a_user_or_a_tool(block, second_line):
    for content in (block, {"type": "tool_result", "tool_use_id": "1", "content": [block]}):
        (message,) = MessagesBody(messages=[user([content])]).request().messages
        assert message["content"] == f"Title: Tides\n{second_line}\n\nAt noon."


def tools_of(**fields):
    body = ResponsesBody(**{"input": "Hi"} | fields)
    return body.request(body.conversation(ResponseStore())).tools


def namespace(name):
    patch = {
        "type": "custom",
        "name": "patch",
        "format": {"type": "grammar", "syntax": "lark", "definition": "start: X"},
    }
    return {"type": "namespace", "name": name, "description": "Edits files.", "tools": [{"name": "read"}, patch]}


def test_namespaces_keep_their_tools_apart_and_the_model_is_told_all_about_them():
    functions = tools_of(tools=[namespace("a"), namespace("b"), {"name": "read"}]).functions
    assert [function["name"] for function in functions] == ["a.read", "a.patch", "b.read", "b.patch", "read"]
    assert (json.dumps(functions).count("Edits files."), json.dumps(functions).count("start: X")) == (2, 2)
    with pytest.raises(InvalidRequest, match="same name"):
        tools_of(tools=[namespace("a"), {"name": "a.patch"}])


def test_an_item_adds_tools_and_replaces_those_of_the_same_name():
    newer = [{"name": "read", "description": "Newer."}, {"name": "write"}]
    given = [user("Hi"), {"type": "additional_tools", "role": "developer", "tools": newer}]
    assert tools_of(input=given, tools=[{"name": "read"}]).functions == newer


def test_a_choice_may_name_a_namespace_or_a_tool_in_one():
    tools = [namespace("a"), namespace("b"), {"type": "web_search"}]
    allowed = {"type": "allowed_tools", "tools": [{"type": "namespace", "name": "b"}, {"type": "web_search"}]}
    assert [function["name"] for function in tools_of(tools=tools, tool_choice=allowed).functions] == [
        "b.read",
        "b.patch",
    ]
    assert tools_of(tools=tools, tool_choice={"type": "custom", "namespace": "a", "name": "patch"}).only == "a.patch"


@pytest.mark.parametrize("ensure_ascii", [False, True])
def test_a_custom_tools_text_is_the_same_however_its_arguments_are_split(ensure_ascii):
    text = 'say "é🦩"\\n\n'
    arguments = json.dumps({"input": text}, ensure_ascii=ensure_ascii)
    piecemeal = CustomInput()
    for end, character in enumerate(arguments, start=1):
        piecemeal.add(character)
        assert piecemeal.text == CustomInput().add(arguments[:end])
    assert piecemeal.text == text
