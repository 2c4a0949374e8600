"""The real `openai` package against SmolLM2."""

import asyncio
import json
from typing import Literal

import pytest
from openai import AsyncOpenAI, BadRequestError, InternalServerError, NotFoundError
from pydantic import BaseModel

from tests.support import user

COUNT = "one, two, three,"
HARBOUR = [user("Describe a harbour")]
PARIS = [user("What is the weather in Paris?")]
CITY = {"type": "object", "properties": {"city": {"type": "string", "maxLength": 20}}, "required": ["city"]}
WEATHER = {"type": "function", "function": {"name": "weather", "description": "Get the weather", "parameters": CITY}}


class Pet(BaseModel):
    kind: Literal["cat", "dog"]
    likes_rain: bool


class Household(BaseModel):
    first: Pet
    second: Pet | None


@pytest.fixture
def chat(openai):
    def create(messages=HARBOUR, extra=None, **fields):
        fields = {"model": "smollm2", "max_tokens": 12, "temperature": 0} | fields
        return openai.chat.completions.create(messages=messages, extra_body=extra, **fields)

    return create


@pytest.fixture
def complete(openai):
    return lambda prompt=COUNT, **fields: openai.completions.create(
        model="smollm2", prompt=prompt, temperature=0, **fields
    )


def text(reply):
    return reply.choices[0].message.content


def test_an_answer_with_its_reason_and_usage(chat, smollm2):
    question = [user("What is the capital of France?")]
    reply = chat(question, max_tokens=40)
    assert "Paris" in text(reply)
    assert (reply.object, reply.model, reply.choices[0].finish_reason) == ("chat.completion", "smollm2", "stop")
    prompt = smollm2.inputs.tokenizer.apply_chat_template(question, add_generation_prompt=True, return_dict=False)
    assert reply.usage.prompt_tokens == len(prompt)
    assert reply.usage.completion_tokens == len(smollm2.inputs.tokenizer.encode(text(reply))) + 1
    assert reply.usage.total_tokens == reply.usage.prompt_tokens + reply.usage.completion_tokens
    assert chat(question).usage.prompt_tokens_details.cached_tokens == (len(prompt) - 1) // 16 * 16 > 0


@pytest.mark.parametrize("name", ["max_tokens", "max_completion_tokens"])
def test_both_token_limits(name, chat):
    reply = chat(**{"max_tokens": None, name: 3})
    assert (reply.usage.completion_tokens, reply.choices[0].finish_reason) == (3, "length")
    with pytest.raises(BadRequestError, match=f"{name} must be") as refusal:
        chat(**{"max_tokens": None, name: 0})
    assert refusal.value.param == name


@pytest.mark.parametrize("include_usage", [False, True])
def test_a_stream_adds_up_to_the_whole(include_usage, chat):
    fields = {"temperature": 1.5, "seed": 5, "n": 3}
    whole, chunks = chat(**fields), list(chat(**fields, stream=True, stream_options={"include_usage": include_usage}))
    if include_usage:
        last = chunks.pop()
        assert (last.choices, last.usage.completion_tokens) == ([], whole.usage.completion_tokens)
    assert len({chunk.id for chunk in chunks}) == 1
    assert all(len(chunk.choices) == 1 and chunk.usage is None for chunk in chunks)
    assert len({choice.message.content for choice in whole.choices}) == 3
    for choice in whole.choices:
        own = [chunk.choices[0] for chunk in chunks if chunk.choices[0].index == choice.index]
        assert own[0].delta.role == "assistant"
        assert "".join(part.delta.content or "" for part in own) == choice.message.content
        assert (
            [part.finish_reason for part in own if part.finish_reason]
            == [choice.finish_reason]
            == [own[-1].finish_reason]
        )


@pytest.mark.parametrize("narrow", [{"top_p": 0}, {"top_k": 1}, {"min_p": 1}])
def test_each_filter_can_make_a_hot_draw_greedy(narrow, chat):
    assert text(chat(temperature=2, seed=1, extra=narrow)) == text(chat()) != text(chat(temperature=2, seed=1))


@pytest.mark.parametrize("penalty", [{"repetition_penalty": 2}, {"presence_penalty": 2}, {"frequency_penalty": 2}])
def test_each_penalty_changes_the_text(penalty, chat):
    assert text(chat(max_tokens=48, extra=penalty)) != text(chat(max_tokens=48))


def test_ignore_eos_min_tokens_logit_bias_and_stop_token_ids(chat):
    assert text(chat(logit_bias={"2": 100})) == ""
    assert chat(logit_bias={"2": 100}, extra={"ignore_eos": True}).usage.completion_tokens == 12
    assert chat(logit_bias={"2": 100}, extra={"min_tokens": 4}).usage.completion_tokens == 5
    assert chat(logit_bias={"99": 100}, extra={"stop_token_ids": [99]}).choices[0].finish_reason == "stop"


async def test_many_clients_get_what_one_gets_alone(server):
    client = AsyncOpenAI(base_url=f"{server.url}/v1", api_key="none")

    async def ask(seed):
        reply = await client.chat.completions.create(model="default", messages=HARBOUR, seed=seed, max_tokens=16)
        return text(reply)

    assert (await asyncio.gather(*map(ask, range(16))))[7] == await ask(7)


def test_unknown_fields_and_nulls_are_ignored(chat):
    nulls = dict.fromkeys(["top_p", "stop", "n", "seed", "stream", "stream_options", "response_format", "audio"])
    parts = [{"type": "text", "text": "Describe a harbour", "cache_control": {}}]
    extra = nulls | {"num_ctx": 1, "store": True, "user": "u", "tools": [], "modalities": ["text"]}
    assert text(chat([{"role": "user", "content": parts, "id": 1}], extra)) == text(chat())


def test_roles_parts_and_a_continued_answer(chat):
    parts = [{"type": "text", "text": "Be"}, {"type": "text", "text": "brief."}]
    rest = [user("Hi"), {"role": "assistant", "content": None}, *HARBOUR]
    assert text(chat([{"role": "developer", "content": parts}, *rest])) == text(
        chat([{"role": "system", "content": "Be\nbrief."}, *rest])
    )
    begun = [user("Count to ten."), {"role": "assistant", "content": COUNT}]
    assert text(chat(begun, {"continue_final_message": True})).startswith(" four")


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"temperature": 2.1}, "temperature"),
        ({"temperature": "hot"}, "temperature"),
        ({"top_p": -1}, "top_p"),
        ({"max_tokens": 0}, "max_tokens"),
        ({"repetition_penalty": 0}, "repetition_penalty"),
        ({"n": 129}, "n"),
        ({"stop": [1]}, "stop.0"),
        ({"messages": []}, "messages"),
        ({"messages": [{"role": "wizard", "content": ""}]}, "messages.0.role"),
        ({"messages": [user([{"type": "image_url", "image_url": {"url": "x"}}])]}, "messages"),
        ({"audio": {"voice": "x"}}, "audio"),
        ({"logit_bias": {"49152": 1}}, "logit_bias"),
        ({"stop_token_ids": [49152]}, "stop_token_ids"),
        ({"logprobs": True, "top_logprobs": 21}, "top_logprobs"),
        ({"tool_choice": "required"}, "tool_choice"),
        (
            {"response_format": {"type": "json_schema", "json_schema": {"schema": {"not": {"minimum": 1}}}}},
            "response_format",
        ),
        ({"structured_outputs": {"grammar": "x"}}, "structured_outputs.grammar"),
    ],
)
def test_a_bad_field_is_named_before_any_stream(fields, param, chat):
    with pytest.raises(BadRequestError) as refusal:
        chat(extra=fields, stream=True)
    assert (refusal.value.param, refusal.value.type) == (param, "invalid_request_error")


def test_a_prompt_past_the_context_gives_both_counts(chat):
    with pytest.raises(
        BadRequestError, match=r"maximum context length is 8192 tokens, but the prompt has 90\d\d"
    ) as refusal:
        chat([user("pear " * 9000)], stream=True)
    assert refusal.value.code == "context_length_exceeded"


def test_models(openai, chat):
    assert [model.id for model in openai.models.list()] == ["smollm2", "juliagpt-demo", "absent"]
    assert (openai.models.retrieve("smollm2").runner, openai.models.retrieve("absent").loaded) == ("fused", False)
    for ask in (lambda: openai.models.retrieve("a/b"), lambda: chat(model="gpt-4")):
        with pytest.raises(NotFoundError, match="This server has: smollm2"):
            ask()
    with pytest.raises(InternalServerError, match="can't be loaded") as failure:
        chat(model="absent")
    assert "secret" not in str(failure.value)
    assert len(text(chat(model="juliagpt-demo"))) == 12
    assert openai.models.retrieve("juliagpt-demo").runner == "fused"


def test_chat_logprobs(chat):
    reply = chat(logprobs=True, top_logprobs=3)
    entries = reply.choices[0].logprobs.content
    assert bytes(byte for entry in entries for byte in entry.bytes).decode() == text(reply)
    for entry in entries:
        top = [other.logprob for other in entry.top_logprobs]
        assert (len(top), top) == (3, sorted(top, reverse=True))
        assert top[0] == entry.logprob <= 0
    chunks = chat(logprobs=True, top_logprobs=3, stream=True)
    assert [entry for chunk in chunks if (found := chunk.choices[0].logprobs) for entry in found.content] == entries


def test_completions_take_every_form_of_prompt(complete, server):
    ids = server.post("/tokenize", prompt=COUNT).json()["tokens"]
    assert server.post("/detokenize", tokens=ids).json() == {"prompt": COUNT}
    for prompt, count in ((COUNT, 1), (ids, 1), ([COUNT, COUNT], 2), ([ids, ids], 2)):
        reply = complete(prompt, max_tokens=4, n=2)
        assert [(c.index, c.text, c.finish_reason) for c in reply.choices] == [
            (i, " four, five,", "length") for i in range(2 * count)
        ]
        assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (6 * count, 8 * count)
    with pytest.raises(BadRequestError, match="token id outside"):
        complete([49152])


def test_a_stop_string_that_ends_inside_a_token(complete):
    chunks = [chunk.choices[0] for chunk in complete(stop=["r, fi"], stream=True)]
    assert ("".join(chunk.text for chunk in chunks), chunks[-1].finish_reason) == (" fou", "stop")


@pytest.mark.parametrize("max_tokens", [0, 1])
def test_a_prompt_is_scored(max_tokens, complete):
    choice = complete(echo=True, logprobs=1, max_tokens=max_tokens).choices[0]
    scores = choice.logprobs
    assert choice.text == "".join(scores.tokens) == COUNT + " four" * max_tokens
    assert (len(scores.token_logprobs), scores.token_logprobs[0], scores.top_logprobs[0]) == (
        6 + max_tokens,
        None,
        None,
    )
    assert scores.text_offset[:3] == [0, 3, 4]
    assert scores.token_logprobs[5] == max(scores.top_logprobs[5].values())


def test_the_tokenizer_routes(server):
    info = server.http.get("/tokenizer_info").json()
    assert (info["eos_token"], "im_start" in info["chat_template"]) == ("<|im_end|>", True)
    assert server.post("/tokenize", messages=HARBOUR).json()["tokens"][0] == 1
    assert server.post("/detokenize", tokens=[-1]).status_code == 400


def test_structured_output(openai, chat):
    parsed = openai.chat.completions.parse(
        model="smollm2", messages=[user("Invent two pets.")], response_format=Household
    )
    assert isinstance(parsed.choices[0].message.parsed, Household)
    question = [user("Give France's capital as JSON.")]
    assert isinstance(json.loads(text(chat(question, response_format={"type": "json_object"}, max_tokens=300))), dict)
    assert text(chat(extra={"structured_outputs": {"choice": ["calm", "busy"]}})) in ("calm", "busy")
    assert text(chat(extra={"guided_regex": r"\d{4}"})).isdigit()


def test_a_tool_call_and_its_result(chat):
    named = {"type": "function", "function": {"name": "weather"}}
    choice = chat(PARIS, tools=[WEATHER], tool_choice=named, max_tokens=60).choices[0]
    (call,) = choice.message.tool_calls
    assert (choice.finish_reason, choice.message.content) == ("tool_calls", None)
    assert (call.function.name, json.loads(call.function.arguments)) == ("weather", {"city": "Paris"})
    history = [*PARIS, choice.message, {"role": "tool", "tool_call_id": call.id, "content": "Sunny, 21 degrees"}]
    assert text(chat(history, tools=[WEATHER], tool_choice="none"))
    older = chat(PARIS, functions=[WEATHER["function"]], function_call={"name": "weather"}, max_tokens=60).choices[0]
    assert (older.finish_reason, older.message.function_call.name) == ("function_call", "weather")


def test_langchain(server):
    from langchain_openai import ChatOpenAI

    model = ChatOpenAI(base_url=f"{server.url}/v1", api_key="none", model="smollm2", temperature=0, max_tokens=80)
    assert "Paris" in model.invoke("What is the capital of France?").content
    assert isinstance(model.with_structured_output(Pet).invoke("Invent a pet."), Pet)
    assert model.bind_tools([WEATHER], tool_choice="weather").invoke(PARIS).tool_calls[0]["args"] == {"city": "Paris"}


def test_litellm(server):
    import litellm

    where = {"model": "hosted_vllm/smollm2", "api_base": f"{server.url}/v1", "temperature": 0, "max_tokens": 8}
    whole = litellm.completion(messages=HARBOUR, **where).choices[0].message.content
    assert (
        "".join(
            chunk.choices[0].delta.content or "" for chunk in litellm.completion(messages=HARBOUR, stream=True, **where)
        )
        == whole
    )
    with pytest.raises(litellm.ContextWindowExceededError):
        litellm.completion(messages=[user("pear " * 9000)], **where)
