"""The web page, in headless Chromium. Each test runs at a desktop's width and at a phone's."""

import os
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from tests import adapters, tiny
from tests.page.visitor import Visitor
from tests.server.process import WITH_FAULTS, Server, settings_file
from tests.support import DEMO

expect.set_options(timeout=30_000)

SCREENS = {
    "desktop": {"viewport": {"width": 1400, "height": 800}},
    "phone": {"viewport": {"width": 375, "height": 667}, "is_mobile": True, "has_touch": True},
}


@pytest.fixture(scope="package")
def browser(tmp_path_factory):
    chromium = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    assert chromium, "These tests need Chromium on the PATH."
    environment = os.environ | {"XDG_CONFIG_HOME": str(tmp_path_factory.mktemp("chromium"))}  # for its crash reports
    with sync_playwright() as playwright:
        options = ["--disable-background-networking"]
        yield playwright.chromium.launch(executable_path=chromium, args=options, env=environment)


@pytest.fixture(params=SCREENS)
def visit(browser, request):
    pages, urls, errors = [], [], []

    def open_page(url):
        pages.append(page := browser.new_page(ignore_https_errors=True, **SCREENS[request.param]))
        page.set_default_timeout(30_000)
        page.on("request", lambda sent: urls.append(sent.url))
        page.on("pageerror", lambda error: errors.append(error))
        page.goto(url)
        return Visitor(page)

    yield open_page
    for page in pages:
        page.context.close()
    assert [
        url for url in urls if not url.startswith(("http://127.0.0.1", "https://127.0.0.1", "data:", "blob:"))
    ] == []
    assert errors == []


@pytest.fixture(scope="package")
def studio(tmp_path_factory):
    """Tiny models that never end an answer by themselves, with faults to inject."""
    folder = tmp_path_factory.mktemp("studio")
    base = tiny.save(folder / "base")
    adapters.save(folder / "tuned", base)
    thinks = "{% if add_generation_prompt %}<think>\n{% endif %}"
    thinker = tiny.save(folder / "thinker", words=tiny.tokenizer(tiny.TEMPLATE + thinks))
    sources = {"base": base, "tuned": folder / "tuned", "thinker": thinker, "absent": "/my secrets/absent.jld2"}
    defaults = {"max_tokens": 12, "temperature": 0.9, "top_k": 250, "ignore_eos": True}
    models = [{"name": name, "source": str(source), "defaults": defaults} for name, source in sources.items()]
    models.append({"name": "julia", "source": str(DEMO)})
    with Server(folder, WITH_FAULTS, KOBENTO_CONFIG=settings_file(folder, models)) as running:
        for name in (
            "tuned",
            "thinker",
            "julia",
        ):  # a first load may compile kernels, which takes longer than a page waits
            running.post("/tokenize", model=name, prompt="a").raise_for_status()
        yield running
