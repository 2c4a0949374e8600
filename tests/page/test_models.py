"""Choosing, loading, comparing and looking into models on the page."""

import contextlib
import json
import math
import re
import threading
import time

import httpx
import pytest
from playwright.sync_api import expect

from tests import tiny
from tests.hub import mock_hub
from tests.page.visitor import on_both_screens
from tests.pooling.folders import transformer
from tests.server.process import Server, settings_file, until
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

    visitor.write(visitor.slider("Top-k"), "2.5")
    visitor.send("Hi", Temperature="", Max_tokens="")
    visitor.wait_for_answers(2)
    expect_sliders(visitor, (1, 0, 0.95, 3, 1), (640, 2, 1, 250, 2))
    assert {"max_tokens": 1, "temperature": 0, "top_k": 3}.items() <= sampled(studio)[-1].items()


def test_a_model_that_cant_load_gives_the_cause_and_no_path(studio, visit):
    visitor, cause = visit(studio.url), "The model 'absent' can't be loaded. absent.jld2 doesn't exist. Check the path."
    visitor.choose("absent")
    expect(visitor.model_notice.get_by_role("alert")).to_have_text(cause)
    visitor.send("Hi")
    expect(visitor.error).to_have_text(cause)
    expect(visitor.box).to_have_value("Hi")
    visitor.choose("base")
    expect(visitor.model_notice).to_have_text("")
    expect(visitor.notice).to_have_text("")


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

    visitor.button("Retry").last.click()
    expect(visitor.answers.last).not_to_have_text(first[1])
    assert visitor.wait_for_answers(2)[0] == first[0]
    first = visitor.answers.all_text_contents()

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


def test_a_model_that_thinks_then_answers_and_its_thinking_stays_out_of_later_prompts(studio, visit):
    visitor = visit(studio.url)
    visitor.choose("thinker")
    expect(visitor.slider("Max tokens")).to_be_enabled()
    visitor.send("SAY Let me see.\n</think>\n\nIt is four.", Max_tokens=15)  # which ends within the closing tag
    assert visitor.wait_for_answers(1) == [""]
    visitor.set(Max_tokens=99)
    visitor.button("Continue").click()
    expect(visitor.answers).to_have_text(["It is four."])
    visitor.wait_for_answers(1)
    expect(visitor.marks).to_have_count(0)
    assert [thinking.strip() for thinking in visitor.details("Thinking")] == ["Let me see."]
    assert visitor.copy("the answer") == "It is four."
    visitor.send("Why?", Max_tokens=1)
    visitor.wait_for_answers(2)
    assert "<start>assistant\nIt is four.<end>" in visitor.details("Prompt")[0]


def contrast_with_white(element):
    """The ratio that WCAG defines, for the element's text."""
    channels = [int(part) / 255 for part in re.findall(r"\d+", element.evaluate("e => getComputedStyle(e).color"))]
    red, green, blue = (((channel + 0.055) / 1.055) ** 2.4 for channel in channels)
    return 1.05 / (0.2126 * red + 0.7152 * green + 0.0722 * blue + 0.05)


@on_both_screens
def test_every_coloured_token_can_be_seen_and_pressed_and_the_colours_stay(studio, visit):
    visitor = visit(studio.url)
    visitor.send("SAY if x:\n\n\ty \u200b\x07\u0301", Max_tokens=99)
    visitor.wait_for_answers(1)
    visitor.send("SLOW", Max_tokens=500)
    expect(visitor.answers.nth(1)).not_to_be_empty()
    visitor.tick("Colour tokens by probability")
    streamed = visitor.answers.nth(1).locator(".token")
    expect(streamed.nth(streamed.count() + 30)).to_be_attached()
    visitor.button("Stop").click()
    visitor.wait_for_answers(2)

    tokens = visitor.answers.first.locator(".token")
    assert tokens.all_text_contents() == [*"if x:", "↵\n", "↵\n", *"\ty ", "\\u200b", "\\x07", "◌\u0301", "<end>"]
    assert min(token.evaluate("e => e.getClientRects()[0].width") for token in tokens.all()) > 3
    line_break = tokens.nth(5)
    line_break.click()
    shown = line_break.evaluate("e => getComputedStyle(e, '::after').content")
    assert shown == f'"{line_break.get_attribute("title")}"'
    assert contrast_with_white(visitor.page.get_by_text("Green is likely")) >= 4.5


def test_the_exact_prompt_and_each_tokens_probability(server, visit):
    visitor, question = visit(server.url), "Name a river."
    visitor.write(visitor.page.get_by_label("System prompt"), "Be brief.")
    visitor.send(question, Temperature=0, Max_tokens=12)
    visitor.wait_for_answers(1)
    messages = [{"role": "system", "content": "Be brief."}, user(question)]
    ids = server.post("/tokenize", messages=messages).json()["tokens"]
    assert visitor.details("Prompt") == [server.post("/detokenize", tokens=ids).json()["prompt"]]

    reply = server.post("/v1/chat/completions", messages=messages, temperature=0, max_tokens=12, logprobs=True)
    drawn, tokens = reply.json()["choices"][0]["logprobs"]["content"], visitor.tab.locator(".token")
    expect(tokens).to_have_count(0)
    visitor.page.get_by_label("Colour tokens by probability").check()
    expect(tokens).to_have_text([each["token"].replace("\n", "↵\n") for each in drawn])
    percents = [float(token.get_attribute("title").removesuffix("%")) for token in tokens.all()]
    assert percents == pytest.approx([100 * math.exp(each["logprob"]) for each in drawn], rel=0.01)
    colours = [token.evaluate("e => getComputedStyle(e).backgroundColor") for token in tokens.all()]
    by_probability = [
        [float(part) for part in re.findall(r"[\d.]+", colour)]
        for _, colour in sorted(zip(percents, colours, strict=True))
    ]
    (red, green, *_), (less_red, more_green, *_) = by_probability[0], by_probability[-1]
    assert green - red < more_green - less_red


def offered(visitor):
    visitor.model.click()
    options = visitor.page.get_by_role("option")
    expect(options.first).to_be_visible()
    names = [option.get_attribute("aria-label") for option in options.all()]
    visitor.model.blur()
    return names


def test_a_visit_during_the_start_and_a_hub_that_stalls_and_then_fails(visit, tmp_path):
    may_finish, refused = threading.Event(), {}
    sources = {"far": "a/b", "embedder": transformer(tmp_path / "embedder", "bert"), "julia": DEMO, "broken": "c/d"}
    settings = settings_file(tmp_path, [{"name": name, "source": str(source)} for name, source in sources.items()])
    with contextlib.ExitStack() as running:
        hub = running.enter_context(
            mock_hub(tiny.save(tmp_path / "repo", intermediate_size=32_000), may_finish, refused)
        )
        stalls = {"HF_ENDPOINT": hub, "HF_HOME": tmp_path / "hf", "HF_HUB_DOWNLOAD_TIMEOUT": 100}
        server = running.push(Server(tmp_path, KOBENTO_CONFIG=settings, **stalls))

        def is_alive():
            with contextlib.suppress(httpx.TransportError):
                return server.http.get("/livez").is_success

        until(is_alive)
        visitor = visit(server.url)
        bar = visitor.model_notice.get_by_role("progressbar")
        halfway = re.compile(r"Loading \w+: downloading it, 1\d\.\d MB of 2\d\.\d MB")
        expect(visitor.model_notice).to_have_text(halfway)
        assert 0.3 < bar.evaluate("bar => bar.position") < 0.6
        until(lambda: offered(visitor) == ["far", "julia", "broken"])

        visitor.send("Hi")
        expect(visitor.notice).to_have_text(halfway)
        visitor.button("Stop").click()
        expect(visitor.notice).to_have_text("")
        expect(visitor.box).to_have_value("Hi")
        may_finish.set()
        expect(visitor.model_notice).to_have_text(re.compile("Loading far: (reading|checking|compiling)"))
        assert bar.count() == 0
        expect(visitor.model_notice).to_have_text("", timeout=120_000)

        may_finish.clear()
        visitor.choose("broken", "Compare with")
        visitor.send("Hi", Max_tokens=4)
        expect(visitor.notice).to_have_text(halfway)
        refused["model.safetensors"] = (403, "")
        may_finish.set()
        expect(visitor.error).to_contain_text("The model 'broken' can't be loaded.")
        expect(visitor.box).to_have_value("Hi")
        expect(visitor.questions).to_have_count(0)

        refused.clear()
        may_finish.clear()
        visitor.button("Send").click()
        expect(visitor.notice).to_have_text(halfway)
        began = time.monotonic()
        visitor.page.wait_for_timeout(2000)
        may_finish.set()
        expect(visitor.answers).to_have_count(2, timeout=120_000)
        visitor.wait_for_answers(2)
        waited = visitor.tab.locator(".speed").last.inner_text().split()[-2].replace(",", "")
        assert int(waited) / 1000 < time.monotonic() - began - 2  # the download is no part of it


def test_a_server_with_no_model_that_can_chat_says_what_its_model_is_for(visit, tmp_path):
    with Server(tmp_path, MODEL_ID=transformer(tmp_path / "embedder", "bert")) as server:
        visitor = visit(server.url)
        expect(visitor.model_notice).to_contain_text("It is an embedding model, for /v1/embeddings")
