"""An optional property may come at any place, once. jsonschema judges what the grammars let through."""

import json
import random
from itertools import permutations

import jsonschema
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from kobento.engine.errors import InvalidRequest
from kobento.engine.requests import Constraint, Tools
from kobento.engine.structured.call_formats import GEMMA_CALLS, JSON_CALLS, XML_CALLS
from kobento.engine.structured.guide import answer_guide, call_guide
from kobento.engine.structured.token_bytes import TokenBytes
from tests import tiny

TOKENIZER = tiny.tokenizer().backend_tokenizer
TOKENS = TokenBytes(TOKENIZER, tiny.VOCAB, frozenset([tiny.EOS]))
NUMBER = {"type": "integer", "minimum": 0, "maximum": 9}
TRIP = {"type": "object", "properties": dict.fromkeys(["unit", "days", "city", "land"], NUMBER)}
TRIP["required"] = ["city", "land"]


def guide_for(schema):
    return answer_guide(TOKENS, Constraint("json", schema, "f"), None, None)


def accepts(guide, text):
    return guide.copy().may_end_after(text)


def as_json(keys):
    return "{" + ", ".join(f'"{key}": 1' for key in keys) + "}"


WRITERS = {
    JSON_CALLS: lambda keys: f'{{"name": "f", "arguments": {as_json(keys)}}}</tool_call>',
    XML_CALLS: lambda keys: (
        "\n<function=f>\n" + "".join(f"<parameter={k}>\n1\n</parameter>\n" for k in keys) + "</function>\n</tool_call>"
    ),
    GEMMA_CALLS: lambda keys: "call:f{" + ",".join(f"{key}:1" for key in keys) + "}<tool_call|>",
}


@pytest.mark.parametrize("calls", [None, *WRITERS], ids=["answer", "Hermes", "Qwen3.5", "Gemma 4"])
def test_only_the_required_properties_keep_their_order(calls):
    tools = Tools([{"name": "f", "parameters": TRIP}])
    guide, write = (call_guide(TOKENS, tools, calls)[0], WRITERS[calls]) if calls else (guide_for(TRIP), as_json)
    for count in range(6):
        for keys in permutations(["unit", "days", "city", "land", "unit", "other"], count):
            is_right = [key for key in keys if key in ("city", "land", "other")] == ["city", "land"]
            assert accepts(guide, write(keys)) == (is_right and len(set(keys)) == count), keys


BACKWARDS = {"city": 1, "land": 2, "days": 3, "unit": 4}


@pytest.mark.parametrize(
    ("schema", "value"),
    [
        ({"$ref": "#/$defs/trip", "description": "A trip", "$defs": {"trip": TRIP}}, BACKWARDS),
        ({"type": "array", "items": TRIP, "minItems": 2, "maxItems": 2}, [BACKWARDS] * 2),
        ({"type": "array", "prefixItems": [NUMBER, TRIP], "items": False}, [1, BACKWARDS]),
        ({"properties": {"to": {"anyOf": [TRIP, {"type": "null"}]}}, "required": ["to"]}, {"to": BACKWARDS}),
        ({"oneOf": [TRIP, {"type": "string"}]}, BACKWARDS),
        (TRIP | {"type": ["object", "null"]}, BACKWARDS),
        ({"type": "object", "additionalProperties": TRIP}, {"é": BACKWARDS}),
        ({"allOf": [{"properties": {"note": NUMBER}}, TRIP]}, BACKWARDS | {"note": 5}),
        (TRIP | {"anyOf": [{"required": ["city"]}, {"required": ["unit"]}]}, BACKWARDS),
        (
            {"properties": {"next": {"$ref": "#"}, 'a "b"': NUMBER}, "required": ['a "b"']},
            {'a "b"': 1, "next": {'a "b"': 2, "next": {'a "b"': 3}}},
        ),
    ],
)
def test_that_holds_wherever_the_object_is(schema, value):
    assert accepts(guide_for(schema), json.dumps(value, ensure_ascii=False))


def test_a_key_that_is_not_listed_cannot_stand_for_one_that_is():
    guide = guide_for(TRIP | {"additionalProperties": True})
    assert accepts(guide, '{"city": 1, "land": 1, "more": "x", "days": 1}')
    for key in ("days", r"\u0064ays"):
        assert not accepts(guide, f'{{"city": 1, "land": 1, "{key}": "x"}}')


def test_a_key_that_is_not_listed_may_have_escapes():
    guide = guide_for({"type": "object", "additionalProperties": TRIP})
    assert accepts(guide, json.dumps({"Zürich 🦩": BACKWARDS}))
    assert not accepts(guide, json.dumps({"\ud800": BACKWARDS}))


@pytest.mark.parametrize(("choices", "optional"), [(25, 40), (1000, 1), (500, 2)])
def test_a_wide_union_is_enforced(choices, optional):
    def choice(number):
        properties = {f"p{index}": {"const": number} for index in range(optional)} | {"kind": {"const": number}}
        return {"type": "object", "properties": properties, "required": ["kind"]}

    guide = guide_for({"anyOf": list(map(choice, range(choices)))})
    for token in TOKENIZER.encode('{"p0": 7, "kind": 7}').ids:
        assert guide.allowed(tiny.VOCAB)[token]
        guide.accept(token)


def test_past_48_the_optional_properties_keep_their_order():
    names = [f"p{number}" for number in range(60)]
    guide = guide_for({"type": "object", "properties": dict.fromkeys(names, NUMBER), "required": ["p55"]})
    assert accepts(guide, as_json(["p49", "p55", *reversed(names[:48]), "p58"]))
    for keys in (["p49", "p49", "p55"], ["p50", "p49", "p55"], ["p49", "p58"]):
        assert not accepts(guide, as_json(keys))


def test_a_tool_that_has_to_keep_its_order_costs_no_other_its_freedom():
    odd = {"properties": {"never": {"type": "integer", "minimum": 2, "maximum": 1}, "a": NUMBER}}
    tools = Tools([{"name": "odd", "parameters": odd}, {"name": "f", "parameters": TRIP}])
    assert accepts(call_guide(TOKENS, tools, JSON_CALLS)[0], WRITERS[JSON_CALLS](BACKWARDS))


def test_combinations_that_multiply_are_given_up_on():
    either = [{"anyOf": [{"required": [f"a{n}"]}, {"required": [f"b{n}"]}]} for n in range(40)]
    with pytest.raises(InvalidRequest, match="can't be enforced"):
        guide_for(TRIP | {"allOf": either})


NAMES = st.sampled_from(["a", "ab", "é", 'q"'])
LEAVES = [NUMBER, {"type": "string", "maxLength": 2}, {"enum": [1, "a", None]}, {"type": "null"}, {"$ref": "#/$defs/t"}]


def objects_of(parts):
    optional = {"required": st.lists(NAMES, unique=True, max_size=2), "additionalProperties": parts | st.booleans()}
    always = {"type": st.sampled_from(["object", ["object", "null"]]), "properties": st.dictionaries(NAMES, parts)}
    return st.fixed_dictionaries(always, optional=optional)


def containers_of(parts):
    counts = {"minItems": st.integers(0, 2), "prefixItems": st.lists(parts, min_size=1, max_size=2)}
    always = {"type": st.just("array"), "items": parts | st.just(False), "maxItems": st.integers(0, 3)}
    return st.one_of(
        objects_of(parts),
        st.fixed_dictionaries(always, optional=counts),
        st.fixed_dictionaries({"anyOf": st.lists(parts, min_size=1, max_size=3)}),
        st.fixed_dictionaries({"allOf": st.lists(objects_of(parts), min_size=1, max_size=2)}),
    )


def random_answer(guide, rng):
    """It prefers the characters that end something, or it would seldom finish."""
    written, endings = [], [TOKENIZER.token_to_id(character) for character in '"]},']
    while not guide.finished and len(written) < 600:
        allowed = np.flatnonzero(np.frombuffer(guide.allowed(tiny.VOCAB), np.uint8)).tolist()
        written.append(rng.choice([*(token for token in endings if token in allowed), rng.choice(allowed)]))
        guide.accept(written[-1])
    return TOKENIZER.decode(written) if guide.finished else None


def with_each_listed_key_once(pairs, listed=("unit", "days")):
    assert all([key for key, _ in pairs].count(name) <= 1 for name in listed)
    return dict(pairs)


@given(objects_of(st.recursive(st.sampled_from(LEAVES), containers_of, max_leaves=6)), st.integers())
def test_every_answer_fits_its_schema_and_none_meets_a_dead_end(schema, seed):
    schema = schema | {"$defs": {"t": TRIP}}
    try:
        guide = guide_for(schema)
    except InvalidRequest as refusal:
        assert "nsatisfiable" in str(refusal)
        return
    rng = random.Random(seed)
    for text in filter(None, (random_answer(guide.copy(), rng) for _ in range(5))):
        jsonschema.validate(json.loads(text, object_pairs_hook=with_each_listed_key_once), schema)
