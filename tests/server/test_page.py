"""The web page, in headless Chromium."""

import re
import shutil
import subprocess
import sys

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.server.conftest import KEY
from tests.server.process import until

expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
def browser():
    chromium = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    assert chromium, "These tests need Chromium on the PATH."
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=["--disable-background-networking"])


@pytest.fixture
def visit(browser):
    pages, elsewhere = [], []

    def open_page(url):
        pages.append(page := browser.new_page())
        page.set_default_timeout(30_000)
        page.on(
            "request",
            lambda request: (
                request.url.startswith(("http://127.0.0.1", "data:", "blob:")) or elsewhere.append(request.url)
            ),
        )
        page.goto(url)
        return page

    yield open_page
    for page in pages:
        page.context.close()
    assert elsewhere == []


def send(page, text, **sliders):
    for name, value in sliders.items():
        page.get_by_label(f"number input for {name.replace('_', ' ')}").fill(str(value))
    page.get_by_placeholder("Say something").fill(text)
    page.get_by_role("button", name="Send").click()


def wait_for_answer(page, server, count=1):
    expect(page.get_by_test_id("bot")).to_have_count(count)
    until(server.is_idle)


def test_a_chat_remembers_shows_its_speed_and_gives_code_that_runs(server, visit):
    page = visit(server.url)
    send(page, "My name is Ada's cat.", Temperature=0, Max_tokens=16)
    wait_for_answer(page, server)
    page.wait_for_timeout(500)
    send(page, "What is my name?")
    wait_for_answer(page, server, 2)
    expect(page.locator(".status input, .status textarea").first).to_have_value(re.compile("tokens/s · first token in"))
    page.get_by_text("This request as code").click()
    curl, python = (page.locator(f"#{name} textarea").input_value() for name in ("curl", "Python"))
    assert "My name is Ada's cat." in python
    answer = subprocess.check_output([sys.executable, "-c", python], text=True)
    expect(page.get_by_test_id("bot").last).to_have_text(answer)
    assert answer[:10] in subprocess.check_output(["sh", "-c", curl], text=True)


def test_two_visitors_generate_at_once_and_stop_or_leaving_ends_the_work(server, visit):
    first, second = visit(server.url), visit(server.url)
    cancelled = server.metric("kobento_requests_total", outcome="cancelled")
    for page in (first, second):
        page.get_by_label("number input for Repetition penalty").fill("1")
    for page in (first, second):
        send(page, "Continue: " + "la di da, " * 60, Temperature=0, Max_tokens=4096)
    until(lambda: server.metric("kobento_requests_running") == 2)
    first.get_by_role("button", name="Stop").click()
    until(lambda: server.metric("kobento_requests_running") == 1)
    second.close()
    until(server.is_idle)
    assert server.metric("kobento_requests_total", outcome="cancelled") == cancelled + 2


def test_text_stays_text(server, visit):
    page, text = visit(server.url), 'Repeat this: <b>x</b> <img src="x" onerror="document.title=1"> ![a](b) &amp; a<b'
    send(page, text, Temperature=0, Max_tokens=60)
    wait_for_answer(page, server)
    expect(page.get_by_test_id("user")).to_have_text(text)
    assert page.locator("#chat .message-content :is(b, img, a)").count() == 0


def test_the_playground_continues_a_text_and_shows_an_error_as_a_sentence(server, visit):
    page = visit(server.url)
    page.get_by_role("tab", name="Playground").click()
    page.get_by_label("Model", exact=True).click()
    page.get_by_role("option", name="juliagpt-demo").click()
    page.get_by_role("button", name="Generate").click()
    expect(page.locator(".status input, .status textarea").last).to_have_value("No content in messages")
    page.get_by_label("Prompt").first.fill("the nature of")
    page.get_by_role("button", name="Generate").click()
    until(lambda: len(page.get_by_label("Output").input_value()) == 128)


def test_the_page_asks_for_the_key(guarded, visit):
    page = visit(guarded.url)
    for key in ("wrong", KEY):
        page.get_by_label("API key").fill(key)
        page.get_by_role("button", name="Sign in").click()
        if key != KEY:
            expect(page.get_by_role("alert")).to_have_text("That key is not right.")
    send(page, "the nature of")
    wait_for_answer(page, guarded)


def test_swagger_needs_no_other_host(server, visit):
    expect(visit(f"{server.url}/docs").get_by_text("/chat/completions").first).to_be_visible()


@pytest.mark.parametrize(
    "path", ["/gradio_api/file=service.py", "/gradio_api/proxy=x", "/static/%2e%2e/routes.py", "/file=service.py"]
)
def test_the_page_serves_no_files_and_takes_no_uploads(path, server):
    assert server.http.get(path).status_code == 404
    assert server.http.post("/gradio_api/upload", files={"files": b"x"}).status_code == 415
    assert "site-packages" not in server.http.get("/config").text
