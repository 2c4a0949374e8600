"""Thinking and tool calls, in each format. tests/server/agents has a real model make them."""

import ast
import functools
import json
from dataclasses import replace

import jsonschema
import pytest

from kobento.engine.generation.choices import THINKING_CUT_OFF
from kobento.engine.requests import Constraint, Request, ToolCall, Tools
from tests import tiny
from tests.engine.test_prompts import assistant
from tests.engine.test_structure import PERSON, WILD
from tests.support import ask, load, run, user, whole

FUNCTIONS = [{"name": "greet", "parameters": PERSON}, {"name": "now"}]
LISTS_TOOLS = "{% for t in tools or [] %}{{ t | tojson }}{% endfor %}" + tiny.TEMPLATE
OWN_TOOLS = "{% for t in tools or [] %}{{ t | tojson }} <tool_call> <think>{% endfor %}" + tiny.TEMPLATE


def scripted(model, request, text, monkeypatch):
    """The model is made to want `text`, then to end its turn."""
    script, sample = iter([*model.inputs.prompter.encode_text(text, False), tiny.END]), model.core.sampler._rows.sample

    def follow(logits, *rest):
        logits[next(script, tiny.END)] += 1000
        return sample(logits, *rest)

    monkeypatch.setattr(model.core.sampler._rows, "sample", follow)
    return whole(run(model, request)[0])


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


def test_a_model_may_escape_any_character(tiny_model, monkeypatch):
    schema, written = {"properties": {"it": {"type": "string"}}}, json.dumps({"it": "Zürich 🦩"})
    as_answer = Request([user("hi")], constraint=Constraint("json", schema, "f"))
    assert scripted(tiny_model, as_answer, written, monkeypatch).text == written
    monkeypatch.undo()
    as_call = Request([user("hi")], tools=Tools([{"name": "say", "parameters": schema}]))
    call = f'<tool_call>{{"name": "say", "arguments": {written}}}</tool_call>'
    assert scripted(tiny_model, as_call, call, monkeypatch).tool_calls == [ToolCall("say", written)]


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


def hermes_call(name, arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments}, ensure_ascii=False)}\n</tool_call>"


def xml_call(name, arguments):
    values = {key: value if isinstance(value, str) else json.dumps(value) for key, value in arguments.items()}
    members = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in values.items())
    return f"<tool_call>\n<function={name}>\n{members}</function>\n</tool_call>"


def gemma_call(name, arguments):
    def written(value):
        if isinstance(value, dict):
            return "{" + ",".join(f"{key}:{written(value[key])}" for key in sorted(value)) + "}"
        if isinstance(value, list):
            return f"[{','.join(map(written, value))}]"
        return f'<|"|>{value}<|"|>' if isinstance(value, str) else json.dumps(value)

    return f"<|tool_call>call:{name}{written(arguments)}<tool_call|>"


def function_gemma_call(name, arguments):
    inside = gemma_call(name, arguments).removeprefix("<|tool_call>").removesuffix("<tool_call|>")
    return "<start_function_call>" + inside.replace('<|"|>', "<escape>") + "<end_function_call>"


def python_call(name, arguments):
    keywords = ", ".join(f"{key}={value!r}" for key, value in arguments.items())
    return f"<|tool_call_start|>[{name}({keywords})]<|tool_call_end|>"


def llama_call(name, arguments):
    return json.dumps({"name": name, "parameters": arguments})


def mistral_call(name, arguments):
    return f"[TOOL_CALLS]{name}[ARGS]{json.dumps(arguments)}"


def mistral_list_call(name, arguments):
    return "[TOOL_CALLS]" + json.dumps([{"name": name, "arguments": arguments, "id": "a1B2c3D4e"}])


def phi_call(name, arguments):
    return "<|tool_call|>" + json.dumps([{"name": name, "arguments": arguments}]) + "<|/tool_call|>"


TAGS = ["<think>", "</think>", "<tool_call>", "</tool_call>"]
GEMMA_TAGS = ["<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>", '<|"|>']
FUNCTION_GEMMA_TAGS = ["<start_function_call>", "<end_function_call>", "<escape>"]
MISTRAL_TAGS = ["[THINK]", "[/THINK]", "[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"]
FORMATS = {  # what shows it in a template, its tags, a thought, and how it writes a call
    "Hermes": ("<tool_call>", TAGS, "<think>\nHm.</think>\n\n", hermes_call),
    "Qwen3.5": ("<parameter=", TAGS, "<think>\nHm.</think>\n\n", xml_call),
    "Gemma 4": ("<|channel>", GEMMA_TAGS, "<|channel>thought\nHm.<channel|>", gemma_call),
    "FunctionGemma": ("<start_function_call>", FUNCTION_GEMMA_TAGS, "", function_gemma_call),
    "LFM2": ("<|tool_list_start|>", ["<|tool_call_start|>", "<|tool_call_end|>"], "<think>Hm.</think>", python_call),
    "Llama 3": ('"parameters": dictionary of argument name', ["<|python_tag|>"], "", llama_call),
    "Mistral": ("[TOOL_CALLS] [ARGS]", MISTRAL_TAGS, "[THINK]Hm.[/THINK]", mistral_call),
    "Mistral's list": ("[TOOL_CALLS]", ["[TOOL_CALLS]"], "", mistral_list_call),
    "Phi-4-mini": ("<|/tool|>", ["<|tool_call|>", "<|/tool_call|>"], "", phi_call),
}
# The first formats are tried with every kind of tag, and the rest with the kind that their models have.
VARIANTS = [f"{name}, {tags}" for name in ("Hermes", "Qwen3.5", "Gemma 4") for tags in ("text", "added", "special")]
VARIANTS += [f"{name}, special" for name in ("FunctionGemma", "LFM2", "Llama 3", "Mistral", "Mistral's list")]
VARIANTS += ["Phi-4-mini, added"]


@pytest.fixture(scope="module")
def model_of(tmp_path_factory):
    @functools.cache
    def loaded(variant):
        name, kind = variant.split(", ")
        marker, tags, _, _ = FORMATS[name]
        words = tiny.tokenizer("{# " + marker + " #}" + LISTS_TOOLS)
        words.add_tokens([] if kind == "text" else tags, special_tokens=kind == "special")
        folder = tmp_path_factory.mktemp("native")
        return load(tiny.save(folder, words=words, vocab_size=len(words), max_position_embeddings=4096))

    return loaded


@pytest.fixture(scope="module", params=VARIANTS)
def native(request, model_of):
    _, _, thought, call = FORMATS[request.param.split(", ")[0]]
    return model_of(request.param), thought, call


SHORT = {"type": "string", "maxLength": 6}
ORDER = {
    "type": "object",
    "properties": {
        "note": {"type": "string"},
        "count": {"type": "integer"},
        "code": {"type": "string"},
        "rush": {"type": "boolean"},
        "to": {"anyOf": [{"$ref": "#/$defs/place"}, {"type": "null"}]},
        "sizes": {"type": "array", "items": {"type": "number"}},
    },
    "required": ["note"],
    "$defs": {"place": {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}},
}
SHOP = Tools([{"name": "place-order", "parameters": ORDER}, {"name": "shop.now"}])
ORDERS = [
    {
        "note": 'a "b": {c}, é\\\n  d',
        "count": -12,
        "code": "007",
        "rush": True,
        "to": {"city": "Oslo"},
        "sizes": [1.5, 2],
    },
    {"note": "", "code": "12", "to": None, "sizes": []},
]


def calls_of(reply):
    return [(call.name, json.loads(call.arguments)) for call in reply.tool_calls]


def test_what_a_model_means_to_call_comes_out_as_it_is(native, monkeypatch):
    model, thought, call = native
    meant = [*(("place-order", order) for order in ORDERS), ("shop.now", {})]
    text = thought + "Sure.\n" + "\n".join(call(*each) for each in meant)
    reply = scripted(model, Request([user("hi")], options={"max_tokens": 900}, tools=SHOP), text, monkeypatch)
    assert (reply.text, reply.finish_reason, calls_of(reply)) == ("Sure.", "tool_calls", meant)
    assert reply.reasoning == ("Hm." if thought else "")


def test_calls_that_are_written_into_the_history_are_in_the_format_that_is_parsed(native, monkeypatch):
    model, _, _ = native
    meant = [("place-order", ORDERS[0]), ("shop.now", {})]
    calls = [{"id": "1", "function": {"name": name, "arguments": arguments}} for name, arguments in meant]
    prompt = model.inputs.prompter.encode(Request([user("hi"), assistant("", tool_calls=calls)], tools=SHOP))
    written = model.inputs.detokenize(prompt).split("<start>assistant\n")[1].removesuffix("<end>\n")
    assert calls_of(scripted(model, Request([user("hi")], tools=SHOP), written, monkeypatch)) == meant


TIDE = Tools([{"name": "tide", "parameters": {"properties": {"port": {"type": "string"}, "more": {}}}}])
HULL = {"name": "tide", "arguments": {"port": "Hull"}}
BARE = '{"name": "tide", "parameters": {"port": "Hull"}}'


@pytest.mark.parametrize(
    ("variant", "text", "count"),
    [
        ("LFM2, special", """<|tool_call_start|>[tide(port="Hull"), tide(port='Hull')]<|tool_call_end|>One""", 2),
        ("LFM2, special", "<|tool_call_start|>[" + 'tide(port="Hull"),' * 9, 8),
        ("Llama 3, special", "<|python_tag|>" + BARE, 1),
        ("Llama 3, special", f"{BARE}; {BARE}", 2),
        ("Llama 3, special", '{"type": "function", ' + BARE[1:], 1),
        ("Mistral, special", '[TOOL_CALLS]tide[CALL_ID]a1B2c3D4e[ARGS]{"port": "Hull"}', 1),
        ("Mistral's list, special", "[TOOL_CALLS] " + json.dumps([HULL] * 3), 3),
        ("Phi-4-mini, added", f"<|tool_call|>{json.dumps([HULL] * 2)}<|/tool_call|>", 2),
    ],
)
def test_other_ways_in_which_a_family_writes_its_calls(variant, text, count, model_of, monkeypatch):
    reply = scripted(model_of(variant), Request([user("hi")], tools=TIDE), text, monkeypatch)
    assert (reply.text, reply.finish_reason) == ("", "tool_calls")
    assert calls_of(reply) == [("tide", {"port": "Hull"})] * count


@pytest.mark.filterwarnings("ignore:invalid escape sequence")
@pytest.mark.parametrize(
    "literal",
    [
        r"""'it\'s "a" ), b=\d\\ \u00e9\t'""",
        r'''"it's \"a\" True)]"''',
        """[True, False, None, -1.5e3, {'a': {"b": []}, 'c': 'd'}]""",
    ],
)
def test_a_python_value_means_what_it_means_to_python(literal, model_of, monkeypatch):
    text = f"<|tool_call_start|>[tide(more={literal})]<|tool_call_end|>"
    reply = scripted(model_of("LFM2, special"), Request([user("hi")], tools=TIDE), text, monkeypatch)
    assert calls_of(reply) == [("tide", {"more": ast.literal_eval(literal)})]


@pytest.mark.parametrize("text", ['{"name": "Ann", "age": 3}', '{"name": "tide", "age": 3}'])
@pytest.mark.parametrize("schema", [None, {"type": "object"}, {"properties": {"name": {}, "age": {}}}])
def test_json_that_only_begins_like_a_bare_call_is_an_answer(text, schema, model_of, monkeypatch):
    model = model_of("Llama 3, special")
    request = Request([user("hi")], tools=TIDE, constraint=schema and Constraint("json", schema, "f"))
    with monkeypatch.context() as patch:
        assert calls_of(scripted(model, request, BARE, patch)) == [("tide", {"port": "Hull"})]
    reply = scripted(model, request, text, monkeypatch)
    assert (reply.text, reply.tool_calls) == (text, [])


def test_one_call_is_all_if_they_may_not_be_parallel(native, monkeypatch):
    model, _, call = native
    request = Request([user("hi")], tools=replace(SHOP, parallel=False))
    assert calls_of(scripted(model, request, call("shop.now", {}) * 3, monkeypatch)) == [("shop.now", {})]


def test_a_result_that_the_model_invents_is_not_sent(native, monkeypatch):
    model, _, call = native
    reply = scripted(model, Request([user("hi")], tools=SHOP), call("shop.now", {}) + "\nIt is noon.", monkeypatch)
    assert (reply.text, reply.finish_reason, calls_of(reply)) == ("", "tool_calls", [("shop.now", {})])


def test_a_name_that_was_not_offered_is_never_called(native, monkeypatch):
    model, _, call = native
    reply = scripted(model, Request([user("hi")], tools=Tools([{"name": "now"}])), call("rm", {}), monkeypatch)
    if call is llama_call:  # with no tag, only the name makes it a call
        assert (reply.text, reply.tool_calls) == (call("rm", {}), [])
    else:
        assert {name for name, _ in calls_of(reply)} == {"now"}


def test_without_tools_a_call_is_text(native, monkeypatch):
    model, _, call = native
    reply = scripted(model, ask("hi"), call("now", {}), monkeypatch)
    assert (reply.tool_calls, reply.finish_reason, "now" in reply.text) == ([], "stop", True)


def test_a_call_that_is_cut_off_has_only_what_the_model_wrote(native, monkeypatch):
    model, _, call = native
    text = call("place-order", ORDERS[0])

    def reply_within(tokens):
        with monkeypatch.context() as patch:
            return scripted(model, Request([user("hi")], options={"max_tokens": tokens}, tools=SHOP), text, patch)

    (full,) = reply_within(900).tool_calls
    cut = [reply_within(tokens) for tokens in range(20, len(model.inputs.prompter.encode_text(text, False)) - 1, 9)]
    assert {reply.finish_reason for reply in cut} == {"length"}
    assert all(
        reply.in_call and full.arguments.startswith(made.arguments) for reply in cut for made in reply.tool_calls
    )
    assert len({made.arguments for reply in cut for made in reply.tool_calls}) > 5


def test_beside_a_schema_the_model_calls_or_fits_it(native, monkeypatch):
    model, _, call = native
    request = Request([user("hi")], tools=SHOP, constraint=Constraint("json", {"enum": [[1], [2]]}, "f"))
    with monkeypatch.context() as patch:
        assert calls_of(scripted(model, request, call("shop.now", {}), patch)) == [("shop.now", {})]
    assert scripted(model, request, "[2]", monkeypatch).text == "[2]"


def test_a_random_models_calls_fit_their_schema(native):
    digit = {"type": "integer", "minimum": 0, "maximum": 9}
    properties = {
        "person": {"properties": {"age": digit, "name": SHORT}, "required": ["age"], "type": "object"},
        "pair": {"type": "array", "items": SHORT, "minItems": 2, "maxItems": 2},
        "unit": {"enum": ["°C", "</tool_call>", 3, None]},
        "code": {"type": "string", "pattern": "^[A-Z]{2}$"},
        "maybe": {"anyOf": [SHORT, {"type": "null"}]},
        "count": digit,
    }
    schema = {"properties": properties, "required": ["pair", "unit", "code", "maybe"], "additionalProperties": False}
    tools = Tools([{"name": "f", "parameters": schema}], required=True, parallel=False)
    requests = [Request([user("hi")], options=WILD | {"seed": seed}, tools=tools) for seed in range(12)]
    for reply in map(whole, run(native[0], *requests)):
        ((_, arguments),) = calls_of(reply)
        jsonschema.validate(arguments, schema)


ODD_PARAMETERS = [
    None,
    {},
    {"type": "object", "properties": None, "required": None},
    {"type": "OBJECT", "properties": {"a": {"type": "STRING"}}},
    {
        "$schema": "http://json-schema.org/draft-04/schema#",
        "properties": {"a": {"minimum": 0, "exclusiveMinimum": True}},
    },
    {"properties": {"a": {"type": "string", "required": True}}},
    {"properties": {"a": {"type": "string", "format": "uri"}, "b": {"type": "integer", "format": "int64"}}},
    {"properties": {"a": {"type": "array", "uniqueItems": True}, "b": {"not": {}}}},
    {"properties": {"a": {"type": "string", "pattern": "^(?!x)(a)\\1$"}}, "required": ["a"]},
    {"properties": {"a": {"oneOf": [{"type": "object"}, {"type": "object", "required": ["b"]}]}}},
    {"properties": {"a": {"$ref": "#/components/schemas/Gone"}}, "required": ["a"]},
    {"properties": {"a": {"$ref": "http://127.0.0.1:1/a.json"}}},
    {"properties": {"child": {"$ref": "#"}, "a b:c": {"type": "any"}, "d": {"enum": []}}},
    {"properties": {"a": {"type": "integer", "minimum": 5, "maximum": 1}}, "required": ["a", "unlisted"]},
    {"properties": {"a": {"type": "array", "items": [{"type": "string"}]}, "b": "string", "c": True}},
    {"propertyNames": {"pattern": "^a"}, "if": {"required": ["a"]}, "then": {"required": ["b"]}},
]


def test_no_odd_tool_spoils_a_toolbox(native, monkeypatch):
    model, _, call = native
    odd = [{"name": f"odd{i}", "parameters": parameters} for i, parameters in enumerate(ODD_PARAMETERS)]
    request = Request([user("hi")], tools=Tools([*odd, *SHOP.functions]))
    reply = scripted(model, request, call("place-order", ORDERS[0]), monkeypatch)
    assert calls_of(reply) == [("place-order", ORDERS[0])]
    monkeypatch.undo()
    calling_each = [Request([user("hi")], options=WILD, tools=Tools([f], required=True, parallel=False)) for f in odd]
    for function, reply in zip(odd, map(whole, run(model, *calling_each)), strict=True):
        assert reply.tool_calls[0].name == function["name"]
        assert reply.finish_reason == "length" or isinstance(calls_of(reply)[0][1], dict)


def test_a_reader_of_text_alone_gets_thinking_only_in_place_of_an_answer(thinker, monkeypatch):
    request = replace(ask("hi", max_tokens=6), text_only=True)
    with monkeypatch.context() as patch:
        assert scripted(thinker, request, "<think>Let me see", patch).text == f"Let m\n\n{THINKING_CUT_OFF}"
    assert scripted(thinker, request, "<think>Hm</think>Yes", monkeypatch).text == "Ye"


@pytest.mark.parametrize(
    ("text", "said", "calls"),
    [
        ('[call]{"name": "now", "arguments": {}}[/call]', "", [ToolCall("now", "{}")]),
        ('[call]{"name": "rm", "arguments": {}}[/call]', '{"name": "rm", "arguments": {}}', []),
        ("[call]{oops[/call]!", "{oops!", []),
    ],
)
def test_a_format_that_only_the_tokenizer_describes(text, said, calls, tmp_path, monkeypatch):
    words = tiny.tokenizer(LISTS_TOOLS)
    fields = {"tool_calls": {"open": "[call]", "close": "[/call]", "content": "json", "repeats": True}}
    words.response_template = {"start_anchor": "assistant\n", "fields": fields | {"content": {"content": "text"}}}
    model = load(tiny.save(tmp_path, words=words))
    reply = scripted(model, Request([user("hi")], tools=Tools(FUNCTIONS[1:])), text, monkeypatch)
    assert (reply.text, reply.tool_calls) == (said, calls)
