"""Choosing, loading, comparing and looking into models on the page."""

import json
import math
import re
import threading

import pytest
from playwright.sync_api import expect

from tests import tiny
from tests.hub import mock_hub
from tests.pooling.folders import transformer
from tests.server.process import Server, settings_file
from tests.support import DEMO, user

pytestmark = pytest.mark.slow

LABELS = ("Max tokens", "Temperature", "Top-p", "Top-k", "Repetition penalty")


def expect_sliders(visitor, values, highest):
    for label, value, most in zip(LABELS, values, highest, strict=True):
        expect(visitor.slider(label)).to_have_value(str(value))
        expect(visitor.slider(label)).to_have_attribute("max", str(most))


def sampled(server):
    """The settings of every answer so far."""
    return [json.loads(found) for found in re.findall(r"SAMPLING (.*)", server.log)]


def test_the_sliders_have_the_chosen_models_defaults_and_ranges(studio, visit):
    visitor = visit(studio.url)
    visitor.send("Hi")
    visitor.wait_for_answers(1)
    assert {"max_tokens": 12, "temperature": 0.9, "top_k": 250, "repetition_penalty": 1}.items() <= sampled(studio)[
        -1
    ].items()
    expect_sliders(visitor, (12, 0.9, 0.95, 250, 1), (640, 2, 1, 250, 2))
    visitor.page.get_by_label("range slider for Temperature").press("End")
    visitor.choose("julia")
    expect_sliders(visitor, (128, 0.8, 1, 20, 1.3), (128, 2, 1, 38, 3))
    visitor.choose("base")
    expect_sliders(visitor, (12, 2, 0.95, 250, 1), (640, 2, 1, 250, 2))
    visitor.button("Use the model's defaults").click()
    expect(visitor.slider("Temperature")).to_have_value("0.9")


def test_a_model_that_cant_load_gives_the_cause_and_no_path(studio, visit):
    visitor, cause = visit(studio.url), "The model 'absent' can't be loaded. absent.jld2 doesn't exist. Check the path."
    visitor.choose("absent")
    expect(visitor.model_notice.get_by_role("alert")).to_have_text(cause)
    visitor.send("Hi")
    expect(visitor.error).to_have_text(cause)
    expect(visitor.box).to_have_value("Hi")
    visitor.choose("base")
    expect(visitor.model_notice).to_have_text("")


def test_two_models_stream_side_by_side_with_one_seed_and_each_its_own_history(studio, visit):
    visitor = visit(studio.url)
    visitor.choose("tuned", "Compare with")
    visitor.send("One")
    first = visitor.wait_for_answers(2)
    left, right = sampled(studio)[-2:]
    assert left == right
    assert first[0] != first[1]
    expect(visitor.tab.locator("header")).to_have_text(["base", "tuned"])
    left, right = (answer.bounding_box() for answer in visitor.answers.all())
    assert left["y"] == right["y"]
    assert left["x"] + left["width"] < right["x"]

    visitor.send("SLOW", Max_tokens=500)
    for number in (2, 3):
        expect(visitor.answers.nth(number)).not_to_be_empty()
    assert studio.metric("kobento_requests_running") == 2
    visitor.button("Stop").click()
    expect(visitor.marks.last).to_have_text("Stopped")
    assert [answer in prompt for prompt in visitor.details("Prompt") for answer in first] == [True, False, False, True]


def test_thinking_is_folded_stays_unfolded_while_it_streams_and_can_be_continued(studio, visit):
    visitor = visit(studio.url)
    visitor.choose("thinker")
    visitor.send("SLOW")
    assert visitor.wait_for_answers(1) == [""]
    thinking = visitor.tab.locator(".thinking")
    expect(thinking).to_be_hidden()
    [begun] = visitor.details("Thinking")
    visitor.button("Continue").click()
    expect(visitor.tab.locator(".speed")).to_contain_text("24 tokens")
    assert visitor.wait_for_answers(1) == [""]
    expect(thinking).to_be_visible()
    assert len(thinking.text_content()) > len(begun)
    assert thinking.text_content().startswith(begun.rstrip("\ufffd"))


def test_the_exact_prompt_and_each_tokens_probability(server, visit):
    visitor, question = visit(server.url), "Name a river."
    visitor.page.get_by_label("System prompt").fill("Be brief.")
    visitor.send(question, Temperature=0, Max_tokens=12)
    visitor.wait_for_answers(1)
    messages = [{"role": "system", "content": "Be brief."}, user(question)]
    ids = server.post("/tokenize", messages=messages).json()["tokens"]
    assert visitor.details("Prompt") == [server.post("/detokenize", tokens=ids).json()["prompt"]]

    reply = server.post("/v1/chat/completions", messages=messages, temperature=0, max_tokens=12, logprobs=True)
    drawn, tokens = reply.json()["choices"][0]["logprobs"]["content"], visitor.tab.locator(".token")
    expect(tokens).to_have_count(0)
    visitor.page.get_by_label("Colour tokens by probability").check()
    expect(tokens).to_have_text([each["token"] for each in drawn])
    percents = [float(token.get_attribute("title").removesuffix("%")) for token in tokens.all()]
    assert percents == pytest.approx([100 * math.exp(each["logprob"]) for each in drawn], rel=0.01)
    colours = [token.evaluate("e => getComputedStyle(e).backgroundColor") for token in tokens.all()]
    by_probability = [
        [float(part) for part in re.findall(r"[\d.]+", colour)]
        for _, colour in sorted(zip(percents, colours, strict=True))
    ]
    (red, green, *_), (less_red, more_green, *_) = by_probability[0], by_probability[-1]
    assert green - red < more_green - less_red


def test_a_download_and_a_load_show_their_progress(visit, tmp_path):
    may_finish = threading.Event()
    with mock_hub(tiny.save(tmp_path / "repo", intermediate_size=32_000), may_finish) as hub:
        settings = settings_file(tmp_path, [{"name": "julia", "source": str(DEMO)}, {"name": "far", "source": "a/b"}])
        with Server(tmp_path, KOBENTO_CONFIG=settings, HF_ENDPOINT=hub, HF_HOME=tmp_path / "hf") as server:
            visitor = visit(server.url)
            visitor.choose("far")
            halfway = re.compile(r"Loading far: downloading it, 1\d\.\d MB of 2\d\.\d MB")
            expect(visitor.model_notice).to_have_text(halfway)
            assert 0.3 < visitor.model_notice.get_by_role("progressbar").evaluate("bar => bar.position") < 0.6

            visitor.send("Hi")
            expect(visitor.notice).to_have_text(halfway)
            visitor.button("Stop").click()
            expect(visitor.notice).to_have_text("")
            expect(visitor.box).to_have_value("Hi")

            may_finish.set()
            expect(visitor.model_notice).to_have_text(re.compile("Loading far: (reading|checking|compiling)"))
            visitor.send("Hi", Max_tokens=4)
            visitor.wait_for_answers(1)
            expect(visitor.model_notice).to_have_text("")


@pytest.fixture(scope="module")
def with_an_embedder(tmp_path_factory):
    """Starts two servers: one with only an embedding model, and one with a JuliaGPT beside it."""
    first, second = tmp_path_factory.mktemp("alone"), tmp_path_factory.mktemp("both")
    embedder = {"name": "embedder", "source": str(transformer(first / "embedder", "bert"))}
    julia = {"name": "julia", "source": str(DEMO)}
    with (
        Server(first, KOBENTO_CONFIG=settings_file(first, [embedder])) as alone,
        Server(second, KOBENTO_CONFIG=settings_file(second, [embedder, julia])) as both,
    ):
        yield alone, both


def test_only_models_that_generate_are_offered(visit, with_an_embedder):
    alone, both = with_an_embedder
    expect(visit(alone.url).model_notice).to_contain_text("It is an embedding model, for /v1/embeddings")
    visitor = visit(both.url)
    visitor.send("the", Max_tokens=5)
    assert len(visitor.wait_for_answers(1)[0]) == 5
    visitor.page.get_by_label("Model", exact=True).click()
    expect(visitor.page.get_by_role("option")).to_have_text([re.compile("julia")])
