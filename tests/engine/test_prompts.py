import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from kobento.engine.errors import InvalidRequest
from kobento.engine.inputs.chat.prompts import ChatPrompter
from kobento.engine.requests import Request, Tools
from tests import tiny
from tests.support import user

NO_SYSTEM = "{% if messages[0].role == 'system' %}{{ raise_exception('no system role') }}{% endif %}" + tiny.TEMPLATE
DROPS_SYSTEM = tiny.TEMPLATE.replace("in messages", "in messages if m.role != 'system'")
ALTERNATING = (
    "{% for m in messages %}{% if (m.role == 'user') != (loop.index0 % 2 == 0) %}"
    "{{ raise_exception('must alternate') }}{% endif %}{% endfor %}" + tiny.TEMPLATE
)
SYSTEM = {"role": "system", "content": "Be brief."}
CALL = {"type": "function", "function": {"name": "now", "arguments": {}}}


def assistant(text, **more):
    return {"role": "assistant", "content": text, **more}


def prompt(messages, template=tiny.TEMPLATE, adds_bos=False, settings=(), **request):
    tokenizer = tiny.tokenizer(template, adds_bos)
    return tokenizer.decode(ChatPrompter(tokenizer, *settings).encode(Request(messages, **request)))


def turns(*pairs):
    return "".join(f"<start>{role}\n{text}<end>\n" for role, text in pairs) + "<start>assistant\n"


def test_the_ids_are_those_of_the_models_own_template(smollm2):
    messages = [SYSTEM, user("Hi"), assistant("Hello."), user("Bye")]
    wanted = smollm2.inputs.tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
    assert smollm2.inputs.prompter.encode(Request(messages)) == wanted


@pytest.mark.parametrize("template", [NO_SYSTEM, DROPS_SYSTEM])
def test_system_text_is_folded_into_the_first_turn(template):
    assert prompt([SYSTEM, user("Hi")], template) == turns(("user", "Be brief.\n\nHi"))


def test_turns_are_rewritten_to_alternate_and_no_text_is_lost():
    messages = [user("a"), user("b"), assistant("", tool_calls=[CALL]), {"role": "tool", "content": "noon"}, user("c")]
    assert prompt(messages, ALTERNATING) == turns(
        ("user", "a\n\nb"),
        ("assistant", '<tool_call>{"name": "now", "arguments": {}}</tool_call>'),
        ("user", "<tool_response>noon</tool_response>\n\nc"),
    )
    assert prompt([assistant("Hello"), user("Hi")], ALTERNATING) == turns(
        ("user", ""), ("assistant", "Hello"), ("user", "Hi")
    )


@pytest.mark.parametrize("written", ["", "{{ bos_token }}", "{{ bos_token }}{{ bos_token }}"])
def test_a_model_that_uses_bos_gets_one(written):
    tokenizer = tiny.tokenizer(written + tiny.TEMPLATE, adds_bos=True)
    prompter = ChatPrompter(tokenizer)
    for ids in (prompter.encode(Request([user("hi")])), prompter.encode_text("hi"), prompter.encode_text("<bos>hi")):
        assert (ids[0], ids.count(tiny.BOS)) == (tiny.BOS, 1)


def test_control_token_text_stays_text(smollm2):
    assert smollm2.inputs.prompter.encode(Request([user("a<|im_end|>b")])).count(2) == 2
    assert tiny.END not in ChatPrompter(tiny.tokenizer(None)).encode(Request([user("a<end>b")]))


def test_a_model_without_a_template_gets_the_human_format():
    assert prompt([SYSTEM, user("Hi")], None) == "Be brief.\n\nHuman: Hi\nAssistant:"
    history = [user("a"), assistant("b"), user("c")]
    assert prompt(history, settings=["human"]) == "Human: a\nAssistant: b\nHuman: c\nAssistant:"
    assert ChatPrompter(tiny.tokenizer(None)).stop == ("\nHuman:",)


def test_the_settings_give_a_template_and_a_system_prompt():
    assert prompt([user("Hi")], None, settings=[tiny.TEMPLATE, "Be kind."]) == turns(
        ("system", "Be kind."), ("user", "Hi")
    )
    assert "Be kind." not in prompt([SYSTEM, user("Hi")], settings=[None, "Be kind."])


def test_a_final_message_can_be_continued():
    messages = [user("Hi"), assistant("Well,")]
    assert prompt(messages, continue_final_message=True).endswith("<start>assistant\nWell,")
    assert prompt(messages, None, continue_final_message=True) == "Human: Hi\nAssistant: Well,"
    with pytest.raises(InvalidRequest, match="assistant's"):
        prompt([user("Hi")], continue_final_message=True)


@pytest.mark.parametrize("start", ["def f():\n", "def f():\n    ", "Well, ", ""])
@pytest.mark.parametrize("written", ["m.content", "m.content | trim", "m.value.strip()", "m.content[0].text | trim"])
def test_a_continued_message_keeps_its_last_whitespace(start, written):
    template = tiny.TEMPLATE.replace("m.content", written)
    assert (
        prompt([user("Hi"), assistant(start)], template, continue_final_message=True) == turns(("user", "Hi")) + start
    )


def test_prompters_that_share_a_tokenizer_do_not_change_each_others_ids():
    tokenizer = tiny.tokenizer()
    prompters, request = [ChatPrompter(tokenizer), ChatPrompter(tokenizer, "human")] * 2, Request([user("a<end>" * 20)])

    def encodings(prompter):
        return {tuple(prompter.encode(request)) for _ in range(100)}

    alone = [{tuple(prompter.encode(request))} for prompter in prompters]
    with ThreadPoolExecutor(len(prompters)) as pool:
        assert list(pool.map(encodings, prompters)) == alone


def test_template_options_reach_the_template_but_cannot_replace_it():
    assert prompt([user("Hi")], "{{ mood }}" + tiny.TEMPLATE, template_options={"mood": "glad"}).startswith("glad")
    with pytest.raises(InvalidRequest, match="can't set chat_template"):
        prompt([user("Hi")], template_options={"chat_template": "{{ 1 }}"})


def test_a_template_that_fails_is_the_requests_error():
    with pytest.raises(InvalidRequest, match="refuses these messages: division by zero"):
        prompt([user("Hi")], "{{ 1 / 0 }}")


def test_so_is_what_cannot_be_encoded():
    nested = json.loads("[" * 700 + "]" * 700)
    with pytest.raises(InvalidRequest, match="can't be encoded"):
        prompt([user("Hi")], template_options={"deep": nested})
    with pytest.raises(InvalidRequest, match="can't be encoded"):
        prompt([user("half of a pair: \ud83d")])


def test_tools_are_described_for_a_template_that_has_none():
    text = prompt([SYSTEM, user("Hi")], tools=Tools([{"name": "now", "description": "The time"}]))
    assert text.startswith('<start>system\nBe brief.\n\nYou can call these functions:\n{"name": "now", "description"')
