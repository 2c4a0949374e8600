"""Grammars, tool calls and thinking."""

import json
import re

import jsonschema
import pytest

from kobento.converters.sources import folder_to_serve
from kobento.engine.errors import InvalidRequest
from kobento.engine.requests import Constraint, Delta, Request, ToolCall, Tools
from tests import tiny
from tests.support import DEMO, answer, ask, load, run, text_of, user

PERSON = {
    "type": "object",
    "properties": {
        "name": {"$ref": "#/$defs/name"},
        "pets": {"type": "array", "items": {"enum": [1, 2]}, "maxItems": 3},
    },
    "required": ["name", "pets"],
    "$defs": {"name": {"type": "string", "pattern": "^[a-z]{1,5}$"}},
}
FUNCTIONS = [{"name": "greet", "parameters": PERSON}, {"name": "now"}]
WILD = {"temperature": 2, "top_k": 0, "top_p": 1, "max_tokens": 500}
OWN_TOOLS = "{% for t in tools or [] %}{{ t | tojson }} <tool_call> <think>{% endfor %}" + tiny.TEMPLATE


def constrained(kind, value, seed=0, text="hi"):
    return Request([user(text)], options=WILD | {"seed": seed}, constraint=Constraint(kind, value, "the_field"))


def whole(events):
    text_of(events)
    total = Delta(0)
    for delta in events[:-1]:
        total.extend(delta)
    return total


def scripted(model, request, text, monkeypatch):
    """The model is made to want `text`, then to end its turn."""
    script, sample = iter([*model.inputs.prompter.encode_text(text, False), tiny.END]), model.core.sampler._rows.sample

    def follow(logits, *rest):
        logits[next(script, tiny.END)] += 1000
        return sample(logits, *rest)

    monkeypatch.setattr(model.core.sampler._rows, "sample", follow)
    return whole(run(model, request)[0])


@pytest.mark.parametrize("family", ["llama", "olmo", "lfm2"])
def test_a_random_model_obeys_each_kind_in_one_batch_on_every_runner(family, tmp_path):
    kinds = [("json", PERSON), ("regex", r"\d{3}/[a-z]{2}"), ("choice", ["yés", 'n"o'])] * 3
    requests = [constrained(kind, value, seed) for seed, (kind, value) in enumerate(kinds)]
    *answers, _ = map(whole, run(load(tiny.save(tmp_path, family)), *requests, ask("free", max_tokens=9)))
    assert {reply.finish_reason for reply in answers} == {"stop"}
    for as_json, by_regex, chosen in zip(answers[::3], answers[1::3], answers[2::3], strict=True):
        jsonschema.validate(json.loads(as_json.text), PERSON | {"additionalProperties": False})
        assert re.fullmatch(r"[0-9]{3}/[a-z]{2}", by_regex.text)
        assert chosen.text in ("yés", 'n"o')


def test_json_has_at_most_one_whitespace_character_between_tokens(tiny_model):
    blanks = dict.fromkeys(tiny_model.inputs.prompter.encode_text(" \n\t\r", False), 100)
    schema = PERSON | {"x-guidance": {"whitespace_flexible": True}}
    request = Request([user("hi")], options=WILD | {"logit_bias": blanks}, constraint=Constraint("json", schema, "f"))
    text = answer(tiny_model, request)
    assert json.loads(text)
    assert not re.search(r"\s\s", text)


@pytest.mark.parametrize(
    ("kind", "value", "reason"),
    [
        ("json", {"type": "array", "uniqueItems": True, "x-guidance": {"lenient": True}}, "uniqueItems"),
        ("json", {"$ref": "http://127.0.0.1:1/schema.json"}, "can't be enforced"),
        ("json", {"type": "integer", "minimum": 5, "maximum": 1}, "can't be enforced"),
        ("json", {"const": "x" * 300_000}, "past the limit"),
        ("regex", "(", "regex"),
        ("choice", [], "some strings"),
    ],
)
def test_what_cannot_be_enforced_is_refused_with_the_reason(kind, value, reason, tiny_model):
    with pytest.raises(InvalidRequest, match=reason) as refusal:
        tiny_model.inputs.prepare(constrained(kind, value))
    assert refusal.value.field == "the_field"


def test_a_character_vocabulary_obeys_what_it_can_spell():
    model = load(folder_to_serve(str(DEMO), "demo"))
    assert re.fullmatch(r"[a-z]{4} [a-z]{2}\.", answer(model, constrained("regex", r"[a-z]{4} [a-z]{2}\.")))
    assert {answer(model, constrained("choice", ["the Good", "no"], seed)) for seed in range(5)} == {"no"}
    with pytest.raises(InvalidRequest, match="can't spell"):
        model.inputs.prepare(constrained("json", PERSON))
    assert "can't spell" in str(run(model, constrained("regex", "[ab][0-9]"))[0][-1].error)


def test_a_grammar_that_fails_in_mid_answer_spares_its_neighbour():
    model, innocent = load(folder_to_serve(str(DEMO), "demo")), constrained("regex", "[a-z]{20}")
    alone = answer(model, innocent)
    doomed, neighbour = run(model, constrained("regex", "[ab]{3}[0-9]"), innocent)
    assert re.fullmatch("[ab]{3}", "".join(delta.text for delta in doomed[:-1]))
    assert isinstance(doomed[-1].error, InvalidRequest)
    assert text_of(neighbour) == alone == answer(model, innocent)


@pytest.mark.parametrize("seed", range(4))
def test_required_calls_always_fit_their_schema(seed, tiny_model):
    tools = Tools(FUNCTIONS, required=True, only="greet" if seed == 0 else None, parallel=seed > 1)
    reply = whole(run(tiny_model, Request([user("hi")], options=WILD | {"seed": seed}, tools=tools))[0])
    assert (reply.finish_reason, reply.text) == ("tool_calls", "")
    assert len(reply.tool_calls) == 1 or seed > 1
    for call in reply.tool_calls:
        jsonschema.validate(json.loads(call.arguments), PERSON if call.name == "greet" or not seed else {"const": {}})


def test_an_optional_call_may_follow_text_and_may_hold_the_closing_tag(tiny_model, monkeypatch):
    tools = Tools([{"name": "say", "parameters": {"properties": {"it": {"type": "string"}}}}, {"name": "now"}])
    calls = '<tool_call>{"name": "say", "arguments": {"it": "}</tool_call>"}}</tool_call>\n'
    calls += '<tool_call>{"name": "now", "arguments": {}}</tool_call>'
    reply = scripted(tiny_model, Request([user("hi")], tools=tools), f"One <moment.{calls}", monkeypatch)
    assert (reply.text, reply.finish_reason) == ("One <moment.", "tool_calls")
    assert reply.tool_calls == [ToolCall("say", '{"it": "}</tool_call>"}'), ToolCall("now", "{}")]


def test_an_optional_call_need_not_be_made(tiny_model, monkeypatch):
    reply = scripted(tiny_model, Request([user("hi")], tools=Tools(FUNCTIONS)), "Hello <tool", monkeypatch)
    assert (reply.text, reply.finish_reason, reply.tool_calls) == ("Hello <tool", "stop", [])


def thinking_model(folder, template=OWN_TOOLS):
    markers = ["<think>", "</think>", "<tool_call>", "</tool_call>"]
    return load(tiny.save(folder, words=tiny.tokenizer(template, extra=markers), vocab_size=tiny.VOCAB + 4))


@pytest.fixture
def thinker(tmp_path):
    return thinking_model(tmp_path)


def test_a_models_own_format_is_parsed(thinker, monkeypatch):
    request = Request([user("hi")], tools=Tools(FUNCTIONS[1:]))
    assert '{"type": "function", "function": {"name": "now"}}' in thinker.inputs.detokenize(
        thinker.inputs.prompter.encode(request)
    )
    text = '<think>\nThe time.</think>\n\nLet me see.\n<tool_call>\n{"name": "now", "arguments": {}}\n</tool_call>'
    reply = scripted(thinker, request, text, monkeypatch)
    assert (reply.reasoning, reply.text, reply.finish_reason) == ("The time.", "Let me see.", "tool_calls")
    assert reply.tool_calls == [ToolCall("now", "{}")]


def test_thinking_that_the_prompt_opened_is_not_content(tmp_path, monkeypatch):
    thinker = thinking_model(tmp_path, OWN_TOOLS + "{% if add_generation_prompt %}<think>\n{% endif %}")
    reply = scripted(thinker, ask("hi"), "Hm.</think>Hello", monkeypatch)
    assert (reply.reasoning, reply.text) == ("Hm.", "Hello")


def test_the_blank_lines_after_thinking_go_but_an_indent_stays(thinker, monkeypatch):
    assert scripted(thinker, ask("hi"), "<think>Hm.</think> \n\n    pass", monkeypatch).text == "    pass"


@pytest.mark.parametrize("start", ["def f():\n", "One,", "if a <", "\n", ""])
@pytest.mark.parametrize("rest", ["    return 1", " two", "\n\nThree"])
def test_a_continuation_is_exactly_what_the_model_wrote(start, rest, thinker, monkeypatch):
    request = Request([user("hi"), {"role": "assistant", "content": start}], continue_final_message=True)
    assert scripted(thinker, request, rest, monkeypatch).text == rest


def test_a_continuation_may_go_on_to_a_call(thinker, monkeypatch):
    messages = [user("hi"), {"role": "assistant", "content": "Let me"}]
    request = Request(messages, tools=Tools(FUNCTIONS[1:]), continue_final_message=True)
    reply = scripted(thinker, request, ' see.\n<tool_call>{"name": "now", "arguments": {}}</tool_call>', monkeypatch)
    assert (reply.text, reply.tool_calls) == (" see.", [ToolCall("now", "{}")])


def test_calls_are_parsed_in_the_format_of_a_saved_tool_use_template(tmp_path, monkeypatch):
    model = thinking_model(tmp_path, {"default": tiny.TEMPLATE, "tool_use": OWN_TOOLS})
    assert (tmp_path / "additional_chat_templates" / "tool_use.jinja").exists()
    request = Request([user("hi")], tools=Tools(FUNCTIONS[1:]))
    assert model.inputs.detokenize(model.inputs.prompter.encode(request)).startswith('{"type": "function"')
    reply = scripted(model, request, '<tool_call>\n{"name": "now", "arguments": {}}\n</tool_call>', monkeypatch)
    assert reply.tool_calls == [ToolCall("now", "{}")]


def test_a_malformed_call_in_a_models_own_format_is_text(thinker, monkeypatch):
    reply = scripted(
        thinker, Request([user("hi")], tools=Tools(FUNCTIONS[1:])), "<tool_call>{oops</tool_call>!", monkeypatch
    )
    assert (reply.text, reply.tool_calls, reply.finish_reason) == ("{oops!", [], "stop")


@pytest.mark.parametrize(
    ("template", "text"),
    [
        (
            "<function= " + OWN_TOOLS,
            "<think>Hm.</think>\n<tool_call>\n<function=say>\n<parameter=it>\nhi\n</parameter>\n</function>\n</tool_call>",
        ),
        (
            "<|channel> " + OWN_TOOLS,
            '<|channel>thought\nHm.<channel|><|tool_call>call:say{it:<|"|>hi<|"|>}<tool_call|>',
        ),
    ],
    ids=["Qwen3.5", "Gemma 4"],
)
def test_so_are_the_other_known_formats(template, text, tmp_path, monkeypatch):
    model = load(
        tiny.save(
            tmp_path,
            words=tiny.tokenizer(template.replace(" <tool_call> <think>", "") + "<|turn>model\n" * ("channel" in text)),
        )
    )
    tools = Tools([{"name": "say", "parameters": {"properties": {"it": {"type": "string"}}}}])
    reply = scripted(model, Request([user("hi")], tools=tools), text, monkeypatch)
    assert (reply.reasoning, reply.text, reply.tool_calls) == ("Hm.", "", [ToolCall("say", '{"it": "hi"}')])
