"""Stop strings and stop tokens, where they meet other features."""

from dataclasses import replace

import pytest

from kobento.engine.generation.choices import THINKING_CUT_OFF
from kobento.engine.requests import Constraint, Request, ToolCall, Tools
from tests.engine.test_structure import PERSON
from tests.engine.test_tool_calls import OWN_TOOLS, scripted, thinking_model
from tests.support import ask, user

ANN = '{"name": "ann", "pets": [1, 2]}'
CALL = f'<tool_call>{{"name": "greet", "arguments": {ANN}}}</tool_call>'
GREET = Tools([{"name": "greet", "parameters": PERSON}])


def stopping_at(model, text, as_token):
    return {"stop_token_ids": tuple(model.inputs.prompter.encode_text(text, False))} if as_token else {"stop": (text,)}


both_kinds = pytest.mark.parametrize("as_token", [False, True], ids=["string", "token"])


@both_kinds
@pytest.mark.parametrize("min_tokens", [0, 100])
def test_json_is_whole_whatever_would_stop_it(as_token, min_tokens, tiny_model, monkeypatch):
    options = stopping_at(tiny_model, ",", as_token) | {"min_tokens": min_tokens}
    request = Request([user("hi")], options=options, constraint=Constraint("json", PERSON, "f"))
    reply = scripted(tiny_model, request, ANN, monkeypatch)
    assert (reply.text, reply.finish_reason) == (ANN, "stop")


@both_kinds
@pytest.mark.parametrize(
    ("kind", "value", "text"),
    [
        ("regex", "[a-z,]+", "ab"),
        ("regex", "[a-z,]{4,}", "ab,cd"),
        ("regex", "[a-z,]+!", "ab,cd,ef!"),
        ("choice", ["ab,cd,ef!", "no"], "ab,cd,ef!"),
        ("choice", ["ab,cd,ef!", "ab,cd"], "ab,cd"),
    ],
)
def test_a_stop_counts_where_the_text_before_it_fits(kind, value, text, as_token, tiny_model, monkeypatch):
    options = stopping_at(tiny_model, ",", as_token)
    request = Request([user("hi")], options=options, constraint=Constraint(kind, value, "f"))
    reply = scripted(tiny_model, request, "ab,cd,ef!", monkeypatch)
    assert (reply.text, reply.finish_reason) == (text, "stop")


@both_kinds
@pytest.mark.parametrize("required", [False, True])
def test_a_call_is_whole_whatever_would_stop_it(as_token, required, tiny_model, monkeypatch):
    options = stopping_at(tiny_model, ",", as_token)
    request = Request([user("hi")], options=options, tools=replace(GREET, required=required))
    reply = scripted(tiny_model, request, CALL, monkeypatch)
    assert (reply.tool_calls, reply.finish_reason) == ([ToolCall("greet", ANN)], "tool_calls")


@pytest.mark.parametrize(
    ("min_tokens", "text"), [(0, "a"), (3, "a"), (4, "a"), (5, "abcd-"), (8, "abcd-"), (9, "abcd-bcd-")]
)
def test_a_stop_string_counts_if_it_ends_at_min_tokens_or_later(min_tokens, text, tiny_model, monkeypatch):
    reply = scripted(tiny_model, ask("hi", stop=("bcd",), min_tokens=min_tokens), "abcd-bcd-", monkeypatch)
    assert (reply.text, reply.finish_reason) == (text, "stop")


def test_a_stop_string_that_came_too_soon_is_not_found_later_in_held_text(tiny_model, monkeypatch):
    reply = scripted(tiny_model, ask("hi", stop=("b", "abcx"), min_tokens=3), "abcde", monkeypatch)
    assert reply.text == "abcde"


@pytest.mark.parametrize(("max_tokens", "text", "reason"), [(3, "abc", "length"), (4, "a", "stop")])
def test_max_tokens_gives_out_the_start_of_a_stop_string(max_tokens, text, reason, tiny_model, monkeypatch):
    reply = scripted(tiny_model, ask("hi", stop=("bcd",), max_tokens=max_tokens), "abcde", monkeypatch)
    assert (reply.text, reply.finish_reason) == (text, reason)


def test_an_echoed_prompt_is_not_searched(tiny_model, monkeypatch):
    request = Request(prompts=["a,b"], echo=True, options={"stop": (",", "bc")})
    assert scripted(tiny_model, request, "cd,e", monkeypatch).text == "a,bcd"


def test_thinking_is_not_searched_even_when_it_is_shown(tmp_path, monkeypatch):
    model = thinking_model(tmp_path, OWN_TOOLS + "{% if add_generation_prompt %}<think>\n{% endif %}")
    reply = scripted(model, ask("hi", stop=(",",)), "a,b</think>c,d", monkeypatch)
    assert (reply.reasoning, reply.text) == ("a,b", "c")
    monkeypatch.undo()
    cut = scripted(model, replace(ask("hi", stop=(",",), max_tokens=3), text_only=True), "a,b", monkeypatch)
    assert (cut.text, cut.finish_reason) == (f"a,b\n\n{THINKING_CUT_OFF}", "length")


@pytest.mark.parametrize(
    ("stop", "text", "found"),
    [
        ("<start>", "a", True),
        ("a<start>us", "", True),
        ("<start>system", "auserb", False),
        ("<pad>b", "auser", True),
        ("rb", "ause", True),
        ("start", "auserb", False),
        ("<", "auserb", False),
    ],
)
def test_a_stop_string_may_hold_a_special_token_which_is_never_shown(stop, text, found, tiny_model, monkeypatch):
    reply = scripted(tiny_model, ask("hi", stop=(stop,)), "a<start>user<pad>b", monkeypatch)
    assert (reply.text, reply.stop_string) == (text, stop if found else None)


def test_an_end_token_that_is_ignored_may_be_a_stop_string(tiny_model, monkeypatch):
    reply = scripted(tiny_model, ask("hi", stop=("<end>",), ignore_eos=True), "ab", monkeypatch)
    assert (reply.text, reply.finish_reason) == ("ab", "stop")


def test_a_special_token_stops_no_thinking(tmp_path, monkeypatch):
    reply = scripted(thinking_model(tmp_path), ask("hi", stop=("<pad>",)), "<think>a<pad>b</think>c<pad>d", monkeypatch)
    assert (reply.reasoning, reply.text) == ("ab", "c")
