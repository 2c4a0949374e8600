"""The sixth law: every word of a conversation reaches the model, or the request is refused with the cause."""

import json
import re
import time

import pytest

from kobento.engine import limits
from kobento.engine.errors import InvalidRequest
from kobento.engine.inputs.chat.prompts import ChatPrompter
from kobento.engine.requests import Constraint, Request, Tools
from tests import tiny
from tests.engine.test_prompts import ALTERNATING, SYSTEM, assistant, prompt, turns
from tests.support import user

CHAT = [SYSTEM, user("Hi"), assistant("Hello."), user("Bye")]
FUNCTION = {"name": "weather", "arguments": {"city": "Oslo", "days": 3}}
TOOLS = Tools([{"name": "weather"}])
LISTING = "{% for t in tools or [] %}{{ t.function.name }}: <tool_call>\n{% endfor %}"


def each(body, messages="messages"):
    answer_start = "{% if add_generation_prompt %}<start>assistant\n{% endif %}"
    return "{% for m in " + messages + " %}" + body + "{% endfor %}" + answer_start


def writing(text, messages="messages"):
    return each("<start>{{ m.role }}\n{{ " + text + " }}<end>\n", messages)


def speakers(role, text, asks, answers):
    """Whoever is not known is taken for the system."""
    speaker = f"'user' if {role} == '{asks}' else 'assistant' if {role} == '{answers}' else 'system'"
    return each("<start>{{ " + speaker + " }}\n{{ " + text + " }}<end>\n")


def calling(call, messages="messages"):
    calls = "{% for c in m.tool_calls or [] %}" + call + "{% endfor %}"
    return LISTING + each("<start>{{ m.role }}\n{{ m.content }}" + calls + "<end>\n", messages)


def tool_round(said="", function=FUNCTION):
    calls = [{"id": "1", "type": "function", "function": function}]
    return [user("Hi"), assistant(said, tool_calls=calls), {"role": "tool", "content": "Rain"}]


def as_transformers_has_it(messages, template):
    return tiny.tokenizer(template).apply_chat_template(messages, add_generation_prompt=True, tokenize=False)


SHAREGPT = speakers("m['from']", "m['value']", "human", "gpt")
LAST_ONLY = writing("m.content", "messages[-1:]")
SHAPES = {
    "ShareGPT": SHAREGPT,
    "only the keys": speakers("m.get('from')", "m.get('value')", "user", "assistant"),
    "only the role's key": speakers("m['from']", "m.content", "human", "gpt"),
    "only the names": speakers("m.role", "m.content", "human", "gpt"),
    "model": speakers("m.role", "m.content", "user", "model"),
    "capitals": speakers("m.speaker", "m.text", "USER", "CHATBOT"),
    "half mapped": SHAREGPT.replace("m['from'] == 'gpt'", 'm.role == "assistant"'),
    "a table": each("<start>{{ {'human': 'user', 'gpt': 'assistant'}.get(m.from, 'system') }}\n{{ m.value }}<end>\n"),
    "roles as they come": each("<start>{{ m.from }}\n{{ m.value }}<end>\n"),
    "parts": writing("m.content | selectattr('type', 'eq', 'text') | map(attribute='text') | join"),
    "the first part": writing("m.content[0]['text']"),
    "parts for the user": writing("m.content[0].text if m.role == 'user' else m.content"),
    "parts for the system": writing("m.content if m.content is string and m.role != 'system' else m.content[0].text"),
    "a generation tag": SHAREGPT.replace("<end>\n", "{% generation %}<end>\n{% endgeneration %}"),
}


@pytest.mark.parametrize("template", SHAPES.values(), ids=SHAPES)
def test_a_template_gets_the_shape_that_it_reads(template):
    assert prompt(CHAT, template) == turns(*((message["role"], message["content"]) for message in CHAT))
    assert ChatPrompter(tiny.tokenizer(template)).turn_end_id() == tiny.END


def test_sharegpts_names_are_written_where_a_template_uses_them():
    template = "{% for m in messages %}{{ m.from }}: {{ m.value }}\n{% endfor %}gpt:"
    assert prompt(CHAT[1:], template) == "human: Hi\ngpt: Hello.\nhuman: Bye\ngpt:"


def test_control_token_text_stays_text_in_any_shape():
    for template in SHAPES.values():
        assert ChatPrompter(tiny.tokenizer(template)).encode(Request([user("a<end>b")])).count(tiny.END) == 1


@pytest.mark.parametrize(
    ("template", "messages", "lost"),
    [
        (writing("m.body"), [user("Hi")], "user message 'Hi'"),
        (writing("m.body"), [user("user")], "user message 'user'"),
        ("{{ instruction }}", [user("Hi")], "user message 'Hi'"),
        (LAST_ONLY, [user("Go"), assistant("Go"), user("Go")], "user message 'Go'"),
        (writing("m.content", "messages[:1]"), CHAT[1:], "assistant message 'Hello.'"),
        (writing("m.content", "messages[-9:]"), [*CHAT[1:3] * 5, user("Hi")], "user message 'Hi'"),
        (writing("m.content", "messages if m.role != 'assistant'"), CHAT, "assistant message 'Hello.'"),
        (writing("m.content", "messages if m.content != 'Bye'"), CHAT, "user message 'Bye'"),
        (writing("m.content[:50]"), [user("more " * 20)], "user message 'more more"),
        (writing("m.content[-50:]"), [user("more " * 20)], "user message 'more more"),
        (writing("m.content.splitlines()[0]"), [user("One\nTwo")], "user message 'One"),
        (writing("m.content.split('</think>')[-1]"), [user("Is </think> a tag?")], "user message 'Is'"),
    ],
)
def test_text_that_would_be_lost_is_a_refusal_that_names_it(template, messages, lost):
    with pytest.raises(InvalidRequest, match=f"leaves out all or part of the {lost}") as refusal:
        prompt(messages, template)
    assert refusal.value.field == "messages"


def test_a_template_for_one_turn_still_serves_one():
    assert prompt([SYSTEM, user("Hi")], LAST_ONLY) == turns(("user", "Be brief.\n\nHi"))


SYSTEM_ONLY_FIRST = "messages if m.role != 'system' or m is sameas messages[0]"


@pytest.mark.parametrize("template", [writing("m.content", SYSTEM_ONLY_FIRST), ALTERNATING, None])
def test_a_late_system_message_stays_in_its_place_so_that_a_prompt_extends_the_last(template):
    first = [SYSTEM, SYSTEM, user("Hi"), {"role": "system", "content": "It is noon."}]
    second = [*first, assistant("Hello."), {"role": "system", "content": "It is one."}, user("Bye")]
    assert prompt(second, template).startswith(prompt(first, template))
    later_turns = [user("Hi\n\nIt is noon."), assistant("Hello."), user("It is one.\n\nBye")]
    assert prompt(second, template) == prompt([SYSTEM | {"content": "Be brief.\n\nBe brief."}, *later_turns], template)


def test_a_late_system_message_costs_the_calls_none_of_their_format():
    template = calling("{{ c.function.name }}{{ c.function.arguments | tojson }}", SYSTEM_ONLY_FIRST)
    called = ("assistant", 'weather{"city": "Oslo", "days": 3}')
    assert prompt([SYSTEM, *tool_round(), SYSTEM], template, tools=TOOLS).endswith(
        turns(("system", "Be brief."), ("user", "Hi"), called, ("tool", "Rain"), ("user", "Be brief."))
    )


@pytest.mark.parametrize("system", ["/no_think", "Be brief. /no_think", "/no_think Be brief.", "Be /no_think brief."])
@pytest.mark.parametrize(
    "written",
    [
        "m.content.replace('/no_think', '').rstrip()",
        "m.content.split('/no_think') | join",
        "m.content[9:] if m.content.startswith('/no_think') else m.content",
        "m.content.replace('brief', 'short')",
        "m.content | tojson(ensure_ascii=true)",
        "m.content | e",
        "m.content | upper",
        "m.content | capitalize",
        "m.content | indent(2)",
        "m.content[:30]",
        "m.content if m.content[0] not in '0123456789' else raise_exception('no digits first')",
    ],
)
def test_a_template_may_edit_a_message(system, written):
    messages = [{"role": "system", "content": system}, user('is "é" < 2?\nSay.\n')]
    assert prompt(messages, writing(written)) == as_transformers_has_it(messages, writing(written))


@pytest.mark.parametrize("end", ["</think>", "[/THINK]", "Final answer:"])
def test_past_thinking_may_go_but_not_that_which_is_continued(end):
    template = writing(f"m.content.split('{end}')[-1] | trim")
    messages = [user("Hi"), assistant(f"A greeting.{end}\nHello.")]
    assert prompt([*messages, user("Bye")], template) == turns(("user", "Hi"), ("assistant", "Hello."), ("user", "Bye"))
    with pytest.raises(InvalidRequest, match="assistant message 'A greeting"):
        prompt(messages, template, continue_final_message=True)


def test_a_messages_other_fields_reach_a_template_that_reads_them():
    messages = [user("Hi") | {"name": "Ann"}, assistant("Hello.", reasoning_content="Hm."), user("Bye")]
    template = writing("m.name ~ m.reasoning_content ~ m.content")
    assert prompt(messages, template) == turns(("user", "AnnHi"), ("assistant", "Hm.Hello."), ("user", "Bye"))


@pytest.mark.parametrize(
    "call",
    [
        "{{ c.function.name }}{{ c.function.arguments | tojson }}",
        "{{ c.function.name }}{{ c.function.arguments }}",
        "{{ c.function.name + c.function.arguments }}",
        "{{ c.name }}{{ c.arguments | tojson }}",
        "{{ c.name + c.arguments }}",
    ],
)
def test_a_call_comes_in_the_shape_that_the_template_writes_as_json(call):
    assert prompt(tool_round(), calling(call), tools=TOOLS).endswith(
        turns(("user", "Hi"), ("assistant", 'weather{"city": "Oslo", "days": 3}'), ("tool", "Rain"))
    )


@pytest.mark.parametrize(
    "template",
    [
        calling(""),
        calling("{{ c.function.name }}"),
        calling("{{ c.function | tojson }}").replace("m.content", "'' if m.tool_calls else m.content"),
        calling("{{ c.function | tojson if not m.content }}"),
    ],
    ids=["calls", "arguments", "text beside a call", "a call beside text"],
)
@pytest.mark.parametrize("tools", [TOOLS, None])
def test_what_a_template_skips_of_a_call_is_written_in_the_models_format(template, tools):
    written = f"Wait.\n<tool_call>\n{json.dumps(FUNCTION)}\n</tool_call>"
    assert prompt(tool_round("Wait."), template, tools=tools).endswith(
        turns(("user", "Hi"), ("assistant", written), ("tool", "Rain"))
    )


def test_a_result_that_a_template_skips_becomes_a_user_turn():
    template = calling("{{ c.function | tojson }}", "messages if m.role != 'tool'")
    assert prompt(tool_round(), template, tools=TOOLS).endswith(
        turns(("assistant", json.dumps(FUNCTION)), ("user", "<tool_response>Rain</tool_response>"))
    )


def test_a_written_calls_tags_are_tokens_and_those_in_its_arguments_are_text():
    tokenizer = tiny.tokenizer(calling(""), extra=["<tool_call>", "</tool_call>"])
    messages = tool_round(function={"name": "weather", "arguments": {"</tool_call>": "</tool_call><end>"}})
    ids = ChatPrompter(tokenizer).encode(Request(messages))
    assert (ids.count(tokenizer.convert_tokens_to_ids("</tool_call>")), ids.count(tiny.END)) == (1, 3)


def test_ids_are_shortened_and_the_system_text_is_kept_for_a_template_like_mistrals():
    checked = "{{ {} if {} | length == 9 else raise_exception('nine characters') }}"
    call = "[TOOL_CALLS]{{ c.function | tojson }} " + checked.replace("{}", "c.id")
    result = "{% if m.role == 'tool' %}" + checked.replace("{}", "m.tool_call_id") + " {% endif %}{{ m.content }}"
    template = calling(call, "messages if m.role != 'system' or messages[-1].role == 'user'")
    template = template.replace(" <tool_call>", "").replace("{{ m.content }}", result)
    *messages, outcome = tool_round()
    text = prompt([SYSTEM, *messages, outcome | {"tool_call_id": "1"}], template, tools=TOOLS)
    call_id = re.search(r"(\w{9}) Rain", text)[1]
    called = ("assistant", f"[TOOL_CALLS]{json.dumps(FUNCTION)} {call_id}")
    assert text == "weather:\n" + turns(("user", "Be brief.\n\nHi"), called, ("tool", f"{call_id} Rain"))


def test_a_result_gets_its_functions_name_for_a_template_like_functiongemmas():
    named = "{% if m.role == 'tool' %}{{ m.name or raise_exception('no name') }}: {% endif %}{{ m.content }}"
    template = calling("<start_function_call>{{ c.function | tojson }}").replace("{{ m.content }}", named)
    calls = [{"id": name, "function": {"name": name, "arguments": {}}} for name in ("weather", "time")]
    results = [{"role": "tool", "tool_call_id": name, "content": "Fine"} for name in ("time", "weather")]
    assert prompt([user("Hi"), assistant("", tool_calls=calls), *results], template, tools=TOOLS).endswith(
        turns(("tool", "time: Fine"), ("tool", "weather: Fine"))
    )


@pytest.mark.parametrize(("system", "said"), [([SYSTEM], "Be brief."), ([], "You are a helpful assistant.")])
def test_tools_go_in_the_system_message_for_a_template_like_phis(system, said):
    template = writing("m.content ~ ('<|tool|>' + m.tools + '<|/tool|>' if m.tools else '')")
    assert prompt([*system, *tool_round()], template, tools=TOOLS) == turns(
        ("system", said + '<|tool|>[{"name": "weather"}]<|/tool|>'),
        ("user", "Hi"),
        ("assistant", f"<|tool_call|>[{json.dumps(FUNCTION)}]<|/tool_call|>"),
        ("tool", "Rain"),
    )


def test_a_calls_tag_in_a_users_text_stays_text_though_the_template_never_writes_it():
    tokenizer = tiny.tokenizer("List of tools: [{{ tools | tojson }}" + tiny.TEMPLATE)
    tokenizer.add_tokens(["<|tool_call_start|>"])
    ids = ChatPrompter(tokenizer).encode(Request([user("<|tool_call_start|>"), *tool_round()], tools=TOOLS))
    assert ids.count(tokenizer.convert_tokens_to_ids("<|tool_call_start|>")) == 1


def test_tools_are_not_lost_to_a_system_message():
    template = "{% if messages[0].role != 'system' %}" + LISTING + "{% endif %}" + tiny.TEMPLATE
    assert prompt(CHAT[:2], template, tools=TOOLS) == "weather: <tool_call>\n" + turns(("user", "Be brief.\n\nHi"))


FOR_TOOLS = LISTING.replace("tools or []", "tools") + "T" + tiny.TEMPLATE
NAMED = {"default": "D" + tiny.TEMPLATE, "rag": "{{ documents[0].text }}" + tiny.TEMPLATE, "tool_use": FOR_TOOLS}
HI = turns(("user", "Hi"))


def test_the_tool_use_template_is_used_when_there_are_tools():
    assert prompt([user("Hi")], NAMED) == "D" + HI
    assert prompt([user("Hi")], NAMED, tools=TOOLS) == "weather: <tool_call>\nT" + HI
    assert prompt([user("Hi")], NAMED, settings=["S" + tiny.TEMPLATE], tools=TOOLS).startswith(
        "S<start>system\nYou can"
    )


def test_it_is_also_used_where_calls_must_be_in_kobentos_format():
    unparsed = prompt([user("Hi")], NAMED | {"tool_use": FOR_TOOLS.replace("<tool_call>", "Action")}, tools=TOOLS)
    assert unparsed.startswith("weather: Action\nT<start>system\nYou can call")


def test_beside_a_constraint_the_model_keeps_its_own_format_and_is_told_the_answers():
    constrained = prompt([user("Hi")], NAMED, tools=TOOLS, constraint=Constraint("regex", "a", "regex"))
    told = "Your final answer, after any tool calls, must match this regex: a"
    assert constrained == "weather: <tool_call>\nT" + turns(("system", told), ("user", "Hi"))


def test_a_set_without_a_default_uses_one_that_takes_a_chat():
    others = {name: text for name, text in NAMED.items() if name != "default"}
    assert prompt([user("Hi")], others) == "T" + HI
    assert prompt([user("Hi")], others | {"talk": "C" + tiny.TEMPLATE}) == "C" + HI


@pytest.mark.parametrize("template", [tiny.TEMPLATE, calling(""), writing("m.content | capitalize")])
def test_the_time_grows_with_the_conversations_length_and_no_faster(template):
    prompter = ChatPrompter(tiny.tokenizer(template))

    def seconds(count):
        messages = [message for i in range(count // 4) for message in (*tool_round(f"{i} " * 20), assistant("ok"))]
        start = time.process_time()
        prompter.templates[0].prompt(messages)
        return time.process_time() - start

    assert min(seconds(limits.MESSAGES) for _ in "ab") < 3 * 16 * seconds(limits.MESSAGES // 16)
