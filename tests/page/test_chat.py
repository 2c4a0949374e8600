"""A chat on the page."""

import json
import re
import subprocess
import sys

import pytest
from playwright.sync_api import expect

from kobento.protocol.json_body import MAX_BODY_BYTES
from tests.page.visitor import LONG_NAME, LOST_CONNECTION, on_both_screens
from tests.server.process import until
from tests.support import user

pytestmark = pytest.mark.slow

CUT_OFF = "Cut off by the token limit"


def greedy(server, text, tokens, **fields):
    reply = server.post("/v1/chat/completions", messages=[user(text)], temperature=0, max_tokens=tokens, **fields)
    return reply.json()["choices"][0]["message"]["content"]


def test_a_chat_remembers_is_logged_and_gives_code_that_runs(server, visit):
    visitor, logged = visit(server.url), server.log.count("] page ")
    visitor.send("My name is Ada's cat.", Max_tokens=16)
    visitor.wait_for_answers(1)
    visitor.send("What is my name? Explain it at length.")
    answer = visitor.wait_for_answers(2)[-1]
    expect(visitor.box).to_have_value("")
    [curl], [python] = visitor.details("curl"), visitor.details("Python")
    assert "My name is Ada's cat." in python
    assert subprocess.check_output([sys.executable, "-c", python], text=True) == answer
    assert answer[:10] in subprocess.check_output(["sh", "-c", curl], text=True)
    lines = re.findall(r"\] page \d+ ms model=smollm2 prompt=\d+ cached=\d+ generated=\d+ finished", server.log)
    assert len(lines) == logged + 2


def test_an_answer_is_shown_as_the_model_wrote_it(server, visit):
    visitor, question = visit(server.url), "Write a Python function that adds two numbers."
    visitor.send(question, Temperature=0, Max_tokens=48)
    visitor.wait_for_answers(1)
    assert "\n    " in (written := greedy(server, question, 48))
    assert visitor.answers.inner_text() == written

    text = '\n Repeat: <b>x</b> <img src="x" onerror="f()"> ![a](b) &amp; $$a<b$$ ${f()} {{x}} </textarea>\n\t*c*'
    visitor.send(text)
    visitor.wait_for_answers(2)
    assert visitor.questions.last.inner_text() == visitor.page.get_by_label("Edited message").last.input_value() == text
    assert visitor.tab.locator(".transcript :is(b, img, a, em, .katex)").count() == 0


def test_a_reload_and_a_lost_network_keep_the_chat_and_the_settings(studio, visit):
    visitor = visit(studio.url)
    page = visitor.page
    visitor.choose("tuned")
    visitor.write(page.get_by_label("System prompt"), "Be brief.")
    visitor.send("One", Temperature=0.25)
    first = visitor.wait_for_answers(1)
    visitor.send("SLOW", Max_tokens=550)
    expect(visitor.answers.nth(1)).not_to_be_empty()
    visitor.write(visitor.box, "Half a thought")
    visitor.expect_errors(LOST_CONNECTION)
    page.reload()
    assert visitor.wait_for_answers(2)[:1] == first
    expect(visitor.marks).to_have_text([CUT_OFF, "Interrupted"])
    until(studio.is_idle)

    page.context.set_offline(True)
    visitor.button("Send").click()
    expect(page.get_by_text("Connection to the server was lost")).to_be_visible()
    with page.expect_navigation():
        page.context.set_offline(False)
    assert visitor.wait_for_answers(2)[:1] == first
    expect(visitor.box).to_have_value("Half a thought")
    expect(page.get_by_label("Model", exact=True)).to_have_value("tuned")
    expect(page.get_by_label("System prompt")).to_have_value("Be brief.")
    expect(visitor.slider("Temperature")).to_have_value("0.25")

    stranger = visit(studio.url)
    expect(stranger.slider("Temperature")).to_have_value("0.9")
    expect(stranger.answers).to_have_count(0)


def test_clear_and_leaving_each_end_only_that_visitors_work(studio, visit):
    visitors = clears, leaves = visit(studio.url), visit(studio.url)
    cancelled = studio.metric("kobento_requests_total", outcome="cancelled")
    for visitor in visitors:
        visitor.set(Max_tokens=600)
    for visitor in visitors:
        visitor.send("SLOW")
    for visitor in visitors:
        expect(visitor.answers).not_to_be_empty()
    clears.button("Clear").click()
    until(lambda: studio.metric("kobento_requests_running") == 1)
    leaves.page.close()
    until(studio.is_idle)
    assert studio.metric("kobento_requests_total", outcome="cancelled") == cancelled + 2
    expect(clears.button("Send")).to_be_enabled()
    expect(clears.tab.locator(".transcript")).to_have_text("")
    clears.page.reload()
    clears.send("Hi", Max_tokens=1)
    expect(clears.questions).to_have_text(["Hi"])


def test_stop_before_the_first_token_leaves_a_clean_page(studio, visit):
    visitor, failed = visit(studio.url), []
    visitor.page.on("response", lambda reply: reply.ok or failed.append(reply.url))
    visitor.send("MUTE")
    expect(visitor.questions).to_have_text("MUTE")
    expect(visitor.notice).to_have_text("Waiting for the model")
    visitor.button("Stop").click()
    expect(visitor.marks).to_have_text("Stopped")
    expect(visitor.notice).to_have_text("")
    expect(visitor.button("Send")).to_be_enabled()
    expect(visitor.button("Stop")).to_be_disabled()
    until(studio.is_idle)
    assert failed == []


def test_an_answer_that_was_cut_off_or_stopped_is_marked_and_goes_on_exactly(studio, visit):
    visitor = visit(studio.url)
    visitor.send("SLOW", Temperature=0, Max_tokens=7)
    visitor.wait_for_answers(1)
    expect(visitor.marks).to_have_text(CUT_OFF)
    visitor.set(Max_tokens=600)
    visitor.button("Continue").click()
    speed = visitor.tab.locator(".speed")
    expect(speed).to_have_text(re.compile(r"^\d\d tokens"))
    visitor.button("Stop").click()
    expect(visitor.marks).to_have_text("Stopped")
    tokens = int(speed.inner_text().split()[0]) + 5
    visitor.set(Max_tokens=5)
    visitor.button("Continue").click()
    expect(visitor.marks).to_have_text(CUT_OFF)
    assert visitor.wait_for_answers(1) == [greedy(studio, "SLOW", tokens).replace("\0", "").replace("\r", "\n")]


def test_retry_and_edit(studio, visit):
    visitor = visit(studio.url)
    for count, text in enumerate(("One", "Two"), start=1):
        visitor.send(text)
        before = visitor.wait_for_answers(count)
    visitor.button("Retry").click()
    expect(visitor.answers.last).not_to_have_text(before[1])
    assert visitor.wait_for_answers(2)[0] == before[0]

    visitor.page.get_by_label("Edit the message").first.click()
    editor = visitor.page.get_by_label("Edited message").first
    visitor.write(editor, "long " * 700)
    visitor.button("Send again").click()
    expect(visitor.error).to_contain_text("maximum context length")
    visitor.tick("Colour tokens by probability")
    expect(visitor.tab.locator(".token").first).to_be_visible()
    expect(editor).to_be_visible()
    expect(editor).to_have_value("long " * 700)
    visitor.write(editor, "Three")
    visitor.button("Send again").click()
    expect(visitor.questions).to_have_text(["Three"])
    visitor.wait_for_answers(1)
    expect(editor).to_be_hidden()
    assert "One" not in visitor.details("Prompt")[0]

    for place in ("turn", "answer"):
        visitor.button("Retry").evaluate(f"button => Object.assign(button.dataset, {{turn: 0, {place}: 7}})")
        visitor.button("Retry").click()
        expect(visitor.error).to_have_text("That answer is no longer in the chat. Reload the page.")


@on_both_screens
def test_an_error_is_beside_the_box_and_loses_nothing(studio, visit):
    visitor = visit(studio.url)
    visitor.expect_errors("status of 413|On the screen: +Error")  # Gradio's toast for the body that is too large
    visitor.send(" \n ")
    visitor.send("FAIL")
    expect(visitor.error).to_have_text("Generation failed. The server's log says why.")
    expect(visitor.questions).to_have_text(["FAIL"])  # the empty message was not sent
    expect(visitor.marks).to_have_text("Failed")
    for text, cause in (
        ("long " * 700, "maximum context length is 640"),
        ("a" * MAX_BODY_BYTES, "larger than the limit"),
    ):
        visitor.send(text)
        expect(visitor.error).to_contain_text(cause)
        expect(visitor.error).to_be_in_viewport(ratio=1)
        expect(visitor.error).to_have_css("color", "rgb(153, 27, 27)")
        expect(visitor.tab.locator(".send")).to_be_enabled()
        assert visitor.box.input_value() == text
        expect(visitor.questions).to_have_count(1)


@on_both_screens
def test_the_layout_is_steady_and_a_speed_is_true_or_absent(studio, visit):
    visitor = visit(studio.url)
    expect(visitor.slider("Max tokens")).to_be_enabled()
    before = visitor.box.bounding_box()
    visitor.send("BLOCK")  # 12 tokens at no more than 20 a second, which the event loop gets all at once
    visitor.wait_for_answers(1)
    speeds = visitor.tab.locator(".speed")
    assert float(re.search(r"12 tokens · ([\d.]+) tokens/s", speeds.inner_text())[1]) <= 20
    assert visitor.box.bounding_box() == before
    visitor.send("w" * 300, Max_tokens=2)
    expect(speeds.nth(1)).to_have_text(re.compile(r"^2 tokens · first token in [\d,]+ ms$"))
    assert visitor.page.evaluate("document.documentElement.scrollWidth") == visitor.page.viewport_size["width"]


@pytest.mark.parametrize("visit", ["phone"], indirect=True)
def test_a_finger_can_hit_every_target(studio, visit):
    visitor = visit(studio.url)
    visitor.send("Hi")
    visitor.wait_for_answers(1)
    expect(visitor.button("Clear")).to_be_in_viewport(ratio=1)
    targets = visitor.page.locator(":is(button, summary, input:not([type=checkbox]), textarea):visible").all()
    small = [
        each.evaluate("e => e.outerHTML")
        for each in targets
        if min(map(each.bounding_box().get, ("width", "height"))) < 44
    ]
    assert len(targets) > 15
    assert small == []

    visitor.choose(LONG_NAME)
    name, arrow = visitor.model.bounding_box(), visitor.page.locator(".icon-wrap").first.bounding_box()
    padding = visitor.model.evaluate("box => parseFloat(getComputedStyle(box).paddingRight)")
    assert name["x"] + name["width"] - padding <= arrow["x"]


@on_both_screens
def test_the_playground_has_one_turn_and_keeps_it_and_its_prompt(studio, visit):
    visitor = visit(studio.url)
    visitor.choose("julia")
    visitor.open_tab("Playground")
    expect(visitor.button("Generate")).to_be_in_viewport(ratio=1)
    for text in ("the good", "the nature of things " * 8 + "is"):
        visitor.send(text)
        expect(visitor.questions).to_have_text([text])
        expect(visitor.answers).to_have_count(1)
        [answer] = visitor.wait_for_answers(1)
        assert len(answer) == 128
        expect(visitor.box).to_have_value(text)
    assert visitor.details("Prompt") == [text[-128:]]  # a JuliaGPT sees no more
    visitor.page.reload()
    visitor.open_tab("Playground")
    assert visitor.wait_for_answers(1) == [answer]
    expect(visitor.box).to_have_value(text)


def test_what_is_typed_straight_after_send_stays(studio, visit):
    visitor = visit(studio.url)
    keyboard = visitor.page.keyboard
    visitor.write(visitor.box, "One")
    visitor.page.context.new_cdp_session(visitor.page).send("Emulation.setCPUThrottlingRate", {"rate": 4})  # a phone
    keyboard.type("\nand then two")
    visitor.wait_for_answers(1)
    expect(visitor.box).to_have_value("and then two")
    visitor.button("Send").click()
    keyboard.type("and three")
    visitor.wait_for_answers(2)
    expect(visitor.questions).to_have_text(["One", "and then two"])
    expect(visitor.box).to_have_value("and three")

    visitor.send("MUTE")
    expect(visitor.notice).to_have_text("Waiting for the model")
    keyboard.type("too soon\n")
    visitor.button("Stop").click()
    visitor.wait_for_answers(3)
    expect(visitor.box).to_have_value("too soon")


def test_an_answer_goes_on_as_it_began_and_its_copied_code_gives_it(studio, visit):
    visitor = visit(studio.url)
    system_prompt = visitor.page.get_by_label("System prompt")
    visitor.write(system_prompt, "Be brief.")
    visitor.send("a\u00a0b\u200b 'c' \U0001f371", Temperature=1.5)
    visitor.wait_for_answers(1)
    prompt = visitor.details("Prompt")
    visitor.write(system_prompt, "Ramble.")
    visitor.set(Temperature=0)
    visitor.choose("julia")
    visitor.button("Continue").click()
    expect(visitor.tab.locator(".speed")).to_contain_text("24 tokens")
    visitor.wait_for_answers(1)
    assert visitor.details("Prompt") == prompt == [visitor.copy("Prompt")]
    [curl] = visitor.details("curl")
    assert visitor.copy("curl") == curl
    assert "\u00a0" not in curl  # so selecting it gives the same
    reply = json.loads(subprocess.check_output(["sh", "-c", curl]))
    assert (reply["model"], reply["choices"][0]["message"]["content"]) == ("base", visitor.copy("the answer"))


def test_a_full_chat_says_so_and_what_to_do(studio, visit):
    visitor = visit(studio.url)
    visitor.send("w" * 615)
    visitor.wait_for_answers(1)
    expect(visitor.marks).to_have_text("Cut off, because the chat is full")
    expect(visitor.button("Continue")).to_have_count(0)
    visitor.send("Only five more short words")
    expect(visitor.error).to_contain_text("This chat is full: base can read 640 tokens. Press Clear")
    expect(visitor.box).to_have_value("Only five more short words")
    visitor.button("Clear").click()
    expect(visitor.questions).to_have_count(0)
    visitor.button("Send").click()
    expect(visitor.questions).to_have_text(["Only five more short words"])
    visitor.wait_for_answers(1)


def test_markdown_is_rendered_on_request_with_no_html_and_nothing_loaded(studio, visit):
    visitor = visit(studio.url)
    text = (
        "# Title\n\n- **bold**\u00a0`code`\n\n| a |\n|---|\n| 1 |\n\n<img src=x onerror=f()> <script>f()</script>\n"
        "![picture](/picture.png) [script](javascript:f()) ${f()}"
    )
    visitor.send(f"SAY {text}", Max_tokens=200)
    assert visitor.wait_for_answers(1) == [text]
    visitor.tick("Render Markdown")
    for tag, words in {"h1": "Title", "li strong": "bold", "code": "code", "td": "1", "a": "picture"}.items():
        expect(visitor.answers.locator(tag)).to_have_text([words])
    expect(visitor.answers.locator("a")).to_have_attribute("rel", "noreferrer")
    expect(visitor.answers).to_contain_text("<img src=x onerror=f()> <script>f()</script>")
    expect(visitor.answers.locator("img, script")).to_have_count(0)
    assert visitor.copy("the answer") == text
    visitor.page.evaluate("delete Navigator.prototype.clipboard")  # as on a page that came by plain HTTP
    visitor.details("Prompt")
    visitor.button("Copy Prompt").click()
    visitor.page.reload()
    expect(visitor.answers.locator("h1")).to_be_visible()
    assert visitor.page.evaluate("navigator.clipboard.readText()").startswith(f"<start>user\nSAY {text}")
