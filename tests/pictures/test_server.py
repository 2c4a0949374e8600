"""Pictures through every API, client and command."""

import base64
import contextlib
import io
import json
import select
import socket

import anthropic
import bentoml
import httpx
import openai
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageDraw, ImageFont

import kobento as library
from benchmarks.models import hub_folder
from kobento.protocol.json_body import MAX_BODY_BYTES, MAX_BYTES_WITH_PICTURES
from tests.converters.conftest import kobento  # noqa: F401
from tests.pictures import seeing
from tests.pictures.seeing import picture, saved, shows, url_of
from tests.server.process import WITH_FAULTS, Server, settings_file, until
from tests.server.test_guards import unread
from tests.support import user

KEY = "sesame-123"
CHAT, RESPONSES, MESSAGES = "/v1/chat/completions", "/v1/responses", "/v1/messages"
SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
FIRST, SECOND = picture(1), picture(2)
GREEDY = {"temperature": 0, "max_tokens": 16}
CALL = {"role": "assistant", "tool_calls": [{"id": "1", "function": {"name": "look", "arguments": "{}"}}]}

_PARTS = "{% for part in m.content %}{{ '<image>' if part.type == 'image' else part.text }}{% endfor %}"
_RESULTS = {  # what a template makes of a tool's result that is a list of parts
    "shows-parts": _PARTS,
    "prints-parts": "{{ m.content }}",
    "keeps-words": "{% for part in m.content %}{{ part.text }}{% endfor %}",
    "wants-a-string": "{{ '' + m.content }}",
}


def template_with_tools(results):
    return (
        "{% if tools %}{{ tools | tojson }}{% endif %}{% for m in messages %}<start>{{ m.role }}\n"
        "{% if m.content is string %}{{ m.content }}{% elif m.role == 'tool' %}" + results + "{% else %}" + _PARTS +
        "{% endif %}{% for call in m.tool_calls or [] %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}"
        "<end>\n{% endfor %}{% if add_generation_prompt %}<start>assistant\n{% endif %}"
    )  # fmt: skip


@pytest.fixture(scope="module")
def speller(tmp_path_factory):
    return seeing.speller(tmp_path_factory.mktemp("speller"), "idefics3")


@pytest.fixture(scope="module")
def sighted(tmp_path_factory, speller, tiny_folder):
    folder = tmp_path_factory.mktemp("sighted")
    models = seeing.served(idefics3=speller, qwen3_5=seeing.speller(folder / "qwen", "qwen3_5"), blind=tiny_folder)
    for name, results in _RESULTS.items():
        (folder / f"{name}.jinja").write_text(template_with_tools(results))
        models.append(models[0] | {"name": name, "chat_template": str(folder / f"{name}.jinja")})
    with Server(folder, WITH_FAULTS, KOBENTO_CONFIG=settings_file(folder, models), KOBENTO_API_KEY=KEY) as running:
        yield running


@pytest.fixture(scope="module")
def gpt(sighted):
    return openai.OpenAI(base_url=f"{sighted.url}/v1", api_key=KEY, max_retries=0)


@pytest.fixture(scope="module")
def claude(sighted):
    return anthropic.Anthropic(base_url=sighted.url, api_key=KEY, max_retries=0, timeout=180)


def answer_to(server, *messages, **fields):
    reply = server.post(CHAT, messages=messages, **fields)
    assert reply.status_code == 200, reply.text
    return reply.json()["choices"][0]["message"]["content"]


def prompt_of(server, *messages, **fields):
    return server.post("/tokenize", messages=messages, **fields).raise_for_status().json()["tokens"]


@pytest.fixture(scope="module")
def expected(sighted):
    """The default model's answer to the first picture, which another picture would change."""
    first, second = (answer_to(sighted, shows(each, "What?")) for each in (FIRST, SECOND))
    assert first != second
    return first


def text(words, kind="text"):
    return {"type": kind, "text": words}


def input_image(image, **more):
    return {"type": "input_image", "image_url": url_of(image), **more}


def image_block(image):
    data = base64.b64encode(saved(image)).decode()
    return {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": data}}


def given_as(image, field="image"):
    return [user([{"type": "image", field: image}, text("What?")])]


@pytest.mark.parametrize("model", ["idefics3", "qwen3_5"])
def test_the_three_apis_give_transformers_prompt_and_one_answer(model, sighted, gpt, claude):
    ids = seeing.processed(model, [("user", [FIRST, "or", SECOND])])["input_ids"][0].tolist()
    messages = [shows(FIRST, "or", SECOND)]
    assert prompt_of(sighted, *messages, model=model) == ids
    chat = gpt.chat.completions.create(model=model, messages=messages)
    said = chat.choices[0].message.content
    assert len(said) == 16
    chunks = gpt.chat.completions.create(model=model, messages=messages, stream=True)
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == said

    parts = [input_image(FIRST, detail="auto"), text("or", "input_text"), input_image(SECOND)]
    response = gpt.responses.create(model=model, input=[user(parts)])
    blocks = [user([image_block(FIRST), text("or"), image_block(SECOND)])]
    message = claude.messages.create(model=model, messages=blocks, max_tokens=16)
    assert response.output_text == message.content[0].text == said
    counted = claude.messages.count_tokens(model=model, messages=blocks)
    assert chat.usage.prompt_tokens == response.usage.input_tokens == counted.input_tokens == len(ids)


def test_a_stored_response_keeps_its_picture_and_its_detail(sighted, gpt):
    large = picture(3, 200, 200)
    assert len(prompt_of(sighted, shows(large, detail="low"))) < len(prompt_of(sighted, shows(large)))
    first = gpt.responses.create(model="idefics3", input=[user([input_image(large, detail="low")])])
    second = gpt.responses.create(model="idefics3", input=[user([input_image(SECOND)])], previous_response_id=first.id)
    whole = [shows(large, detail="low"), {"role": "assistant", "content": first.output_text}, shows(SECOND)]
    assert second.usage.input_tokens == len(prompt_of(sighted, *whole))
    assert second.output_text == answer_to(sighted, *whole)


def with_result(*content):
    return [user("Look."), CALL, {"role": "tool", "tool_call_id": "1", "content": shows(*content)["content"]}]


@pytest.mark.parametrize("model", ["idefics3", *_RESULTS])
def test_a_tools_picture_reaches_the_model_in_every_api(model, sighted, gpt, claude):
    ids = prompt_of(sighted, *with_result("Here:", FIRST), model=model)
    assert ids.count(seeing.IMAGE) == prompt_of(sighted, shows(FIRST)).count(seeing.IMAGE)
    prompt = sighted.post("/detokenize", tokens=ids).json()["prompt"]
    assert ("Here:" in prompt, "'type'" in prompt, "<start>tool" in prompt) == (True, False, model == "shows-parts")
    said = answer_to(sighted, *with_result("Here:", FIRST), model=model)
    assert said != answer_to(sighted, *with_result("Here:", SECOND), model=model)

    call = {"type": "function_call", "call_id": "1", "name": "look", "arguments": "{}"}
    output = {
        "type": "function_call_output",
        "call_id": "1",
        "output": [text("Here:", "input_text"), input_image(FIRST)],
    }
    assert gpt.responses.create(model=model, input=[user("Look."), call, output]).output_text == said
    use = {"role": "assistant", "content": [{"type": "tool_use", "id": "1", "name": "look", "input": {}}]}
    result = {"type": "tool_result", "tool_use_id": "1", "content": [text("Here:"), image_block(FIRST)]}
    blocks = [user("Look."), use, user([result])]
    assert claude.messages.create(model=model, messages=blocks, max_tokens=16).content[0].text == said
    result["is_error"] = True
    failed = prompt_of(sighted, *with_result("Error:", "Here:", FIRST), model=model)
    assert claude.messages.count_tokens(model=model, messages=blocks).input_tokens == len(failed)

    from_mcp = [text("Here:"), {"type": "image", "mimeType": "image/png", "data": image_block(FIRST)["source"]["data"]}]
    assert answer_to(sighted, user("Look."), CALL, {"role": "tool", "content": from_mcp}, model=model) == said


def test_a_blind_model_refuses_a_users_picture_and_is_told_of_a_tools(sighted, gpt):
    with pytest.raises(openai.BadRequestError, match="'blind' can't see pictures"):
        gpt.chat.completions.create(model="blind", messages=[shows(FIRST)])
    ids = prompt_of(sighted, *with_result("Here:", FIRST), model="blind")
    assert "type image_url was left out" in sighted.post("/detokenize", model="blind", tokens=ids).json()["prompt"]


def test_the_methods_and_bentomls_client(sighted, expected):
    messages = [shows(FIRST, "What?")]
    assert sighted.post("/chat", messages=messages).text == expected
    assert sighted.post("/complete", messages=given_as(url_of(FIRST), "url")).json()["text"] == expected
    with bentoml.SyncHTTPClient(sighted.url, token=KEY) as client:
        assert "".join(client.chat(messages)) == client.complete(messages=messages)["text"] == expected


@pytest.fixture
def file(tmp_path):
    FIRST.save(tmp_path / "first.png")
    return tmp_path / "first.png"


async def test_kobentos_clients_take_paths_images_and_bytes_but_a_string_names_no_file(sighted, expected, file):
    with library.Client(sighted.url, api_key=KEY) as client:
        for messages in (given_as(file), given_as(file, "path"), given_as(FIRST), given_as(file.read_bytes())):
            assert "".join(client.chat(messages)) == client.complete(messages).text == expected
        for messages in (given_as(str(file)), given_as(str(file), "path")):
            with pytest.raises(library.BadRequestError, match="reads no file"):
                client.complete(messages)
        with pytest.raises(library.BadRequestError, match=r"absent\.png can't be read"):
            client.complete(given_as(file.with_name("absent.png")))
    async with library.AsyncClient(sighted.url, api_key=KEY) as client:
        assert "".join([piece async for piece in client.chat(given_as(file))]) == expected
        assert (await client.complete(given_as(FIRST))).text == expected


def test_nothing_is_fetched_or_read_and_the_refusal_says_how_to_send(sighted, file):
    with socket.create_server(("127.0.0.1", 0)) as mock:
        for place in (f"http://127.0.0.1:{mock.getsockname()[1]}/first.png", file.as_uri(), str(file)):
            by_url = {"type": "image_url", "image_url": {"url": place}}
            for path, body in [
                (CHAT, {"messages": [user([by_url])]}),
                (CHAT, {"messages": [user("Look."), CALL, {"role": "tool", "content": [by_url]}]}),
                (CHAT, {"messages": given_as(place, "path")}),
                ("/complete", {"messages": given_as(place)}),
                (RESPONSES, {"input": [user([{"type": "input_image", "image_url": place}])]}),
                (RESPONSES, {"input": [user([{"type": "input_image", "file_id": place}])]}),
                (MESSAGES, {"messages": given_as({"type": "url", "url": place}, "source"), "max_tokens": 1}),
            ]:
                reply = sighted.post(path, **body)
                assert (reply.status_code, "data:image/png;base64," in reply.text) == (400, True), reply.text
        assert select.select([mock], [], [], 0)[0] == []


@pytest.mark.parametrize(
    ("message", "cause"),
    [
        (user([{"type": "input_audio", "input_audio": {"data": "AAAA", "format": "wav"}}]), "'input_audio' is not"),
        (user([{"type": "video_url", "video_url": {"url": "data:video/mp4;base64,AAAA"}}]), "'video_url' is not"),
        (shows(FIRST) | {"role": "system"}, "'image_url' is not supported here"),
        (shows(FIRST) | {"role": "assistant"}, "'image_url' is not supported here"),
        (shows(FIRST, detail="finest"), "detail must be"),
        (shows(FIRST, saved(SECOND)[:200]), "Picture 2 is damaged"),
    ],
    ids=["audio", "video", "system", "assistant", "detail", "damaged"],
)
def test_what_cannot_be_seen_is_a_400_before_a_stream_starts(message, cause, gpt):
    with pytest.raises(openai.BadRequestError, match=cause):
        gpt.chat.completions.create(model="idefics3", messages=[message, user("What?")], stream=True)


def test_odd_fields_of_a_picture_are_never_a_server_error(sighted):
    documented = sighted.http.get("/docs.json").json()["components"]["schemas"]["ContentPart"]["properties"]
    fields = ["image_url", "detail", "source", "data", "image", "url"]
    assert documented.keys() >= set(fields)
    leaves = st.sampled_from([None, True, 1.5, "", "low", "AAAA", "data:;base64,é", url_of(FIRST)])
    names = st.sampled_from([*fields, "type", "text"])
    values = st.recursive(leaves, lambda inner: st.lists(inner, max_size=2) | st.dictionaries(names, inner, max_size=2))

    @settings(max_examples=40)
    @given(st.sampled_from(["image", "image_url", "input_image"]), st.dictionaries(names, values, max_size=3))
    def never_5xx(kind, part):
        content = [part | {"type": kind}]
        for path, body in [
            ("/complete", {"messages": [user(content), CALL, {"role": "tool", "content": content}]}),
            (RESPONSES, {"input": [{"type": "function_call_output", "call_id": "1", "output": content}]}),
            (MESSAGES, {"messages": [user([{"type": "tool_result", "content": content}, *content])]}),
        ]:
            assert sighted.post(path, max_tokens=1, **body).status_code in (200, 400)

    never_5xx()


def test_a_picture_needs_the_key(sighted):
    for path in (CHAT, RESPONSES, MESSAGES, f"{MESSAGES}/count_tokens", "/tokenize", "/chat", "/complete"):
        assert httpx.post(sighted.url + path, json={"messages": [shows(FIRST)]}).status_code == 401


def test_a_phones_photo_works_everywhere_with_default_settings(sighted, gpt, claude, tmp_path):
    photo = seeing.photo()
    assert len(photo) > MAX_BODY_BYTES
    said = answer_to(sighted, shows(photo, "What?"))
    assert prompt_of(sighted, shows(photo)) == prompt_of(sighted, shows(picture(1, 300, 400)))
    first = gpt.responses.create(model="idefics3", input=[user([input_image(photo), text("What?", "input_text")])])
    second = gpt.responses.create(model="idefics3", input="And?", previous_response_id=first.id)
    assert (first.output_text, second.usage.input_tokens > first.usage.input_tokens) == (said, True)
    source = {"type": "base64", "media_type": "image/jpeg", "data": base64.b64encode(photo).decode()}
    assert (
        claude.messages.create(model="idefics3", messages=given_as(source, "source"), max_tokens=16).content[0].text
        == said
    )
    with library.Client(sighted.url, api_key=KEY) as client:
        assert client.complete(given_as(photo)).text == said
    assert "base64" not in sighted.log


def padded(size):
    """A quick picture whose base64 has nearly so many bytes."""
    return saved(FIRST).ljust(size * 3 // 4, b"\0")


def test_only_pictures_may_make_a_body_large(sighted, gpt):
    half = padded(MAX_BYTES_WITH_PICTURES // 2 - 1000)
    assert answer_to(sighted, shows(half, half)) == answer_to(sighted, shows(FIRST, FIRST))
    for body in (
        {"messages": [shows(half, half, padded(3000))]},
        {"messages": [shows(FIRST)], "user": "x" * MAX_BODY_BYTES},
    ):
        reply = sighted.post(CHAT, **body)
        assert reply.status_code == 413
        assert "limit of 4,194,304 bytes, or 33,554,432 with its pictures" in reply.text
    earlier = gpt.responses.create(model="idefics3", input=[user([input_image(padded(17 << 20))])])
    with pytest.raises(openai.BadRequestError, match="with the earlier turns, past the limit of 33,554,432"):
        gpt.responses.create(model="idefics3", input=[user([input_image(half)])], previous_response_id=earlier.id)


def test_only_so_many_large_bodies_are_held_and_small_ones_pass(sighted, expected):
    large = padded(27 << 20)
    slow = {"messages": [shows(large), user("SLOW")], "max_tokens": 500, "stream": True}
    with contextlib.ExitStack() as connections:
        for _ in range(4):
            connections.enter_context(unread(sighted, CHAT, slow, KEY))
        until(lambda: sighted.metric("kobento_requests_running") + sighted.metric("kobento_requests_waiting") == 4)
        refusal = sighted.post(CHAT, messages=[shows(large)])
        assert (refusal.status_code, "limit of 134,217,728 bytes" in refusal.text) == (429, True)
        assert answer_to(sighted, shows(FIRST, "What?")) == expected
    until(sighted.is_idle)
    assert answer_to(sighted, shows(large, "What?")) == expected


def test_the_library_takes_paths_and_images(speller, expected, file):
    with library.LLM(speller) as llm, Image.open(file) as image:
        ways = [
            given_as(file),
            given_as(str(file)),
            given_as(str(file), "path"),
            given_as(image),
            [shows(FIRST, "What?")],
        ]
        assert {answer.text for answer in llm.chat(ways, **GREEDY)} == {expected}
        assert "".join(llm.stream(given_as(file), **GREEDY)) == expected
        for unreadable, cause in [("absent.png", "absent.png can't be read"), (file.as_uri(), "fetches no URL")]:
            with pytest.raises(library.BadRequestError, match=cause):
                llm.chat(given_as(unreadable))


def test_kobento_run_shows_pictures_with_the_first_message(kobento, speller, file, monkeypatch):  # noqa: F811
    asked, stream = [], library.LLM.stream
    monkeypatch.setattr(
        library.LLM, "stream", lambda llm, messages, **more: asked.append(messages) or stream(llm, messages, **more)
    )
    command = "run", speller, "--image", file, "--image", file, "--max-tokens", 16, "--temperature", 0
    monkeypatch.setattr("sys.stdin", io.StringIO(""))
    status, printed = kobento(*command, "What?")
    with library.LLM(speller) as llm:
        said = llm.chat([shows(FIRST, FIRST, "What?")], max_tokens=16, temperature=0)[0].text
    assert (status, printed.strip()) == (0, said)
    monkeypatch.setattr("sys.stdin", io.StringIO("What?\nAnd?\n/bye\n"))
    assert kobento(*command)[0] == 0
    assert (asked[-1][0], asked[-1][-1]) == (asked[0][0], user("And?"))
    status, message = kobento("run", speller, "--image", "absent.png", "What?")
    assert (status, "absent.png can't be read" in message) == (1, True)


def test_a_batch_takes_pictures_but_no_paths(kobento, speller, expected, file, tmp_path):  # noqa: F811
    conversations = [
        [shows(padded(5 << 20), "What?")],
        given_as(str(file)),
        [shows(padded(33 << 20))],
        [shows(FIRST, "What?")],
    ]
    lines = [
        {"custom_id": number, "url": CHAT, "body": GREEDY | {"messages": each}}
        for number, each in enumerate(conversations)
    ]
    (tmp_path / "in.jsonl").write_text("\n".join(map(json.dumps, lines)))
    kobento("batch", speller, "--input", tmp_path / "in.jsonl", "--output", tmp_path / "out.jsonl")
    rows = [json.loads(line)["response"] for line in (tmp_path / "out.jsonl").read_text().splitlines()]
    assert [row["status_code"] for row in rows] == [200, 400, 413, 200]
    assert [row["body"]["choices"][0]["message"]["content"] for row in rows[::3]] == [expected, expected]


@pytest.mark.slow
def test_smolvlm_gets_its_processors_prompt_and_reads_a_word():
    from transformers import AutoProcessor

    sign = Image.new("RGB", (640, 160), "white")
    ImageDraw.Draw(sign).text((320, 80), "LANTERN", "black", ImageFont.load_default(96), anchor="mm")
    question = "What word is written in the picture?"
    messages = [user([{"type": "image", "image": sign}, text(question)])]
    processor = AutoProcessor.from_pretrained(hub_folder(SMOLVLM))
    ids = processor.apply_chat_template(messages, add_generation_prompt=True, tokenize=True, return_dict=True)
    with library.LLM(SMOLVLM, max_image_tokens=1088) as llm:
        found = llm._engine.model.inputs.tokenize_chat(seeing.request(shows(sign, question)))
        assert found == list(ids["input_ids"][0])
    result = {"role": "tool", "content": [{"type": "image", "image": sign}]}
    with library.LLM(SMOLVLM) as llm:
        answers = llm.chat([messages, [user("Look."), CALL, result, user(question)]], temperature=0, max_tokens=16)
    assert ["lantern" in answer.text.lower() for answer in answers] == [True, True], answers
