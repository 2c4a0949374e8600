"""Answers that must fit a schema, a regex or a choice."""

import json
import re

import jsonschema
import pytest

from kobento.converters.sources import folder_to_serve
from kobento.engine.errors import InvalidRequest
from kobento.engine.requests import Constraint, Request, Tools
from kobento.engine.structured.call_formats import JSON_CALLS
from kobento.engine.structured.guide import call_guide
from tests import tiny
from tests.support import DEMO, answer, ask, load, run, text_of, user, whole

PERSON = {
    "type": "object",
    "properties": {
        "name": {"$ref": "#/$defs/name"},
        "pets": {"type": "array", "items": {"enum": [1, 2]}, "maxItems": 3},
    },
    "required": ["name", "pets"],
    "$defs": {"name": {"type": "string", "pattern": "^[a-z]{1,5}$"}},
}
WILD = {"temperature": 2, "top_k": 0, "top_p": 1, "max_tokens": 500}


def with_properties(count, required, first=0):
    properties = {f"p{number}": {} for number in range(first, first + count)}
    return {"type": "object", "properties": properties, "required": list(properties) if required else []}


def constrained(kind, value, seed=0, text="hi"):
    return Request([user(text)], options=WILD | {"seed": seed}, constraint=Constraint(kind, value, "the_field"))


@pytest.mark.parametrize("family", ["llama", "olmo", "mamba", "qwen3_5"])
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
        (
            "json",
            {"items": with_properties(7000, required=False)},
            "7,000 optional properties in a row, past the limit",
        ),
        ("json", {"prefixItems": [with_properties(1000, required=False, first=n) for n in range(20)]}, "too complex"),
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


@pytest.mark.parametrize(
    ("kind", "value"), [("choice", ["a<code>b"]), ("json", {"const": "a<code>b"}), ("regex", "a<code>b")]
)
def test_an_answer_may_have_to_spell_an_added_token(kind, value, tmp_path):
    model = load(tiny.save(tmp_path, words=tiny.tokenizer(extra=["<code>"]), vocab_size=tiny.VOCAB + 1))
    assert answer(model, constrained(kind, value)).strip('"') == "a<code>b"


def test_a_choice_may_have_thousands_of_strings(tiny_model):
    strings = [f"{number * 7919 % 10007} of {number}" for number in range(10_000)]
    assert answer(tiny_model, constrained("choice", strings)) in strings


@pytest.mark.parametrize(("count", "required"), [(700, False), (1024, False), (7000, True)])
def test_a_wide_object_is_enforced(count, required, tiny_model):
    guide = tiny_model.inputs.prepare(constrained("json", with_properties(count, required))).unfinished[0].guide
    for token in tiny_model.inputs.prompter.encode_text('{"p0": 1, "p1": 2', False):
        assert guide.allowed(tiny.VOCAB)[token]
        guide.accept(token)
    assert guide.may_end_after("}") != required


def test_too_many_branches_are_named_as_the_cause(tiny_model):
    branches = [with_properties(1, required=True, first=number) for number in range(4500)]
    schema = {"anyOf": [{"properties": branch["properties"]} for branch in branches], "type": "object"}
    with pytest.raises(InvalidRequest, match="about 1,000 ways at one place"):
        raise run(tiny_model, constrained("json", schema))[0][-1].error


def test_a_long_list_of_token_ids_is_counted_in_tokens(tiny_model):
    with pytest.raises(InvalidRequest, match="the prompt has 300000 tokens"):
        tiny_model.inputs.prepare(Request(prompts=[[1] * 300_000]))


def test_a_tool_that_is_too_wide_takes_any_object(tiny_model):
    tools = Tools([{"name": "wide", "parameters": with_properties(7000, required=False)}])
    assert call_guide(tiny_model.inputs._token_bytes, tools, JSON_CALLS)[1] == {"wide": {"type": "object"}}
